"""Files that survive a power cut. Nothing that a peer sent becomes part of a path."""

import hashlib
import os
import tempfile
from pathlib import Path


class Spool:
    def __init__(self, data_dir: Path) -> None:
        self._received = data_dir / "received"
        self._results = data_dir / "results"
        self._partial = data_dir / "partial"

    def prepare(self) -> None:
        """Make the folders, and drop files that a crash left unfinished and unacknowledged."""
        for folder in self._received, self._results, self._partial:
            folder.mkdir(exist_ok=True)
        _sync(self._received.parent)
        for path in self._partial.iterdir():
            path.unlink()

    def open_series(self, series_id: int) -> None:
        self.folder(series_id).mkdir(exist_ok=True)
        _sync(self._received)

    def folder(self, series_id: int) -> Path:
        return self._received / str(series_id)

    def add_instance(self, series_id: int, file: bytes) -> bool:
        """False for a repeat. Files are named by content, so none overwrites another."""
        path = self.folder(series_id) / f"{hashlib.sha256(file).hexdigest()[:32]}.dcm"
        new = not path.exists()
        self._write(path, file)
        return new

    def instances(self, series_id: int) -> list[Path]:
        return sorted(self.folder(series_id).glob("*.dcm"))

    def result(self, uid: str) -> Path:
        return self._results / f"{uid}.dcm"

    def add_result(self, uid: str, file: bytes) -> None:
        self._write(self.result(uid), file)

    def _write(self, path: Path, content: bytes) -> None:
        descriptor, name = tempfile.mkstemp(dir=self._partial)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            Path(name).replace(path)
        except OSError:
            Path(name).unlink()
            raise
        _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
