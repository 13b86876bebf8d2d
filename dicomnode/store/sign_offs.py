"""A patient's sign-offs: the rules of `rules.sign_off`, applied to the stored rows."""

from dataclasses import dataclass, replace

from sqlalchemy import Connection

from dicomnode.rules.sign_off import (
    CtScan,
    SignOffDecision,
    SignOffStatus,
    choose_prior_scan,
    decide_sign_offs,
)
from dicomnode.store import audit, series, submissions
from dicomnode.store.submissions import SubmissionChanges, SubmissionRow


@dataclass(frozen=True)
class SignOff:
    """A sign-off that has its CT."""

    row: SubmissionRow
    scan: CtScan


@dataclass(frozen=True)
class ModelChoice:
    """The sign-off that is to serve a scan. Without one, `why_not` is for a planner who may ask."""

    sign_off: int | None = None
    why_not: str = ""


def decisions(
    connection: Connection, patient_id: str
) -> list[tuple[SignOffDecision, SubmissionRow]]:
    """Decide which of a patient's submissions are sign-offs, and return them oldest first."""
    rows = {}
    records = []
    for row in submissions.of_patient(connection, patient_id):
        if row.approval_record:
            rows[row.id] = row
            records.append(replace(row.approval_record, rolled_back=row.rolled_back))
    if not records:
        return []
    scans = [row.scan for row in series.of_patient(connection, patient_id) if row.scan]
    return [(decision, rows[decision.record.id]) for decision in decide_sign_offs(records, scans)]


def in_force(connection: Connection, patient_id: str) -> list[SignOff]:
    """Return the sign-offs that have their CT and are not withdrawn, oldest first."""
    found = []
    for decision, row in decisions(connection, patient_id):
        if decision.scan and decision.status is not SignOffStatus.WITHDRAWN:
            found.append(SignOff(row, decision.scan))
    return found


def current(connection: Connection, patient_id: str) -> list[SignOff]:
    """Return each signed-off CT's latest sign-off, oldest first. Only these ever serve."""
    every = in_force(connection, patient_id)
    return [sign_off for sign_off in every if sign_off.row.status is SignOffStatus.CURRENT]


def choose_model(connection: Connection, scan: CtScan, window_days: int) -> ModelChoice:
    """Choose the latest current sign-off that fits. No older one stands in if that is held."""
    numbers = {one.scan: one.row.id for one in current(connection, scan.patient.id)}
    prior, why_not = choose_prior_scan(scan, list(numbers), window_days)
    if prior:
        return ModelChoice(numbers[prior])
    for decision, row in decisions(connection, scan.patient.id):
        is_waiting = decision.status is SignOffStatus.NO_CT
        if is_waiting and decision.record.patient.agrees_with(scan.patient):
            return ModelChoice(None, f"sign-off {row.id} is {SignOffStatus.NO_CT}")
    return ModelChoice(None, why_not)


def history_of(connection: Connection, number: int, window_days: int) -> list[SignOff]:
    """Return a current sign-off, preceded by those that it follows. Empty if it is not current.

    It follows the replaced ones of its CT, those of the CT that would have served its own, and
    so on back.
    """
    row = submissions.find(connection, number)
    if row is None or row.patient_id is None or row.status is not SignOffStatus.CURRENT:
        return []
    every = in_force(connection, row.patient_id)
    scan_of = {sign_off.row.id: sign_off.scan for sign_off in every}
    scans = list(dict.fromkeys(scan_of.values()))
    followed = []
    scan = scan_of.get(number)
    while scan:
        followed.append(scan)
        scan, _ = choose_prior_scan(scan, scans[: scans.index(scan)], window_days)
    return [sign_off for sign_off in every if sign_off.scan in followed]


def update_statuses(connection: Connection, patient_id: str, actor: str) -> list[int]:
    """Bring the status of a patient's submissions up to date, and return those that changed."""
    decided = {row.id: decision for decision, row in decisions(connection, patient_id)}
    changed = []
    for row in submissions.of_patient(connection, patient_id):
        changes = _changes_for(row, decided.get(row.id))
        if changes["status"] == row.status:
            continue
        submissions.update(connection, row.id, **changes)
        audit.record(
            connection,
            changes["status"] or "no sign-off",
            actor,
            changes.get("basis", ""),
            sign_off_id=row.id,
            series_id=changes.get("ct_id", row.ct_id),
        )
        changed.append(row.id)
    return changed


def _changes_for(row: SubmissionRow, decision: SignOffDecision | None) -> SubmissionChanges:
    if decision is None:
        if row.status in (None, SignOffStatus.NO_CT):
            return {"status": None}
        # It was in force, and the plan that it rested on is no longer approved.
        return {"status": SignOffStatus.WITHDRAWN}
    changes = SubmissionChanges(status=decision.status, basis=decision.basis)
    if decision.scan:
        changes["ct_id"] = decision.scan.series_id
    return changes
