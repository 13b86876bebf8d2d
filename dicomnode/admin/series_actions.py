"""What an operator may do to a series, from the command line or the web page.

Each action takes the series' number in `status`, or its UID, and returns the number.
"""

from collections.abc import Callable

from dicomnode.config import Config
from dicomnode.jobs import deliver
from dicomnode.rules import lifecycle
from dicomnode.rules.lifecycle import DeliveryState, SeriesEvent, SeriesState
from dicomnode.store import audit, results, series
from dicomnode.store.database import Connection
from dicomnode.store.queue import JobQueue
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from inference.errors import Code, Refusal

# What the word of an operator, or a second try, can change.
_FORCEABLE_CODES = (
    None,
    Code.CONFLICTING_IMAGES,
    Code.INVALID_CONFIG,
    Code.MISSING_SLICES,
    Code.NOT_PLANNING_CT,
    Code.RESTORED,
    Code.UNDELIVERED,
    Code.WORKER_FAILED,
)

SeriesAction = Callable[[JobQueue, Config, str, str], int]


def can_force(row: SeriesRow) -> bool:
    """Return whether `force` would accept the series."""
    return row.forceable and row.code in _FORCEABLE_CODES and row.modality == "CT"


def force(queue: JobQueue, config: Config, name: str, actor: str) -> int:
    """Contour and send a series as it is."""
    with queue.transaction() as connection:
        row = _begin_action(connection, name, "forced", actor)
        if not can_force(row):
            reason = row.reason or "The node holds no CT under that number."
            raise Refusal(row.code or Code.NOT_CT, f"Series {row.id} cannot be forced. {reason}")
        queue.requeue(connection, row.id, SeriesEvent.REQUEUED, forced=True, crashes=0)
    return row.id


def retry(queue: JobQueue, config: Config, name: str, actor: str) -> int:
    """Try its deliveries now, or take it from the start with today's config. No check is waived."""
    with queue.transaction() as connection:
        row = _begin_action(connection, name, "retried", actor)
        for result in results.sending_of_series(connection, row.id):
            deliver.enqueue_send(queue, connection, result)
        if row.state is not SeriesState.SENDING:
            queue.requeue(connection, row.id, SeriesEvent.REQUEUED, forced=False, crashes=0)
    return row.id


def resend(queue: JobQueue, config: Config, name: str, actor: str, to: str | None = None) -> int:
    """Send the latest objects again, byte for byte, to all that had them or to one."""
    with queue.transaction() as connection:
        row = _begin_action(connection, name, "resent", actor)
        latest = results.latest_by_output(results.published_of_series(connection, row.id))
        chosen = [result for result in latest.values() if to in (None, result.destination)]
        if not chosen:
            where = f" to {to}" if to else ""
            raise Refusal(Code.INVALID_INPUT, f"Nothing of series {row.id} has been sent{where}.")
        for result in chosen:
            results.forget_forwarded(connection, result.id)
            deliver.restart_sending(queue, connection, result)
        if row.state in lifecycle.PUBLISHED:
            deliver.update_series_state(connection, row.id)
    return row.id


def cancel(queue: JobQueue, config: Config, name: str, actor: str) -> int:
    """Stop all work on a series. Its files are kept, and `retry` or more slices start it again."""
    with queue.transaction() as connection:
        row = _begin_action(connection, name, "cancelled", actor)
        stopped = deliver.cancel_sending(connection, row.id)
        is_finished = row.state in lifecycle.FINISHED
        if is_finished and not stopped:
            raise Refusal(
                Code.INVALID_INPUT, f"Series {row.id} is {row.state}: nothing is pending."
            )
        if row.state is SeriesState.SENDING:
            series.update(connection, row.id, forced=False)
            deliver.update_series_state(connection, row.id)
        elif not is_finished or DeliveryState.CANCELLED in stopped:
            results.discard_drafts(connection, Spool(config.node.data_dir), row.id)
            series.transition(connection, row.id, SeriesEvent.CANCELLED, forced=False)
    return row.id


def _begin_action(connection: Connection, name: str, event: str, actor: str) -> SeriesRow:
    """Find the series, refuse one that cannot be acted on, and record who acts."""
    row = series.get_by_name(connection, name)
    if row.state is SeriesState.RECEIVING:
        raise Refusal(Code.INVALID_INPUT, f"Series {row.id} is still arriving. Try again soon.")
    if row.state in lifecycle.ERASED:
        raise Refusal(Code.INVALID_INPUT, f"Series {row.id} is {row.state}: its files are gone.")
    audit.record(connection, event, actor, series_id=row.id)
    return row
