import random

from pydicom import Dataset, dcmwrite, uid

from dicomnode.dicom.identity import IdentityReader, SeriesIdentity
from tests.rig.cts import noise, slices_of

SYNTAXES = uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian


def test_no_file_is_taken_for_one_of_the_series_or_patient_before_it(tmp_path):
    reader, rng, one = IdentityReader(), random.Random(0), slices_of(noise())[0]
    one.ReferencedSeriesSequence = [Dataset()]
    one["ReferencedSeriesSequence"].is_undefined_length = True
    choices = {
        "SeriesInstanceUID": ["1.2.3", "1.2.34"],
        "PatientID": ["A", "Zoë"],
        "IssuerOfPatientID": ["", "B"],
        "PatientName": ["Smith^Jo", ""],
        "PatientBirthDate": ["", "19500131"],
        "SpecificCharacterSet": ["ISO_IR 100", "ISO_IR 192"],
        "PatientComments": ["", "x" * 40_000],
    }
    one.update({keyword: values[0] for keyword, values in choices.items()})
    for _ in range(300):
        keyword = rng.choice(list(choices))
        setattr(one, keyword, rng.choice(choices[keyword]))
        one.ReferencedSeriesSequence[0].SeriesInstanceUID = rng.choice(choices["SeriesInstanceUID"])
        if rng.random() < 0.1:
            one.file_meta.TransferSyntaxUID = rng.choice(SYNTAXES)
        dcmwrite(tmp_path / "ct", one, enforce_file_format=True)
        expected = (
            one.SeriesInstanceUID,
            "CT",
            "Not a patient",
            one.PatientID,
            one.IssuerOfPatientID,
            one.PatientBirthDate,
            one.PatientSex,
            str(one.PatientName),
        )
        assert reader.read(tmp_path / "ct") == SeriesIdentity(*expected)
