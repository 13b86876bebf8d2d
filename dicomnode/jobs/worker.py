"""The worker process: a warm model, and DBOS running the jobs."""

import gc
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import structlog
from dbos import DBOS, DBOSPortableJSONSerializer, error
from filelock import FileLock

from dicomnode.config import Config
from dicomnode.jobs.contouring import Contourer, Panels
from dicomnode.jobs.delivery import Deliverer
from dicomnode.jobs.queue import APPLICATION, JOBS_VERSION, Job, Queue
from dicomnode.logs import start_logging
from dicomnode.store.database import open_database
from dicomnode.store.presence import WorkerInfo
from inference.engine import Engine
from inference.panel import Panel
from inference.refusal import Refusal

_POLL_S = 0.5
_GRACE_S = 3
# The supervisor counts crashes, because DBOS would count restarts of the node as well.
_RECOVERIES = 1_000_000

log = structlog.get_logger()


def work(config: Config, supervisor: Connection) -> None:
    """Report a WorkerInfo or a Refusal, then work until the supervisor's end of the pipe closes."""
    start_logging()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The worker of a node that was killed may still be on its way out.
    with FileLock(config.node.data_dir / "worker.lock"):
        try:
            panels = _load(config)
        except Refusal as refusal:
            supervisor.send(refusal)
            return
        _launch(config, panels)
        gc.freeze()
        with suppress(EOFError, OSError):
            usual = panels[config.node.model]
            supervisor.send(WorkerInfo(os.getpid(), usual.device, usual.why_not_gpu, usual.name))
            while True:
                supervisor.recv_bytes()
                _wake()
        DBOS.destroy(workflow_completion_timeout_sec=_GRACE_S)
        # A job that is still running resumes at the next start.
        os._exit(0)


def _load(config: Config) -> Panels:
    choices = {config.node.model, *(peer.model for peer in config.peers if peer.model)}
    engines = {folder: Engine(folder, config.node.device) for folder in set().union(*choices)}
    panels = {
        choice: Panel([engines[folder] for folder in dict.fromkeys(choice)]) for choice in choices
    }
    config.check_organs({organ for panel in panels.values() for organ in panel.drawn_by})
    return panels


def _launch(config: Config, panels: Panels) -> None:
    database = open_database(config.node.data_dir)
    DBOS(
        config={
            "name": APPLICATION,
            "system_database_url": database.url.render_as_string(),
            "system_database_engine": database,
            "application_version": JOBS_VERSION,
            "executor_id": "worker",
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "ERROR",
        }
    )
    queue = Queue(database, _wake)
    deliverer = Deliverer(config, queue)
    _register(Job.CONTOUR, Contourer(config, queue, panels, deliverer).contour)
    _register(Job.PUBLISH, deliverer.publish)
    _register(Job.SEND, deliverer.send)
    DBOS.launch()
    for job, at_once, per_lane in (Job.CONTOUR, 1, None), (Job.PUBLISH, 4, None), (Job.SEND, 16, 1):
        DBOS.register_queue(
            job,
            worker_concurrency=at_once,
            partition_concurrency=per_lane,
            polling_interval_sec=_POLL_S,
            on_conflict="always_update",
        )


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


def _wake() -> None:
    # Jobs resumed from the last run may enqueue before the launch has finished.
    with suppress(error.DBOSException):
        for job in Job:
            DBOS.wake_queue(job)
