"""The contour job: from the spool to draft structure sets, or to a named refusal."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import structlog
from sqlalchemy import Connection

from dicomnode import completeness
from dicomnode.config import Config, Peer
from dicomnode.dicom.header import read_header
from dicomnode.dicom.pixels import read_volume
from dicomnode.dicom.stack import Stack, build_stack
from dicomnode.jobs import choosing
from dicomnode.jobs.delivery import Deliverer, leave_unanswered
from dicomnode.jobs.queue import Job, Queue
from dicomnode.rtstruct.drawing import Drawing
from dicomnode.rtstruct.label import label_for
from dicomnode.rtstruct.write import write_structure_set
from dicomnode.signoff.rules import Scan
from dicomnode.store import arrivals, images, ledger, results, sign_offs
from dicomnode.store.ledger import SeriesRow
from dicomnode.store.spool import Spool
from dicomnode.store.tables import State
from inference.geometry import Volume
from inference.panel import Panel
from inference.refusal import Code, Refusal

# While slices come one by one, each would void the work begun after the last.
SETTLE_S = 1.0
_HELD = (Code.MISSING_SLICES, Code.CONFLICTING_IMAGES, Code.INVALID_CONFIG)
# What a planning system exports beside a CT needs no answer.
_COMPANIONS = ("RT", "REG", "SR", "KO", "PR", "SEG", "DOC")

Panels = Mapping[tuple[Path, ...], Panel]

log = structlog.get_logger()


@dataclass
class _Run:
    model: str = ""
    organs: dict[str, dict[str, str | None]] = field(default_factory=dict)
    drafts: list[results.Draft] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    whole: bool = False

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.timings[name] = round(time.monotonic() - start, 2)


class Contourer:
    """Each step may run twice after a crash, and gives up if the series has moved on."""

    def __init__(self, config: Config, queue: Queue, panels: Panels, deliverer: Deliverer) -> None:
        self._config, self._queue, self._panels, self._deliverer = config, queue, panels, deliverer
        self._spool = Spool(config.node.data_dir)

    def contour(self, series_id: int) -> None:
        if (row := self._begin(series_id)) is None:
            return
        try:
            run = self._draft(row)
        except Refusal as refusal:
            self._refuse(row, refusal)
        else:
            if run:
                self._finish(row, run)

    def _begin(self, series_id: int) -> SeriesRow | None:
        with self._queue.transaction() as connection:
            row = ledger.change(connection, series_id, job_pending=False)
            if row is None or row.state not in (State.QUEUED, State.CONTOURING):
                return None
            settling_s = row.received_at + SETTLE_S - time.time()
            came = arrivals.unanswered(connection, series_id).arrivals
            if 0 < settling_s <= SETTLE_S and not completeness.came_in_one_piece(came):
                self._queue.contour(connection, series_id, settling_s)
                return None
            for uid in results.discard_drafts(connection, series_id):
                self._spool.result(uid).unlink(missing_ok=True)
            now = time.time()
            return ledger.change(connection, series_id, state=State.CONTOURING, started_at=now)

    def _draft(self, row: SeriesRow) -> _Run | None:
        run = _Run()
        with run.timing("read_s"):
            stack, volume = self._read(row)
        with self._queue.transaction() as connection:
            if (scan := self._enrol(connection, row, stack)) is None:
                return None
            folder, why = choosing.choose(connection, self._config, scan)
        with run.timing("segment_s"):
            general = self._panels[self._config.models_for(row.sender)]
            found = choosing.segment(self._config, general, folder, why, volume)
        run.model, run.findings = found.models, found.messages
        run.organs = {
            organ: {"model": model, "remark": found.remarks.get(organ)}
            for organ, model in found.drawn_by.items()
        }
        run.whole = completeness.looks_whole(
            found.findings, found.clearance_mm, stack.has_room_between
        )
        with run.timing("write_s"):
            run.drafts = self._write(row, stack, Drawing.of(found))
        return run

    def _read(self, row: SeriesRow) -> tuple[Stack, Volume]:
        if not (paths := self._spool.instances(row.id)):
            raise Refusal(
                Code.TOO_FEW_SLICES, "No instance could be stored. Send the series again."
            )
        stack = build_stack([read_header(path) for path in paths], force=row.forced)
        volume = read_volume(stack)
        sums = images.checksums(stack, volume)
        with self._queue.transaction() as connection:
            other = images.register(connection, row.id, sums)
        if other and not row.forced:
            raise Refusal(
                Code.CONFLICTING_IMAGES,
                f"Series {other} has other pixels or another patient under the same image UIDs. "
                "Export this one with new UIDs, or force it if the TPS has only this one.",
            )
        return stack, volume

    def _enrol(self, connection: Connection, row: SeriesRow, stack: Stack) -> Scan | None:
        """Make the CT known to its sign-offs. None if it needs no contours, or has moved on."""
        header = stack.header
        facts = {"frame_uid": header.frame_of_reference_uid, "scanned": header.scanned}
        known = ledger.change(
            connection, row.id, row.revision, patient=vars(header.patient), **facts
        )
        if known is None:
            return None
        self._queue.settle(connection, row.patient_id, row.sender)
        signed = {entry.scan.series_id for entry in sign_offs.in_force(connection, row.patient_id)}
        # A TPS exports the CT along with its approved contours, and wants no draft of it back.
        unwanted = row.id in signed or arrivals.unanswered(connection, row.id).only_for_sign_off
        if unwanted and not row.forced:
            leave_unanswered(connection, row.id, "It is signed off, or came for a sign-off.")
            return None
        return sign_offs.scan_of(known)

    def _write(self, row: SeriesRow, stack: Stack, drawing: Drawing) -> list[results.Draft]:
        """Destinations with equal styles share one object. One that is up to date gets none."""
        with self._queue.database.connect() as connection:
            destinations = self._destinations(connection, row)
            history = results.published(connection, row.id)
        drafts, uids = [], {}
        for peer in destinations:
            recipe = stack.digest, drawing.result.models, sorted(peer.rois.items())
            fingerprint = hashlib.sha256(repr(recipe).encode()).hexdigest()
            earlier = [result for result in history if result.destination == peer.ae_title]
            if earlier and earlier[-1].fingerprint == fingerprint:
                continue
            label = label_for(drawing.result, forced=row.forced, version=len(earlier) + 1)
            if (fingerprint, label) not in uids:
                uid, file = write_structure_set(stack, drawing, label, peer.rois)
                self._spool.add_result(uid, file)
                uids[fingerprint, label] = uid
            drafts.append(
                results.Draft(peer.ae_title, fingerprint, uids[fingerprint, label], label)
            )
        return drafts

    def _destinations(self, connection: Connection, row: SeriesRow) -> list[Peer]:
        titles = self._config.destinations_of(arrivals.senders(connection, row.id))
        if not titles:
            raise Refusal(
                Code.INVALID_CONFIG,
                f"{row.sender} is no longer a peer. List it again, then force the series.",
            )
        return [peer for peer in self._config.peers if peer.ae_title in titles]

    def _finish(self, row: SeriesRow, run: _Run) -> None:
        values: dict[str, Any] = {"findings": run.findings, "timings": run.timings}
        values |= {"state": State.WAITING, "model": run.model, "organs": run.organs}
        with self._queue.transaction() as connection:
            if not ledger.change(connection, row.id, row.revision, **values):
                for draft in run.drafts:
                    self._spool.result(draft.uid).unlink(missing_ok=True)
                return
            results.add_drafts(connection, row.id, run.drafts)
            send_at = self._send_at(connection, row, run.whole)
            if (wait_s := max(send_at - time.time(), 0)) > 0:
                reason = f"For more slices, until {datetime.fromtimestamp(send_at):%H:%M:%S}."
                ledger.change(connection, row.id, reason=reason)
                self._queue.add(connection, Job.PUBLISH, row.id, row.revision, delay_s=wait_s)
            else:
                self._deliverer.publish_in(connection, row.id, row.revision)
        log.info(
            "contoured",
            series=row.id,
            wait_s=round(wait_s),
            findings=len(run.findings),
            **run.timings,
        )

    def _send_at(self, connection: Connection, row: SeriesRow, whole: bool) -> float:
        came = arrivals.unanswered(connection, row.id).arrivals
        if row.forced or not came:
            return 0
        peer = self._config.peer(row.sender)
        splits = (peer and peer.splits_series) or arrivals.has_split_lately(connection, row.sender)
        node = self._config.node
        return completeness.send_at(
            came,
            whole=whole,
            peer_splits=splits,
            quiet_s=node.quiet_s,
            quiet_after_abort_s=node.quiet_after_abort_s,
        )

    def _refuse(self, row: SeriesRow, refusal: Refusal) -> None:
        state = State.HELD if refusal.code in _HELD else State.REFUSED
        values: dict[str, Any] = {"code": refusal.code, "reason": refusal.reason}
        if refusal.code is Code.NOT_CT and row.modality.startswith(_COMPANIONS):
            state, values = State.STORED, {}
        with self._queue.transaction() as connection:
            if ledger.change(connection, row.id, row.revision, state=state, findings=[], **values):
                report = log.warning if values else log.info
                report(state, series=row.id, code=values.get("code"))
