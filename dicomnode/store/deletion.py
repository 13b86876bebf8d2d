"""Deleting what the node holds of a series. Its number stays, for the audit trail."""

import shutil

from sqlalchemy import Connection, Select, exists, or_, select

from dicomnode.rules.lifecycle import TRANSITIONS, DeliveryState, SeriesEvent
from dicomnode.rules.sign_off import SignOffStatus
from dicomnode.store import audit, results, series, tables
from dicomnode.store.spool import Spool


def erase_series(
    connection: Connection, spool: Spool, series_id: int, event: SeriesEvent, actor: str
) -> None:
    """Delete a series' files and all that names its patient. `event` is FORGOTTEN or EXPIRED.

    The files go before the transaction commits, so a second try finds whatever a crash has left.
    """
    state = TRANSITIONS[event].target
    series.transition(
        connection,
        series_id,
        event,
        uid=f"{state}-{series_id}",
        description="",
        patient_id="",
        issuer="",
        patient=None,
        frame_uid=None,
        scanned=None,
        messages=[],
        organs={},
        search_text="",
    )
    own_submissions = tables.submissions.delete().where(tables.submissions.c.series_id == series_id)
    for number in connection.scalars(own_submissions.returning(tables.submissions.c.id)).all():
        spool.drop_patient_models(number)
    for result in results.of_series(connection, series_id):
        spool.result(result.uid).unlink(missing_ok=True)
        results.forget_forwarded(connection, result.id)
        if result.state is DeliveryState.SENDING:
            results.update(connection, result.id, state=DeliveryState.CANCELLED)
    # A patient's own model draws under the clinic's ROI names, which may name the patient.
    own_results = tables.results.update().where(tables.results.c.series_id == series_id)
    connection.execute(own_results.values(authors={}, messages=None))
    if spool.folder(series_id).exists():
        shutil.rmtree(spool.folder(series_id))
    for table in tables.images, tables.other_patients:
        connection.execute(table.delete().where(table.c.series_id == series_id))
    audit.record(connection, "deleted", actor, state, series_id=series_id)


def drop_stray_results(connection: Connection, spool: Spool) -> None:
    """Delete the result files that a crash left unrecorded.

    The caller holds the write lock, under which they are written, so none is on its way.
    """
    recorded = connection.scalars(select(tables.results.c.uid))
    for uid in spool.result_uids().difference(recorded):
        spool.result(uid).unlink(missing_ok=True)


def expendable(connection: Connection, before: float) -> list[tuple[int, float]]:
    """Return the number and time of each series that retention may delete, oldest first."""
    return [
        (number, received_at) for number, received_at in connection.execute(_expendable(before))
    ]


def is_expendable(connection: Connection, series_id: int, before: float) -> bool:
    """Return whether `expendable` would still list a series."""
    query = _expendable(before).where(tables.series.c.id == series_id)
    return connection.execute(query).first() is not None


def _expendable(before: float) -> Select[int, float]:
    """Select what is finished, was received before `before`, and upholds no sign-off."""
    row, result, submission = tables.series.c, tables.results.c, tables.submissions.c
    is_undelivered = exists().where(
        result.series_id == row.id, result.state == DeliveryState.SENDING
    )
    signed_cts = select(submission.ct_id).where(
        submission.status != SignOffStatus.WITHDRAWN, submission.ct_id.is_not(None)
    )
    # Any of a patient's plans and structure sets may be what upholds a sign-off, or withdraws it.
    signed_patients = select(submission.patient_id).where(submission.status.is_not(None))
    their_submissions = select(submission.series_id).where(
        submission.patient_id.in_(signed_patients.scalar_subquery())
    )
    is_needed = or_(row.id.in_(signed_cts), row.id.in_(their_submissions))
    return (
        select(row.id, row.received_at)
        .where(row.state.in_(TRANSITIONS[SeriesEvent.EXPIRED].sources), row.received_at < before)
        .where(~is_undelivered, ~is_needed)
        .order_by(row.received_at)
    )
