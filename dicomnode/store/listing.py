"""Lists of series and of sign-offs for people to read. A page is quick however many there are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, Connection, Select, select, tuple_

from dicomnode.dicom.patient import Patient
from dicomnode.rules.lifecycle import SeriesState
from dicomnode.store import series, tables
from dicomnode.store.search import fold
from dicomnode.store.series import SeriesRow
from dicomnode.store.submissions import SubmissionRow

PAGE_SIZE = 50
_MAX_SEARCH_WORDS = 6
_RowT = TypeVar("_RowT")


@dataclass(frozen=True)
class Page(Generic[_RowT]):
    """Rows, newest first. `older` has the arguments that give the next page, if there is one.

    Paging from a row, and not by an offset, keeps the last page as quick as the first.
    """

    rows: Sequence[_RowT]
    older: Mapping[str, Any] | None


@dataclass(frozen=True)
class ListedSignOff:
    """A sign-off, with the patient and the date that its CT states."""

    row: SubmissionRow
    patient: Patient | None
    scanned: str | None


def series_page(
    connection: Connection,
    state: SeriesState | None,
    search: str,
    before: int | None = None,
    at: float = 0,
) -> Page[SeriesRow]:
    """Return the series that are in `state` and mention every word, the last received first.

    The page begins after the place that series `before` had when it was received `at`.
    """
    columns = tables.series.c
    query = select(tables.series)
    for word in search.replace("^", " ").replace(",", " ").split()[:_MAX_SEARCH_WORDS]:
        query = query.where(_mentions(connection, word))
    if state:
        query = query.where(columns.state == state)
    if before:
        query = query.where(tuple_(columns.received_at, columns.id) < (at, before))
    query = query.order_by(columns.received_at.desc(), columns.id.desc())
    rows = series.read_rows(connection, query.limit(PAGE_SIZE + 1))
    if len(rows) <= PAGE_SIZE:
        return Page(rows, None)
    last = rows[PAGE_SIZE - 1]
    return Page(rows[:PAGE_SIZE], {"before": last.id, "at": last.received_at})


def sign_offs_page(connection: Connection, before: int | None) -> Page[ListedSignOff]:
    """Return the sign-offs numbered below `before`."""
    number = tables.submissions.c.id
    query = _sign_offs()
    if before:
        query = query.where(number < before)
    listed = _read_sign_offs(connection, query.order_by(number.desc()).limit(PAGE_SIZE + 1))
    if len(listed) <= PAGE_SIZE:
        return Page(listed, None)
    return Page(listed[:PAGE_SIZE], {"before": listed[PAGE_SIZE - 1].row.id})


def all_sign_offs(connection: Connection, patient_id: str | None) -> list[ListedSignOff]:
    """Return every sign-off, or those under one patient ID, oldest first."""
    query = _sign_offs().order_by(tables.submissions.c.id)
    if patient_id:
        query = query.where(tables.submissions.c.patient_id == patient_id)
    return _read_sign_offs(connection, query)


def _sign_offs() -> Select[Any]:
    submission = tables.submissions.c
    ct = tables.series.c
    query = select(tables.submissions, ct.patient, ct.scanned).where(submission.status.is_not(None))
    return query.outerjoin(tables.series, ct.id == submission.ct_id)


def _read_sign_offs(connection: Connection, query: Select[Any]) -> list[ListedSignOff]:
    listed = []
    for row in connection.execute(query).mappings():
        columns = dict(row)
        patient = columns.pop("patient")
        scanned = columns.pop("scanned")
        listed.append(ListedSignOff(SubmissionRow(**columns), patient, scanned))
    return listed


def _mentions(connection: Connection, word: str) -> ColumnElement[bool]:
    number = series.id_of_uid(connection, word)
    if number:
        return tables.series.c.id == number
    is_mentioned = tables.series.c.search_text.contains(fold(word), autoescape=True)
    # A series that is filed under one ID may hold slices with another.
    numbers = [number for number, _ in series.naming_patient(connection, word)]
    return is_mentioned | tables.series.c.id.in_(numbers)
