"""Jobs are enqueued in the transaction that makes them necessary, so none is lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy import Connection, Engine

from dicomnode.store import ledger, sign_offs

APPLICATION = "dicomnode"
# DBOS runs only jobs of its own version. Keep this across releases, or upgrades orphan them.
JOBS_VERSION = "1"
# For ADAPT, in place of a sign-off.
EVERY_PATIENT = 0


class Job(StrEnum):
    """Each has a queue of its name. Arguments are row numbers, because DBOS stores them."""

    CONTOUR = "contour"
    PUBLISH = "publish"
    SEND = "send"
    REVIEW = "review"
    ADAPT = "adapt"


class Queue:
    def __init__(self, database: Engine, wake: Callable[[], None] = lambda: None) -> None:
        self.database = database
        self._wake = wake
        self._client = DBOSClient(
            system_database_engine=database,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
        )

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.database.begin() as connection:
            yield connection
            enqueued = connection.info.pop("enqueued", False)
        if enqueued:
            self._wake()

    def add(
        self, connection: Connection, job: Job, *numbers: int, delay_s: float = 0, lane: str = ""
    ) -> None:
        """Jobs of one `lane` run one at a time."""
        options = EnqueueOptions(workflow_name=job, queue_name=job, app_version=JOBS_VERSION)
        if delay_s > 0:
            options["delay_seconds"] = delay_s
        if lane:
            options["queue_partition_key"] = lane
        self._client.enqueue_in_transaction(connection, options, *numbers)
        connection.info["enqueued"] = True

    def contour(self, connection: Connection, series_id: int, delay_s: float = 0) -> None:
        """One job serves any number of associations that end before it starts."""
        if not ledger.lock(connection, series_id).job_pending:
            ledger.change(connection, series_id, job_pending=True)
            self.add(connection, Job.CONTOUR, series_id, delay_s=delay_s)

    def settle(self, connection: Connection, patient_id: str, actor: str) -> None:
        """After anything that may have changed a patient's sign-offs."""
        if changed := sign_offs.settle(connection, patient_id, actor):
            self.add(connection, Job.ADAPT, changed)
