"""Tables of the comparisons of a period: by organ and model, and by month.

Figures that were measured with different tolerances never share a row.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import date
from statistics import fmean, median
from typing import Any

from dicomnode.qa import ALL_ORGANS
from dicomnode.qa.monitoring.trends import EditOutcome, for_means
from dicomnode.store.comparisons import ComparisonRow


def start_of(days: int) -> float:
    """Return the time at which the last so many days began."""
    return time.time() - days * 86400


def by_organ(rows: Sequence[ComparisonRow]) -> list[dict[str, Any]]:
    """Return a row for each model and organ, and one for each model's total."""
    table = _table(rows, "organ", lambda row: row.organ)
    table += _table(for_means(rows), "organ", lambda _: ALL_ORGANS)
    return sorted(table, key=lambda row: (row["model"], row["tolerance_mm"] or 0))


def by_month(rows: Sequence[ComparisonRow]) -> list[dict[str, Any]]:
    """Return a row for each month and model."""
    return _table(for_means(rows), "month", lambda row: date.fromtimestamp(row.at).isoformat()[:7])


def _table(
    rows: Sequence[ComparisonRow], heading: str, key: Callable[[ComparisonRow], str]
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row), row.model, row.tolerance_mm or 0].append(row)
    table = []
    for (value, model, _), group in sorted(groups.items()):
        table.append({"model": model, heading: value, **_figures(group)})
    return table


def _figures(rows: Sequence[ComparisonRow]) -> dict[str, Any]:
    def summarise(statistic: Callable[[list[float]], float], key: str, digits: int) -> float | None:
        values = [row.figures[key] for row in rows if key in row.figures]
        if not values:
            return None
        return round(statistic(values), digits)

    outcomes = Counter(row.figures["outcome"] for row in rows)
    return {
        "sign_offs": len({row.sign_off_id for row in rows}),
        **{outcome.value: outcomes[outcome] for outcome in EditOutcome},
        "mean_edited_percent": summarise(fmean, "edited_percent", 1),
        "median_edited_percent": summarise(median, "edited_percent", 1),
        "mean_dice": summarise(fmean, "dice", 3),
        "mean_added_path_mm": summarise(fmean, "added_path_length_mm", 0),
        "tolerance_mm": rows[0].tolerance_mm,
    }
