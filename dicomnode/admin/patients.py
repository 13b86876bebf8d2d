"""An operator's work on sign-offs: giving, listing, exporting, withdrawing and restoring them."""

import shutil
from pathlib import Path
from typing import Any

from pydicom import uid

from dicomnode.admin.operator import current_user, open_queue
from dicomnode.admin.patient_selector import PatientSelector, check_one_person
from dicomnode.admin.serving import describe_state, describe_state_today
from dicomnode.config import Config
from dicomnode.config.sections import AdaptationSettings
from dicomnode.dicom.ct.header import read_header
from dicomnode.dicom.ct.suitability import CT_CLASSES
from dicomnode.dicom.folder import files_below, is_dicom
from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.intake.receiver import Receiver
from dicomnode.jobs.sign_off_changes import apply_sign_off_changes
from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.rules.sign_off import ApprovalRecord, SignOffStatus, TuningState
from dicomnode.store import audit, database, listing, sign_offs, submissions
from dicomnode.store.arrivals import Origin
from dicomnode.store.database import Connection
from dicomnode.store.queue import JobQueue
from dicomnode.store.spool import Spool
from dicomnode.store.submissions import SubmissionRow
from inference.errors import Code, Refusal


def sign_off(config: Config, path: Path) -> int:
    """Take a structure set as a sign-off, and return the number of files taken.

    `path` is the structure set, or a folder with it and its CT.
    """
    paths = [path] if path.is_file() else files_below(path)
    headers = [read_header(file) for file in paths if is_dicom(file)]
    sets = [header for header in headers if header.sop_class_uid == uid.RTStructureSetStorage]
    if len(sets) != 1:
        raise Refusal(Code.INVALID_INPUT, f"{path} holds {len(sets)} structure sets. Give one.")
    structure_set = read_structure_set(sets[0].path)
    if structure_set.approval == "REJECTED" or not structure_set.patient.id:
        raise Refusal(Code.INVALID_INPUT, f"{sets[0].path} is REJECTED, or has no patient ID.")
    taken = []
    for header in headers:
        is_in_frame = header.frame_of_reference_uid in structure_set.frame_of_reference_uids
        if header.sop_class_uid in CT_CLASSES and is_in_frame:
            taken.append(header.path)
    taken.append(sets[0].path)

    receiver = Receiver(config, open_queue(config))
    origin = Origin(current_user(), may_sign_off=True, for_sign_off=True)
    try:
        for file in taken:
            receiver.receive_file(origin, origin, file)
    finally:
        receiver.end(origin, ArrivalEnd.RELEASED)
    return len(taken)


def list_sign_offs(config: Config, patient_id: str | None) -> list[dict[str, Any]]:
    """Return the rows of `patients list`."""
    with database.open_existing(config.node).connect() as connection:
        listed = listing.all_sign_offs(connection, patient_id)
        window_days = config.adaptation.window_days
        today = [describe_state_today(connection, one.row, window_days) for one in listed]
    return [
        {
            "sign_off": one.row.id,
            "patient_id": one.row.patient_id,
            "ct_series": one.row.ct_id,
            "scan_date": (one.scanned or "")[:8],
            "basis": one.row.basis,
            "sender": one.row.sender,
            "state": describe_state(one.row),
            "today": state_today,
            "fine_tuning": describe_tuning(one.row, config.adaptation),
            "reason": describe_reason(one.row),
        }
        for one, state_today in zip(listed, today, strict=True)
    ]


def describe_tuning(row: SubmissionRow, settings: AdaptationSettings) -> str:
    """Say how far the fine-tuning of a live sign-off has come."""
    if not row.is_live:
        return ""
    if row.tuning is TuningState.TRAINING:
        return f"{row.tuning}, {row.tuning_percent}%"
    if row.tuning:
        return row.tuning
    if row.needs_tuning(settings):
        return "waiting for the sidecar"
    return ""


def describe_reason(row: SubmissionRow) -> str | None:
    """Say why a sign-off is held, or what came of its fine-tuning."""
    if row.code:
        return f"{row.code}: {row.reason}"
    return row.reason


def list_audit(config: Config) -> list[dict[str, Any]]:
    """Return the rows of `patients audit`."""
    with database.open_existing(config.node).connect() as connection:
        return [row.as_shown() for row in audit.of_patients(connection)]


def export(config: Config, output: Path) -> int:
    """Copy each CT's current sign-off, with that CT, for training. Return how many."""
    if output.exists() and any(output.iterdir()):
        raise Refusal(Code.INVALID_INPUT, f"{output} is in use. Choose an empty folder.")
    with open_queue(config).database.connect() as connection:
        rows = submissions.all_current(connection)
    spool = Spool(config.node.data_dir)
    count = 0
    for row in rows:
        if row.ct_id and not row.is_implausible:
            case = shutil.copytree(spool.folder(row.ct_id), output / f"sign-off-{row.id}")
            shutil.copy(spool.submission(row.series_id, row.file), case / "rtstruct.dcm")
            count += 1
    return count


def roll_back(config: Config, patient: PatientSelector, actor: str) -> int:
    """Withdraw the latest sign-off of a patient's latest scan, and return its number."""
    queue = open_queue(config)
    with queue.transaction() as connection:
        in_force = []
        for decision, _ in sign_offs.decisions(connection, patient.patient_id):
            if decision.status is not SignOffStatus.WITHDRAWN and patient.fits(
                decision.record.patient
            ):
                in_force.append(decision.record)
        if not in_force:
            raise Refusal(Code.INVALID_INPUT, "That patient has no sign-off in force.")
        check_one_person({record.patient for record in in_force})
        _set_rolled_back(queue, connection, in_force[-1], actor, rolled_back=True)
    return in_force[-1].id


def withdraw(config: Config, number: int, actor: str) -> None:
    """Withdraw any sign-off that is in force."""
    queue = open_queue(config)
    with queue.transaction() as connection:
        row, record = _find_sign_off(connection, number)
        if row.status is SignOffStatus.WITHDRAWN:
            raise Refusal(Code.INVALID_INPUT, f"Sign-off {number} is withdrawn already.")
        _set_rolled_back(queue, connection, record, actor, rolled_back=True)


def restore(config: Config, number: int, actor: str) -> None:
    """Put a sign-off that an operator has withdrawn back in its place among the patient's."""
    queue = open_queue(config)
    with queue.transaction() as connection:
        row, record = _find_sign_off(connection, number)
        if row.status is not SignOffStatus.WITHDRAWN:
            raise Refusal(Code.INVALID_INPUT, f"Sign-off {number} is not withdrawn.")
        _set_rolled_back(queue, connection, record, actor, rolled_back=False)
        row, _ = _find_sign_off(connection, number)
        if row.status is SignOffStatus.WITHDRAWN:
            reason = (
                f"The planning system has rejected sign-off {number}, or no longer approves its "
                "plan. Approve it there, and send it again."
            )
            raise Refusal(Code.INVALID_INPUT, reason)


def _find_sign_off(connection: Connection, number: int) -> tuple[SubmissionRow, ApprovalRecord]:
    row = submissions.find(connection, number)
    if row is None or row.status is None or row.approval_record is None:
        reason = f"There is no sign-off {number}. See `dicomnode patients list`."
        raise Refusal(Code.INVALID_INPUT, reason)
    return row, row.approval_record


def _set_rolled_back(
    queue: JobQueue,
    connection: Connection,
    record: ApprovalRecord,
    actor: str,
    *,
    rolled_back: bool,
) -> None:
    """Mark every copy of a structure set, as it may have come by more than one way."""
    for row in submissions.of_patient(connection, record.patient.id):
        copy = row.approval_record
        is_copy = copy and (copy.uid, copy.dated) == (record.uid, record.dated)
        if copy and is_copy and row.status and copy.patient.agrees_with(record.patient):
            submissions.update(connection, row.id, rolled_back=rolled_back)
    apply_sign_off_changes(queue, connection, record.patient.id, actor)
