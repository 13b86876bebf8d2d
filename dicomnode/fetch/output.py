"""The output folder: a folder for each patient, and in it one for each CT with its structure set.

A case is put together in a hidden folder, and gets its name only once it is whole and on disk.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dicomnode.config import Config
from dicomnode.fetch.archive import Series
from dicomnode.fetch.outcome import PatientOutcome
from dicomnode.text import as_csv
from inference.durable import commit_folder, sync, write_durably
from inference.errors import Code, Refusal
from inference.hashing import sha256_v1

REPORT = "fetch-report.csv"
STRUCTURE_SET = "structure-set.dcm"
# A fetch stops this far short of what the node needs, so that clinical scans still find room.
DISK_MARGIN_BYTES = 2 * 10**9


class OutputFolder:
    """Where the cases and the report go."""

    def __init__(self, config: Config, root: Path) -> None:
        self._config = config
        self.root = root
        self._partial = root / ".partial"

    @contextmanager
    def open(self) -> Iterator[None]:
        """Be the only fetch into the folder, and delete what a killed one has left half done."""
        self._check_place()
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise Refusal(Code.INVALID_INPUT, f"Another fetch is writing {self.root}.") from error
        with lock:
            shutil.rmtree(self._partial, ignore_errors=True)
            self._partial.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(self._partial, ignore_errors=True)

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """Yield an empty folder on the same disk, which `train` does not look into."""
        with tempfile.TemporaryDirectory(dir=self._partial) as folder:
            yield Path(folder)

    def case_folder(self, patient_id: str, ct: Series) -> Path:
        """Return a case's place. The hashes keep apart what the names' few safe letters join."""
        readable_id = re.sub(r"[^A-Za-z0-9]", "_", patient_id)
        patient = f"{readable_id}-{sha256_v1(patient_id)[:8]}"
        return self.root / patient / f"{ct.study.date or 'undated'}-{sha256_v1(ct.uid)[:8]}"

    def add_case(self, finished: Path, case: Path) -> None:
        """Move a finished case to its place, or put back what is missing there."""
        if case.exists():
            for path in finished.iterdir():
                sync(path)
                path.replace(case / path.name)
            sync(case)
        else:
            case.parent.mkdir(exist_ok=True)
            commit_folder(finished, case)

    def check_room(self) -> None:
        """Refuse to go on once the disk is nearly full, or the node would delete to make room."""
        config = self._config
        needed_bytes = config.limits.reserve_mb * 1e6
        data_dir = config.node.data_dir
        if data_dir.exists() and data_dir.stat().st_dev == self.root.stat().st_dev:
            needed_bytes = max(needed_bytes, (config.retention.free_gb or 0) * 1e9)
            needed_bytes += DISK_MARGIN_BYTES
        free_bytes = shutil.disk_usage(self.root).free
        if free_bytes < needed_bytes:
            raise Refusal(
                Code.TOO_LARGE,
                f"{self.root} has {free_bytes / 1e9:.1f} GB free, and {needed_bytes / 1e9:.1f} GB "
                "must stay free. Make room, and run this command again to go on.",
            )

    def write_report(self, outcomes: Sequence[PatientOutcome]) -> None:
        """Write a row for each patient."""
        rows = [
            {
                "PatientID": outcome.patient_id,
                "Status": str(outcome.status),
                "Cases": " ".join(outcome.cases),
                "Remarks": outcome.remarks,
            }
            for outcome in outcomes
        ]
        write_durably(self.root / REPORT, as_csv(rows))

    def _check_place(self) -> None:
        for hot_folder in self._config.hot_folders:
            if self.root.resolve().is_relative_to(hot_folder.path.resolve()):
                reason = f"{self.root} is in the hot folder {hot_folder.name}, where the node would"
                raise Refusal(Code.INVALID_INPUT, f"{reason} contour it. Choose another output.")
