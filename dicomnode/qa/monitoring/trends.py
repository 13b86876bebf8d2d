"""The series of comparisons over time that are charted, and watched for drift."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from dicomnode.qa import ALL_ORGANS
from dicomnode.store.comparisons import ComparisonRow

# Stands for every patient's own model, each of which serves a scan or two.
ADAPTED = "adapted"


class EditOutcome(StrEnum):
    """What a clinician did with an organ."""

    ACCEPTED = "accepted"
    EDITED = "edited"
    # The node drew none, and the clinician did.
    MISSED = "missed"
    # It is not in the sign-off: wrong, or not needed.
    REMOVED = "removed"


class Trend(NamedTuple):
    """One organ, or each sign-off's mean if `organ` is None, as one kind of model drew it.

    General models share a trend, so that an upgrade which draws worse shows as a drift.
    """

    organ: str | None
    adapted: bool

    def __str__(self) -> str:
        name = self.organ or ALL_ORGANS
        if self.adapted:
            return f"{name}, {ADAPTED}"
        return name


@dataclass(frozen=True)
class TrendPoint:
    """One sign-off in a trend."""

    at: float
    series_id: int
    edited_percent: float


def for_means(rows: Sequence[ComparisonRow]) -> list[ComparisonRow]:
    """Return the rows that count in a mean over organs.

    On an adapted scan the general model draws only the few organs that are left. Their mean says
    nothing of how it draws a whole scan.
    """
    adapted = {row.sign_off_id for row in rows if row.model == ADAPTED}
    return [row for row in rows if row.model == ADAPTED or row.sign_off_id not in adapted]


def trends(
    rows: Sequence[ComparisonRow], tolerance_mm: float | None
) -> dict[Trend, list[TrendPoint]]:
    """Return the points of each trend at one tolerance, oldest first. The means come first."""
    rows = [row for row in rows if row.tolerance_mm == tolerance_mm]
    entries = [(None, row) for row in for_means(rows)] + [(row.organ, row) for row in rows]
    groups: dict[Trend, dict[int, list[ComparisonRow]]] = defaultdict(lambda: defaultdict(list))
    for organ, row in entries:
        if row.figures["outcome"] != EditOutcome.REMOVED:
            groups[Trend(organ, row.model == ADAPTED)][row.sign_off_id].append(row)
    points = {}
    for trend in sorted(groups, key=lambda trend: (trend.organ or "", trend.adapted)):
        points[trend] = [_point(of_sign_off) for of_sign_off in groups[trend].values()]
    return points


def _point(rows: Sequence[ComparisonRow]) -> TrendPoint:
    return TrendPoint(
        rows[0].at, rows[0].series_id, fmean(row.figures["edited_percent"] for row in rows)
    )
