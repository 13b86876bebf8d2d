"""The candidates that the sidecar trains from sign-offs, each in a folder with its record.

Whoever changes one holds the database's write lock, as does whoever forgets a patient. A record
names no patient. A report shows those who were scored on, and goes when one of them does.
"""

import shutil
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path

from sqlalchemy import Connection

from dicomnode.config.accepted import LEARNING_FOLDER
from dicomnode.rules.sign_off import SignOffStatus
from dicomnode.store import audit, submissions
from inference.durable import sync, write_durably
from inference.model.json_record import JsonRecord

# It holds patient data that is on its way to a model, and is in no backup.
WORK_FOLDER = "learning-work"
_FILE_NAME = "candidate.json"


class CandidateState(StrEnum):
    """What has become of a candidate. These values are stored."""

    TRAINING = "training"
    OFFERED = "offered"
    NOT_OFFERED = "not offered"
    FAILED = "failed"
    VOID = "void"


class OrganComparison(JsonRecord):
    """How the serving model and a candidate score on one organ, or on both sides of a pair.

    `patients` had it edited or drawn by a clinician. `p` is corrected for the number of organs.
    `unedited` counts the contours that were signed as the node had drawn them. They are in no
    test, but `unedited_dice` shows how near the candidate stays to them.
    """

    name: str
    organs: tuple[str, ...]
    patients: int
    serving_dice: float
    candidate_dice: float
    serving_surface_dice: float
    candidate_surface_dice: float
    test: str
    p: float
    is_better: bool
    unedited: int
    unedited_dice: float | None


class Candidate(JsonRecord):
    """One attempt to improve on the model with the hash `serving`.

    `training` and `scoring` are the numbers of sign-offs, and `newest` is the highest that there
    was. `scans` has a hash of the pixels of each CT that it, or the serving model, learned from.
    """

    number: int
    started_at: float
    serving: str
    training: tuple[int, ...]
    scoring: tuple[int, ...]
    newest: int
    state: CandidateState = CandidateState.TRAINING
    reason: str = ""
    attempts: int = 0
    scans: frozenset[str] = frozenset()
    comparisons: tuple[OrganComparison, ...] = ()

    @property
    def offers(self) -> list[OrganComparison]:
        """The comparisons that it won. Its model changes those organs alone."""
        return [comparison for comparison in self.comparisons if comparison.is_better]


class Candidates:
    """The candidates in a data folder."""

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir / LEARNING_FOLDER
        self.work_root = data_dir / WORK_FOLDER

    def model(self, number: int) -> Path:
        """Return the folder of an offered candidate's model."""
        return self._folder(number) / "model"

    def report(self, number: int) -> Path:
        """Return the path of an offered candidate's commissioning report."""
        return self._folder(number) / "report.html"

    def work(self, number: int) -> Path:
        """Return the folder of a candidate's cases and checkpoints, while it is trained."""
        return self.work_root / str(number)

    def read_all(self) -> list[Candidate]:
        """Return every candidate, oldest first."""
        paths = self._root.glob(f"candidate-*/{_FILE_NAME}")
        found = [Candidate.model_validate_json(path.read_bytes()) for path in paths]
        return sorted(found, key=lambda candidate: candidate.number)

    def find(self, number: int) -> Candidate | None:
        """Return a candidate, or None if there is no such number."""
        path = self._folder(number) / _FILE_NAME
        if not path.exists():
            return None
        return Candidate.model_validate_json(path.read_bytes())

    def write(self, candidate: Candidate) -> None:
        """Add a candidate, or replace its record."""
        folder = self._folder(candidate.number)
        folder.mkdir(parents=True, exist_ok=True)
        sync(self._root)
        write_durably(folder / _FILE_NAME, candidate.model_dump_json(indent=2).encode())

    def end(
        self, connection: Connection, candidate: Candidate, state: CandidateState, reason: str
    ) -> None:
        """Record that a candidate will not serve, and delete its model and its work."""
        self.write(candidate.model_copy(update={"state": state, "reason": reason}))
        shutil.rmtree(self.model(candidate.number), ignore_errors=True)
        shutil.rmtree(self.work(candidate.number), ignore_errors=True)
        audit.record(connection, f"candidate {state}", "node", f"{candidate.number}: {reason}")

    def void_unsupported(self, connection: Connection) -> None:
        """Void each open candidate that rests on a sign-off which is deleted, withdrawn or held.

        Also delete each report that shows a patient of whom the node holds nothing any more, and
        any work that a crash has left.
        """
        for candidate in self.read_all():
            number = candidate.number
            is_open = candidate.state in (CandidateState.TRAINING, CandidateState.OFFERED)
            if is_open and not _all_stand(connection, candidate.training + candidate.scoring):
                reason = "A sign-off that it used has been withdrawn, held or deleted."
                self.end(connection, candidate, CandidateState.VOID, reason)
            elif candidate.state is not CandidateState.TRAINING:
                shutil.rmtree(self.work(number), ignore_errors=True)
            if self.report(number).exists() and not _all_exist(connection, candidate.scoring):
                self.report(number).unlink()

    def _folder(self, number: int) -> Path:
        return self._root / f"candidate-{number}"


def _all_exist(connection: Connection, numbers: Collection[int]) -> bool:
    return len(submissions.find_all(connection, numbers)) == len(numbers)


def _all_stand(connection: Connection, numbers: Collection[int]) -> bool:
    """A sign-off that a later one has replaced still stands: it was meant when it was signed."""
    rows = submissions.find_all(connection, numbers)
    if len(rows) < len(numbers):
        return False
    return not any(row.status is SignOffStatus.WITHDRAWN or row.is_implausible for row in rows)
