"""Last slice to RTSTRUCT, beside release 0.1.0 and its seven organs. It needs the git history."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

from benchmarks.sending import fresh_copy, store
from benchmarks.sizes import SMALL, TEN_TIMES, USUAL, resized_copy
from benchmarks.timing import Row
from tests.rig.node import HOST, Node, Tps

RELEASE = "3e15159"
REPEATS = 5


class _ReleasedNode(Node):
    """Runs the code in the folder `code` beside its own."""

    def start(self) -> None:
        code = self.path.parent.with_name("code")
        super().start(cwd=code, env=os.environ | {"PYTHONPATH": str(code)})

    def is_ready(self) -> bool:
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    for name in "code", "ours", "released":
        (work / name).mkdir()
    code = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parent.parent)
    subprocess.run(["tar", "-x", "-C", work / "code"], input=code, check=True)
    with ExitStack() as running:
        tps = running.enter_context(Tps())
        nodes = [
            running.enter_context(kind(work / name, tps.port, device="auto"))
            for kind, name in ((Node, "ours"), (_ReleasedNode, "released"))
        ]
        for times in SMALL, USUAL, TEN_TIMES:
            folder = resized_copy(ct, times, work)
            # The first of each size is not counted, and the two nodes take turns.
            runs = [[_answer_s(n, tps, folder, work) for n in nodes] for _ in range(REPEATS + 1)]
            ours_s, theirs_s = map(median, zip(*runs[1:], strict=True))
            counts = [len(one.ROIContourSequence) for one in tps.stored[-2:]]
            note = f"{counts[0]} structures against {counts[1]}"
            what = f"Last slice to RTSTRUCT stored, {folder.name}"
            yield Row(what, ours_s, {"0.1.0": theirs_s}, note)


def _answer_s(node: Node, tps: Tps, ct: Path, work: Path) -> float:
    folder, _ = fresh_copy(ct, work)
    before = len(tps.offered)
    store(folder, node.port)
    start = time.perf_counter()
    while len(tps.offered) == before:
        if time.perf_counter() - start > 120:
            raise TimeoutError(node.log())
        time.sleep(0.005)
    answer_s = time.perf_counter() - start
    shutil.rmtree(folder)
    time.sleep(0.5)
    return answer_s
