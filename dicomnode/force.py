"""`force`: the operator's word that a series is to be contoured and sent as it is."""

from sqlalchemy import select

from dicomnode.config import Config
from dicomnode.jobs.queue import Queue
from dicomnode.store import database, ledger
from dicomnode.store.tables import State, series
from inference.refusal import Code, Refusal

# What the word of an operator, or a second try, can change.
_FORCEABLE = (
    None,
    Code.CONFLICTING_IMAGES,
    Code.INVALID_CONFIG,
    Code.MISSING_SLICES,
    Code.NOT_PLANNING_CT,
    Code.UNDELIVERED,
    Code.WORKER_FAILED,
)


def force(config: Config, name: str) -> int:
    """`name` is a series' number in `status`, or its UID. Returns the number."""
    queue = Queue(database.open_existing(config.node.data_dir))
    is_number = name.isdecimal() and len(name) < 18
    named = series.c.id == int(name) if is_number else series.c.uid == name
    with queue.transaction() as connection:
        if (series_id := connection.scalar(select(series.c.id).where(named))) is None:
            raise Refusal(Code.INVALID_INPUT, f"There is no series {name}. See `dicomnode status`.")
        row = ledger.lock(connection, series_id)
        if row.state == State.RECEIVING:
            raise Refusal(Code.INVALID_INPUT, f"Series {row.id} is still arriving. Try again soon.")
        if row.code not in _FORCEABLE or row.modality != "CT" or row.state == State.FORGOTTEN:
            reason = row.reason or "The node holds no CT under that number."
            raise Refusal(
                Code(row.code or Code.NOT_CT), f"Series {row.id} cannot be forced. {reason}"
            )
        ledger.change(connection, row.id, **ledger.restart(State.QUEUED), forced=True, crashes=0)
        queue.contour(connection, row.id)
    return int(row.id)
