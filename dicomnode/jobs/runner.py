"""DBOS, as the worker and the sidecar both run it."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

import structlog
from dbos import DBOS, DBOSPortableJSONSerializer, error
from sqlalchemy import Engine

from dicomnode.jobs.queue import APPLICATION, JOBS_VERSION, Job

_POLL_S = 0.5
# How many of each run at once. Sends are limited to one for each destination as well.
_AT_ONCE = {Job.CONTOUR: 1, Job.PUBLISH: 4, Job.SEND: 16, Job.REVIEW: 1, Job.ADAPT: 1}
# Crashes are counted for each scan, because DBOS would count restarts of the node as well.
_RECOVERIES = 1_000_000

log = structlog.get_logger()


def launch(database: Engine, executor: str, actions: Mapping[Job, Callable[..., None]]) -> None:
    """Run these jobs in the background, starting with those that `executor` left unfinished."""
    DBOS(
        config={
            "name": APPLICATION,
            "system_database_url": database.url.render_as_string(),
            "system_database_engine": database,
            "application_version": JOBS_VERSION,
            "executor_id": executor,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "ERROR",
        }
    )
    for job, action in actions.items():
        _register(job, action)
    DBOS.listen_queues(list(actions))
    DBOS.launch()
    for job in actions:
        DBOS.register_queue(
            job,
            worker_concurrency=_AT_ONCE[job],
            partition_concurrency=1 if job is Job.SEND else None,
            polling_interval_sec=_POLL_S,
            on_conflict="always_update",
        )


def wake() -> None:
    for job in Job:
        # Another process may serve this queue, or the launch may not have finished.
        with suppress(error.DBOSException):
            DBOS.wake_queue(job)


def leave(grace_s: int) -> None:
    """End the process. A job that is still running resumes at the next start."""
    DBOS.destroy(workflow_completion_timeout_sec=grace_s)
    os._exit(0)


def _register(job: Job, action: Callable[..., None]) -> None:
    @DBOS.step(name=f"{job}-step")
    def step(*numbers: int) -> None:
        try:
            action(*numbers)
        except Exception:
            # DBOS would record the error and drop the job. After a restart it runs again, and
            # the GPU and the database connections start afresh.
            log.exception("job-crashed", job=job, arguments=numbers)
            os._exit(1)

    @DBOS.workflow(name=job, max_recovery_attempts=_RECOVERIES)
    def workflow(*numbers: int) -> None:
        step(*numbers)
