"""Deleting all that the node holds of a patient."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from dicomnode.admin.operator import current_user, open_queue
from dicomnode.admin.patient_selector import PatientSelector, check_one_person
from dicomnode.config import Config
from dicomnode.dicom.ct.header import read_header
from dicomnode.dicom.patient import Patient
from dicomnode.qa.blinded_review.study import remove_patient_from_studies
from dicomnode.rules import lifecycle
from dicomnode.rules.lifecycle import SeriesEvent
from dicomnode.store import audit, database, deletion, series
from dicomnode.store.candidates import Candidates
from dicomnode.store.database import Connection
from dicomnode.store.spool import Spool
from inference.errors import Code, Refusal


class Forgotten(NamedTuple):
    """How many series were deleted, and how many others are left under the same ID."""

    deleted: int
    left: int


def forget(config: Config, patient: PatientSelector, *, everyone: bool = False) -> Forgotten:
    """Delete a patient's scans, results and models, and their part in studies and candidates.

    Refuse if `patient` fits several people, unless `everyone` is set.
    """
    queue = open_queue(config)
    spool = Spool(config.node.data_dir)
    with queue.database.connect() as connection:
        patients_in = _patients_by_series(connection, spool, patient.patient_id)
    numbers = []
    meant: set[Patient] = set()
    for number, named in patients_in.items():
        fitting = set(filter(patient.fits, named))
        if fitting:
            numbers.append(number)
            meant |= fitting
    if not everyone:
        check_one_person(meant, "--all to delete them all")

    with queue.transaction() as connection:
        for number in numbers:
            if not lifecycle.allows(series.state_of(connection, number), SeriesEvent.FORGOTTEN):
                raise Refusal(
                    Code.INVALID_INPUT, "The node is busy with that patient. Try again soon."
                )
        # A study knows a patient by the ID alone, and may be all that is left of them.
        studies = 0
        if numbers or not patients_in:
            studies = remove_patient_from_studies(config.node.data_dir, patient.patient_id)
        if not numbers and not studies:
            raise Refusal(Code.INVALID_INPUT, "The node holds nothing of that patient.")
        audit.record(connection, audit.PATIENT_FORGOTTEN, current_user())
        for number in numbers:
            deletion.erase_series(connection, spool, number, SeriesEvent.FORGOTTEN, current_user())
        deletion.drop_stray_results(connection, spool)
        Candidates(config.node.data_dir).void_unsupported(connection)
    database.truncate_log(queue.database)
    return Forgotten(len(numbers), len(patients_in) - len(numbers))


def _patients_by_series(
    connection: Connection, spool: Spool, patient_id: str
) -> dict[int, set[Patient]]:
    """Find each series with an instance under this ID, and whom its instances name.

    The files are read because the tables have the birth date and sex of only one instance.
    """
    if not patient_id:
        return {}
    patients_in: dict[int, set[Patient]] = defaultdict(set)
    for number, issuer in series.naming_patient(connection, patient_id):
        patients_in[number].add(Patient(patient_id, issuer, "", "", ""))
    for number, named in patients_in.items():
        for path in spool.instances(number):
            stated = read_header(path).patient
            if stated.id == patient_id:
                named.add(replace(stated, name=""))
    return patients_in
