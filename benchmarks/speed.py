"""The node's speed, beside other tools in the same run.

    python -m benchmarks.speed CT_FOLDER RTSTRUCT

Needs Debian's dcmtk, orthanc and plastimatch, and the `benchmark` extra.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import typer
from pydicom import dcmread, uid
from rt_utils import RTStructBuilder

from dicomnode.rtstruct.drawing import Drawing
from dicomnode.rtstruct.fill import fill
from dicomnode.rtstruct.read import read_structure_set
from dicomnode.rtstruct.write import write_structure_set
from dicomnode.store.database import open_database
from dicomnode.store.tables import State, series
from inference import nifti
from inference.geometry import Geometry
from inference.panel import Result
from tests.rig.cts import on_grid, read, save, slices_of
from tests.rig.node import HOST, Node, Tps, dicomnode, eventually, free_port

REPEATS = 3


def seconds(action, repeats=REPEATS):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return median(times)


def show(work, ours_s, note="", **peers_s):
    beside = [f"{name} {peer_s:.2f} s ({peer_s / ours_s:.1f}×)" for name, peer_s in peers_s.items()]
    print(f"| {work} | {ours_s:.2f} s | {'; '.join(filter(None, [*beside, note]))} |", flush=True)


def run(*command):
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"TCP_NODELAY": "1"})


def store(folder, port):
    run("/usr/bin/storescu", "+sd", "-aet", "CT", "-aec", "DICOMNODE", HOST, str(port), folder)


def fresh_copy(ct, work):
    """New UIDs, so that no receiver takes it for a repeat."""
    slices, series_uid = [dcmread(path) for path in ct.iterdir()], uid.generate_uid()
    for one in slices:
        one.SOPInstanceUID, one.SeriesInstanceUID = uid.generate_uid(), series_uid
    folder = save(slices, Path(tempfile.mkdtemp(dir=work)))
    os.sync()
    return folder, slices


@contextmanager
def server(port, *command):
    def listens():
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"TCP_NODELAY": "1"}, **quiet) as process:
        try:
            eventually(listens)
            yield
        finally:
            process.terminate()


def peers_receiving(ct, work):
    port, inbox, config = free_port(), tempfile.mkdtemp(dir=work), work / "orthanc.json"
    keys = {"DicomPort": port, "HttpServerEnabled": False, "SyncStorageArea": True}
    config.write_text(json.dumps(keys | {"StorageDirectory": inbox, "IndexDirectory": inbox}))
    commands = {
        "Orthanc": ["/usr/sbin/Orthanc", config],
        "pynetdicom, no fsync": [sys.executable, "-m", "pynetdicom", "storescp", "-od", inbox],
        "dcmtk, no fsync": ["/usr/bin/storescp", "-od", inbox],
    }
    times = {}
    for name, command in commands.items():
        copies = [fresh_copy(ct, work)[0] for _ in range(REPEATS)]
        with server(port, *command, *[str(port)] * (name != "Orthanc")):
            times[name] = seconds(lambda copies=copies: store(copies.pop(), port))
    return times


def through(node, folder, slices):
    """Seconds to receive, the node's own timings, and the peak memory of its processes."""
    receive_s = seconds(lambda: store(folder, node.port), 1)
    while node.entry(slices)["state"] != "delivered":
        time.sleep(0.5)
    parent = psutil.Process(node.process.pid)
    states = [Path(f"/proc/{p.pid}/status").read_text() for p in (parent, *parent.children())]
    peak_kb = sum(int(text.split("VmHWM:")[1].split()[0]) for text in states)
    return receive_s, node.entry(slices)["timings"], peak_kb / 1e6


def show_latency(work, runs):
    timings = {key: median(one[1][key] for one in runs) for key in runs[0][1]}
    total_s = timings.pop("last_slice_to_delivery_s")
    stages = ", ".join(f"{key[:-2]} {value:.2f} s" for key, value in timings.items())
    show(f"Last slice to RTSTRUCT stored, {work}", total_s, f"{stages}; peak {runs[-1][2]:.2f} GB")


def the_node(ct, volume, work):
    with Tps() as tps, Node(work, tps.port, device="auto") as node:
        runs = [through(node, *fresh_copy(ct, work)) for _ in range(REPEATS)]
        show("Receiving", median(one[0] for one in runs), **peers_receiving(ct, work))
        show_latency(f"on {node.status()['device']}", runs)
        finer_mm = volume.geometry.spacing_zyx_mm / [10, 1, 1]
        slices = slices_of(on_grid(volume, Geometry.upright(volume.geometry.bounds_mm(), finer_mm)))
        large = through(node, save(slices, work / "large"), slices)
        show(f"Receiving {len(slices)} slices", large[0])
        show_latency(f"{len(slices)} slices", [large])
        row = dict.fromkeys(("modality", "description", "patient_id", "sender"), "old")
        row |= {"state": State.REFUSED}
        with open_database(node.data_dir).begin() as connection:
            rows = [row | {"uid": str(n), "received_at": n} for n in range(100_000)]
            connection.execute(series.insert(), rows)
        show("`status` with 100,000 series", seconds(lambda: node.command("status")))
    show("`--help`", seconds(lambda: dicomnode("--help")))
    output = work / "cold.dcm"
    show("`segment`, cold", seconds(lambda: dicomnode("segment", ct, "--output", output)))


def structure_sets(ct, rtstruct, work):
    """plastimatch's time includes reading the CT, which ours and rt-utils have done before."""
    slices = [dcmread(path) for path in ct.iterdir()]
    for one in slices:
        # rt-utils fails on a CT that lacks these.
        one.update({keyword: one.get(keyword, "") for keyword in ("StudyTime", "StudyID")})
    ct = save(slices, work / "ct")
    volume, stack = read(ct)
    grid = volume.geometry

    def our_read():
        rois = read_structure_set(rtstruct).rois
        return {f"r{r.number}": mask for r in rois if (mask := fill(r.contours_mm, grid))}

    def our_write():
        write_structure_set(
            stack, Drawing.of(Result(grid, masks, (), 0, dict.fromkeys(masks, ""))), "Auto", {}
        )

    masks = our_read()
    for name, mask in masks.items():
        voxels = mask.within(grid.whole).view(np.uint8)
        nifti.write_volume(work / f"masks/{name}.nii", voxels, grid)
    arrays = {name: np.moveaxis(mask.within(grid.whole), 0, -1) for name, mask in masks.items()}
    blanks = [RTStructBuilder.create_new(str(ct)) for _ in range(REPEATS)]
    loaded = RTStructBuilder.create_from(str(ct), str(rtstruct))

    def their_write():
        blank = blanks.pop()
        for name, array in arrays.items():
            blank.add_roi(array, name=name)
        blank.ds.save_as(work / "rt-utils.dcm")

    def their_read():
        loaded.ds = dcmread(rtstruct)
        for roi in read_names:
            loaded.get_roi_mask_by_name(roi)

    read_names = [roi.name for roi in read_structure_set(rtstruct).rois if roi.contours_mm]
    convert = "plastimatch", "convert", "--referenced-ct", ct
    to_set = "--input-prefix", work / "masks", "--output-dicom", work / "plastimatch"
    to_masks = "--input", rtstruct, "--output-ss-img", work / "masks.mha"
    for what, ours, theirs, options in (
        (f"{len(masks)} masks to RTSTRUCT", our_write, their_write, to_set),
        (f"RTSTRUCT to {len(masks)} masks", our_read, their_read, to_masks),
    ):
        plastimatch_s = seconds(lambda options=options: run(*convert, *options), 1)
        show(what, seconds(ours), **{"rt-utils": seconds(theirs), "plastimatch": plastimatch_s})
    return volume


def main(ct: Path, rtstruct: Path):
    print("| Work | dicomnode | Beside |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        the_node(ct, structure_sets(ct, rtstruct, Path(folder)), Path(folder))


if __name__ == "__main__":
    typer.run(main)
