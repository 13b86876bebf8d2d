"""Storing incoming instances, and queueing each series once its sender has stopped.

A `sender_key` stands for one association, one hot folder or one command.
"""

import errno
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from dicomnode.config import Config, Role
from dicomnode.dicom.files import attribute_reader
from dicomnode.dicom.identity import IdentityReader, SeriesIdentity
from dicomnode.intake.fetched import StoreRequest, divert_if_fetched
from dicomnode.intake.upload import NotStored, Upload
from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.rules.lifecycle import SeriesEvent
from dicomnode.rules.routing import resolve_route
from dicomnode.store import arrivals, audit, notices, submissions
from dicomnode.store.arrivals import OpenArrival, Origin
from dicomnode.store.database import UNAVAILABLE, describe_error
from dicomnode.store.queue import Job, JobQueue
from dicomnode.store.spool import IncomingFile, Spool
from inference.errors import Code, Refusal

MAX_INSTANCES = 20_000
_REPORT_EVERY_S = 60
_COPY_BYTES = 2**20
# How long an arrival stays open for a sender that makes an association for each slice.
_LINGER_S = 0.5


log = structlog.get_logger()


@dataclass
class _Transfer:
    """What one sender is bringing.

    `arrivals` are by Series Instance UID. `busy_at` is when it was last seen at work on a file.
    `requests` counts its C-STOREs.
    """

    origin: Origin
    arrivals: dict[str, OpenArrival] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    requests: int = 0
    ending: ArrivalEnd | None = None
    has_lost_instance: bool = False
    busy_at: float = 0
    reported_at: float = 0


class Receiver:
    """Takes instances into the spool. `on_stored` is called with each CT slice's path.

    The database is written once as a series starts and once as it stops, not for each slice.
    """

    def __init__(
        self, config: Config, queue: JobQueue, on_stored: Callable[[Path], None] = lambda _: None
    ) -> None:
        self.config = config
        self._queue = queue
        self._on_stored = on_stored
        self._title = config.node.title(Role.LISTENER)
        self.spool = Spool(config.node.data_dir, self._title)
        self._transfers: dict[Hashable, _Transfer] = {}
        self._identities: dict[str, IdentityReader] = defaultdict(IdentityReader)
        # Arrivals between two associations, by their origin and Series Instance UID.
        self._lingering: dict[tuple[Origin, str], OpenArrival] = {}
        self._lingering_lock = threading.Lock()
        self._attended_arrival_ids: set[int] = set()

    def close_orphaned_arrivals(
        self, live_listeners: Collection[str] | None, min_age_s: float = 0
    ) -> None:
        """Close, as broken off, the arrivals that no listener is attending to.

        `live_listeners` are those alive on other hosts, or None to leave their arrivals alone.
        """
        now = time.time()
        # An arrival may open or close while the database is asked.
        attended = self._attended_arrival_ids.copy()
        with self._queue.database.connect() as connection:
            unended = arrivals.still_open(connection, now, min_age_s)
        attended |= self._attended_arrival_ids
        for row in unended:
            listener_is_dead = live_listeners is not None and row.listener not in live_listeners
            if row.id not in attended and (row.listener == self._title or listener_is_dead):
                # It may have brought new slices.
                self._close(OpenArrival(row.id, row.series_id, now, new=1), ArrivalEnd.ABORTED)

    def restart_quiet_time(self) -> None:
        """Make unanswered series wait again. While the listener was down, silence meant nothing."""
        with self._queue.transaction() as connection:
            for series_id in arrivals.restart_quiet_time(connection, self._title, time.time()):
                self._queue.requeue(connection, series_id, SeriesEvent.LISTENER_RESTARTED)

    @contextmanager
    def receiving(
        self, sender_key: Hashable, origin: Origin, request: StoreRequest | None = None
    ) -> Iterator[Upload]:
        """Take one instance, which the caller writes to the upload.

        The block ends without an error only when the file is safe on disk, and on record, or when
        it has gone to the fetch that asked for it. A file from a folder has no `request`.
        """
        transfer = self._transfers.setdefault(sender_key, _Transfer(origin))
        if request:
            transfer.requests += 1
        # Until the block has ended well, this instance counts as lost.
        had_lost_instance = transfer.has_lost_instance
        transfer.has_lost_instance = True
        with closing(Upload(self.spool, self.config)) as upload:
            yield upload
            try:
                file = upload.finish()
                identity = self._identities[origin.name].read(file.path)
                if not (request and self._divert(transfer, request, identity.uid, file)):
                    self._store(transfer, origin, identity, file)
            except NotStored:
                # The fetch reports its own failures. They are no trouble of the node's.
                raise
            except Refusal as refusal:
                raise self._not_stored(transfer, origin, refusal.reason) from refusal
            except (OSError, *UNAVAILABLE) as error:
                raise self._not_stored(transfer, origin, f"{describe_error(error)}.") from error
        transfer.has_lost_instance = had_lost_instance

    def receive_file(self, sender_key: Hashable, origin: Origin, path: Path) -> None:
        """Take one instance from a file."""
        with path.open("rb") as file, self.receiving(sender_key, origin) as upload:
            shutil.copyfileobj(file, upload, _COPY_BYTES)

    def expect_more(self, sender_key: Hashable) -> None:
        """Note that a sender is at work on a file that is not whole yet."""
        transfer = self._transfers.get(sender_key)
        if transfer:
            transfer.busy_at = time.time()

    def end(self, sender_key: Hashable, ending: ArrivalEnd) -> None:
        """Close the arrivals of a sender that has finished or broken off."""
        transfer = self._transfers.get(sender_key)
        if transfer is None:
            return
        # After a slice that could not be stored, a clean release proves nothing.
        transfer.ending = ArrivalEnd.ABORTED if transfer.has_lost_instance else ending
        if transfer.ending is ArrivalEnd.RELEASED and transfer.requests == 1:
            self._let_linger(transfer)
        # If this fails, `close_idle` tries again.
        with suppress(OSError, *UNAVAILABLE):
            self._close_due(sender_key, transfer, silent_since=0)

    def close_idle(self) -> None:
        """Close the arrivals of senders that have fallen silent with their association open."""
        self.close_lingering(_LINGER_S)
        for sender_key, transfer in list(self._transfers.items()):
            self._close_due(sender_key, transfer, time.time() - self.config.node.quiet_s)

    def close_lingering(self, min_age_s: float = 0) -> None:
        """Close the arrivals that no further association has taken up."""
        with self._lingering_lock:
            for key, arrival in list(self._lingering.items()):
                if abs(time.time() - arrival.last_at) >= min_age_s:
                    self._close(arrival, ArrivalEnd.RELEASED)
                    del self._lingering[key]

    def _let_linger(self, transfer: _Transfer) -> None:
        """Keep an arrival open for the sender's next association, which saves two transactions.

        The series' first arrival is closed as usual, so the record shows that it came in parts.
        """
        with transfer.lock, self._lingering_lock:
            for uid, arrival in list(transfer.arrivals.items()):
                key = transfer.origin, uid
                if arrival.follows_another and key not in self._lingering:
                    self._lingering[key] = transfer.arrivals.pop(uid)

    def _divert(
        self, transfer: _Transfer, request: StoreRequest, series_uid: str, file: IncomingFile
    ) -> bool:
        """Hand a fetched instance over. A claim takes no series that is already on its way in."""
        if series_uid in transfer.arrivals and not request.names_fetch:
            return False
        return divert_if_fetched(self.config, transfer.origin, request, series_uid, file)

    def _store(
        self, transfer: _Transfer, origin: Origin, identity: SeriesIdentity, file: IncomingFile
    ) -> None:
        if not identity.uid:
            # It becomes a series of its own, and is refused there.
            identity = replace(identity, uid=f"unnamed-{file.digest[:16]}")
        with transfer.lock:
            arrival = self._arrival_for(transfer, origin, identity)
            if arrival.on_disk_before + arrival.new >= MAX_INSTANCES:
                raise Refusal(Code.TOO_LARGE, f"A series has over {MAX_INSTANCES:,} instances.")
            path, is_new = self.spool.add_instance(arrival.series_id, file)
            if is_new:
                arrival.new += 1
            if origin.may_sign_off and identity.modality in ("RTSTRUCT", "RTPLAN"):
                self._submit(origin, arrival.series_id, path)
            arrival.instances += 1
            arrival.last_at = time.time()
        if identity.modality == "CT":
            self._on_stored(path)

    def _arrival_for(
        self, transfer: _Transfer, origin: Origin, identity: SeriesIdentity
    ) -> OpenArrival:
        """Return the open arrival of an instance's series, with its patient on record."""
        arrival = transfer.arrivals.get(identity.uid)
        if arrival is None:
            with self._lingering_lock:
                arrival = self._lingering.pop((origin, identity.uid), None)
        if arrival is None:
            with self._queue.transaction() as connection:
                arrival = arrivals.open_arrival(
                    connection, identity, origin, self._title, time.time()
                )
                self.spool.open_series(arrival.series_id)
            self._attended_arrival_ids.add(arrival.arrival_id)
        transfer.arrivals[identity.uid] = arrival
        patient = identity.patient_id, identity.issuer
        if patient not in arrival.patients:
            with self._queue.transaction() as connection:
                arrivals.add_patient(connection, arrival.series_id, *patient)
            arrival.patients.add(patient)
        return arrival

    def _submit(self, origin: Origin, series_id: int, path: Path) -> None:
        """Have a structure set or plan reviewed, unless its route only passes it on."""
        resolved = resolve_route(self.config, origin.name, origin.called, attribute_reader(path))
        with self._queue.transaction() as connection:
            if resolved and not resolved.route.contour and not origin.direct:
                detail = f"route {resolved.route.name} has contour = false"
                audit.record(connection, "no sign-off", origin.name, detail, series_id=series_id)
                return
            number = submissions.add(connection, series_id, path.name, origin.name, origin.direct)
            if number:
                self._queue.add(connection, Job.REVIEW, number)

    def _not_stored(self, transfer: _Transfer, origin: Origin, why: str) -> NotStored:
        """Report a failure, at most once a minute for a sender, and return the error to raise."""
        if time.time() - transfer.reported_at > _REPORT_EVERY_S:
            transfer.reported_at = time.time()
            log.error("not-stored", sender=origin.name, error=why)
            with suppress(OSError, *UNAVAILABLE), self._queue.transaction() as connection:
                notices.add_at_most_hourly(
                    connection, "not-stored", f"From {origin.name}, not stored: {why}"
                )
        return NotStored(errno.EIO, why)

    def _close_due(self, sender_key: Hashable, transfer: _Transfer, silent_since: float) -> None:
        """Close all of a sender's arrivals if it has ended, or else the silent ones."""
        with transfer.lock:
            for uid, arrival in list(transfer.arrivals.items()):
                # The clock may have been set back.
                arrival.last_at = min(arrival.last_at, time.time())
                transfer.busy_at = min(transfer.busy_at, time.time())
                # A folder in which something is always being copied must still get its results.
                busy_limit = arrival.last_at + self.config.node.quiet_after_abort_s
                active_at = max(arrival.last_at, min(transfer.busy_at, busy_limit))
                if transfer.ending or active_at < silent_since:
                    self._close(arrival, transfer.ending or ArrivalEnd.IDLE)
                    del transfer.arrivals[uid]
            if transfer.ending:
                self._transfers.pop(sender_key, None)

    def _close(self, arrival: OpenArrival, ending: ArrivalEnd) -> None:
        on_disk = self.spool.count(arrival.series_id)
        with self._queue.transaction() as connection:
            if arrivals.close_arrival(connection, arrival, ending, on_disk):
                self._queue.add_contour_job(connection, arrival.series_id)
        self._attended_arrival_ids.discard(arrival.arrival_id)
        log.info("received", series=arrival.series_id, instances=arrival.instances, ending=ending)
