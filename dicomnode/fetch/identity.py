"""Deciding which of the records under one patient ID are the listed patient's."""

import re
from collections.abc import Collection
from itertools import combinations

from dicomnode.dicom.patient import Patient
from dicomnode.fetch.outcome import NotFetched, Status
from dicomnode.fetch.patient_list import ListedPatient


def contradicts(listed: ListedPatient, patient: Patient) -> bool:
    """Return whether a record has another ID, issuer or birth date. A missing value is no other."""
    if patient.id != listed.id:
        return True
    if listed.issuer and patient.issuer and patient.issuer != listed.issuer:
        return True
    birth_date = re.sub(r"\D", "", patient.birth_date)
    return bool(listed.birth_dates and birth_date and birth_date not in listed.birth_dates)


def own_identities(listed: ListedPatient, identities: Collection[Patient]) -> set[Patient]:
    """Return the identities that are the listed patient's, or raise if that cannot be told.

    One that may as well be another person's with the same ID is left out.
    """
    others = {patient for patient in identities if contradicts(listed, patient)}
    own = set()
    for patient in set(identities) - others:
        if not any(patient.agrees_with(other) for other in others):
            own.add(patient)
    if not own:
        raise NotFetched(
            Status.NOT_FOUND,
            "The archive has this ID, but not with the list's issuer and birth date.",
        )
    for first, second in combinations(own, 2):
        difference = _difference(first, second)
        if difference:
            raise NotFetched(
                Status.AMBIGUOUS,
                f"The archive has this ID with more than one {difference}. "
                "Say whom you mean in a column `Issuer` or `Birth date`.",
            )
    return own


def _difference(first: Patient, second: Patient) -> str:
    """Name what shows that two records are of two people, or return ""."""
    if not first.agrees_with(second):
        return "issuer, birth date or sex"
    has_same_birth_date = first.birth_date and first.birth_date == second.birth_date
    if not has_same_birth_date and not first.may_share_series_with(second):
        return "name"
    return ""
