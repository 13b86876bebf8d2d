"""A patient's identity, and whether two identities may be one person's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

# In the order of the fields of `Patient`.
PATIENT_KEYWORDS = "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex"


@dataclass(frozen=True)
class Patient:
    """What a DICOM object says of its patient. A value that it does not state is empty."""

    id: str
    issuer: str
    name: str
    birth_date: str
    sex: str

    def agrees_with(self, other: "Patient") -> bool:
        """Return whether both may be one person.

        A missing issuer, birth date or sex is no conflict. Names are too often respelt to count.
        """
        if self.id != other.id:
            return False
        pairs = [
            (self.issuer, other.issuer),
            (self.birth_date, other.birth_date),
            (self.sex.upper(), other.sex.upper()),
        ]
        return not any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def may_share_series_with(self, other: "Patient") -> bool:
        """Return whether slices of both may be one scan, as after a TPS has exported it again.

        It may respell the name or add the issuer. Names with no word in common are two people's.
        """
        ours = set(re.findall(r"\w+", self.name.casefold()))
        theirs = set(re.findall(r"\w+", other.name.casefold()))
        if ours and theirs and ours.isdisjoint(theirs):
            return False
        return self.agrees_with(other)

    @property
    def missing_values(self) -> int:
        """How many of issuer, birth date and sex are not stated."""
        return [self.issuer, self.birth_date, self.sex].count("")


def may_be_one_person(patients: Iterable[Patient]) -> bool:
    """Return whether no two of the identities conflict."""
    return all(first.agrees_with(second) for first, second in combinations(patients, 2))
