"""Receiving a CT, beside Orthanc, storescp and a receiver that only writes. They take turns."""

import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.sending import fresh_copy, store, timings
from benchmarks.sizes import TEN_TIMES, resized_copy
from benchmarks.timing import Row
from tests.rig.node import Node, Tps, free_port
from tests.rig.query_retrieve import running

_SYNCING = "Orthanc", "only writing and syncing"


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    def one_by_one(folder: Path, port: int) -> float:
        return sum(store(path, port) for path in folder.iterdir())

    def with_nagle(folder: Path, port: int) -> float:
        return store(folder, port, settings={})

    with ExitStack() as servers:
        node = servers.enter_context(Node(work, servers.enter_context(Tps()).port, device="auto"))
        peers = {name: servers.enter_context(_peer(name, work)) for name in _PEERS}

        def row(
            how: str, source: Path, send: Callable[[Path, int], float], turns: int, *names: str
        ) -> Row:
            times_s = defaultdict(list)
            for _ in range(turns):
                folder, slices = fresh_copy(source, work)
                for name in names:
                    _let_disk_rest(folder)
                    times_s[name].append(send(folder, peers[name]))
                _let_disk_rest(folder)
                times_s[""].append(send(folder, node.port))
                timings(node, slices)
            medians_s = {name: median(own) for name, own in times_s.items()}
            what = f"Receiving {len(list(source.iterdir())):,} slices, each synced, {how}"
            return Row(what, medians_s.pop(""), medians_s)

        yield row("in one association", ct, store, 7, *_PEERS)
        yield row("from a sender without `TCP_NODELAY`", ct, with_nagle, 3, "Orthanc")
        yield row("by one `storescu` each", ct, one_by_one, 3, *_SYNCING)
        large = resized_copy(ct, TEN_TIMES, work)
        yield row("in one association", large, store, 3, *_SYNCING)
        yield row("by one `storescu` each", large, one_by_one, 1, *_SYNCING)


def _let_disk_rest(last_written: Path) -> None:
    """A virtual disk slows down after a burst, which would count against whoever comes next."""
    os.sync()
    time.sleep(sum(path.stat().st_size for path in last_written.iterdir()) / 100e6)


_PEERS = {
    "Orthanc": "/usr/sbin/Orthanc {inbox}/orthanc.json",
    "only writing and syncing": "{python} -m benchmarks.plain_receiver {inbox} {port}",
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

    with running(words, port):
        yield port
