"""The publish and send jobs: drafts become final, and are sent until they are taken."""

import time

import structlog
from sqlalchemy import Connection

from dicomnode.config import Config
from dicomnode.jobs.queue import Job, Queue
from dicomnode.network.sender import SendFailure, send_file
from dicomnode.store import arrivals, ledger, results
from dicomnode.store.results import ResultRow
from dicomnode.store.spool import Spool
from dicomnode.store.tables import Delivery, State
from inference.refusal import Code

LONGEST_RETRY_S = 30

log = structlog.get_logger()


class Deliverer:
    def __init__(self, config: Config, queue: Queue) -> None:
        self._config, self._queue = config, queue
        self._spool = Spool(config.node.data_dir)

    def publish(self, series_id: int, revision: int) -> None:
        with self._queue.transaction() as connection:
            self.publish_in(connection, series_id, revision)

    def publish_in(self, connection: Connection, series_id: int, revision: int) -> None:
        """From here on the UID and the bytes are fixed."""
        row = ledger.lock(connection, series_id)
        if (row.revision, row.state) != (revision, State.WAITING):
            return
        came = arrivals.unanswered(connection, series_id)
        # Whoever sends the whole series again, or forces it, wants its result again.
        askers = came.senders if came.instances >= row.instances else set()
        again = self._config.destinations_of(askers)
        every = results.of_series(connection, series_id)
        latest = {result.destination: result.id for result in every}
        for result in every:
            wanted = result.destination in again or (row.forced and not came.arrivals)
            if result.id != latest[result.destination]:
                if result.state == Delivery.SENDING:
                    results.change(connection, result.id, state=Delivery.SUPERSEDED)
            elif result.state == Delivery.DRAFT or (result.state == Delivery.DELIVERED and wanted):
                results.change(connection, result.id, state=Delivery.SENDING, problem=None)
                self._queue.add(connection, Job.SEND, result.id, lane=result.destination)
        arrivals.mark_answered(connection, series_id)
        _settle(connection, series_id)

    def send(self, result_id: int) -> None:
        with self._queue.database.connect() as connection:
            result = results.get(connection, result_id)
        if result.state != Delivery.SENDING:
            return
        facts = {"series": result.series_id, "to": result.destination, "uid": result.uid}
        try:
            warning = send_file(self._config, result.destination, self._spool.result(result.uid))
        except SendFailure as failure:
            log.warning("undelivered", problem=str(failure), attempt=result.attempts + 1, **facts)
            self._record(result, problem=str(failure))
        else:
            log.info("delivered", warning=warning, **facts)
            self._record(
                result, problem=warning, state=Delivery.DELIVERED, delivered_at=time.time()
            )

    def _record(self, result: ResultRow, **values: object) -> None:
        with self._queue.transaction() as connection:
            row = ledger.lock(connection, result.series_id)
            results.change(connection, result.id, attempts=result.attempts + 1, **values)
            if results.get(connection, result.id).state == Delivery.SENDING:
                delay_s = min(2**result.attempts, LONGEST_RETRY_S)
                lane = result.destination
                self._queue.add(connection, Job.SEND, result.id, delay_s=delay_s, lane=lane)
            if row.state == State.SENDING:
                _settle(connection, result.series_id)


def leave_unanswered(connection: Connection, series_id: int, reason: str) -> None:
    arrivals.mark_answered(connection, series_id)
    if results.published(connection, series_id):
        _settle(connection, series_id)
    else:
        ledger.change(connection, series_id, state=State.STORED, reason=reason)


def _settle(connection: Connection, series_id: int) -> None:
    """A series is delivered once every destination has its result."""
    pending = [r for r in results.of_series(connection, series_id) if r.state == Delivery.SENDING]
    reason = " ".join(result.problem for result in pending if result.problem)
    ledger.change(
        connection,
        series_id,
        state=State.SENDING if pending else State.DELIVERED,
        code=Code.UNDELIVERED if reason else None,
        reason=f"{reason} The node keeps trying." if reason else None,
    )
