import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.fetch import patient_list
from dicomnode.fetch.patient_list import ListedPatient, read_patient_list
from inference.errors import Refusal

IDS = ["00123", "AB 4*", "12E45"]


def read(tmp_path, content, column=None):
    path = tmp_path / "list.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_patient_list(path, column)


@pytest.mark.parametrize(
    "content",
    [
        "00123\nAB 4*\n12E45",
        ",00123,,\n,AB 4*,,\n,,,\n,12E45,,\n",
        "\ufeffPatientID\r\n00123\r\n\r\n AB 4* \r\n12E45\r\n00123\r\n",
        "Head and neck, 2024\n\nNo;Name;PATIENT ID\n1;Doe, J;00123\n2;;AB 4*\n3;;12E45\n",
        "Patients\nID\tMRN\n1\t00123\n2\tAB 4*\nID\tMRN\n3\t12E45\n",
        "Patients\nID,Site\n00123,neck\nAB 4*,neck\n12E45,neck\n",
        'sep=,\npatient_id\n="00123"\n"=""AB 4*"""\n\'12E45\n',
        "Name,Patient-ID\rMüller,00123\rØ,AB 4*\r,12E45".encode("cp1252"),
    ],
)
def test_a_list_is_read_as_spreadsheets_save_it(tmp_path, content):
    assert read(tmp_path, content).patients == list(map(ListedPatient, IDS))


@given(
    st.lists(st.text('01Aa ,;*?"|-', max_size=9).map("0{}0".format), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_ids_come_back_as_they_were_written(tmp_path_factory, ids, separator):
    text = io.StringIO()
    rows = [("Name", "PatientID"), *(("Doe; J, Dr", one) for one in ids)]
    csv.writer(text, delimiter=separator).writerows(rows)
    patients = read(tmp_path_factory.getbasetemp(), text.getvalue()).patients
    assert [one.id for one in patients] == list(dict.fromkeys(ids))


@pytest.mark.parametrize(
    "cell", ["1950-02-01", "19500201", "1.2.1950", "02/01/50", "1-Feb-50", "1950-02-01 00:00:00"]
)
def test_a_birth_date_may_be_spelt_in_any_way(tmp_path, cell):
    (patient,) = read(tmp_path, f"MRN,Date of birth,Issuer\n7,{cell},H1").patients
    assert patient.issuer == "H1" and "19500201" in patient.birth_dates
    assert {day[2:] for day in patient.birth_dates} <= {"500201", "500102"}


def test_an_unusual_heading_can_be_named_and_a_row_without_an_id_is_told(tmp_path):
    listed = read(tmp_path, "Navn;CPR\nA;0101\nB;\n", column="cpr")
    assert (listed.patients, listed.lines_without_id) == ([ListedPatient("0101")], [3])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("PatientID\n1\n1.23457E+11\n", "line 3: the spreadsheet has rounded"),
        ("Navn;CPR\nA;0101\n", "line 1 has several columns"),
        ("ID,CPR\n1,0101\n2,0202\n", "seems to number the rows"),
        ("MRN,PatientID\n1,2\n", "'MRN' and 'PatientID' mean the same"),
        ("PatientID\nA\\B\n", "line 2.*no backslash"),
        ("PatientID,DOB\n1,18264\n", "line 2: '18264' is no birth date"),
        ("PatientID\nÜ1\n".encode("cp1252"), "line 2.*CSV UTF-8"),
        ("PatientID\n1\n".encode("utf-16"), "CSV UTF-8"),
        ("PatientID\n\n", "lists no patient"),
        ("1\n2\n3\n4\n", "over 3 patients"),
    ],
)
def test_a_list_that_could_mean_other_patients_is_refused(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(patient_list, "MAX_PATIENTS", 3)
    with pytest.raises(Refusal, match=cause):
        read(tmp_path, content)
