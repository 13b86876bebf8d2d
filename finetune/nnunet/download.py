"""Downloading a published model's archive, checking it, and unpacking what the import reads."""

import hashlib
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError

from finetune.nnunet.catalogue import CHECKPOINT, PublishedModel
from inference.errors import Code, Refusal

_TIMEOUT_S = 60
_CHUNK_BYTES = 2**20
# Weights hardly compress, so neither an archive nor a file in it is twice the catalogue's size.
_SIZE_FACTOR = 2


def fetch(
    model: PublishedModel, mirror: str | None, folder: Path, report: Callable[[int], None]
) -> Path:
    """Return the model's archive in `folder`, once all that is missing of it is downloaded.

    `report` is told how many bytes are there. A broken connection is resumed at once, as long as
    each attempt gets further than the last.
    """
    archive = folder / f"{model.dataset}.zip"
    partial = archive.with_suffix(".part")
    url = model.url(mirror)
    folder.mkdir(parents=True, exist_ok=True)
    while not archive.exists():
        partial.touch()
        had_bytes = partial.stat().st_size
        try:
            _download_rest(url, partial, _SIZE_FACTOR * model.archive_bytes, report)
            partial.rename(archive)
        except (OSError, ValueError, HTTPException) as error:
            if partial.stat().st_size <= had_bytes:
                raise Refusal(
                    Code.INVALID_INPUT,
                    f"{url} could not be fetched: {error}. Repeat the command to resume. Without "
                    f"internet access, download it elsewhere and copy it to {archive}.",
                ) from error
    return archive


def _download_rest(url: str, partial: Path, max_bytes: int, report: Callable[[int], None]) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={partial.stat().st_size}-"})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_S)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    # A server that knows no ranges sends the whole file again.
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, partial.open(mode) as file:
        expected_bytes = file.tell() + int(response.headers.get("Content-Length", 0))
        while chunk := response.read1(_CHUNK_BYTES):
            file.write(chunk)
            report(file.tell())
            if file.tell() > max_bytes:
                # The check of the archive then refuses it.
                return
        if file.tell() < expected_bytes:
            raise IncompleteRead(b"", expected_bytes - file.tell())


def unpack(model: PublishedModel, archive: Path, into: Path) -> Path:
    """Check an archive, and return the folder of its unpacked data set. Delete a wrong one."""
    try:
        _check_archive(model, archive)
        _extract(model, archive, into)
        if model.checkpoint_sha256:
            for checkpoint in (into / model.dataset).rglob(CHECKPOINT):
                _check_hash(checkpoint, model.checkpoint_sha256)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        archive.unlink()
        raise Refusal(
            Code.DAMAGED_FILE,
            f"{archive.name} is not the published archive, and was deleted: {error}. Repeat the "
            "command. If that fails too, a mirror, a proxy or the publisher has changed the file.",
        ) from error
    return into / model.dataset


def _check_archive(model: PublishedModel, archive: Path) -> None:
    size = archive.stat().st_size
    if model.archive_sha256:
        _check_hash(archive, model.archive_sha256)
    elif size != model.archive_bytes:
        raise ValueError(f"it has {size:,} bytes, not {model.archive_bytes:,}")


def _check_hash(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != expected:
        raise ValueError(f"the SHA-256 of {path.name} is {found}, not {expected}")


def _extract(model: PublishedModel, archive: Path, into: Path) -> None:
    """Unpack the plans, the labels and one checkpoint. Reading a member checks its CRC."""
    wanted = ("plans.json", "dataset.json", f"fold_{model.publisher.fold}/{CHECKPOINT}")
    with zipfile.ZipFile(archive) as contents:
        for member in contents.infolist():
            dataset, _, below = member.filename.partition("/")
            if dataset == model.dataset and below.partition("/")[2] in wanted:
                if member.file_size > _SIZE_FACTOR * model.archive_bytes:
                    raise ValueError(f"{member.filename} has {member.file_size:,} bytes")
                contents.extract(member, into)
