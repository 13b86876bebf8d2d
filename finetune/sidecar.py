"""`dicomnode-finetune serve`: fine-tunes a network on each sign-off that the node serves.

In idle time it also trains candidates from all the sign-offs, if the config says so.
"""

import shutil
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple, Unpack

import structlog

from dicomnode.admin.operator import open_queue
from dicomnode.config import Config, Role, read_config
from dicomnode.jobs import executor
from dicomnode.jobs.retry import RetryPolicy
from dicomnode.logs import start_logging
from dicomnode.periodic import PeriodicTask, repeat_in_background
from dicomnode.rules.sign_off import TuningState
from dicomnode.service import systemd
from dicomnode.store import audit, patient_models, process_lock, series, submissions
from dicomnode.store.queue import Job, JobQueue
from dicomnode.store.spool import Spool
from dicomnode.store.submissions import SubmissionChanges, SubmissionRow
from finetune.adapt.adapter import Adapter, work_folder
from finetune.learner import Learner
from inference.errors import Code, Refusal
from inference.model.manifest import read_manifest
from inference.model.patient_record import GENERAL_FOLDER, read_record
from inference.pipeline.model import Model

# With no step of training for this long, systemd's watchdog is left to restart the sidecar.
_HUNG_S = 3600
_REPORT_EVERY_PERCENT = 5
_LOOK_FOR_CANDIDATE_EVERY_S = 60

log = structlog.get_logger()


class _TuningOutcome(NamedTuple):
    """Whether the tuned network is used, and what the operator is told of it."""

    state: TuningState
    reason: str
    code: Code | None = None


def serve(config_path: Path) -> None:
    """Run until SIGTERM or SIGINT, which must have been blocked before any thread started."""
    config = read_config(config_path)
    start_logging()
    node, queue = config.node, open_queue(config)
    sidecar = Sidecar(config_path, config, queue)
    with process_lock.hold(node, process_lock.SIDECAR):
        jobs = executor.Executor(node, process_lock.SIDECAR, queue, {})
        jobs.launch({Job.ADAPT: sidecar.adapt})
        repeat_in_background(
            "learning", sidecar.learn, _LOOK_FOR_CANDIDATE_EVERY_S, threading.Event()
        )
        log.info("sidecar-ready")
        systemd.notify("READY=1")
        keep_alive = PeriodicTask("queue", jobs.keep_alive)
        while not signal.sigtimedwait({signal.SIGTERM, signal.SIGINT}, node.renew_every_s):
            keep_alive.run()
            if not sidecar.hangs():
                systemd.notify("WATCHDOG=1")
        systemd.notify("STOPPING=1")
        executor.exit_process(0)


class Sidecar:
    """Runs the adapt job. The node's own check has made each model, and serves it meanwhile."""

    def __init__(self, config_path: Path, config: Config, queue: JobQueue) -> None:
        self._config_path, self._queue = config_path, queue
        self._node, self._spool = config.node, Spool(config.node.data_dir)
        self._retry = RetryPolicy(queue, Job.ADAPT)
        self._progress_at: float | None = None
        self._percent_shown = 0
        # PyTorch's exporter and its seeds belong to the process, so one thread trains at a time.
        self._turn = threading.Lock()

    def hangs(self) -> bool:
        """Return whether a job is running that has made no progress for too long."""
        return self._progress_at is not None and time.monotonic() - self._progress_at > _HUNG_S

    def adapt(self, number: int, waited_after: int | None = None) -> None:
        """Run the adapt job, unless the sign-off is not live, or is tuned already."""
        with self._queue.database.connect() as connection:
            row = submissions.find(connection, number)
        if row and row.is_live:
            self._progress_at = time.monotonic()
            try:
                with self._turn:
                    self._retry.run(row, waited_after, lambda: self._attempt(row))
            finally:
                self._progress_at = None

    def learn(self) -> None:
        """Train a candidate if one is due. It gives way to the adapt job and to the worker."""
        with self._turn:
            try:
                Learner(self._config_path, self._queue, self._wait_until_idle).run()
            except Refusal as refusal:
                log.error("not-learning", code=refusal.code, reason=refusal.reason)

    def _wait_until_idle(self) -> None:
        self._turn.release()
        try:
            while self._progress_at is not None or self._worker_is_busy():
                time.sleep(0.2)
        finally:
            self._turn.acquire()

    def _attempt(self, row: SubmissionRow) -> None:
        self._retry.count_attempt(row.id)
        # Read afresh, so that the sidecar follows a node that has reloaded.
        config = read_config(self._config_path)
        if not row.needs_tuning(config.adaptation):
            self._record(row, tuning_attempts=0)
            return
        try:
            self._tune(config, row)
        except Exception:
            # A network from an earlier run still serves.
            self._record(row, tuning=row.tuning if row.tuning is TuningState.DONE else None)
            raise
        finally:
            with self._queue.transaction() as connection:
                if submissions.find(connection, row.id) is None:
                    # The patient was forgotten meanwhile.
                    patient_models.drop_unused(connection, self._spool, row.id)

    def _tune(self, config: Config, row: SubmissionRow) -> None:
        settings = config.adaptation
        started = time.monotonic()
        served = self._spool.patient_model(str(row.folder))
        name = f"{row.id}-{row.inputs_hash}-{settings.tuning_settings}"
        folder = work_folder(self._spool.patient_model(name)) / "model"
        base = _folder_of(config, read_record(served).general)
        adapter = Adapter(
            base,
            Model(base, config.node.device),
            settings.method,
            settings.steps,
            lambda done: self._step_done(row, 100 * done // settings.steps),
        )
        log.info("adapting", sign_off=row.id)
        self._percent_shown = 0
        self._record(row, tuning=TuningState.TRAINING, tuning_percent=0)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(served, folder, ignore=shutil.ignore_patterns(GENERAL_FOLDER))
        outcome = self._learn(adapter, row, folder)

        with self._queue.transaction() as connection:
            is_unchanged = patient_models.update_if_unchanged(
                connection,
                row,
                tuning=outcome.state,
                code=outcome.code,
                reason=outcome.reason,
                tuning_settings=settings.tuning_settings,
                tuning_attempts=0,
            )
            if not is_unchanged:
                shutil.rmtree(folder.parent, ignore_errors=True)
                return
            if outcome.state is TuningState.DONE:
                patient_models.install(connection, self._spool, row.id, folder, name)
            audit.record(
                connection,
                "fine-tuning",
                "sidecar",
                outcome.state,
                sign_off_id=row.id,
                series_id=row.ct_id,
            )
        with self._queue.transaction() as connection:
            patient_models.drop_unused(connection, self._spool, row.id)
        seconds = round(time.monotonic() - started)
        log.info("tuned", sign_off=row.id, used=outcome.state is TuningState.DONE, seconds=seconds)

    def _learn(self, adapter: Adapter, row: SubmissionRow, folder: Path) -> _TuningOutcome:
        """Fine-tune a network into `folder`, and test whether it is to be used."""
        earlier = None
        if row.parent_id:
            with self._queue.database.connect() as connection:
                parent = submissions.find(connection, row.parent_id)
            if parent and parent.folder:
                earlier = self._spool.patient_model(parent.folder)
        try:
            if not adapter.tune(folder, earlier):
                return _TuningOutcome(
                    TuningState.NOT_USED,
                    "The general model can learn none of the signed-off organs.",
                )
            self._record(row, tuning=TuningState.TESTING)
            before, after = adapter.test(folder)
        except Refusal as refusal:
            if refusal.code not in (Code.NO_BETTER, Code.NOT_HEAD_AND_NECK):
                raise
            return _TuningOutcome(
                TuningState.NOT_USED, f"{refusal.reason} The model serves as it was.", refusal.code
            )
        reason = f"Passed the gate: Dice {after:.2f} on altered scans, general model {before:.2f}"
        return _TuningOutcome(TuningState.DONE, reason)

    def _step_done(self, row: SubmissionRow, percent: int) -> None:
        if percent >= self._percent_shown + _REPORT_EVERY_PERCENT:
            self._percent_shown = percent
            self._record(row, tuning_percent=min(percent, 100))
        self._wait_for_worker()

    def _record(self, row: SubmissionRow, **changes: Unpack[SubmissionChanges]) -> None:
        with self._queue.transaction() as connection:
            patient_models.update_if_unchanged(connection, row, **changes)

    def _wait_for_worker(self) -> None:
        """Pause while a CT is contoured. Low priority frees the CPU, but only a pause the GPU."""
        while True:
            self._progress_at = time.monotonic()
            if not self._worker_is_busy():
                return
            time.sleep(0.2)

    def _worker_is_busy(self) -> bool:
        with self._queue.database.connect() as connection:
            contouring = series.being_contoured_by(connection, self._node.title(Role.WORKER))
        return bool(contouring) and process_lock.is_running(self._node)


def _folder_of(config: Config, digest: str) -> Path:
    """Find the general model that a patient's model is tied to."""
    for folder in config.model_folders:
        if read_manifest(folder).digest == digest:
            return folder
    reason = f"The config no longer names model {digest}. Reload the node if you have changed it."
    raise Refusal(Code.INVALID_CONFIG, reason)
