"""A listener and two workers, as three nodes on one PostgreSQL and one data folder."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from sqlalchemy import select

from dicomnode.store.database import open_database
from dicomnode.store.tables import series
from tests.faults.scanner import Scanner
from tests.rig.node import Node


def host(tmp_path, tps, toy, url, name, role):
    (tmp_path / name).mkdir()
    keys = {"database_url": url, "name": name, "roles": role, "lease_s": 4, "model": toy}
    node = Node(tmp_path / name, tps.port, data_dir="../data", quiet_after_abort_s=20, **keys)
    node.data_dir = tmp_path / "data"
    return node


def caught_at_work(listener, workers, scanner):
    """A worker host, frozen in the middle of a job."""
    database = open_database(listener.config.node)
    pids = {f"worker@{w.config.node.name}": (w, w.status()["worker_pid"]) for w in workers}

    def at_work():
        with database.connect() as connection:
            query = select(series.c.worker).where(series.c.state == "contouring")
            return connection.scalars(query).all()

    while True:
        scanner.send(scanner.scan(), listener.port)
        deadline = time.monotonic() + 1
        while not (busy := at_work()) and time.monotonic() < deadline:
            time.sleep(0.005)
        for title in busy[:1]:
            os.kill(pids[title][1], signal.SIGSTOP)
            if title in at_work():
                database.dispose()
                return pids[title]
            os.kill(pids[title][1], signal.SIGCONT)


def test_the_database_restarts_and_a_worker_host_dies(tmp_path, tps, toy, postgresql, size):
    scanner = Scanner()
    roles = {"front": "listener", "gpu-1": "worker", "gpu-2": "worker"}
    listener, *workers = (host(tmp_path, tps, toy, postgresql.url, *r) for r in roles.items())
    with ExitStack() as running, ThreadPoolExecutor(1) as pool:
        for node in listener, *workers:
            running.enter_context(node)
        listener.until(lambda: len(listener.status()["hosts"]) == 3)

        def clinic():
            for _ in range(4):
                scanner.send(scanner.scan(), listener.port, pause_s=0.01)

        for turn in range(size(1, 10)):
            sending = pool.submit(clinic)
            time.sleep(0.5 + turn * 0.07)
            postgresql.crash()
            assert "cannot be reached" in listener.status()["problems"][0]
            time.sleep(2)
            postgresql.start()
            sending.result()
        print(f"\nDatabase restarts: {scanner.account(listener, tps)}")

        for turn in range(size(1, 10)):
            dead, pid = caught_at_work(listener, workers, scanner)
            dead.process.kill()
            os.kill(pid, signal.SIGKILL)
            killed_at = time.monotonic()
            figures = scanner.account(listener, tps)
            print(f"Host killed: {figures}, all done {time.monotonic() - killed_at:.1f} s later")
            assert sum(node.log().count("taken-over") for node in (listener, *workers)) > turn
            if turn + 1 < size(1, 10):
                dead.process.wait()
                dead.__enter__()
        listener.until(lambda: listener.status()["health"] == "up")

        # A backup is also the way from one kind of database to the other.
        assert listener.command("backup", tmp_path / "backup").returncode == 0
    (tmp_path / "alone").mkdir()
    alone = Node(tmp_path / "alone", tps.port, model=toy)
    assert alone.command("restore", tmp_path / "backup").returncode == 0
    scanner.account(alone, tps)
