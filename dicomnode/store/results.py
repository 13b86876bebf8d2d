"""The record of each structure set, for each destination."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select

from dicomnode.store.tables import Delivery, results

ResultRow = Row[Any]


@dataclass(frozen=True)
class Draft:
    destination: str
    fingerprint: str
    uid: str
    label: str


def add_drafts(connection: Connection, series_id: int, drafts: Sequence[Draft]) -> None:
    for draft in drafts:
        row = results.insert().values(**vars(draft), series_id=series_id, state=Delivery.DRAFT)
        connection.execute(row)


def discard_drafts(connection: Connection, series_id: int) -> Sequence[str]:
    own = results.delete().where(results.c.series_id == series_id)
    drafts = own.where(results.c.state == Delivery.DRAFT)
    return connection.scalars(drafts.returning(results.c.uid)).all()


def of_series(connection: Connection, series_id: int) -> Sequence[ResultRow]:
    """Oldest first."""
    own = select(results).where(results.c.series_id == series_id)
    return connection.execute(own.order_by(results.c.id)).all()


def published(connection: Connection, series_id: int) -> list[ResultRow]:
    return [row for row in of_series(connection, series_id) if row.state != Delivery.DRAFT]


def get(connection: Connection, result_id: int) -> ResultRow:
    return connection.execute(select(results).where(results.c.id == result_id)).one()


def change(connection: Connection, result_id: int, **values: Any) -> None:
    connection.execute(results.update().where(results.c.id == result_id).values(values))
