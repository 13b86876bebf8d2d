"""The files in the data folder. Nothing that a peer sent becomes part of a path."""

import hashlib
import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

from inference.durable import PRIVATE_MODE, PendingFile, sync

# A usual slice is hashed only once it is whole, while the disk writes it.
_HASHED_LATER_BYTES = 2**20


class IncomingFile(PendingFile):
    """A file that is being written, and the hash of its content."""

    def __init__(self, folder: Path, prefix: str) -> None:
        super().__init__(folder, prefix)
        self.size = 0
        self._hash = hashlib.sha256()
        self._unhashed: list[bytes] = []

    @property
    def digest(self) -> str:
        """The hash of what has been written."""
        self._catch_up()
        return self._hash.hexdigest()[:32]

    def write(self, content: bytes) -> None:
        """Append to the file."""
        super().write(content)
        self.size += len(content)
        self._unhashed.append(content)
        if self.size > _HASHED_LATER_BYTES:
            self._catch_up()

    def flush(self) -> None:
        """Let others read the file, and have the disk begin to write it while they do."""
        self._file.flush()
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _catch_up(self) -> None:
        for content in self._unhashed:
            self._hash.update(content)
        self._unhashed.clear()


class Spool:
    """The folders of received files, results and patients' models.

    `owner` tells one process's unfinished files from another's.
    """

    def __init__(self, data_dir: Path, owner: str = "") -> None:
        self.root = data_dir
        self._received = data_dir / "received"
        self._results = data_dir / "results"
        self._partial = data_dir / "partial"
        self._patients = data_dir / "patients"
        self._prefix = f"{owner}+"

    def prepare(self) -> None:
        """Make the folders, and drop files that a crash left unfinished and unacknowledged."""
        for folder in self._received, self._results, self._partial, self._patients:
            folder.mkdir(exist_ok=True)
        sync(self.root)
        for path in self._partial.iterdir():
            if path.name.startswith(self._prefix) or "+" not in path.name:
                path.unlink(missing_ok=True)

    def free_bytes(self) -> int:
        """Return the free space on the data folder's disk."""
        return shutil.disk_usage(self.root).free

    def open_series(self, series_id: int) -> None:
        """Make the folder for a series' instances."""
        self.folder(series_id).mkdir(exist_ok=True)
        sync(self._received)

    def folder(self, series_id: int) -> Path:
        """Return the folder of a series' instances."""
        return self._received / str(series_id)

    def last_series(self) -> int:
        """Return the highest series number that has files, or 0."""
        numbers = [int(path.name) for path in self._received.glob("*") if path.name.isdecimal()]
        for number in sorted(numbers, reverse=True):
            if self.instances(number):
                return number
        return 0

    def submission(self, series_id: int, file: str) -> Path:
        """Return the path of a structure set or plan that may be a sign-off."""
        return self.folder(series_id) / file

    def new_file(self) -> IncomingFile:
        """Begin a file, which has no place in the spool until it is committed."""
        return IncomingFile(self._partial, self._prefix)

    def add_instance(self, series_id: int, file: IncomingFile) -> tuple[Path, bool]:
        """Commit an instance. Return its path, and whether it is new.

        Files are named by their content, so none overwrites another.
        """
        path = self.folder(series_id) / f"{file.digest}.dcm"
        new = not path.exists()
        file.commit(path)
        return path, new

    def instances(self, series_id: int) -> list[Path]:
        """Return the paths of a series' instances."""
        return sorted(self.folder(series_id).glob("*.dcm"))

    def count(self, series_id: int) -> int:
        """Count a series' instances."""
        with suppress(FileNotFoundError):
            return len(os.listdir(self.folder(series_id)))  # noqa: PTH208
        return 0

    def result(self, uid: str) -> Path:
        """Return the path of the result with this SOP Instance UID."""
        return self._results / f"{uid}.dcm"

    def result_uids(self) -> set[str]:
        """Return the UID of every result on disk."""
        return {path.stem for path in self._results.glob("*.dcm")}

    def add_result(self, uid: str, content: bytes) -> None:
        """Write a result's file."""
        with closing(self.new_file()) as file:
            file.write(content)
            file.commit(self.result(uid))

    def patient_model(self, folder: str) -> Path:
        """Return the path of a patient's model, given the name of its folder."""
        return self._patients / folder

    def drop_patient_models(self, sign_off: int, keep: str | None = None) -> None:
        """Delete a sign-off's model folders, except the one named `keep`."""
        for path in self._patients.glob(f"{sign_off}-*"):
            if path.name != keep:
                shutil.rmtree(path)


def copy_durably(source: Path, target: Path, mode: int = PRIVATE_MODE) -> str:
    """Copy a file, whole or not at all, and return the hash of its content."""
    with source.open("rb") as original, closing(IncomingFile(target.parent, ".")) as copy:
        shutil.copyfileobj(original, copy)
        # Windows shares have no modes to set.
        with suppress(PermissionError):
            copy.path.chmod(mode)
        copy.commit(target)
        return copy.digest
