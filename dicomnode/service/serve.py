"""`serve`: the listener in this process, the worker and the web page each in a child."""

import gc
import os
import resource
import signal
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import structlog

from dicomnode.admin import preflight
from dicomnode.config import Config, HotFolder, Role, read_config
from dicomnode.intake.hot_folder import HotFolderWatcher
from dicomnode.intake.receiver import Receiver
from dicomnode.logs import start_logging
from dicomnode.network.listener import Listener
from dicomnode.periodic import PeriodicTask
from dicomnode.service import children, systemd
from dicomnode.service.children import ChildProcess
from dicomnode.service.maintenance import Maintenance
from dicomnode.service.prometheus import MetricsServer
from dicomnode.service.supervisor import Supervisor
from dicomnode.store import audit, heartbeat, notices, pairing, process_lock
from dicomnode.store.database import UNAVAILABLE, open_database
from dicomnode.store.fetch_inbox import FetchInbox
from dicomnode.store.heartbeat import NodeHeartbeat
from dicomnode.store.queue import JobQueue, prepare_database
from inference.errors import Code, Refusal

_TICK_S = 0.25
_STARTING_TICK_S = 0.02
_RETRY_WEB_S = 5.0
_WEB_GRACE_S = 3
# The lock, the queue and the leases of a running node rest on these.
_KEYS_NEEDING_RESTART = ("data_dir", "database_url", "name", "roles", "lease_s")


log = structlog.get_logger()


def serve(path: Path) -> None:
    """Run the node until SIGTERM or SIGINT, and reload on SIGHUP.

    It starts to listen once the models have loaded.
    """
    signals: set[int] = set()
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda number, _: signals.add(number))
    config = read_config(path)
    preflight.check_before_serving(config)
    start_logging()
    os.umask(0o077)
    # Each association holds a socket and a file.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    config.node.data_dir.mkdir(parents=True, exist_ok=True)
    process_lock.check_user(config.node)
    with process_lock.hold(config.node), closing(_Service(path, config)) as service:
        while signal.SIGTERM not in signals and signal.SIGINT not in signals:
            if signal.SIGHUP in signals and service.is_open:
                signals.remove(signal.SIGHUP)
                service.reload()
            service.tick()
            time.sleep(_TICK_S if service.is_open else _STARTING_TICK_S)
        systemd.notify("STOPPING=1")
    log.info("stopped")


def _last_editor(path: Path) -> str:
    """Name who stands for a config that no `dicomnode reload` brought: its owner."""
    status = path.stat()
    try:
        owner = path.owner()
    except KeyError:
        owner = str(status.st_uid)
    return f"user {owner}, owner of {path.name} as saved at {audit.format_time(status.st_mtime)}"


class _Service:
    """The parts of a running node. Its ports open once the worker is ready."""

    def __init__(self, path: Path, config: Config) -> None:
        self._path = path
        self._config = config
        node = config.node
        heartbeat.clear(node)
        database = open_database(node)
        prepare_database(database)
        self._supervisor: Supervisor | None = None
        self._queue = JobQueue(database, self._hint)
        self._receiver = Receiver(config, self._queue, self._hint)
        self._recover()
        if Role.WORKER in node.roles:
            self._supervisor = Supervisor(config, self._queue)
        self._listener = Listener(self._receiver)
        self._metrics = MetricsServer(self._receiver, database, self._listener.slots)
        self._watchers: dict[HotFolder, HotFolderWatcher] = {}
        self._web: ChildProcess | None = None
        self._stop_maintenance = threading.Event()
        self._last_heartbeat: NodeHeartbeat | None = None
        self._reloads = 0
        self._reload_problem = ""
        self.is_open = False
        # An outage that stops one of these must not stop the others.
        self._worker_task = PeriodicTask("worker", self._poll_worker)
        self._tasks = [
            PeriodicTask("connections", self._listener.slots.evict_slow),
            PeriodicTask("arrivals", self._receiver.close_idle),
            PeriodicTask("web", self._restart_dead_web),
            PeriodicTask("presence", self._write_heartbeat),
        ]

    def tick(self) -> None:
        self._worker_task.run()
        if not self.is_open and (self._supervisor is None or self._supervisor.worker):
            self._open()
        if self.is_open:
            for task in self._tasks:
                task.run()
            systemd.notify("WATCHDOG=1")

    def reload(self) -> None:
        """Follow the config file as it is now. If it cannot be used, nothing changes."""
        old = self._config
        actor = heartbeat.take_reload_actor(old.node)
        try:
            new = read_config(self._path)
            for key in _KEYS_NEEDING_RESTART:
                if getattr(new.node, key) != getattr(old.node, key):
                    raise Refusal(Code.INVALID_CONFIG, f"A change of {key} needs a restart.")
            preflight.check_before_serving(new)
            preflight.check_ports_free(new, taken_by=old)
            # Before the listener changes, or the old worker would meet peers that it does not know.
            self._replace_worker(new)
        except Refusal as refusal:
            self._reload_problem = refusal.reason
            log.error("not-reloaded", code=refusal.code, reason=refusal.reason)
        else:
            self._reload_problem = ""
            self._config = self._receiver.config = new
            self._apply_config()
            log.info("reloaded")
            with suppress(*UNAVAILABLE), self._queue.transaction() as connection:
                audit.record(connection, "reloaded", actor or old.node.title(process_lock.NODE))
                audit.record_accepted_models(
                    connection, new.node.commissioned, actor or _last_editor(self._path)
                )
        self._reloads += 1

    def close(self) -> None:
        self._stop_maintenance.set()
        self._listener.close()
        with suppress(OSError, *UNAVAILABLE):
            self._receiver.close_lingering()
        for watcher in self._watchers.values():
            watcher.stop()
        if self._web:
            self._web.stop(_WEB_GRACE_S)
        if self._supervisor:
            self._supervisor.stop()
        heartbeat.clear(self._config.node)

    def _recover(self) -> None:
        """Check the data folder, and tidy up after however the node last stopped."""
        node = self._config.node
        with self._queue.transaction() as connection:
            pairing.check(connection, self._receiver.spool)
            audit.record_accepted_models(connection, node.commissioned, _last_editor(self._path))
        self._receiver.spool.prepare()
        FetchInbox(node.data_dir).prepare()
        self._receiver.close_orphaned_arrivals(live_listeners=None if node.shared else ())
        self._receiver.restart_quiet_time()

    def _open(self) -> None:
        preflight.check_ports_free(self._config)
        self._apply_config()
        Maintenance(self._receiver, self._queue).start(self._stop_maintenance)
        gc.freeze()
        self.is_open = True
        self._write_heartbeat()
        systemd.notify("READY=1")

    def _replace_worker(self, config: Config) -> None:
        """Wait for a worker with the new config. If it cannot start, go back to the old one."""
        if self._supervisor is None:
            return
        self._supervisor.restart(config, must_start=True)
        try:
            while not self._supervisor.worker:
                self.tick()
                time.sleep(_TICK_S)
        except Refusal:
            self._supervisor.restart(self._config)
            raise

    def _apply_config(self) -> None:
        """Bring the ports, the hot folders and the web page into line with the config."""
        config = self._config
        if self._web:
            self._web.stop(_WEB_GRACE_S)
            self._web = None
        self._metrics.close()
        if Role.LISTENER in config.node.roles:
            for host, port in self._listener.apply_config(config):
                log.info("listening", host=host, port=port, tls=port != config.node.port)
            for folder in self._watchers.keys() - set(config.hot_folders):
                self._watchers.pop(folder).stop()
            for folder in set(config.hot_folders) - self._watchers.keys():
                self._watchers[folder] = HotFolderWatcher(folder, self._receiver, self._queue)
        self._metrics.open(config)
        if config.web:
            self._web = ChildProcess(children.web_main, config)

    def _poll_worker(self) -> None:
        if self._supervisor:
            self._supervisor.poll()

    def _restart_dead_web(self) -> None:
        web = self._web
        if web and web.exit_code is not None and web.age_s > _RETRY_WEB_S:
            log.error("web-died", status=web.exit_code)
            web.stop()
            self._web = ChildProcess(children.web_main, self._config)

    def _hint(self, message: object) -> None:
        if self._supervisor:
            self._supervisor.hint(message)

    def _write_heartbeat(self) -> None:
        """Publish the node's state if it has changed, and raise a notice for each problem."""
        worker = self._supervisor.worker if self._supervisor else None
        problems = []
        for watcher in self._watchers.values():
            problem = watcher.problem
            if problem:
                problems.append(problem)
        beat = NodeHeartbeat(os.getpid(), worker, problems, self._reloads, self._reload_problem)
        if beat == self._last_heartbeat:
            return
        heartbeat.write(self._config.node, beat)
        for problem in problems:
            with self._queue.transaction() as connection:
                notices.add_at_most_hourly(connection, "hot-folder", f"{problem}.")
        if worker and worker.problem:
            with self._queue.transaction() as connection:
                notices.add_at_most_hourly(connection, "gpu-unused", f"{worker.problem}.")
        self._last_heartbeat = beat
