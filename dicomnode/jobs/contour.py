"""The contour job: from a series in the spool to its draft results, or to a named refusal."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import structlog

from dicomnode.config import Config, Role
from dicomnode.dicom.ct.header import Header
from dicomnode.dicom.ct.pixels import read_volume
from dicomnode.dicom.ct.stack import OverridableFault, Stack, build_stack
from dicomnode.dicom.files import attribute_reader
from dicomnode.jobs.build_results import (
    BuiltResults,
    ResultBuilder,
    messages_of,
    summarise_organs,
)
from dicomnode.jobs.deliver import DeliveryJobs, finish_without_contours, results_to_resend
from dicomnode.jobs.prefetch import Prefetcher, SeriesFiles
from dicomnode.jobs.review_sign_off import SignOffReviewer
from dicomnode.jobs.sign_off_changes import apply_sign_off_changes
from dicomnode.rules import completeness, lifecycle
from dicomnode.rules.lifecycle import SeriesEvent
from dicomnode.rules.routing import ResolvedRoute, ResultKind, resolve_route
from dicomnode.rules.sign_off import CtScan
from dicomnode.store import arrivals, audit, images, notices, results, series, sign_offs
from dicomnode.store.database import Connection
from dicomnode.store.queue import Job, JobQueue
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from inference.anatomy.findings import WHOLE_SCAN, Finding, Problem
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.stopwatch import Stopwatch

# While slices come one association each, each would void the work begun after the last.
SETTLE_S = 1.0
# An operator can mend or overrule these, so the series is held and not refused.
_HELD_CODES = (Code.MISSING_SLICES, Code.CONFLICTING_IMAGES, Code.INVALID_CONFIG)
# What a planning system exports beside a CT needs no answer.
_COMPANION_MODALITIES = ("RT", "REG", "SR", "KO", "PR", "SEG", "DOC")
_NOT_FOR_CONTOURING = "Its route does not ask for contours."
_OTHER_SKULL = (
    "Its skull is not that of the scan which was signed off under this patient ID. Check the ID "
    "before anyone plans on it. The general model has drawn it."
)


log = structlog.get_logger()


class _OverridableRefusal(Refusal):
    """A refusal that forcing the series overrules. Its code may have other causes too."""


class ContourJob:
    """Contours one series at a time.

    Each step may run twice after a crash, and gives up if the series has moved on.
    """

    def __init__(
        self,
        config: Config,
        queue: JobQueue,
        spool: Spool,
        prefetcher: Prefetcher,
        builder: ResultBuilder,
        delivery: DeliveryJobs,
        reviewer: SignOffReviewer,
    ) -> None:
        self._config = config
        self._queue = queue
        self._spool = spool
        self._prefetcher = prefetcher
        self._builder = builder
        self._delivery = delivery
        self._reviewer = reviewer

    def contour(self, series_id: int) -> None:
        """Run the contour job."""
        self._reviewer.review_pending(series_id)
        row = self._begin(series_id)
        if row is None:
            return
        stopwatch = Stopwatch()
        with self._prefetcher.taking(self._spool.instances(row.id)) as files:
            with stopwatch.timing("read_s"):
                # First of all, so that not even a crash of the decoder keeps the CT from the TPS.
                routes = self._route_and_forward(row, files.headers)
            try:
                self._draft(row, files, routes, stopwatch)
            except Refusal as refusal:
                self._refuse(row, refusal, routes)

    def retry(self, series_id: int, revision: int) -> None:
        """Run the retry job, which queues a failed series again unless it has moved on."""
        with self._queue.transaction() as connection:
            if series.get(connection, series_id).revision == revision:
                self._queue.requeue(connection, series_id, SeriesEvent.RETRY_DUE)

    def _begin(self, series_id: int) -> SeriesRow | None:
        """Claim the series for this worker. Return None if it is not to be contoured now."""
        with self._queue.transaction() as connection:
            series.update(connection, series_id, job_pending=False)
            row = series.get(connection, series_id)
            if not lifecycle.allows(row.state, SeriesEvent.CONTOURING_BEGAN):
                return None
            wait_s = row.received_at + SETTLE_S - time.time()
            unanswered = arrivals.unanswered(connection, series_id).arrivals
            if 0 < wait_s <= SETTLE_S and not completeness.came_in_one_association(unanswered):
                self._queue.add_contour_job(connection, series_id, wait_s)
                return None
            results.discard_drafts(connection, self._spool, series_id)
            worker = self._config.node.title(Role.WORKER)
            return series.transition(
                connection,
                series_id,
                SeriesEvent.CONTOURING_BEGAN,
                worker=worker,
                started_at=time.time(),
            )

    def _route_and_forward(self, row: SeriesRow, headers: Sequence[Header]) -> list[ResolvedRoute]:
        """Start any forwarding. Return a route for each way the series came, the latest last."""
        attributes = attribute_reader(_file_for_routing(headers))
        with self._queue.transaction() as connection:
            calls = arrivals.calls(connection, row.id)
            routes = []
            onward: set[str] = set()
            for call in calls:
                resolved = resolve_route(self._config, call.sender, call.called, attributes)
                if resolved:
                    routes.append(resolved)
                    onward.update(resolved.route.forward_to)
            if not series.has_moved_on(connection, row):
                name = routes[-1].route.name if routes else ""
                series.update(
                    connection,
                    row.id,
                    route=name or None,
                    pass_through=_passes_through(row, routes),
                )
                senders = {call.sender for call in calls}
                self._delivery.forward(connection, row, onward - senders)
        return routes

    def _draft(
        self, row: SeriesRow, files: SeriesFiles, routes: list[ResolvedRoute], stopwatch: Stopwatch
    ) -> None:
        allow_look_alikes = any(resolved.route.look_alikes for resolved in routes)
        with stopwatch.timing("read_s"):
            stack, volume = self._read(row, files, allow_look_alikes)
        with self._queue.transaction() as connection:
            if series.has_moved_on(connection, row):
                return
            scan = self._record_identity(connection, row, stack, routes)
            why_not = self._why_no_contours(connection, row, routes)
            if why_not:
                finish_without_contours(connection, row.id, why_not)
                return
            choice = sign_offs.choose_model(connection, scan, self._config.adaptation.window_days)
            series.update(connection, row.id, sign_off_id=choice.sign_off)
        if not routes:
            reason = f"{row.sender} is no longer a peer. List it again, then retry the series."
            raise Refusal(Code.INVALID_CONFIG, reason)
        contouring_routes = _contouring_routes(row, routes)
        built = self._builder.build(row, stack, volume, contouring_routes, choice, stopwatch)
        self._finish(row, stack, contouring_routes, built, stopwatch.timings)

    def _read(
        self, row: SeriesRow, files: SeriesFiles, allow_look_alikes: bool
    ) -> tuple[Stack, Volume]:
        if not files.headers:
            reason = "No instance could be stored. Send the series again."
            raise Refusal(Code.TOO_FEW_SLICES, reason)
        stack = build_stack(files.headers, force=True)
        for fault in stack.overridable_faults:
            if not (allow_look_alikes and fault.code is Code.NOT_PLANNING_CT):
                _refuse_unless_forced(row, fault)
        volume = read_volume(stack, files.planes)
        checksums = images.checksums(stack, volume)
        with self._queue.transaction() as connection:
            other = images.register(connection, row.id, checksums)
        if other:
            fault = OverridableFault(
                Code.CONFLICTING_IMAGES,
                f"Series {other} has other pixels or another patient under the same image UIDs",
                "Export this one with new UIDs, or force it if the TPS has only this one",
            )
            _refuse_unless_forced(row, fault)
            stack = replace(stack, overridable_faults=(*stack.overridable_faults, fault))
        return stack, volume

    def _record_identity(
        self, connection: Connection, row: SeriesRow, stack: Stack, routes: Sequence[ResolvedRoute]
    ) -> CtScan:
        """Store whose CT it is, and join it to any sign-off that was waiting for it."""
        header = stack.header
        frame_uid = header.frame_of_reference_uid
        series.set_patient(connection, row, header.patient)
        series.update(connection, row.id, frame_uid=frame_uid, scanned=header.scanned)
        apply_sign_off_changes(
            self._queue, connection, row.patient_id, row.sender, being_read=row.id
        )
        return CtScan(
            row.id, row.uid, frame_uid, header.patient, header.scanned, _passes_through(row, routes)
        )

    def _why_no_contours(
        self, connection: Connection, row: SeriesRow, routes: Sequence[ResolvedRoute]
    ) -> str | None:
        if row.forced:
            return None
        in_force = sign_offs.in_force(connection, row.patient_id)
        is_signed_off = any(sign_off.scan.series_id == row.id for sign_off in in_force)
        # A TPS exports the CT along with its approved contours, and wants no draft of it back.
        if is_signed_off or arrivals.unanswered(connection, row.id).only_for_sign_off:
            return "It is signed off, or came for a sign-off."
        if _passes_through(row, routes):
            return _NOT_FOR_CONTOURING
        return None

    def _finish(
        self,
        row: SeriesRow,
        stack: Stack,
        routes: Sequence[ResolvedRoute],
        built: BuiltResults,
        timings: dict[str, float],
    ) -> None:
        """Store the drafts, and publish them now or once the quiet time has passed."""
        drawn = built.drawn
        is_complete = completeness.anatomy_is_complete(
            drawn.findings, drawn.clearance_mm, stack.has_room_between
        )
        organs = summarise_organs(built.sent)
        with self._queue.transaction() as connection:
            if series.has_moved_on(connection, row):
                return
            send_at = self._send_at(connection, row, is_complete)
            wait_s = max(send_at - time.time(), 0)
            reason = None
            if wait_s:
                reason = f"For more slices, until {datetime.fromtimestamp(send_at):%H:%M:%S}."
            series.transition(
                connection,
                row.id,
                SeriesEvent.CONTOURED,
                reason=reason,
                messages=[*messages_of(stack, built.sent), *built.problems],
                organs=organs,
                timings=timings,
                crashes=0,
            )
            results.add_drafts(connection, self._spool, row.id, built.drafts)
            audit.record(connection, "contoured", "node", built.sent.models, series_id=row.id)
            _add_notices(connection, row, built, send_at)
            to_resend = results_to_resend(connection, row, routes)
            if wait_s:
                self._queue.add(
                    connection, Job.PUBLISH, row.id, row.revision, *to_resend, delay_s=wait_s
                )
            else:
                self._delivery.publish_now(connection, row.id, to_resend)
        log.info(
            "contoured",
            series=row.id,
            wait_s=round(wait_s),
            findings=len(built.sent.findings),
            **timings,
        )

    def _send_at(self, connection: Connection, row: SeriesRow, is_complete: bool) -> float:
        unanswered = arrivals.unanswered(connection, row.id).arrivals
        if row.forced or not unanswered:
            return 0
        peer = self._config.peer(row.sender)
        is_known_to_split = peer is not None and peer.splits_series
        return completeness.earliest_send_time(
            unanswered,
            whole=is_complete,
            peer_splits=is_known_to_split or arrivals.has_split_lately(connection, row.sender),
            quiet_s=self._config.node.quiet_s,
            quiet_after_abort_s=self._config.node.quiet_after_abort_s,
            now=time.time(),
        )

    def _refuse(self, row: SeriesRow, refusal: Refusal, routes: Sequence[ResolvedRoute]) -> None:
        with self._queue.transaction() as connection:
            if series.has_moved_on(connection, row):
                return
            series.update(connection, row.id, messages=[])
            if refusal.code is Code.NOT_CT and row.modality.startswith(_COMPANION_MODALITIES):
                finish_without_contours(connection, row.id, None)
                return
            if _passes_through(row, routes):
                finish_without_contours(connection, row.id, _NOT_FOR_CONTOURING)
                return
            event = SeriesEvent.HELD if refusal.code in _HELD_CODES else SeriesEvent.REFUSED
            # A config may have been mended by the time the series is forced.
            forceable = (
                isinstance(refusal, _OverridableRefusal) or refusal.code is Code.INVALID_CONFIG
            )
            state = series.transition(
                connection, row.id, event, refusal.code, refusal.reason, forceable=forceable
            ).state
            audit.record(connection, state, "node", refusal.code, series_id=row.id)
            text = str(refusal)
            if any(
                result.kind is ResultKind.IMAGES for result in results.of_series(connection, row.id)
            ):
                text += " Its images are forwarded all the same."
            # Nobody is troubled while more slices may yet put it right.
            due_at = self._send_at(connection, row, is_complete=False)
            notices.add(
                connection, state, text, due_at=due_at, series_id=row.id, revision=row.revision
            )
        log.warning(state, series=row.id, code=refusal.code)


def _refuse_unless_forced(row: SeriesRow, fault: OverridableFault) -> None:
    if not row.forced:
        raise _OverridableRefusal(fault.code, fault.refusal().reason)


def _file_for_routing(headers: Sequence[Header]) -> Path | None:
    """Choose the file whose tags are matched: a CT slice if there is one, and always the same."""
    if not headers:
        return None
    return min(headers, key=lambda header: (not header.frames, header.sop_instance_uid)).path


def _contouring_routes(row: SeriesRow, routes: Sequence[ResolvedRoute]) -> list[ResolvedRoute]:
    return [resolved for resolved in routes if resolved.route.contour or row.forced]


def _passes_through(row: SeriesRow, routes: Sequence[ResolvedRoute]) -> bool:
    """Return whether the series has routes, none of which asks for contours."""
    return bool(routes) and not _contouring_routes(row, routes)


def _add_notices(
    connection: Connection, row: SeriesRow, built: BuiltResults, send_at: float
) -> None:
    for problem in built.problems:
        notices.add(connection, "incomplete", problem, series_id=row.id)
    if built.drafts and Finding(WHOLE_SCAN, Problem.OTHER_SKULL) in built.drawn.findings:
        notices.add(
            connection,
            Code.OTHER_ANATOMY,
            _OTHER_SKULL,
            due_at=send_at,
            series_id=row.id,
            revision=row.revision,
        )
