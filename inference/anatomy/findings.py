"""What a reviewer must know about an organ, or about the scan."""

from dataclasses import dataclass, field
from enum import StrEnum

WHOLE_SCAN = "The scan"


class Problem(StrEnum):
    """What can be wrong with an organ or a scan.

    The database stores a member's name, so never rename one. Its value is the wording, and may
    change.
    """

    ABSURD_VOLUME = "withheld: of impossible volume"
    CHANGED = "lies where the scan differs from the signed-off one"
    CUT_OFF = "cut off by the edge of the scan"
    IN_PIECES = "is in pieces"
    LACKS_ORGANS = "leaves organs out"
    LEFT_OUT = "is left out, as the sign-off has it empty or deleted"
    METAL = "is streaked by metal"
    MISCALIBRATED = "has values that are not true Hounsfield units"
    MISPLACED = "withheld: not where it belongs"
    MISSING = "not found"
    OTHER_SKULL = "may be of another person than the signed-off one"
    REMOVED = "withheld: not found, and the scan differs there from the signed-off one"
    SIGN_OFF_UNUSED = "has a sign-off that could not be used"
    TARGET = "is a target carried over by registration: review it"
    THICK_SLICES = "has thick slices"
    TOO_WIDE = "is too wide, and may hold a support"
    UNEQUAL_SIDES = "is far smaller than on the other side, and may have been removed"
    UNLIKELY_TISSUE = "does not look like this organ, which may have been removed"
    UNLIKELY_VOLUME = "has an unlikely volume"
    UNSURE = "differs much from the signed-off contour"
    WRONG_SIDE = "withheld: on the wrong side"


# The problems of an organ that gets no contour.
ABSENT = frozenset(
    {Problem.ABSURD_VOLUME, Problem.MISPLACED, Problem.MISSING, Problem.REMOVED, Problem.WRONG_SIDE}
)


@dataclass(frozen=True)
class Finding:
    """One problem of one organ, or of WHOLE_SCAN. `detail` gives the figures."""

    organ: str
    problem: Problem
    detail: str = field(default="", compare=False)

    @property
    def text(self) -> str:
        """The problem and its detail, without the organ."""
        if self.detail:
            return f"{self.problem} ({self.detail})"
        return self.problem

    def __str__(self) -> str:
        return f"{self.organ} {self.text}"
