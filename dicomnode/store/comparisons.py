"""The tables of monitoring: how each signed-off organ was edited, and the alarms for drift."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Table, select

from dicomnode.rules.sign_off import SignOffStatus
from dicomnode.store import tables
from inference.errors import Code

_comparisons = tables.comparisons
# Bounds the work of a page or a check, however long the node has run.
MAX_ROWS = 30_000


@dataclass(frozen=True)
class ComparisonRow:
    """One organ of a sign-off, compared with what the node had sent. It names no patient."""

    sign_off_id: int
    series_id: int
    at: float
    model: str
    organ: str
    figures: Mapping[str, Any]

    @property
    def tolerance_mm(self) -> float | None:
        """How far a surface could move and not count as edited. Version 0.1.0 did not record it."""
        return self.figures.get("tolerance_mm")


@dataclass(frozen=True)
class DriftAlarm:
    """A change in how much is edited. `organ` is None for the mean of all organs.

    The two percentages are medians: over the last `sign_offs`, and over those before them.
    """

    at: float
    organ: str | None
    adapted: bool
    upward: bool
    sign_offs: int
    before_percent: float
    after_percent: float


def since(connection: Connection, start: float) -> list[ComparisonRow]:
    """Return the latest comparisons of sign-offs received from `start` on, oldest first."""
    return _read(connection, _comparisons.c.at >= start)


def of_sign_off(connection: Connection, number: int) -> list[ComparisonRow]:
    """Return the comparisons of one sign-off."""
    return _read(connection, _comparisons.c.sign_off_id == number)


def replace_of_series(
    connection: Connection, series_id: int, rows: Sequence[ComparisonRow]
) -> None:
    """Make `rows` the only comparisons of a CT."""
    connection.execute(_comparisons.delete().where(_comparisons.c.series_id == series_id))
    connection.execute(_comparisons.insert(), [asdict(row) for row in rows])


def delete_outdated(connection: Connection, patient_id: str) -> None:
    """Delete the comparisons of a patient's sign-offs that are implausible or no longer current."""
    submission = tables.submissions.c
    is_implausible = submission.code == Code.IMPLAUSIBLE_CONTOURS
    ended = select(submission.id).where(
        submission.patient_id == patient_id,
        (submission.status != SignOffStatus.CURRENT) | is_implausible,
    )
    connection.execute(_comparisons.delete().where(_comparisons.c.sign_off_id.in_(ended)))


def add_alarm(connection: Connection, alarm: DriftAlarm) -> None:
    """Record a drift."""
    connection.execute(tables.drift_alarms.insert(), asdict(alarm))


def alarms(connection: Connection, start: float = 0) -> list[DriftAlarm]:
    """Return the drifts that were found from `start` on, oldest first."""
    table = tables.drift_alarms
    query = select(*_columns(table, DriftAlarm)).where(table.c.at >= start).order_by(table.c.id)
    return [DriftAlarm(*row) for row in connection.execute(query)]


def _read(connection: Connection, condition: ColumnElement[bool]) -> list[ComparisonRow]:
    query = select(*_columns(_comparisons, ComparisonRow)).where(condition)
    rows = connection.execute(query.order_by(_comparisons.c.at.desc()).limit(MAX_ROWS)).all()
    return [ComparisonRow(*row) for row in reversed(rows)]


def _columns(table: Table, row_type: type[ComparisonRow | DriftAlarm]) -> list[Column[Any]]:
    return [table.c[field.name] for field in fields(row_type)]
