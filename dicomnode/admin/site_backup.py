"""The part of a backup that the site wrote or trained: config, templates, name map and models.

Each is a plain copy under `site/`, at its full path, so that it can be had without any program.
"""

import os
from collections.abc import Iterator
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from dicomnode.config import Config, Role, read_written_config
from dicomnode.store.spool import copy_durably
from inference.durable import write_durably
from inference.errors import Code, Refusal
from inference.model import manifest

FOLDER = "site"
INDEX_FILE = "site.json"
PACKAGES_FILE = "requirements.txt"


class _SiteFile(BaseModel):
    """`place` is where it belongs: absolute, or as seen from the config's folder."""

    copy_path: str
    place: str
    mode: int
    size: int
    mtime_ns: int
    digest: str


class _Index(BaseModel):
    format_version: Literal[1] = 1
    release: str
    config: _SiteFile
    others: list[_SiteFile]


def back_up_site(config_path: Path, folder: Path) -> int:
    """Copy the site's files, and list the installed packages. Return the number of files."""
    config_path = config_path.absolute()
    earlier = {}
    if (folder / INDEX_FILE).exists():
        earlier = {file.copy_path: file for file in _read_index(folder).others}
    # An accepted model lies in the data folder, and is backed up with that.
    paths = dict.fromkeys(_site_paths(read_written_config(config_path)))
    index = _Index(
        release=version("dicomnode"),
        config=_copy(config_path, config_path.parent, folder, {}),
        others=[_copy(path, config_path.parent, folder, earlier) for path in paths],
    )
    write_durably(folder / INDEX_FILE, index.model_dump_json(indent=2).encode())
    packages = {
        f"{one.name}=={one.version}\n" for one in distributions() if one.name != "dicomnode"
    }
    write_durably(folder / PACKAGES_FILE, "".join(sorted(packages, key=str.lower)).encode())
    kept = {folder / file.copy_path for file in (index.config, *index.others)}
    for path in (folder / FOLDER).rglob("*"):
        if path.is_file() and path not in kept:
            path.unlink()
    return len(kept)


def restore_site(folder: Path, config_path: Path) -> Iterator[str]:
    """Put back each of the site's files that is missing, and yield a line on each.

    A file that is there is never overwritten.
    """
    index = _read_index(folder)
    yield f"dicomnode {index.release} made this backup."
    targets = [(config_path.parent / file.place, file) for file in index.others]
    for target, file in (*targets, (config_path, index.config)):
        copy = folder / file.copy_path
        if not copy.is_file():
            raise Refusal(Code.DAMAGED_FILE, f"{copy} is missing.")
        if target.exists():
            if target.read_bytes() != copy.read_bytes():
                yield f"Kept {target}, which differs from {copy}."
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if copy_durably(copy, target, file.mode) != file.digest:
            target.unlink()
            raise Refusal(Code.DAMAGED_FILE, f"{copy} has changed.")
        yield f"Wrote {target}."


def _site_paths(config: Config) -> Iterator[Path]:
    """Yield what the config names. The starter model comes with its release, and keys stay put."""
    for template in config.templates:
        if template.file:
            yield template.file.path
    named = [config.adaptation.names] if config.adaptation.names else []
    named += [folder for folder in config.model_folders if folder != manifest.STARTER_MODEL]
    for path in named:
        # A host that only listens need not have them.
        if not path.exists() and Role.WORKER not in config.node.roles:
            continue
        if path == config.adaptation.names:
            yield path
        else:
            yield path / manifest.FILE_NAME
            yield from (path / graph.file for graph in manifest.read_manifest(path).graphs)


def _copy(path: Path, home: Path, folder: Path, earlier: dict[str, _SiteFile]) -> _SiteFile:
    """Copy a file into the backup, unless the earlier backup has it unchanged."""
    copy_path = f"{FOLDER}{os.path.normpath(path)}"
    status = path.stat()
    known = earlier.get(copy_path)
    is_same = known and (known.size, known.mtime_ns) == (status.st_size, status.st_mtime_ns)
    if known and is_same and (folder / copy_path).exists():
        digest = known.digest
    else:
        (folder / copy_path).parent.mkdir(parents=True, exist_ok=True)
        digest = copy_durably(path, folder / copy_path)
    return _SiteFile(
        copy_path=copy_path,
        place=str(path.relative_to(home) if path.is_relative_to(home) else path),
        mode=status.st_mode & 0o666,
        size=status.st_size,
        mtime_ns=status.st_mtime_ns,
        digest=digest,
    )


def _read_index(folder: Path) -> _Index:
    try:
        return _Index.model_validate_json((folder / INDEX_FILE).read_bytes())
    except FileNotFoundError as error:
        reason = f"{folder} holds no config or models: it is no backup, or is one of 0.1.0."
        raise Refusal(Code.INVALID_INPUT, reason) from error
    except ValidationError as error:
        reason = f"{folder / INDEX_FILE} is damaged, or was made by a newer dicomnode."
        raise Refusal(Code.DAMAGED_FILE, reason) from error
