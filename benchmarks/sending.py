"""dcmtk's storescu, and copies of a CT for it to send."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from pydicom import Dataset, dcmread, uid

from tests.rig.cts import save
from tests.rig.node import HOST, Node
from tests.rig.query_retrieve import NO_DELAY


def store(source: Path, port: int, *options: str, settings: dict[str, str] = NO_DELAY) -> float:
    """Seconds. Later options override earlier ones."""
    titles = "-aet", "CT", "-aec", "DICOMNODE"
    command = "/usr/bin/storescu", "+sd", *titles, *options, HOST, str(port), source
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | settings)
    return time.perf_counter() - start


def fresh_copy(ct: Path, work: Path) -> tuple[Path, list[Dataset]]:
    """New UIDs, so that no receiver takes it for a repeat."""
    slices, series_uid = [dcmread(path) for path in sorted(ct.iterdir())], uid.generate_uid()
    for one in slices:
        one.SOPInstanceUID, one.SeriesInstanceUID = uid.generate_uid(), series_uid
    folder = save(slices, Path(tempfile.mkdtemp(dir=work)))
    os.sync()
    return folder, slices[:1]


def timings(node: Node, slices: list[Dataset]) -> dict[str, float]:
    """The node's own, once it has delivered. It is asked seldom, so as not to slow it."""
    while (entry := node.entry(slices)).get("state") != "delivered":
        assert not entry.get("code"), entry
        time.sleep(0.5)
    return dict(entry["timings"])
