"""What a reviewer must know about an organ."""

from dataclasses import dataclass
from enum import StrEnum


class Problem(StrEnum):
    CUT_OFF = "cut off by the edge of the scan"
    MISPLACED = "withheld: not where it belongs"
    MISSING = "not found"
    TARGET = "is a target carried over by registration: review it"
    UNSURE = "differs much from the signed-off contour"
    WRONG_SIDE = "withheld: on the wrong side"


@dataclass(frozen=True)
class Finding:
    organ: str
    problem: Problem

    def __str__(self) -> str:
        return f"{self.organ} {self.problem}"
