"""`kill -9` at random. The test stands in for systemd, and starts again whatever has ended."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.faults.clinician import EXTRA, approve, await_models, start_sidecar
from tests.faults.scanner import Scanner
from tests.rig.node import Node, eventually


class Manager:
    def __init__(self, node):
        self.node, self.sidecar = node, None

    def tend(self):
        if self.node.process.poll() is not None:
            self.node.start()
        if self.sidecar is None or self.sidecar.poll() is not None:
            self.sidecar = start_sidecar(self.node)

    def is_up(self, victim):
        status = self.node.status()
        if victim == "sidecar":
            return status["sidecar"]
        worker = status["worker_pid"]
        return self.node.is_ready() and worker and psutil.pid_exists(worker)

    def kill(self, victim):
        """False if there is no such process just now."""
        with suppress(psutil.Error, ProcessLookupError):
            children = psutil.Process(self.node.process.pid).children()
            workers = [child.pid for child in children if "spawn_main" in str(child.cmdline())]
            pids = {"listener": [self.node.process.pid], "sidecar": [self.sidecar.pid]}
            for pid in pids.get(victim, workers):
                os.kill(pid, signal.SIGKILL)
                return True
        return False


def test_kills_lose_nothing_and_need_no_hand(tmp_path, tps, toy, size):
    scanner, calm, rng = Scanner(), threading.Event(), random.Random(0)
    node = Node(tmp_path, tps.port, extra=EXTRA, model=toy, quiet_s=1, quiet_after_abort_s=20)
    manager, kills, approved = Manager(node), Counter(), {}

    def clinic():
        while not (calm.is_set() and approved):
            scanner.send(scanner.scan(), node.port, pause_s=0.02)
            if len(tps.stored) > 12 * len(approved):
                result = tps.stored[-1]
                if approved.setdefault(result.PatientID, result) is result:
                    approve(node, result)

    def systemd(done):
        while not done.wait(0.2):
            manager.tend()

    done = threading.Event()
    with node, ThreadPoolExecutor(2) as pool:
        manager.tend()
        pool.submit(systemd, done)
        working = pool.submit(clinic)
        try:
            while kills.total() < size(6, 200):
                victim = ("listener", "worker", "sidecar")[kills.total() % 3]
                # One kill in five may fall into a start.
                if rng.random() > 0.2:
                    eventually(lambda victim=victim: manager.is_up(victim), node.log)
                time.sleep(rng.uniform(0.1, 2))
                kills[victim] += manager.kill(victim)
            calm.set()
            working.result()
            figures = scanner.account(node, tps)
            await_models(node, len(approved))
        finally:
            calm.set()
            approved.setdefault("end")
            done.set()
            time.sleep(0.5)
            manager.sidecar.kill()
            manager.sidecar.wait()
    print(f"\n{dict(kills)}: {figures}, {len(approved) - 1} sign-offs live")
