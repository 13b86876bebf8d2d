"""The models that the node has learned and a physicist has accepted.

Each is a folder in the data folder that never changes, except that it can be marked as undone. The
latest that is not undone serves in the place of the config's first model, its *base*.
"""

from pathlib import Path

from pydantic import ValidationError

from dicomnode.config.schema import Config
from inference.durable import commit_folder, write_durably
from inference.errors import Code, Refusal
from inference.model.json_record import JsonRecord
from inference.model.manifest import STARTER_MODEL, read_manifest

LEARNING_FOLDER = "learning"
_PREFIX = "accepted-"
_FILE_NAME = "acceptance.json"
_UNDONE = "undone"


class Acceptance(JsonRecord):
    """Which organs of which candidate were accepted, and the hash of the model that this made.

    `base` is "starter", so that an upgrade keeps what was learned, or else `base_digest`. `scans`
    has a hash of the pixels of each signed-off CT that the model has learned from.
    """

    number: int
    candidate: int
    organs: tuple[str, ...]
    digest: str
    base: str
    base_digest: str
    scans: frozenset[str]


def with_accepted_model(written: Config) -> Config:
    """Return the config with the accepted model, if there is one, in the place of its base."""
    acceptances = in_force(written)
    if not acceptances:
        return written
    return serving(written, acceptances[-1])


def serving(written: Config, acceptance: Acceptance) -> Config:
    """Return the config as it is with one acceptance.

    The report on a candidate covers only the organs that it changes, so the accepted model is
    commissioned only if its base is.
    """
    node = written.node
    commissioned = node.commissioned
    if acceptance.base_digest in commissioned:
        commissioned += (acceptance.digest,)
    models = (folder_of(node.data_dir, acceptance.number), *node.model[1:])
    changed = node.model_copy(update={"model": models, "commissioned": commissioned})
    return written.model_copy(update={"node": changed})


def in_force(written: Config) -> list[Acceptance]:
    """Return the acceptances that build on the config's model and are not undone, oldest first."""
    acceptances = []
    for path in (written.node.data_dir / LEARNING_FOLDER).glob(f"{_PREFIX}*/{_FILE_NAME}"):
        if not (path.parent / _UNDONE).exists():
            acceptances.append(_read(path))
    if not acceptances:
        return []
    base = base_of(written)
    fitting = [acceptance for acceptance in acceptances if acceptance.base == base]
    return sorted(fitting, key=lambda acceptance: acceptance.number)


def base_of(written: Config) -> str:
    """Return what stands for the config's first model in an acceptance.

    A host that only listens need not have the model, and gets "".
    """
    folder = written.node.model[0]
    if folder == STARTER_MODEL:
        return "starter"
    if not folder.exists():
        return ""
    return read_manifest(folder).digest


def folder_of(data_dir: Path, number: int) -> Path:
    """Return the model folder of an acceptance."""
    return data_dir / LEARNING_FOLDER / f"{_PREFIX}{number}"


def next_number(data_dir: Path) -> int:
    """Return a number that no acceptance has had."""
    folders = (data_dir / LEARNING_FOLDER).glob(f"{_PREFIX}*")
    return 1 + max((int(folder.name.removeprefix(_PREFIX)) for folder in folders), default=0)


def add(data_dir: Path, acceptance: Acceptance, model: Path) -> None:
    """Put an acceptance in force, by moving its finished model folder into place."""
    write_durably(model / _FILE_NAME, acceptance.model_dump_json(indent=2).encode())
    commit_folder(model, folder_of(data_dir, acceptance.number))


def mark_undone(data_dir: Path, acceptance: Acceptance) -> None:
    """Take an acceptance out of force. Its model stays, as a worker may still need it."""
    write_durably(folder_of(data_dir, acceptance.number) / _UNDONE, b"")


def _read(path: Path) -> Acceptance:
    try:
        return Acceptance.model_validate_json(path.read_bytes())
    except ValidationError as error:
        reason = f"{path} is damaged, or was made by a newer dicomnode. Restore it from a backup."
        raise Refusal(Code.INVALID_MODEL, reason) from error
