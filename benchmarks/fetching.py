"""Fetching patients from Orthanc and dcmqrscp, beside dcmtk's movescu. They take turns.

Each patient is a copy of the CT and its structure set, under new UIDs and marked as approved.
"""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from pydicom import dcmread, uid

from benchmarks.timing import Row
from tests.rig.node import HOST, Node, free_port
from tests.rig.query_retrieve import NO_DELAY, dcmqrscp, item, load, orthanc, peer_table, running

FEW, MANY = 10, 100


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    port = free_port()
    node = Node(work, free_port(), extra=peer_table(port))
    with dcmqrscp(work / "dcmqrscp", port, node.port):
        add_patients(ct, rtstruct, range(FEW), port, work)
        yield compare("dcmqrscp", FEW, node, port, work, turns=3)
    with orthanc(work / "orthanc", port, node.port):
        add_patients(ct, rtstruct, range(MANY), port, work)
        yield compare("Orthanc", FEW, node, port, work, turns=3)
        yield compare("Orthanc", MANY, node, port, work, turns=1)


def add_patients(ct: Path, rtstruct: Path, numbers: range, port: int, work: Path) -> None:
    slices, structure_set = [dcmread(path) for path in sorted(ct.iterdir())], dcmread(rtstruct)
    structure_set.ApprovalStatus = "APPROVED"
    (study,) = structure_set.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    (folder := work / "patient").mkdir(exist_ok=True)
    for number in numbers:
        study_uid, series_uid = uid.generate_uid(), uid.generate_uid()
        for one in *slices, structure_set:
            one.PatientID, one.StudyInstanceUID = _patient_id(number), study_uid
            one.SOPInstanceUID, one.SeriesInstanceUID = uid.generate_uid(), series_uid
        structure_set.SeriesInstanceUID = uid.generate_uid()
        images = [item(ReferencedSOPInstanceUID=one.SOPInstanceUID) for one in slices]
        study.RTReferencedSeriesSequence = [
            item(SeriesInstanceUID=series_uid, ContourImageSequence=images)
        ]
        for place, one in enumerate([*slices, structure_set]):
            one.save_as(folder / str(place), enforce_file_format=True)
        load(folder, port)


def compare(archive: str, count: int, node: Node, port: int, work: Path, turns: int) -> Row:
    peers_s = defaultdict(list)
    alone_s, beside_s, peaks_mb = [], [], []
    for _ in range(turns):
        peers_s["movescu"].append(movescu(count, node, port, work, with_storescp=False))
        peers_s["movescu and storescp"].append(movescu(count, node, port, work, with_storescp=True))
        time_s, peak_mb = fetch(count, node, work)
        alone_s.append(time_s)
        peaks_mb.append(peak_mb)
        with node:
            beside_s.append(fetch(count, node, work)[0])
    medians_s = {name: median(times_s) for name, times_s in peers_s.items()}
    note = f"with the node stopped {median(alone_s):.1f} s, in {max(peaks_mb):.0f} MB"
    return Row(f"Fetching {count} patients from {archive}", median(beside_s), medians_s, note)


def fetch(count: int, node: Node, work: Path) -> tuple[float, float]:
    """Seconds, and the peak of memory in MB."""
    (work / "list.csv").write_text("\n".join(map(_patient_id, range(count))))
    command = [sys.executable, "-m", "dicomnode", "fetch", "--config", node.path]
    command += ["--from", "ARCHIVE", "--patients", work / "list.csv", "--output", work / "out"]
    return _run(command, count, work / "out")


def movescu(count: int, node: Node, port: int, work: Path, with_storescp: bool) -> float:
    """At its best: one association, no query, no Nagle delay, large PDUs and files as they come.

    When movescu itself receives, it sleeps for a second or two at each request.
    """
    queries = []
    for number in range(count):
        queries.append(work / f"query-{number}.dcm")
        query = item(QueryRetrieveLevel="PATIENT", PatientID=_patient_id(number))
        query.save_as(queries[-1], implicit_vr=True)
    command = ["/usr/bin/movescu", "-P", "-aet", "DICOMNODE", "-aec", "ARCHIVE"]
    command += [HOST, str(port), *queries]
    receiving = ["+B", "--max-pdu", "131072"]
    (output := work / "out").mkdir()
    if not with_storescp:
        return _run([*command, *receiving, "--port", str(node.port)], count, output)[0]
    with running(["/usr/bin/storescp", *receiving, "-od", output, str(node.port)], node.port):
        return _run([*command, "-aem", "DICOMNODE"], count, output)[0]


def _run(command: list[str | Path], count: int, output: Path) -> tuple[float, float]:
    """Time a command until its files are on disk."""
    output.mkdir(exist_ok=True)
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=output, env=os.environ | NO_DELAY, stdout=subprocess.DEVNULL
    )
    peak_kb = 0
    while process.poll() is None:
        peak_kb = max(peak_kb, _peak_kb(process.pid))
        time.sleep(0.02)
    os.sync()
    time_s = time.perf_counter() - start
    assert process.returncode == 0 and sum(1 for _ in output.rglob("*")) > 100 * count
    shutil.rmtree(output)
    return time_s, peak_kb / 1000


def _peak_kb(pid: int) -> int:
    after = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2]
    return int(after.split()[0]) if after else 0


def _patient_id(number: int) -> str:
    return f"{number:07}"
