"""What a node does by the clock: notices, retention, pruning, and taking over from dead hosts."""

import threading
import time

import structlog

from dicomnode.admin import notifier, retention
from dicomnode.admin.unnamed_series import name_patients
from dicomnode.config import Role
from dicomnode.intake.receiver import Receiver
from dicomnode.periodic import repeat_in_background
from dicomnode.store import audit, deletion, leases, notices
from dicomnode.store.fetch_inbox import FetchInbox
from dicomnode.store.queue import JobQueue

_RETENTION_EVERY_S = 60
_PRUNE_EVERY_S = 3600
_CLOCK_EVERY_S = 2
_SWEEP_EVERY_S = 10

log = structlog.get_logger()


class Maintenance:
    """The node's periodic tasks.

    Each reads the config from the receiver at every turn, because a reload replaces it.
    """

    def __init__(self, receiver: Receiver, queue: JobQueue) -> None:
        self._receiver, self._queue, self._node = receiver, queue, receiver.config.node
        self._connected_since: float | None = None

    def start(self, stop: threading.Event) -> None:
        """Start a thread for each task. They run until `stop` is set."""
        receiver, queue = self._receiver, self._queue
        repeat_in_background("notices", lambda: notifier.send_due(receiver.config, queue), 1, stop)
        repeat_in_background("hosts", self._watch_hosts, self._node.renew_every_s, stop)
        repeat_in_background("clock", self.follow_clock, _CLOCK_EVERY_S, stop)
        repeat_in_background("fetch", FetchInbox(self._node.data_dir).sweep, _SWEEP_EVERY_S, stop)
        repeat_in_background("pruning", self._prune, _PRUNE_EVERY_S, stop)
        repeat_in_background(
            "names",
            lambda: name_patients(queue, receiver.spool),
            _PRUNE_EVERY_S,
            stop,
        )
        repeat_in_background(
            "retention", lambda: retention.expire(receiver.config, queue), _RETENTION_EVERY_S, stop
        )

    def follow_clock(self) -> None:
        """Keep jobs and notices from waiting longer than was meant after the clock is set back."""
        self._queue.follow_clock()
        with self._queue.database.connect() as connection:
            ahead = notices.dated_ahead(connection)
        for notice in ahead:
            with self._queue.transaction() as connection:
                notices.date_now(connection, notice)

    def _prune(self) -> None:
        self._queue.prune()
        with self._queue.transaction() as connection:
            deletion.drop_stray_results(connection, self._receiver.spool)

    def _watch_hosts(self) -> None:
        node = self._node
        if not node.shared:
            self._receiver.close_orphaned_arrivals((), node.lease_s)
            return
        # After an outage of the database every lease is stale, and none of their holders dead.
        # So the time since it came back is kept only if the next lines raise nothing.
        since = self._connected_since or time.monotonic()
        self._connected_since = None
        if Role.LISTENER in node.roles:
            leases.renew(self._queue.database, node, Role.LISTENER, {})
        running = self._queue.running()
        with self._queue.database.connect() as connection:
            alive = leases.live(connection)
        self._connected_since = since
        if time.monotonic() - since > node.lease_s:
            self._receiver.close_orphaned_arrivals(alive, node.lease_s)
            self._take_over(
                {job: executor for job, executor in running.items() if executor not in alive}
            )

    def _take_over(self, orphans: dict[str, str]) -> None:
        if orphans:
            self._queue.resume(list(orphans))
            dead = ", ".join(sorted(set(orphans.values())))
            log.warning("taken-over", jobs=len(orphans), dead=dead)
            with self._queue.transaction() as connection:
                audit.record(connection, "taken over", self._node.title("node"), f"from {dead}")
                notices.add(connection, "host-down", f"{dead} fell silent. Others go on.")
