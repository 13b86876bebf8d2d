"""The table of results: each object made for a destination, and each series forwarded to one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict, Unpack

from sqlalchemy import ColumnElement, Connection, func, select

from dicomnode.rules.lifecycle import DeliveryState
from dicomnode.rules.routing import ResultKind, RouteOutput
from dicomnode.store import tables
from dicomnode.store.spool import Spool
from inference.anatomy.findings import Finding
from inference.model.author import Author

_results = tables.results
_forwarded = tables.forwarded
# It has been tried, and not yet taken.
IS_UNDELIVERED = (_results.c.state == DeliveryState.SENDING) & _results.c.problem.is_not(None)


@dataclass(frozen=True)
class ResultRow:
    """A result for one destination. `tables.results` explains the columns."""

    id: int
    series_id: int
    destination: str
    fingerprint: str
    uid: str
    label: str
    state: DeliveryState
    attempts: int
    problem: str | None
    delivered_at: float | None
    kind: ResultKind
    authors: Mapping[str, Author]
    wanted: bool
    messages: Sequence[Finding | str] | None
    sign_off_id: int | None

    @property
    def output(self) -> RouteOutput:
        """Its destination and kind."""
        return RouteOutput(self.destination, self.kind)


class ResultChanges(TypedDict, total=False):
    """The columns that change as a result is delivered."""

    state: DeliveryState
    attempts: int
    problem: str | None
    delivered_at: float
    wanted: bool


@dataclass(frozen=True)
class Draft:
    """A result that has been encoded, and is yet to be stored."""

    destination: str
    kind: ResultKind
    fingerprint: str
    uid: str
    label: str
    full_label: str
    authors: Mapping[str, Author]
    messages: Sequence[Finding | str]
    sign_off_id: int | None
    file: bytes = field(repr=False)


def add_drafts(
    connection: Connection, spool: Spool, series_id: int, drafts: Sequence[Draft]
) -> None:
    """Write the drafts' files and rows. Several destinations may share one file."""
    written = set()
    for draft in drafts:
        if draft.uid not in written:
            spool.add_result(draft.uid, draft.file)
            written.add(draft.uid)
        insert = _results.insert().values(
            series_id=series_id,
            state=DeliveryState.DRAFT,
            destination=draft.destination,
            kind=draft.kind,
            fingerprint=draft.fingerprint,
            uid=draft.uid,
            label=draft.label,
            authors=draft.authors,
            messages=draft.messages,
            sign_off_id=draft.sign_off_id,
        )
        connection.execute(insert)


def discard_drafts(connection: Connection, spool: Spool, series_id: int) -> None:
    """Delete the rows and files of a series' unpublished results."""
    delete = _results.delete().where(
        _results.c.series_id == series_id, _results.c.state == DeliveryState.DRAFT
    )
    for uid in connection.scalars(delete.returning(_results.c.uid)).all():
        spool.result(uid).unlink(missing_ok=True)


def get(connection: Connection, result_id: int) -> ResultRow:
    """Return a result that is known to exist."""
    return _read(connection, _results.c.id == result_id)[0]


def update(connection: Connection, result_id: int, **changes: Unpack[ResultChanges]) -> None:
    """Change a result's delivery columns."""
    connection.execute(_results.update().where(_results.c.id == result_id).values(**changes))


def of_series(connection: Connection, series_id: int) -> list[ResultRow]:
    """Return all of a series' results, oldest first."""
    return _read(connection, _results.c.series_id == series_id)


def published_of_series(connection: Connection, series_id: int) -> list[ResultRow]:
    """Return a series' results that are no longer drafts, oldest first."""
    return _read(
        connection, _results.c.series_id == series_id, _results.c.state != DeliveryState.DRAFT
    )


def sending_of_series(connection: Connection, series_id: int) -> list[ResultRow]:
    """Return a series' results that are on their way, oldest first."""
    return _read(
        connection, _results.c.series_id == series_id, _results.c.state == DeliveryState.SENDING
    )


def all_sending(connection: Connection) -> list[ResultRow]:
    """Return every result that is on its way."""
    return _read(connection, _results.c.state == DeliveryState.SENDING)


def latest_by_output(rows: Iterable[ResultRow]) -> dict[RouteOutput, ResultRow]:
    """Keep the latest result of each destination and kind. `rows` come oldest first."""
    return {row.output: row for row in rows}


def structure_set_uids(connection: Connection, patient_id: str) -> Sequence[str]:
    """Return the UID of every structure set that the node has made under a patient ID."""
    query = (
        select(_results.c.uid)
        .join(tables.series)
        .where(tables.series.c.patient_id == patient_id, _results.c.kind == ResultKind.RTSTRUCT)
    )
    return connection.scalars(query.distinct()).all()


def count_undelivered(connection: Connection) -> dict[str, int]:
    """Count, for each destination that has any, the results that were tried and not taken."""
    query = select(_results.c.destination, func.count()).where(IS_UNDELIVERED)
    return dict(connection.execute(query.group_by(_results.c.destination)).all())


def latest_latency_s(connection: Connection) -> float | None:
    """Return the time from last slice to delivery of the latest structure set delivered."""
    query = (
        select(_results.c.delivered_at - tables.series.c.received_at)
        .join_from(_results, tables.series)
        .where(_results.c.state == DeliveryState.DELIVERED, _results.c.kind == ResultKind.RTSTRUCT)
        .order_by(_results.c.id.desc())
    )
    return connection.scalar(query.limit(1))


def add_forward(connection: Connection, series_id: int, destination: str) -> ResultRow:
    """Record that a series' own files are to be sent to a destination."""
    insert = _results.insert().values(
        series_id=series_id,
        state=DeliveryState.SENDING,
        destination=destination,
        kind=ResultKind.IMAGES,
        fingerprint="",
        uid="",
        label="",
    )
    return ResultRow(**connection.execute(insert.returning(_results)).one()._mapping)


def forwarded_files(connection: Connection, result_id: int) -> set[str]:
    """Return the names of the files that a forward need not send again."""
    query = select(_forwarded.c.file).where(_forwarded.c.result_id == result_id)
    return set(connection.scalars(query))


def add_forwarded(connection: Connection, result_id: int, files: Iterable[str]) -> None:
    """Record that a forward is done with these files."""
    new = set(files) - forwarded_files(connection, result_id)
    if new:
        rows = [{"result_id": result_id, "file": file} for file in new]
        connection.execute(_forwarded.insert(), rows)


def forget_forwarded(connection: Connection, result_id: int) -> None:
    """Make a forward send every file again."""
    connection.execute(_forwarded.delete().where(_forwarded.c.result_id == result_id))


def _read(connection: Connection, *conditions: ColumnElement[bool]) -> list[ResultRow]:
    query = select(_results).where(*conditions).order_by(_results.c.id)
    return [ResultRow(**row) for row in connection.execute(query).mappings()]
