"""The compare job: compare a sign-off with what the node had sent for its CT."""

from datetime import datetime

import structlog

from dicomnode.config import Config
from dicomnode.dicom.rtstruct.read import Roi, read_structure_set
from dicomnode.jobs.sent_names import configured_renames, read_sent_sets, sent_renames
from dicomnode.qa.monitoring.alerts import check_for_drift
from dicomnode.qa.monitoring.edits import measure_edits, read_sent
from dicomnode.qa.monitoring.trends import ADAPTED
from dicomnode.rules.roi_matching import match_rois
from dicomnode.rules.routing import ResultKind
from dicomnode.rules.sign_off import SignOffStatus
from dicomnode.store import audit, comparisons, results, series, submissions
from dicomnode.store.comparisons import ComparisonRow
from dicomnode.store.database import Connection
from dicomnode.store.queue import JobQueue
from dicomnode.store.results import ResultRow
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from dicomnode.store.stored_ct import read_stack
from dicomnode.store.submissions import SubmissionRow
from inference.anatomy.findings import Finding
from inference.anatomy.names import read_name_map
from inference.errors import Code, Refusal
from inference.model.author import Author

log = structlog.get_logger()


def compare(config: Config, queue: JobQueue, number: int) -> None:
    """Run the compare job for a sign-off.

    It is safe to run twice, and in any order: only a CT's current sign-off keeps its figures, and
    only once the check job has found that its contours are plausible.
    """
    with queue.database.connect() as connection:
        row = submissions.find(connection, number)
        if row is None or row.ct_id is None or row.patient_id is None:
            return
        ct = series.get(connection, row.ct_id)
        published = results.published_of_series(connection, ct.id)
        is_due = _is_due(connection, number)
    measured = []
    failure = None
    try:
        if is_due:
            measured = _measure(config, row, ct, published)
    except Refusal as refusal:
        if refusal.code is Code.INVALID_CONFIG:
            # The name map has a mistake just now, and the job is run again later.
            raise
        failure = refusal.code
    except OSError:
        failure = Code.DAMAGED_FILE
    with queue.transaction() as connection:
        comparisons.delete_outdated(connection, row.patient_id)
        if failure:
            log.warning("not-compared", sign_off=number, code=failure)
            audit.record(
                connection,
                "not compared",
                "monitoring",
                failure,
                sign_off_id=number,
                series_id=ct.id,
            )
        elif measured and _is_due(connection, number):
            # This also drops those of a sign-off whose own row has expired.
            comparisons.replace_of_series(connection, ct.id, measured)
            detail = f"{len(measured)} organs"
            audit.record(
                connection, "compared", "monitoring", detail, sign_off_id=number, series_id=ct.id
            )
    check_for_drift(queue, config.monitoring)


def _is_due(connection: Connection, number: int) -> bool:
    row = submissions.find(connection, number)
    if row is None or row.status is not SignOffStatus.CURRENT:
        return False
    if row.inputs_hash is None or row.is_implausible:
        return False
    return not comparisons.of_sign_off(connection, number)


def _measure(
    config: Config, row: SubmissionRow, ct: SeriesRow, published: list[ResultRow]
) -> list[ComparisonRow]:
    spool = Spool(config.node.data_dir)
    result = _result_that_was_edited(spool, row, published)
    if result is None or not result.authors:
        return []
    geometry = read_stack(spool, ct.id).geometry
    renames = configured_renames(config, result.destination, ct.route)
    renames |= sent_renames(config, result.destination, read_sent_sets(spool, [result]))
    names = read_name_map(config.adaptation.names).with_renames(renames)
    rois = read_structure_set(spool.submission(row.series_id, row.file)).rois_in(ct.frame_uid or "")
    signed = match_rois(rois, names)

    sent = read_sent(spool.result(result.uid), names)
    messages = ct.messages if result.messages is None else result.messages
    flagged = {message.organ for message in messages if isinstance(message, Finding)}
    missed = {match.organ for match in signed if match.organ and match.organ in flagged}
    authors = {organ: _author_of(organ, sent.get(organ), result) for organ in {*sent, *missed}}
    for organ in list(sent):
        # A patient's own model draws whatever was signed off, under a name that may be anyone's.
        if authors[organ].is_patient_model and not names.organ(organ):
            del sent[organ]
            missed.discard(organ)

    rows = []
    for organ, figures in measure_edits(
        sent, signed, missed, geometry, config.monitoring.tolerance_mm
    ):
        model = ADAPTED if authors[organ].is_patient_model else authors[organ].model
        rows.append(ComparisonRow(row.id, ct.id, row.received_at, model, organ, figures))
    return rows


def _author_of(organ: str, roi: Roi | None, result: ResultRow) -> Author:
    """Return the model that drew an organ of a result as `roi`, or that failed to draw it."""
    authors = list(result.authors.values())
    # The ROI knows best: the name map may call it another organ today than it did then.
    for author in authors:
        if roi and roi.generation == str(author):
            return author
    if organ in result.authors:
        return result.authors[organ]
    # Version 0.1.0 kept no author for a missed organ.
    return next((author for author in authors if author.is_patient_model), authors[0])


def _result_that_was_edited(
    spool: Spool, row: SubmissionRow, published: list[ResultRow]
) -> ResultRow | None:
    """Return the last structure set delivered before the sign-off.

    One that went to the system that signed comes before any other.
    """
    came = f"{datetime.fromtimestamp(row.received_at):%Y%m%d%H%M%S}"
    for result in sorted(
        published, key=lambda one: (one.destination == row.sender, one.id), reverse=True
    ):
        if result.kind is not ResultKind.RTSTRUCT or not result.delivered_at:
            continue
        if result.delivered_at <= row.received_at:
            return result
        # Sending it again moves the time of delivery, but not the time in the file.
        if read_structure_set(spool.result(result.uid)).written[:14] < came:
            return result
    return None
