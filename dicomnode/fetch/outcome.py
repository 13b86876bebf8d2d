"""What came of fetching one patient."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """The report's word for a patient. Only after FAILED may another run do better by itself."""

    FETCHED = "fetched"
    NOT_FOUND = "not found"
    AMBIGUOUS = "ambiguous"
    NO_STRUCTURE_SET = "no structure set"
    NOT_APPROVED = "not approved"
    NO_CT = "no usable CT"
    FAILED = "failed"


class NotFetched(Exception):
    """A patient, or one of their cases, is passed over. The others go on."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason


@dataclass(frozen=True)
class PatientOutcome:
    """`cases` are folders below the output. `new_cases` counts those that this run brought."""

    patient_id: str
    status: Status
    remarks: str = ""
    cases: tuple[str, ...] = ()
    new_cases: int = 0
