"""The worker process: warm models, and the jobs that use them."""

import gc
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from filelock import FileLock

from dicomnode.config import Config
from dicomnode.jobs import runner
from dicomnode.jobs.contouring import Contourer, Panels
from dicomnode.jobs.delivery import Deliverer
from dicomnode.jobs.queue import EVERY_PATIENT, Job, Queue
from dicomnode.jobs.reviewing import Reviewer
from dicomnode.logs import start_logging
from dicomnode.store import sign_offs
from dicomnode.store.database import open_database
from dicomnode.store.presence import WorkerInfo
from dicomnode.store.spool import Spool
from inference.engine import Engine
from inference.panel import Panel
from inference.refusal import Refusal

_GRACE_S = 3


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
                runner.wake()
        runner.leave(_GRACE_S)


def _load(config: Config) -> Panels:
    choices = {config.node.model, *(source.model for source in config.sources if source.model)}
    engines = {folder: Engine(folder, config.node.device) for folder in set().union(*choices)}
    panels = {
        choice: Panel([engines[folder] for folder in dict.fromkeys(choice)]) for choice in choices
    }
    config.check_organs({organ for panel in panels.values() for organ in panel.organs})
    return panels


def _launch(config: Config, panels: Panels) -> None:
    queue = Queue(open_database(config.node.data_dir), runner.wake)
    deliverer = Deliverer(config, queue)
    actions: dict[Job, Callable[..., None]] = {
        Job.CONTOUR: Contourer(config, queue, panels, deliverer).contour,
        Job.PUBLISH: deliverer.publish,
        Job.SEND: deliverer.send,
        Job.REVIEW: Reviewer(Spool(config.node.data_dir), queue).review,
    }
    runner.launch(queue.database, "worker", actions)
    # The general model may be another than the patients' models were made from.
    with queue.transaction() as connection:
        if sign_offs.recent_patients(connection, config.adaptation.window_days):
            queue.add(connection, Job.ADAPT, EVERY_PATIENT)
