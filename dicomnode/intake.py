"""Instances into the spool, and a job for each series once its sender has stopped."""

import hashlib
import io
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from pydicom.filereader import read_partial

from dicomnode.completeness import Ending
from dicomnode.dicom.files import damage_refused, text
from dicomnode.jobs.queue import Job, Queue
from dicomnode.store import arrivals, sign_offs
from dicomnode.store.arrivals import Subject, Tally
from dicomnode.store.spool import Spool
from inference.refusal import Refusal

_SERIES_INSTANCE_UID = 0x0020000E

log = structlog.get_logger()


@dataclass(frozen=True)
class Origin:
    """`for_sign_off`: it came to the sign-off AE title, or by the command."""

    name: str
    may_sign_off: bool = False
    for_sign_off: bool = False


@dataclass
class _Visit:
    """The series that one association is bringing, by UID."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    ending: Ending | None = None
    lost_one: bool = False


class Intake:
    """The database is written once as a series starts and once as it stops, not for each slice."""

    def __init__(self, spool: Spool, queue: Queue) -> None:
        self._spool, self._queue = spool, queue
        self._visits: dict[Hashable, _Visit] = {}

    def recover(self) -> None:
        """For a node that starts: what it was receiving when it stopped counts as broken off."""
        with self._queue.database.connect() as connection:
            interrupted = arrivals.left_open(connection, time.time())
        for tally in interrupted:
            self._close(tally, Ending.ABORTED)

    def receive(self, association: Hashable, origin: Origin, file: bytes) -> None:
        """Returns only when the file is safe on disk, and its series on record."""
        subject, direct = _subject(file), origin.may_sign_off and origin.for_sign_off
        visit = self._visits.setdefault(association, _Visit())
        with visit.lock:
            lost_before, visit.lost_one = visit.lost_one, True
            if (tally := visit.tallies.get(subject.uid)) is None:
                with self._queue.transaction() as connection:
                    tally = arrivals.open_arrival(
                        connection, subject, origin.name, time.time(), direct
                    )
                    self._spool.open_series(tally.series_id)
                visit.tallies[subject.uid] = tally
            path, new = self._spool.add_instance(tally.series_id, file)
            if origin.may_sign_off and subject.modality in ("RTSTRUCT", "RTPLAN"):
                with self._queue.transaction() as connection:
                    if number := sign_offs.submit(
                        connection, tally.series_id, path.name, origin.name, direct
                    ):
                        self._queue.add(connection, Job.REVIEW, number)
            tally.new += new
            tally.instances += 1
            tally.last_at = time.time()
            visit.lost_one = lost_before

    def end(self, association: Hashable, ending: Ending) -> None:
        if visit := self._visits.get(association):
            # After a slice that could not be stored, a clean release proves nothing.
            visit.ending = Ending.ABORTED if visit.lost_one else ending
            self._close_due(association, visit, 0)

    def close_idle(self, quiet_s: float) -> None:
        """For senders that keep their association open, and for an `end` that failed."""
        for association, visit in list(self._visits.items()):
            self._close_due(association, visit, time.time() - quiet_s)

    def _close_due(self, association: Hashable, visit: _Visit, silent_since: float) -> None:
        with visit.lock:
            for uid, tally in list(visit.tallies.items()):
                if visit.ending or tally.last_at < silent_since:
                    self._close(tally, visit.ending or Ending.IDLE)
                    del visit.tallies[uid]
            if visit.ending:
                self._visits.pop(association, None)

    def _close(self, tally: Tally, ending: Ending) -> None:
        on_disk = len(self._spool.instances(tally.series_id))
        with self._queue.transaction() as connection:
            if arrivals.close_arrival(connection, tally, ending, on_disk):
                self._queue.contour(connection, tally.series_id)
        log.info("received", series=tally.series_id, instances=tally.instances, ending=ending)


def _subject(file: bytes) -> Subject:
    """An instance that names no series becomes one of its own, and is refused there."""
    values = [""] * 5
    with suppress(Refusal), damage_refused(Path()):
        start = read_partial(io.BytesIO(file), lambda tag, *_: tag > _SERIES_INSTANCE_UID)
        keywords = (
            "SeriesInstanceUID",
            "Modality",
            "SeriesDescription",
            "PatientID",
            "IssuerOfPatientID",
        )
        for place, keyword in enumerate(keywords):
            values[place] = text(start, keyword)[:128]
    return Subject(values[0] or f"unnamed-{hashlib.sha256(file).hexdigest()[:16]}", *values[1:])
