"""`serve`: the listener in this process, the worker in a child."""

import gc
import os
import signal
import threading

import structlog
from dbos import run_dbos_database_migrations
from sqlalchemy.exc import OperationalError

from dicomnode.config import Config
from dicomnode.hot_folder import Watcher
from dicomnode.intake import Intake
from dicomnode.jobs.queue import Queue
from dicomnode.jobs.supervisor import Supervisor
from dicomnode.logs import start_logging
from dicomnode.network.listener import listening
from dicomnode.store import presence
from dicomnode.store.database import migrate, open_database
from dicomnode.store.spool import Spool

_TICK_S = 0.25

log = structlog.get_logger()


def serve(config: Config) -> None:
    """Runs until SIGTERM or SIGINT. Listens only once the model has loaded."""
    start_logging()
    stop = threading.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    os.umask(0o077)
    data_dir = config.node.data_dir
    data_dir.mkdir(parents=True, exist_ok=True)
    with presence.occupy(data_dir):
        presence.announce(data_dir, None)
        spool = Spool(data_dir)
        spool.prepare()
        database = open_database(data_dir)
        migrate(database)
        run_dbos_database_migrations(database.url.render_as_string())
        supervisor = Supervisor(config, database)
        try:
            intake = Intake(spool, Queue(database, supervisor.wake))
            intake.recover()
            for folder in config.hot_folders:
                # A share that hangs must not keep the node from stopping.
                watch = Watcher(folder, intake, database).watch
                threading.Thread(target=watch, args=(stop,), daemon=True).start()
            _run(config, intake, supervisor, stop)
        finally:
            supervisor.stop()
    log.info("stopped")


def _run(config: Config, intake: Intake, supervisor: Supervisor, stop: threading.Event) -> None:
    while not supervisor.worker:
        if stop.wait(0.02):
            return
        supervisor.tend()
    # pynetdicom collects garbage all the time, and need not look at the imports.
    gc.freeze()
    with listening(config, intake):
        announced = None
        while not stop.is_set():
            try:
                supervisor.tend()
                intake.close_idle(config.node.quiet_s)
                if supervisor.worker != announced:
                    presence.announce(config.node.data_dir, supervisor.worker)
                    announced = supervisor.worker
            except (OSError, OperationalError) as error:
                log.error("data-folder-unwritable", error=str(error))
            stop.wait(_TICK_S)
