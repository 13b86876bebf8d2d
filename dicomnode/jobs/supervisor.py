"""Keeps a worker process alive, and sets aside a scan that keeps bringing it down."""

import multiprocessing
import os
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import structlog
from sqlalchemy import Engine, func, select

from dicomnode.config import Config
from dicomnode.store import ledger
from dicomnode.store.presence import WorkerInfo
from dicomnode.store.tables import State, series
from inference.refusal import Code, Refusal

MOST_CRASHES = 3
_RETRY_START_S = 5.0
_STOP_S = 8.0

log = structlog.get_logger()


def _work(config: Config, supervisor: Connection) -> None:
    # Imported in the child alone: the listener has no use for ONNX Runtime's memory.
    from dicomnode.jobs.worker import work

    work(config, supervisor)


class Supervisor:
    def __init__(self, config: Config, database: Engine) -> None:
        self._config, self._database = config, database
        self._pipe_lock = threading.Lock()
        self._has_worked = False
        self.worker: WorkerInfo | None = None
        self._spawn()

    def tend(self) -> None:
        """Call often. Raises a Refusal if the very first worker cannot start."""
        alive = self._process.is_alive()
        if not self.worker and self._pipe.poll():
            with suppress(EOFError):
                self._greet(self._pipe.recv())
        if not alive:
            self._replace()
        elif self._hangs():
            log.error("worker-hung", limit_s=self._config.node.job_timeout_s)
            self._process.kill()
            self._process.join()

    def wake(self) -> None:
        """Only saves the wait for the worker's next poll, so it may fail."""
        with self._pipe_lock, suppress(OSError):
            if self.worker:
                self._pipe.send_bytes(b"")

    def stop(self) -> None:
        with self._pipe_lock:
            self._pipe.close()
        self._process.join(_STOP_S if self.worker else 0)
        self._process.kill()
        self._process.join()

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._spawned_at = time.time()
        self._pipe, theirs = context.Pipe()
        os.set_blocking(self._pipe.fileno(), False)
        self._process = context.Process(target=_work, args=(self._config, theirs), name="worker")
        self._process.start()
        theirs.close()

    def _greet(self, report: WorkerInfo | Refusal) -> None:
        if isinstance(report, WorkerInfo):
            self.worker, self._has_worked = report, True
            log.info("worker-ready", **vars(report))
        elif self._has_worked:
            log.error("worker-cannot-start", code=report.code, reason=report.reason)
        else:
            raise report

    def _replace(self) -> None:
        if not self._has_worked:
            reason = f"The worker ended with status {self._process.exitcode}. See the log above."
            raise Refusal(Code.WORKER_FAILED, reason)
        if self.worker:
            log.error("worker-died", status=self._process.exitcode)
            self.worker = None
        elif time.time() - self._spawned_at < _RETRY_START_S:
            return
        self._count_crash()
        with self._pipe_lock:
            self._pipe.close()
            self._process.close()
            self._spawn()

    def _hangs(self) -> bool:
        deadline = time.time() - self._config.node.job_timeout_s
        if not self.worker or self._spawned_at > deadline:
            return False
        oldest = select(func.min(series.c.started_at)).where(series.c.state == State.CONTOURING)
        with self._database.connect() as connection:
            return (connection.scalar(oldest) or time.time()) < deadline

    def _count_crash(self) -> None:
        """DBOS resumes the job by itself, and the job finds the series queued or failed."""
        running = series.update().where(series.c.state == State.CONTOURING)
        counted = running.values(crashes=series.c.crashes + 1, state=State.QUEUED)
        with self._database.begin() as connection:
            for row in connection.execute(counted.returning(series)).all():
                if row.crashes >= MOST_CRASHES:
                    log.error("failed", series=row.id, code=Code.WORKER_FAILED)
                    reason = (
                        f"The worker crashed or hung on this series {row.crashes} times. "
                        "See the log, then force the series to try again."
                    )
                    failed = ledger.restart(State.FAILED, Code.WORKER_FAILED, reason)
                    ledger.change(connection, row.id, **failed)
