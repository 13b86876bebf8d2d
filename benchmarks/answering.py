"""From a CT's last slice to its RTSTRUCT stored at the TPS, by each way in and at other sizes."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from pydicom import dcmread, uid

from benchmarks import peer_pipeline
from benchmarks.sending import fresh_copy, store, timings
from benchmarks.sizes import SHARP, TEN_TIMES, resized_copy
from benchmarks.timing import REPEATS, Row
from tests.rig.node import Node, Tps

SENDERS = [f"CT{number}" for number in range(8)]
QUIET_S = 2
_EXTRA = """
[[hot_folders]]
path = "hot"
send_to = "TPS"
[[routes]]
name = "seg"
called = "SEG"
seg_to = "TPS"
[[routes]]
name = "forward"
called = "FORWARD"
forward_to = "TPS"
"""


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    peer_s, stages = peer_pipeline.latency_s(ct, work)
    with _node(work) as node:
        usual = _latency(f"on {node.status()['device']}", node, ct, work, repeats=5, peak=True)
        peers_s = {"storescp, nnU-Net and rt-utils": peer_s}
        yield replace(usual, peers_s=peers_s, note=f"theirs: {_listed(stages)}; ours: {usual.note}")
        for name, option in ("JPEG lossless", "-xs"), ("JPEG-LS", "-xt"), ("JPEG 2000", "-xv"):
            yield _latency(name, node, _compressed(ct, work, name), work, option)
        yield _latency("after forwarding the CT", node, ct, work, "-aec", "FORWARD")
        yield _hot_folder(node, ct, work)
        yield _crowd(node, ct, work)
    with _node(work) as node:
        yield _latency("and a SEG", node, ct, work, "-aec", "SEG", peak=True)
    for times in TEN_TIMES, SHARP:
        large = resized_copy(ct, times, work)
        with _node(work) as node:
            yield _latency(large.name, node, large, work, peak=True)


@contextmanager
def _node(work: Path) -> Iterator[Node]:
    folder = Path(tempfile.mkdtemp(dir=work))
    (folder / "hot").mkdir()
    keys = {"device": "auto", "quiet_s": QUIET_S}
    with Tps() as tps, Node(folder, tps.port, ["CT", *SENDERS], _EXTRA, **keys) as node:
        yield node
    shutil.rmtree(folder)


def _latency(
    what: str,
    node: Node,
    ct: Path,
    work: Path,
    *options: str,
    repeats: int = REPEATS,
    peak: bool = False,
) -> Row:
    runs = []
    for _ in range(repeats):
        folder, slices = fresh_copy(ct, work)
        receiving_s = store(folder, node.port, *options)
        runs.append({"receiving before it": receiving_s} | timings(node, slices))
        shutil.rmtree(folder)
    stages = {key.removesuffix("_s"): median(run[key] for run in runs) for key in runs[0]}
    total_s = stages.pop("last_slice_to_delivery")
    note = _listed(stages) + f"; peak memory {_peak_gb(node):.2f} GB" * peak
    return Row(f"Last slice to RTSTRUCT stored, {what}", total_s, note=note)


def _hot_folder(node: Node, ct: Path, work: Path) -> Row:
    folder, slices = fresh_copy(ct, work)
    shutil.copytree(folder, node.path.parent / "hot/export")
    start = time.perf_counter()
    timings(node, slices)
    note = f"{QUIET_S} s of it is the quiet time set here"
    return Row(
        "Last file in a hot folder to RTSTRUCT stored", time.perf_counter() - start, note=note
    )


def _crowd(node: Node, ct: Path, work: Path) -> Row:
    def received_and_answered_s(at_once: int) -> tuple[float, float]:
        folders, series = zip(*(fresh_copy(ct, work) for _ in SENDERS), strict=True)
        start = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda one, by: store(one, node.port, "-aet", by), folders, SENDERS))
        received_s = time.perf_counter() - start
        for slices in series:
            timings(node, slices)
        return received_s, time.perf_counter() - start

    alone, together = received_and_answered_s(1), received_and_answered_s(len(SENDERS))
    note = f"all received after {together[0]:.1f} s, and from one sender after {alone[0]:.1f} s"
    what = "Eight CTs from eight senders at once, first slice to last RTSTRUCT"
    return Row(what, together[1], {"one after another": alone[1]}, note)


def _compressed(ct: Path, work: Path, name: str) -> Path:
    (folder := work / name).mkdir()
    for path in ct.iterdir():
        if name == "JPEG lossless":
            subprocess.run(["/usr/bin/dcmcjpeg", path, folder / path.name], check=True)
        else:
            one = dcmread(path)
            one.compress(uid.JPEGLSLossless if name == "JPEG-LS" else uid.JPEG2000Lossless)
            one.save_as(folder / path.name)
    return folder


def _peak_gb(node: Node) -> float:
    """The sum of each process's own peak, which is no less than their joint one."""
    parent = psutil.Process(node.process.pid)
    states = [Path(f"/proc/{p.pid}/status").read_text() for p in (parent, *parent.children())]
    return sum(int(text.split("VmHWM:")[1].split()[0]) for text in states) * 1024 / 1e9


def _listed(stages: dict[str, float]) -> str:
    return ", ".join(f"{name} {time_s:.2f} s" for name, time_s in stages.items())
