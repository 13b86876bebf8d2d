"""Changes to a series that the listener, the worker and the operator share."""

from typing import Any

from sqlalchemy import Connection, Row

from dicomnode.store.tables import State, series
from inference.refusal import Code

SeriesRow = Row[Any]


def change(
    connection: Connection, series_id: int, if_revision: int | None = None, **values: Any
) -> SeriesRow | None:
    """Update and lock a series. None, and no change, if it has moved on from `if_revision`."""
    update = series.update().where(series.c.id == series_id).values(values).returning(series)
    if if_revision is not None:
        update = update.where(series.c.revision == if_revision)
    return connection.execute(update).one_or_none()


def lock(connection: Connection, series_id: int) -> SeriesRow:
    update = series.update().where(series.c.id == series_id).values(state=series.c.state)
    return connection.execute(update.returning(series)).one()


def restart(state: State, code: Code | None = None, reason: str | None = None) -> dict[str, Any]:
    """The values that void whatever the worker is doing with a series."""
    return {"state": state, "revision": series.c.revision + 1, "code": code, "reason": reason}
