"""Receiving a CT, beside Orthanc and two storescps. The receivers take turns."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

from benchmarks.sending import NO_DELAY, fresh_copy, store, timings
from benchmarks.timing import Row
from tests.rig.node import HOST, Node, Tps, eventually, free_port


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    def one_by_one(folder: Path, port: int) -> float:
        return sum(store(path, port) for path in folder.iterdir())

    with ExitStack() as running:
        node = running.enter_context(Node(work, running.enter_context(Tps()).port, device="auto"))
        peers = {name: running.enter_context(_peer(name, work)) for name in _PEERS}

        def row(what: str, send: Callable[[Path, int], float], turns: int, *names: str) -> Row:
            times_s = defaultdict(list)
            for _ in range(turns):
                folder, slices = fresh_copy(ct, work)
                times_s[""].append(send(folder, node.port))
                timings(node, slices)
                for name in names:
                    os.sync()
                    times_s[name].append(send(folder, peers[name]))
            medians_s = {name: median(own) for name, own in times_s.items()}
            return Row(what, medians_s.pop(""), medians_s)

        yield row("Receiving, each slice synced before its answer", store, 7, *_PEERS)
        yield row(
            "Receiving from a sender without `TCP_NODELAY`, dcmtk's default",
            lambda folder, port: store(folder, port, settings={}),
            3,
            "Orthanc",
        )
        yield row("Receiving, one `storescu` for each slice", one_by_one, 1, "Orthanc")


_PEERS = {
    "Orthanc": "/usr/sbin/Orthanc {inbox}/orthanc.json",
    "pynetdicom without syncing": "{python} -m pynetdicom storescp -od {inbox} {port}",
    "dcmtk without syncing": "/usr/bin/storescp -od {inbox} {port}",
    "dcmtk storing nothing": "/usr/bin/storescp --ignore {port}",
}


@contextmanager
def _peer(name: str, work: Path) -> Iterator[int]:
    port, inbox = free_port(), tempfile.mkdtemp(dir=work)
    keys = {"DicomPort": port, "HttpServerEnabled": False, "SyncStorageArea": True}
    keys |= {"StorageDirectory": inbox, "IndexDirectory": inbox}
    Path(inbox, "orthanc.json").write_text(json.dumps(keys))
    words = [w.format(python=sys.executable, inbox=inbox, port=port) for w in _PEERS[name].split()]

    def listens() -> bool:
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True
        return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, env=os.environ | NO_DELAY, **quiet) as process:
        try:
            eventually(listens)
            yield port
        finally:
            process.terminate()
