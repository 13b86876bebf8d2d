"""The worker process: warm models, and the jobs that use them."""

import gc
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from dicomnode.config import Config, Role
from dicomnode.jobs import executor
from dicomnode.jobs.build_results import ResultBuilder
from dicomnode.jobs.check_sign_off import SignOffChecker
from dicomnode.jobs.contour import ContourJob
from dicomnode.jobs.deliver import DeliveryJobs
from dicomnode.jobs.loaded_models import LoadedModels
from dicomnode.jobs.prefetch import Prefetcher
from dicomnode.jobs.review_sign_off import SignOffReviewer
from dicomnode.jobs.select_model import Segmenter
from dicomnode.periodic import repeat_in_background
from dicomnode.qa.device_check import open_proven_model
from dicomnode.qa.monitoring.compare import compare
from dicomnode.store import process_lock, submissions
from dicomnode.store.database import open_database
from dicomnode.store.heartbeat import WorkerInfo
from dicomnode.store.queue import EVERY_PATIENT, Job, JobQueue
from dicomnode.store.spool import Spool
from inference.anatomy.names import read_name_map
from inference.errors import Refusal
from inference.onnx.gpu import has_nvidia_card

_GRACE_S = 3
_HEARTBEAT_S = 0.5


def run_worker(config: Config, supervisor: Connection) -> None:
    """Report a WorkerInfo or a Refusal, then work until the supervisor's end of the pipe closes."""
    # The worker of a node that was killed may still be on its way out.
    with FileLock(process_lock.lock_path(config.node, Role.WORKER)):
        try:
            read_name_map(config.adaptation.names)
            models = LoadedModels(config, open_proven_model)
        except Refusal as refusal:
            supervisor.send(refusal)
            return
        default = models.of(config.default_models)
        gpu_is_unused = bool(models.why_not_gpu) and has_nvidia_card()
        info = WorkerInfo(
            os.getpid(), default.device, models.why_not_gpu, default.name, gpu_is_unused
        )
        if any(route.seg_to for route in config.routes):
            # Or the first SEG would wait for highdicom to be imported.
            import_module("dicomnode.dicom.seg")
        prefetcher = Prefetcher()
        executor.retry_on_outage(lambda: open_database(config.node).connect().close())
        _launch(config, models, prefetcher, info)
        gc.freeze()
        with suppress(EOFError, OSError):
            supervisor.send(info)
            _follow_hints(supervisor, prefetcher)
        executor.exit_process(_GRACE_S)


def job_actions(
    config: Config, queue: JobQueue, models: LoadedModels, prefetcher: Prefetcher
) -> dict[Job, Callable[..., None]]:
    """Return the function that does each of the worker's jobs."""
    spool = Spool(config.node.data_dir, config.node.title(Role.WORKER))
    spool.prepare()
    delivery = DeliveryJobs(config, queue, spool)
    reviewer = SignOffReviewer(spool, queue)
    checker = SignOffChecker(config, queue, spool, models)
    builder = ResultBuilder(config, queue.database, Segmenter(spool, models, checker))
    contouring = ContourJob(config, queue, spool, prefetcher, builder, delivery, reviewer)
    return {
        Job.CONTOUR: contouring.contour,
        Job.RETRY: contouring.retry,
        Job.PUBLISH: delivery.publish,
        Job.SEND: delivery.send,
        Job.REVIEW: reviewer.review,
        Job.CHECK: checker.check,
        Job.COMPARE: partial(compare, config, queue),
    }


def _launch(config: Config, models: LoadedModels, prefetcher: Prefetcher, info: WorkerInfo) -> None:
    node = config.node
    queue = JobQueue(open_database(node), executor.wake)
    jobs = executor.Executor(node, Role.WORKER, queue, asdict(info))
    jobs.launch(job_actions(config, queue, models, prefetcher))
    repeat_in_background("queue", jobs.keep_alive, node.renew_every_s, threading.Event())
    # The models or settings may be others than the patients' models were made with.
    with queue.transaction() as connection:
        if submissions.recent_sign_offs(connection, config.adaptation.window_days):
            queue.add(connection, Job.CHECK, EVERY_PATIENT)


def _follow_hints(supervisor: Connection, prefetcher: Prefetcher) -> None:
    """Act on the supervisor's hints, and keep giving it a sign of life."""
    while True:
        supervisor.send("alive")
        until = time.monotonic() + _HEARTBEAT_S
        while time.monotonic() < until and supervisor.poll(max(until - time.monotonic(), 0)):
            hint = supervisor.recv()
            if isinstance(hint, Path):
                prefetcher.expect(hint)
            else:
                executor.wake(hint)
