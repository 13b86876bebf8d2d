"""Which model would contour a scan that is made today, by the rule that the contour job uses."""

from dataclasses import dataclass
from datetime import date, timedelta

from dicomnode.dicom.patient import Patient
from dicomnode.rules.sign_off import CtScan, SignOffStatus
from dicomnode.store import series, sign_offs
from dicomnode.store.database import Connection
from dicomnode.store.sign_offs import ModelChoice
from dicomnode.store.submissions import SubmissionRow

LIVE = "live"
HELD = "held"
BEING_CHECKED = "being checked"


@dataclass(frozen=True)
class Serving:
    """What serves a patient today. `state` is that of the chosen sign-off, if there is one."""

    state: str | None
    text: str


def describe_state(row: SubmissionRow) -> str:
    """Say whether a sign-off has a model, whatever the date."""
    if row.status is not SignOffStatus.CURRENT:
        return str(row.status)
    if row.is_live:
        return LIVE
    if row.inputs_hash:
        return HELD
    return BEING_CHECKED


def describe_state_today(connection: Connection, row: SubmissionRow, window_days: int) -> str:
    """Do as `describe_state`, but call a sign-off live only if it would serve a scan of today."""
    scan = series.get(connection, row.ct_id).scan if row.is_live and row.ct_id else None
    if scan is None:
        return describe_state(row)
    if _is_past(scan, window_days):
        return f"past its {window_days} days"
    chosen = _choose_today(connection, scan.patient, window_days).sign_off
    if chosen == row.id:
        return LIVE
    if chosen:
        return f"followed by sign-off {chosen}"
    return "not serving"


def serving_today(connection: Connection, patient: Patient, window_days: int) -> Serving:
    """Say which model a scan of today would get, and why."""
    choice = _choose_today(connection, patient, window_days)
    own = {}
    for one in sign_offs.current(connection, patient.id):
        if one.scan.patient.agrees_with(patient):
            own[one.row.id] = one
    if choice.sign_off not in own:
        why = _why_general(choice, list(own.values()), window_days)
        return Serving(None, f"A scan made today gets the general model: {why}.")
    chosen = own[choice.sign_off]
    state = describe_state(chosen.row)
    if state == HELD:
        text = (
            f"A scan made today gets the general model: sign-off {chosen.row.id} is held, and no "
            "earlier one stands in. Send a corrected one, or withdraw it."
        )
    elif state == BEING_CHECKED:
        text = f"Sign-off {chosen.row.id} is being checked. A scan that comes now waits for that."
    else:
        text = (
            f"A scan made today gets the patient's own model, from sign-off {chosen.row.id}, if "
            f"the skull matches. It serves scans dated up to {_last_day(chosen.scan, window_days)}."
        )
    return Serving(state, text)


def _why_general(choice: ModelChoice, own: list[sign_offs.SignOff], window_days: int) -> str:
    if own and _is_past(own[-1].scan, window_days):
        return (
            f"sign-off {own[-1].row.id} is past its {window_days} days, and serves only scans "
            f"dated up to {_last_day(own[-1].scan, window_days)}"
        )
    if own or choice.why_not.endswith(SignOffStatus.NO_CT):
        return choice.why_not
    return "the patient has no sign-off in force"


def _choose_today(connection: Connection, patient: Patient, window_days: int) -> ModelChoice:
    scan = CtScan(0, "", "", patient, f"{date.today():%Y%m%d}")
    return sign_offs.choose_model(connection, scan, window_days)


def _is_past(scan: CtScan, window_days: int) -> bool:
    return scan.day is not None and (date.today() - scan.day).days > window_days


def _last_day(scan: CtScan, window_days: int) -> date | None:
    return scan.day and scan.day + timedelta(window_days)
