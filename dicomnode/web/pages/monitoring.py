"""How much is edited: per organ, per model and over time."""

from bisect import bisect
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from dicomnode.qa.monitoring import alerts, summary
from dicomnode.qa.monitoring.trends import trends
from dicomnode.store import audit, comparisons
from dicomnode.store.comparisons import ComparisonRow
from dicomnode.web.charts import Dot, chart
from dicomnode.web.site import CurrentSite, csv_file, render

router = APIRouter()

RUNNING_MEAN = 10
# Without it, edits of a hair would fill a chart.
_LEAST_PERCENT = 10
Days = Annotated[int, Query(ge=1, le=36500)]


@router.get("/monitoring")
def page(request: Request, site: CurrentSite, days: Days = 365, tolerance: str = "") -> Response:
    """Show the charts and tables of the last so many days, for one tolerance or else the latest."""
    with site.database.connect() as connection:
        every_row = comparisons.since(connection, summary.start_of(days))
        alarms = comparisons.alarms(connection, summary.start_of(days))
    used_mm = dict.fromkeys(row.tolerance_mm for row in reversed(every_row))
    tolerances_mm = {
        _describe_tolerance(mm): mm for mm in used_mm or [site.config.monitoring.tolerance_mm]
    }
    if tolerance not in tolerances_mm:
        tolerance = next(iter(tolerances_mm))
    tolerance_mm = tolerances_mm[tolerance]
    rows = [row for row in every_row if row.tolerance_mm == tolerance_mm]
    own_alarms = [alarm for alarm in alarms if _tolerance_at(every_row, alarm.at) == tolerance_mm]
    charts = []
    for trend, points in trends(rows, tolerance_mm).items():
        dots = [Dot(point.at, point.edited_percent, point.series_id) for point in points]
        marks = [alarm.at for alarm in own_alarms if alerts.trend_of(alarm) == trend]
        charts.append(chart(str(trend), dots, RUNNING_MEAN, marks, _LEAST_PERCENT))
    return render(
        request,
        "monitoring.html",
        days=days,
        alarms=alarms[::-1],
        describe_alarm=alerts.describe_alarm,
        charts=charts,
        organs=summary.by_organ(rows),
        months=summary.by_month(rows)[::-1],
        cut_at=every_row[0].at if len(every_row) == comparisons.MAX_ROWS else None,
        running_mean=RUNNING_MEAN,
        tolerance=tolerance,
        tolerances=list(tolerances_mm),
    )


def _describe_tolerance(tolerance_mm: float | None) -> str:
    if tolerance_mm is None:
        return "an unrecorded tolerance"
    return f"{tolerance_mm:g} mm"


def _tolerance_at(rows: Sequence[ComparisonRow], moment: float) -> float | None:
    """Return the tolerance of the last comparison before a moment."""
    place = bisect(rows, moment, key=lambda row: row.at)
    return rows[place - 1].tolerance_mm if place else None


@router.get("/monitoring.csv")
def table(site: CurrentSite, days: Days = 365) -> Response:
    """Give every comparison of the last so many days as a CSV file."""
    with site.database.connect() as connection:
        rows = comparisons.since(connection, summary.start_of(days))
    lines = []
    for row in rows:
        line = {
            "sign_off_id": row.sign_off_id,
            "series_id": row.series_id,
            "at": audit.format_time(row.at),
        }
        lines.append({**line, "model": row.model, "organ": row.organ, **row.figures})
    return csv_file("monitoring", lines)
