"""The table of arrivals. An arrival is what one association brought of one series.

Associations that bring one slice each, in quick succession, share an arrival from the second on.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, exists, func, select

from dicomnode.dicom.identity import SeriesIdentity
from dicomnode.rules.completeness import Arrival, ArrivalEnd
from dicomnode.rules.lifecycle import ERASED, UNPUBLISHED, SeriesEvent, SeriesState
from dicomnode.rules.routing import Call
from dicomnode.store import audit, series, tables
from dicomnode.store.series import SeriesChanges

_arrivals = tables.arrivals
# A peer counts as splitting series while one of its last so many arrivals did.
_SPLIT_MEMORY = 50


@dataclass(frozen=True)
class Origin:
    """Who is sending. `for_sign_off` is set for the sign-off AE title and the command."""

    name: str
    may_sign_off: bool = False
    for_sign_off: bool = False
    called: str = ""

    @property
    def direct(self) -> bool:
        """Whether a structure set from here is a sign-off without being marked as approved."""
        return self.may_sign_off and self.for_sign_off


@dataclass
class OpenArrival:
    """The running counts of an arrival in progress.

    `last_at` is when its latest instance came, and `new` how many were no repeats. `patients` has
    the IDs and issuers that are on record for the series. `follows_another` is set if an earlier
    arrival of the series still awaits its answer.
    """

    arrival_id: int
    series_id: int
    last_at: float
    instances: int = 0
    new: int = 0
    on_disk_before: int = 0
    follows_another: bool = False
    patients: set[tuple[str, str]] = field(default_factory=set)


class UnendedArrival(NamedTuple):
    """An arrival that the database shows as open, and the listener that opened it."""

    id: int
    series_id: int
    listener: str


@dataclass(frozen=True)
class UnansweredArrivals:
    """The arrivals of a series since its last result went out."""

    arrivals: list[Arrival]
    calls: set[Call]
    instances: int
    only_for_sign_off: bool


def open_arrival(
    connection: Connection, identity: SeriesIdentity, origin: Origin, listener: str, now: float
) -> OpenArrival:
    """Record that an association has begun to bring a series, which may be new."""
    series_id = series.id_of_uid(connection, identity.uid)
    if series_id is None:
        row = series.create(
            connection,
            uid=identity.uid,
            modality=identity.modality,
            description=identity.description,
            patient=identity.patient,
            sender=origin.name,
            received_at=now,
        )
    else:
        row = series.transition(
            connection, series_id, SeriesEvent.ARRIVAL_BEGAN, sender=origin.name, received_at=now
        )
    unanswered_before = exists().where(_arrivals.c.series_id == row.id, ~_arrivals.c.answered)
    follows_another = bool(series_id and connection.scalar(select(unanswered_before)))
    insert = _arrivals.insert().values(
        series_id=row.id,
        opened_at=now,
        listener=listener,
        sender=origin.name,
        called=origin.called,
        for_sign_off=origin.direct,
    )
    arrival_id = connection.execute(insert.returning(_arrivals.c.id)).scalar_one()
    patients = {(row.patient_id, row.issuer)}
    return OpenArrival(
        arrival_id,
        row.id,
        now,
        on_disk_before=row.instances,
        follows_another=follows_another,
        patients=patients,
    )


def add_patient(connection: Connection, series_id: int, patient_id: str, issuer: str) -> None:
    """Record that a series has an instance of another patient, so that `forget` finds it."""
    row = {"series_id": series_id, "patient_id": patient_id, "issuer": issuer}
    if not connection.execute(select(tables.other_patients).filter_by(**row)).first():
        connection.execute(tables.other_patients.insert(), row)


def close_arrival(
    connection: Connection, arrival: OpenArrival, ending: ArrivalEnd, on_disk: int
) -> bool:
    """Record the end of an arrival. Return whether the series is queued now.

    It is not while another association is still bringing it.
    """
    of_series = _arrivals.c.series_id == arrival.series_id
    followed_another = exists().where(
        of_series,
        _arrivals.c.id < arrival.arrival_id,
        _arrivals.c.ending.is_distinct_from(ArrivalEnd.ABORTED),
    )
    continued = arrival.new > 0 and connection.scalar(select(followed_another))
    sender = connection.execute(
        _arrivals.update()
        .where(_arrivals.c.id == arrival.arrival_id)
        .values(
            closed_at=arrival.last_at,
            ending=ending,
            instances=arrival.instances,
            continued=continued,
        )
        .returning(_arrivals.c.sender)
    ).scalar_one()
    detail = f"{arrival.instances or 'some'} instances, {on_disk} in all; {ending}"
    audit.record(connection, "received", sender, detail, series_id=arrival.series_id)

    changes = SeriesChanges(received_at=arrival.last_at, instances=on_disk)
    if arrival.new:
        # The operator's `force`, and the worker's crashes, were about other slices.
        changes.update({"forced": False, "crashes": 0})
    is_still_arriving = connection.scalar(
        select(exists().where(of_series, _arrivals.c.ending.is_(None)))
    )
    if is_still_arriving or series.state_of(connection, arrival.series_id) in ERASED:
        series.update(connection, arrival.series_id, **changes)
        return False
    series.transition(connection, arrival.series_id, SeriesEvent.ARRIVAL_ENDED, **changes)
    return True


def abort_all_open(connection: Connection) -> None:
    """Mark every open arrival as broken off, as after a restore."""
    update = _arrivals.update().where(_arrivals.c.ending.is_(None))
    connection.execute(update.values(ending=ArrivalEnd.ABORTED, closed_at=_arrivals.c.opened_at))


def still_open(connection: Connection, now: float, min_age_s: float) -> list[UnendedArrival]:
    """Return the arrivals that have not ended. One dated ahead is from before a clock change."""
    query = (
        select(_arrivals.c.id, _arrivals.c.series_id, _arrivals.c.listener)
        .join(tables.series)
        .where(tables.series.c.state == SeriesState.RECEIVING, _arrivals.c.ending.is_(None))
        .where(func.abs(_arrivals.c.opened_at - now) >= min_age_s)
    )
    return [UnendedArrival(*row) for row in connection.execute(query)]


def restart_quiet_time(connection: Connection, listener: str, now: float) -> set[int]:
    """Count a listener's latest unanswered arrivals as closed now, and return their series."""
    query = (
        select(_arrivals)
        .join(tables.series)
        .where(tables.series.c.state.in_(UNPUBLISHED), ~_arrivals.c.answered)
        .order_by(_arrivals.c.opened_at)
    )
    rows = connection.execute(query).all()
    last_opened_at = {row.series_id: row.opened_at for row in rows}
    series_ids = set()
    for row in rows:
        if row.listener == listener and row.closed_at >= last_opened_at[row.series_id]:
            connection.execute(
                _arrivals.update().where(_arrivals.c.id == row.id).values(closed_at=now)
            )
            series_ids.add(row.series_id)
    return series_ids


def instances_since(connection: Connection, series_id: int, moment: float) -> int:
    """Count the instances of a series that came in arrivals begun after `moment`."""
    query = select(func.sum(_arrivals.c.instances)).where(
        _arrivals.c.series_id == series_id, _arrivals.c.opened_at > moment
    )
    return connection.scalar(query) or 0


def unanswered(connection: Connection, series_id: int) -> UnansweredArrivals:
    """Return the ended arrivals of a series for which no result has gone out."""
    query = select(_arrivals).where(
        _arrivals.c.series_id == series_id, ~_arrivals.c.answered, _arrivals.c.ending.is_not(None)
    )
    rows = connection.execute(query).all()
    return UnansweredArrivals(
        arrivals=[Arrival(row.opened_at, row.closed_at, row.ending) for row in rows],
        calls={Call(row.sender, row.called) for row in rows},
        instances=sum(row.instances for row in rows),
        only_for_sign_off=bool(rows) and all(row.for_sign_off for row in rows),
    )


def mark_answered(connection: Connection, series_id: int) -> None:
    """Record that every arrival of a series so far has had its answer."""
    connection.execute(
        _arrivals.update().where(_arrivals.c.series_id == series_id).values(answered=True)
    )


def calls(connection: Connection, series_id: int) -> list[Call]:
    """Return each way in which a series has come, the latest last."""
    query = (
        select(_arrivals.c.sender, _arrivals.c.called)
        .where(_arrivals.c.series_id == series_id)
        .group_by(_arrivals.c.sender, _arrivals.c.called)
        .order_by(func.max(_arrivals.c.id))
    )
    return [Call(*row) for row in connection.execute(query)]


def has_split_lately(connection: Connection, sender: str) -> bool:
    """Return whether a sender has lately sent a series in more than one association."""
    query = select(_arrivals.c.continued).where(_arrivals.c.sender == sender)
    return any(connection.scalars(query.order_by(_arrivals.c.id.desc()).limit(_SPLIT_MEMORY)).all())
