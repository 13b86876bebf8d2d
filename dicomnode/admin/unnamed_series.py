"""Naming the patients of the series that version 0.1.0 stopped, of whom it kept only the ID."""

from dicomnode.dicom.identity import IdentityReader
from dicomnode.rules.lifecycle import STOPPED, SeriesState
from dicomnode.store import series
from dicomnode.store.queue import JobQueue
from dicomnode.store.spool import Spool

_STATES = STOPPED | {SeriesState.REFUSED, SeriesState.CANCELLED}


def name_patients(queue: JobQueue, spool: Spool) -> None:
    """Read the name, birth date and sex from one file of each such series."""
    with queue.database.connect() as connection:
        rows = series.without_patient(connection, _STATES)
    for row in rows:
        # Under the write lock, so that a patient who is being forgotten is not named again.
        with queue.transaction() as connection:
            paths = spool.instances(row.id)
            if paths and series.get(connection, row.id).patient is None:
                series.set_patient(connection, row, IdentityReader().read(paths[0]).patient)
