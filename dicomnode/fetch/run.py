"""One run of `fetch`, from the first query to the report."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import date

from dicomnode.admin.operator import current_user
from dicomnode.config import Config, Peer
from dicomnode.config.types import did_you_mean
from dicomnode.fetch.archive import Archive
from dicomnode.fetch.outcome import PatientOutcome, Status
from dicomnode.fetch.output import OutputFolder
from dicomnode.fetch.patient import fetch_patient
from dicomnode.fetch.patient_list import ListedPatient
from dicomnode.fetch.request import FetchRequest
from dicomnode.store import audit, database, process_lock
from inference.errors import Code, Refusal

# One patient's files are checked and synced while the next patient's arrive.
_PATIENTS_AT_ONCE = 2


def run_fetch(
    config: Config,
    request: FetchRequest,
    patients: Sequence[ListedPatient] | None,
    on_outcome: Callable[[PatientOutcome, int], None],
) -> list[PatientOutcome]:
    """Fetch the listed patients, or without a list all in the range of dates.

    `on_outcome` is given each patient's outcome and the number of patients. The report is written
    even if the run is cut short.
    """
    archive = Archive(config, _find_peer(config, request.peer), request)
    output = OutputFolder(config, request.output)
    outcomes: list[PatientOutcome] = []
    os.umask(0o077)
    with archive.connected(), output.open():
        if patients is None:
            first, last = request.since or date.today(), request.until or date.today()
            patients = list(map(ListedPatient, archive.patient_ids_between(first, last)))
        _audit(config, f"{len(patients)} patients from {request.peer}")
        try:
            with closing(_fetch_in_order(patients, request, archive, output)) as fetched:
                for outcome in fetched:
                    outcomes.append(outcome)
                    on_outcome(outcome, len(patients))
        finally:
            unreached = [
                PatientOutcome(patient.id, Status.FAILED, "The run ended before this patient.")
                for patient in patients[len(outcomes) :]
            ]
            output.write_report([*outcomes, *unreached])
    return outcomes


def _fetch_in_order(
    patients: Sequence[ListedPatient], request: FetchRequest, archive: Archive, output: OutputFolder
) -> Generator[PatientOutcome, None, None]:
    under_way: deque[tuple[str, Future[PatientOutcome]]] = deque()
    with ThreadPoolExecutor(_PATIENTS_AT_ONCE) as threads:
        try:
            for patient in patients:
                # Two rows with one ID may lead to the same folder.
                while len(under_way) == _PATIENTS_AT_ONCE or patient.id in dict(under_way):
                    yield under_way.popleft()[1].result()
                future = threads.submit(fetch_patient, patient, request, archive, output)
                under_way.append((patient.id, future))
            while under_way:
                yield under_way.popleft()[1].result()
        except BaseException:
            archive.stop()
            raise


def _find_peer(config: Config, title: str) -> Peer:
    peer = config.peer(title)
    if peer is None or peer.port is None:
        hint = did_you_mean(title, [peer.name for peer in config.peers if peer.port]) or "."
        raise Refusal(Code.INVALID_CONFIG, f"{title} is no peer with a port in the config{hint}")
    return peer


def _audit(config: Config, detail: str) -> None:
    """Record the run in the node's audit trail, if it has one that this user may write."""
    with suppress(Refusal, PermissionError):
        process_lock.check_user(config.node)
        with database.write_transaction(database.open_existing(config.node)) as connection:
            audit.record(connection, "fetch begun", current_user(), detail)
