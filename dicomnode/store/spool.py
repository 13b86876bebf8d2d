"""Files that survive a power cut. Nothing that a peer sent becomes part of a path."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path


class Spool:
    def __init__(self, data_dir: Path) -> None:
        self._received = data_dir / "received"
        self._results = data_dir / "results"
        self._partial = data_dir / "partial"
        self._patients = data_dir / "patients"

    def prepare(self) -> None:
        """Make the folders, and drop files that a crash left unfinished and unacknowledged."""
        for folder in self._received, self._results, self._partial, self._patients:
            folder.mkdir(exist_ok=True)
        sync(self._received.parent)
        for path in self._partial.iterdir():
            path.unlink()

    def open_series(self, series_id: int) -> None:
        self.folder(series_id).mkdir(exist_ok=True)
        sync(self._received)

    def folder(self, series_id: int) -> Path:
        return self._received / str(series_id)

    def add_instance(self, series_id: int, file: bytes) -> tuple[Path, bool]:
        """The path, and False for a repeat. Named by content, no file overwrites another."""
        path = self.folder(series_id) / f"{hashlib.sha256(file).hexdigest()[:32]}.dcm"
        new = not path.exists()
        self._write(path, file)
        return path, new

    def instances(self, series_id: int) -> list[Path]:
        return sorted(self.folder(series_id).glob("*.dcm"))

    def result(self, uid: str) -> Path:
        return self._results / f"{uid}.dcm"

    def add_result(self, uid: str, file: bytes) -> None:
        self._write(self.result(uid), file)

    def patient_model(self, folder: str) -> Path:
        return self._patients / folder

    def drop_patient_models(self, sign_off: int, keep: str | None = None) -> None:
        for path in self._patients.glob(f"{sign_off}-*"):
            if path.name != keep:
                shutil.rmtree(path)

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
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
