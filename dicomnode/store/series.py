"""The table of series. `transition` is the only writer of a series' state."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from sqlalchemy import ColumnElement, Connection, Select, exists, func, select

from dicomnode.dicom.patient import Patient
from dicomnode.rules.lifecycle import INITIAL_STATE, TRANSITIONS, SeriesEvent, SeriesState
from dicomnode.rules.sign_off import CtScan
from dicomnode.store import results, tables
from dicomnode.store.columns import OrganSummary
from dicomnode.store.search import search_text
from inference.anatomy.findings import Finding
from inference.errors import Code, Refusal

_series = tables.series
# Scanners send a localizer within this time of its CT.
_SAME_VISIT_S = 1800


@dataclass(frozen=True)
class SeriesRow:
    """A received series. `tables.series` explains the columns."""

    id: int
    uid: str
    modality: str
    description: str
    patient_id: str
    issuer: str
    patient: Patient | None
    frame_uid: str | None
    scanned: str | None
    sender: str
    received_at: float
    instances: int
    state: SeriesState
    code: Code | None
    reason: str | None
    forceable: bool
    revision: int
    job_pending: bool
    forced: bool
    crashes: int
    started_at: float | None
    messages: Sequence[Finding | str]
    organs: Mapping[str, OrganSummary]
    timings: Mapping[str, float]
    worker: str | None
    route: str | None
    sign_off_id: int | None
    pass_through: bool
    search_text: str

    @property
    def findings(self) -> list[Finding]:
        """The findings of its latest result, without the notes."""
        return [message for message in self.messages if isinstance(message, Finding)]

    @property
    def models(self) -> list[str]:
        """The models that drew its latest result."""
        return list(dict.fromkeys(organ.author.model for organ in self.organs.values()))

    @property
    def scan(self) -> CtScan | None:
        """Its identity as a CT, once it has been read as one."""
        if self.patient is None or self.frame_uid is None:
            return None
        return CtScan(
            self.id, self.uid, self.frame_uid, self.patient, self.scanned or "", self.pass_through
        )


class SeriesChanges(TypedDict, total=False):
    """The columns that may be changed without a transition."""

    uid: str
    description: str
    patient_id: str
    issuer: str
    patient: Patient | None
    frame_uid: str | None
    scanned: str | None
    sender: str
    received_at: float
    instances: int
    job_pending: bool
    forced: bool
    crashes: int
    started_at: float
    messages: Sequence[Finding | str]
    organs: Mapping[str, OrganSummary]
    timings: Mapping[str, float]
    worker: str
    route: str | None
    sign_off_id: int | None
    pass_through: bool
    search_text: str


class IllegalTransition(RuntimeError):
    """An event was applied to a series whose state does not allow it. That is a bug."""


def create(
    connection: Connection,
    *,
    uid: str,
    modality: str,
    description: str,
    patient: Patient,
    sender: str,
    received_at: float,
) -> SeriesRow:
    """Record a series whose first instance is arriving."""
    insert = _series.insert().values(
        uid=uid,
        modality=modality,
        description=description,
        patient_id=patient.id,
        issuer=patient.issuer,
        patient=patient,
        search_text=search_text(patient.id, patient.name, description),
        sender=sender,
        received_at=received_at,
        state=INITIAL_STATE,
    )
    return SeriesRow(**connection.execute(insert.returning(_series)).one()._mapping)


def transition(
    connection: Connection,
    series_id: int,
    event: SeriesEvent,
    code: Code | None = None,
    reason: str | None = None,
    *,
    forceable: bool = True,
    **changes: Unpack[SeriesChanges],
) -> SeriesRow:
    """Apply an event to a series, and return the changed row.

    `code`, `reason` and `forceable` explain the new state, and replace those of the old one.
    """
    rule = TRANSITIONS[event]
    statement = (
        _series.update()
        .where(_series.c.id == series_id, _series.c.state.in_(rule.sources))
        .values(state=rule.target, code=code, reason=reason, forceable=forceable, **changes)
    )
    if rule.voids_work:
        statement = statement.values(revision=_series.c.revision + 1)
    row = connection.execute(statement.returning(_series)).one_or_none()
    if row is None:
        state = state_of(connection, series_id)
        raise IllegalTransition(f"series {series_id} is {state}, which forbids {event.name}")
    return SeriesRow(**row._mapping)


def update(connection: Connection, series_id: int, **changes: Unpack[SeriesChanges]) -> None:
    """Change columns of a series other than its state."""
    connection.execute(_series.update().where(_series.c.id == series_id).values(**changes))


def set_patient(connection: Connection, row: SeriesRow, patient: Patient) -> None:
    """Record what a series' files state of its patient, and let a search find that."""
    text = search_text(row.patient_id, patient.name, row.description)
    update(connection, row.id, patient=patient, search_text=text)


def mark_job_pending(connection: Connection, series_id: int) -> bool:
    """Note that a contour job waits for the series. Return False if one already does."""
    unmarked = _series.update().where(_series.c.id == series_id, ~_series.c.job_pending)
    return bool(connection.execute(unmarked.values(job_pending=True)).rowcount)


def has_moved_on(connection: Connection, seen: SeriesRow) -> bool:
    """Return whether work on the series has been voided since the row was read."""
    revision = connection.scalar(select(_series.c.revision).where(_series.c.id == seen.id))
    return revision != seen.revision


def get(connection: Connection, series_id: int) -> SeriesRow:
    """Return a series that is known to exist. Rows are never deleted."""
    return read_rows(connection, select(_series).where(_series.c.id == series_id))[0]


def find(connection: Connection, series_id: int) -> SeriesRow | None:
    """Return the series of this number, if there is one."""
    return _find(connection, _series.c.id == series_id)


def state_of(connection: Connection, series_id: int) -> SeriesState:
    """Return the state of a series, without reading the rest of its row."""
    return connection.execute(select(_series.c.state).where(_series.c.id == series_id)).scalar_one()


def id_of_uid(connection: Connection, uid: str) -> int | None:
    """Return the number of the series with this Series Instance UID, if there is one."""
    return connection.scalar(select(_series.c.id).where(_series.c.uid == uid))


def get_by_name(connection: Connection, name: str) -> SeriesRow:
    """Return the series that a user names by its number or its UID, or refuse."""
    name = name.strip().replace("\0", "")
    if name.isdecimal() and len(name) < 10:
        row = find(connection, int(name))
    else:
        row = _find(connection, _series.c.uid == name)
    if row is None:
        raise Refusal(Code.INVALID_INPUT, f"There is no series {name}. See `dicomnode status`.")
    return row


def latest(
    connection: Connection, limit: int | None, states: Collection[SeriesState] = ()
) -> list[SeriesRow]:
    """Return the series last received, newest first; only those in `states`, if any are given."""
    query = _newest_first(limit)
    if states:
        query = query.where(_series.c.state.in_(states))
    return read_rows(connection, query)


def latest_undelivered(connection: Connection, limit: int) -> list[SeriesRow]:
    """Return the series with a result that was tried and not taken, newest first."""
    undelivered = select(tables.results.c.series_id).where(results.IS_UNDELIVERED)
    return read_rows(connection, _newest_first(limit).where(_series.c.id.in_(undelivered)))


def of_patient(connection: Connection, patient_id: str) -> list[SeriesRow]:
    """Return every series under a patient ID, oldest first."""
    query = select(_series).where(_series.c.patient_id == patient_id)
    return read_rows(connection, query.order_by(_series.c.id))


def without_patient(connection: Connection, states: Collection[SeriesState]) -> list[SeriesRow]:
    """Return the series in one of `states` of whose patient only the ID is on record."""
    query = select(_series).where(_series.c.state.in_(states), _series.c.patient.is_(None))
    return read_rows(connection, query)


def other_patient_ids(connection: Connection, row: SeriesRow) -> Sequence[str]:
    """Return the IDs that instances of a series state, other than the one it is filed under."""
    others = tables.other_patients.c
    query = select(others.patient_id).where(
        others.series_id == row.id, others.patient_id != row.patient_id
    )
    return connection.scalars(query.distinct().order_by(others.patient_id)).all()


def naming_patient(connection: Connection, patient_id: str) -> list[tuple[int, str]]:
    """Return the number of each series that has an instance under this ID, with its issuer."""
    others = tables.other_patients.c
    own = select(_series.c.id, _series.c.issuer).where(_series.c.patient_id == patient_id)
    mixed = select(others.series_id, others.issuer).where(others.patient_id == patient_id)
    return [(number, issuer) for number, issuer in connection.execute(own.union(mixed))]


def being_contoured_by(connection: Connection, worker: str) -> list[SeriesRow]:
    """Return the series that a worker has begun and not finished."""
    query = select(_series).where(
        _series.c.state == SeriesState.CONTOURING, _series.c.worker == worker
    )
    return read_rows(connection, query)


def count_by_state(connection: Connection, states: Sequence[SeriesState]) -> dict[SeriesState, int]:
    """Count the series in each of `states`."""
    query = select(_series.c.state, func.count()).where(_series.c.state.in_(states))
    counts = dict.fromkeys(states, 0)
    for state, count in connection.execute(query.group_by(_series.c.state)):
        counts[state] = count
    return counts


def oldest_received_at(connection: Connection, states: Collection[SeriesState]) -> float | None:
    """Return when the oldest series in one of `states` got its last instance."""
    query = select(func.min(_series.c.received_at)).where(_series.c.state.in_(states))
    return connection.scalar(query)


def came_with_a_ct(connection: Connection, localizer: SeriesRow) -> bool:
    """Return whether a CT of the same patient came with a localizer, or after it."""
    ct = exists().where(
        _series.c.patient_id == localizer.patient_id,
        _series.c.modality == "CT",
        _series.c.code.is_distinct_from(Code.LOCALIZER),
        _series.c.received_at > localizer.received_at - _SAME_VISIT_S,
    )
    return bool(connection.scalar(select(ct)))


def read_rows(connection: Connection, query: Select[Any]) -> list[SeriesRow]:
    """Run a query for whole rows of the table."""
    return [SeriesRow(**row) for row in connection.execute(query).mappings()]


def _newest_first(limit: int | None) -> Select[Any]:
    return select(_series).order_by(_series.c.received_at.desc()).limit(limit)


def _find(connection: Connection, condition: ColumnElement[bool]) -> SeriesRow | None:
    return next(iter(read_rows(connection, select(_series).where(condition))), None)
