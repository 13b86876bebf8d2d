"""Patients: their sign-offs, their model, and their organs' volumes over time.

A URL names a patient by the number of any of their series.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Form, HTTPException, Request, Response

from dicomnode.admin import patients
from dicomnode.admin.serving import describe_state_today, serving_today
from dicomnode.dicom.patient import Patient, may_be_one_person
from dicomnode.store import listing, results, series, submissions
from dicomnode.store.database import Connection
from dicomnode.store.results import ResultRow
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from dicomnode.store.submissions import SubmissionRow
from dicomnode.web.access import LoggedIn
from dicomnode.web.pages.queue import Before
from dicomnode.web.pages.series import RequestedSeries
from dicomnode.web.site import MAX_ROW_ID, CurrentSite, redirect, render
from dicomnode.web.volume_charts import volume_charts
from dicomnode.web.wording import describe_authors
from inference.anatomy.findings import WHOLE_SCAN, Finding, Problem

router = APIRouter(prefix="/patients")

_OTHER_SKULL = Finding(WHOLE_SCAN, Problem.OTHER_SKULL)


@dataclass(frozen=True)
class _Person:
    """One of the people under an ID, with their series and sign-offs, the newest first.

    `is_unclear` is set if the series that names them states too little to tell them from the
    `others`, of whom there is a series each.
    """

    patient: Patient
    series: Sequence[SeriesRow]
    sign_offs: Sequence[SubmissionRow]
    others: Sequence[SeriesRow]
    is_unclear: bool


@router.get("")
def signed_off(request: Request, site: CurrentSite, before: Before = None) -> Response:
    """List the sign-offs, the latest first."""
    with site.database.connect() as connection:
        page = listing.sign_offs_page(connection, before)
        states = _states(connection, site, [listed.row for listed in page.rows])
    return render(request, "patients.html", page=page, before=before, states=states)


@router.get("/{number}")
def patient(
    request: Request, site: CurrentSite, session: LoggedIn, row: RequestedSeries
) -> Response:
    """Show one patient."""
    settings = site.config.adaptation
    with site.database.connect() as connection:
        person = _person_of(connection, row)
        drawn = _latest_results(connection, person.series)
        drawn_by = {number: describe_authors(connection, one) for number, one in drawn.items()}
        strangers = [one for one in person.series if _has_other_skull(one, drawn.get(one.id))]
        charts = []
        if not person.is_unclear:
            trusted = [one for one in person.series if one not in strangers]
            charts = volume_charts(connection, Spool(site.data_dir), trusted, person.sign_offs)
        serving = serving_today(connection, person.patient, settings.window_days)
        states = _states(connection, site, person.sign_offs)
    if not request.state.refreshing:
        site.record("patient viewed", session.actor, series_id=row.id)
    return render(
        request,
        "patient.html",
        row=row,
        person=person,
        serving=serving,
        states=states,
        drawn_by=drawn_by,
        strangers=strangers,
        charts=charts,
        tuning_of=partial(patients.describe_tuning, settings=settings),
        reason_of=patients.describe_reason,
    )


@router.post("/{number}/{action}")
def change_sign_off(
    site: CurrentSite,
    session: LoggedIn,
    row: RequestedSeries,
    action: Literal["withdraw", "restore"],
    sign_off: Annotated[int, Form(ge=0, le=MAX_ROW_ID)],
) -> Response:
    """Withdraw one of the patient's sign-offs, or restore it."""
    with site.database.connect() as connection:
        if sign_off not in [one.id for one in _person_of(connection, row).sign_offs]:
            raise HTTPException(409, f"Sign-off {sign_off} is not this patient's.")
    if action == "withdraw":
        patients.withdraw(site.config, sign_off, session.actor)
        session.notice = f"Sign-off {sign_off} is withdrawn."
    else:
        patients.restore(site.config, sign_off, session.actor)
        session.notice = f"Sign-off {sign_off} is restored."
    return redirect(f"/patients/{row.id}")


def _states(
    connection: Connection, site: CurrentSite, rows: Sequence[SubmissionRow]
) -> dict[int, str]:
    window_days = site.config.adaptation.window_days
    return {row.id: describe_state_today(connection, row, window_days) for row in rows}


def _latest_results(connection: Connection, rows: Sequence[SeriesRow]) -> dict[int, ResultRow]:
    """Return the latest contours of each series that has any."""
    latest = {}
    for row in rows:
        for result in results.of_series(connection, row.id):
            if result.authors:
                latest[row.id] = result
    return latest


def _has_other_skull(row: SeriesRow, result: ResultRow | None) -> bool:
    # The series' own findings go when further slices get it held.
    of_result = result.messages if result else None
    return _OTHER_SKULL in (*row.messages, *(of_result or ()))


def _person_of(connection: Connection, row: SeriesRow) -> _Person:
    if not row.patient_id:
        raise HTTPException(404, f"Series {row.id} names no patient.")
    own = []
    others: list[SeriesRow] = []
    for one in reversed(series.of_patient(connection, row.patient_id)):
        stated = _stated_by(one)
        if stated.agrees_with(_stated_by(row)):
            own.append(one)
        elif not any(stated.agrees_with(_stated_by(other)) for other in others):
            others.append(one)
    identities = [_stated_by(one) for one in (row, *own)]
    is_unclear = not may_be_one_person(set(identities))
    patient = identities[0]
    if not is_unclear:
        patient = min(identities, key=lambda one: (one.missing_values, not one.name))
    ct_ids = {None} | {one.id for one in own}
    signed = []
    for submission in reversed(submissions.of_patient(connection, row.patient_id)):
        record = submission.approval_record
        is_theirs = record and record.patient.agrees_with(patient) and submission.ct_id in ct_ids
        if submission.status and is_theirs:
            signed.append(submission)
    return _Person(patient, own, signed, others, is_unclear)


def _stated_by(row: SeriesRow) -> Patient:
    """Return what a series states of its patient, under the ID that it is filed by."""
    if row.patient is None:
        return Patient(row.patient_id, row.issuer, "", "", "")
    return replace(row.patient, id=row.patient_id)
