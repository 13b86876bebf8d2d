"""The record of which association brought what, from which completeness is judged."""

from dataclasses import dataclass

from sqlalchemy import Connection, exists, select

from dicomnode.completeness import Arrival, Ending
from dicomnode.store import ledger
from dicomnode.store.tables import State, arrivals, series

# A peer counts as splitting series while one of its last so many arrivals did.
_MEMORY = 50


@dataclass(frozen=True)
class Subject:
    """What the first instance of a series says that it is."""

    uid: str
    modality: str
    description: str
    patient_id: str
    issuer: str = ""


@dataclass
class Tally:
    """An arrival in progress. `last_at` is when its latest instance came."""

    arrival_id: int
    series_id: int
    last_at: float
    instances: int = 0
    new: int = 0


@dataclass(frozen=True)
class Unanswered:
    """The arrivals of a series since its last result went out."""

    arrivals: list[Arrival]
    senders: set[str]
    instances: int
    only_for_sign_off: bool


def open_arrival(
    connection: Connection, subject: Subject, sender: str, now: float, for_sign_off: bool = False
) -> Tally:
    latest = {"sender": sender, "received_at": now}
    series_id = (
        connection.execute(
            series.update()
            .where(series.c.uid == subject.uid)
            .values(ledger.restart(State.RECEIVING) | latest)
            .returning(series.c.id)
        ).scalar()
        or connection.execute(
            series.insert()
            .values(**vars(subject), **latest, state=State.RECEIVING)
            .returning(series.c.id)
        ).scalar_one()
    )
    row = arrivals.insert().values(
        series_id=series_id, sender=sender, opened_at=now, for_sign_off=for_sign_off
    )
    return Tally(connection.execute(row.returning(arrivals.c.id)).scalar_one(), series_id, now)


def close_arrival(connection: Connection, tally: Tally, ending: Ending, on_disk: int) -> bool:
    """True if the series is queued now, because no other association is bringing it."""
    ledger.change(connection, tally.series_id, received_at=tally.last_at, instances=on_disk)
    own = arrivals.c.series_id == tally.series_id
    unbroken = arrivals.c.ending.is_distinct_from(Ending.ABORTED)
    earlier = exists().where(own, arrivals.c.id < tally.arrival_id, unbroken)
    continued = tally.new > 0 and connection.scalar(select(earlier))
    connection.execute(
        arrivals.update()
        .where(arrivals.c.id == tally.arrival_id)
        .values(
            closed_at=tally.last_at, ending=ending, instances=tally.instances, continued=continued
        )
    )
    if tally.new:
        # The operator's word, and the worker's crashes, were about other slices.
        ledger.change(connection, tally.series_id, forced=False, crashes=0)
    if connection.scalar(select(exists().where(own, arrivals.c.ending.is_(None)))):
        return False
    ledger.change(connection, tally.series_id, state=State.QUEUED)
    return True


def left_open(connection: Connection, now: float) -> list[Tally]:
    """Arrivals that the node's last stop cut short. Any may have brought new slices."""
    query = select(arrivals.c.id, arrivals.c.series_id).join(series)
    rows = connection.execute(
        query.where(series.c.state == State.RECEIVING, arrivals.c.ending.is_(None))
    )
    return [Tally(row.id, row.series_id, now, new=1) for row in rows]


def unanswered(connection: Connection, series_id: int) -> Unanswered:
    own = select(arrivals).where(arrivals.c.series_id == series_id, ~arrivals.c.answered)
    rows = connection.execute(own.where(arrivals.c.ending.is_not(None))).all()
    return Unanswered(
        [Arrival(row.opened_at, row.closed_at, Ending(row.ending)) for row in rows],
        {row.sender for row in rows},
        sum(row.instances for row in rows),
        bool(rows) and all(row.for_sign_off for row in rows),
    )


def mark_answered(connection: Connection, series_id: int) -> None:
    connection.execute(
        arrivals.update().where(arrivals.c.series_id == series_id).values(answered=True)
    )


def senders(connection: Connection, series_id: int) -> set[str]:
    return set(
        connection.scalars(select(arrivals.c.sender).where(arrivals.c.series_id == series_id))
    )


def has_split_lately(connection: Connection, sender: str) -> bool:
    recent = select(arrivals.c.continued).where(arrivals.c.sender == sender)
    return any(connection.scalars(recent.order_by(arrivals.c.id.desc()).limit(_MEMORY)).all())
