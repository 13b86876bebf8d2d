"""What the user has asked `fetch` for."""

from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from pathlib import Path


class Method(StrEnum):
    """How to retrieve. AUTO is C-MOVE, or C-GET where only that works."""

    AUTO = "auto"
    MOVE = "move"
    GET = "get"

    @property
    def services(self) -> str:
        """The DICOM services that it stands for."""
        if self is Method.AUTO:
            return "C-MOVE or C-GET"
        return f"C-{self.name}"


@dataclass(frozen=True)
class FetchRequest:
    """`since` and `until` bound the CT's study date, and are themselves included."""

    peer: str
    output: Path
    since: date | None = None
    until: date | None = None
    include_unapproved: bool = False
    method: Method = Method.AUTO
    bytes_per_s: float | None = None

    def covers(self, study_date: str) -> bool:
        """Return whether a DICOM date is in the range. Without a range, even none is."""
        if self.since and study_date < f"{self.since:%Y%m%d}":
            return False
        return not self.until or "" < study_date <= f"{self.until:%Y%m%d}"
