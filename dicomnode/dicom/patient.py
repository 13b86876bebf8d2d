"""Whose object this is."""

from dataclasses import dataclass
from typing import Self

from pydicom import Dataset

from dicomnode.dicom.files import text


@dataclass(frozen=True)
class Patient:
    id: str
    issuer: str
    name: str
    birth_date: str
    sex: str

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        keywords = "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex"
        # Trailing carets in a name mean nothing (PS3.5 6.2.1), and archives drop them.
        return cls(*(text(dataset, keyword).rstrip("^") for keyword in keywords))

    def agrees_with(self, other: "Patient") -> bool:
        """A missing issuer, birth date or sex is no conflict. Names are too often respelt."""
        stated = [(self.issuer, other.issuer), (self.birth_date, other.birth_date)]
        stated.append((self.sex.upper(), other.sex.upper()))
        return self.id == other.id and all(
            ours == theirs for ours, theirs in stated if ours and theirs
        )
