"""A sign-off and a simulated replan through the node, beside the same scan as a first one."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.sending import fresh_copy, store, timings
from benchmarks.sizes import SMALL, TEN_TIMES, USUAL, resized, size_of
from benchmarks.timing import REPEATS, Row
from dicomnode.admin.patients import list_sign_offs
from finetune.adapt.replan import simulate_replan
from inference.anatomy.organs import BODY
from inference.image.gridded_masks import GriddedMasks
from tests.rig.cts import read, save
from tests.rig.node import Node, Tps, eventually, sidecar_command
from tests.rig.signing import dated, masks_of, structure_set


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    for number, times in enumerate((SMALL, USUAL, TEN_TIMES)):
        (own := work / str(number)).mkdir()
        keys = {"extra": "may_sign_off = true", "device": "auto"}
        with Tps() as tps, Node(own, tps.port, **keys) as node:
            yield from _one_patient(node, tps, ct, own, times)


def _one_patient(
    node: Node, tps: Tps, ct: Path, work: Path, times: tuple[float, ...]
) -> Iterator[Row]:
    """Every organ that the node drew is signed off."""
    original, _ = read(ct)
    volume = resized(original, times)
    first = dated(volume, "20260101")
    store(save(first, work / "first"), node.port)
    timings(node, first)
    drawn = masks_of(tps.results_for(first)[0], volume.geometry)
    del drawn[BODY]
    node.send([structure_set(first, drawn, work)], "TPS")
    node.until(lambda: _sign_off(node).get("state") == "live")
    guides = GriddedMasks(volume.geometry, drawn).on(original.geometry)
    later = resized(simulate_replan(original, guides, np.random.default_rng(0))[0], times)
    replan = save(dated(later, "20260201"), work / "replan")
    stranger = save(dated(later, "20260201", PatientID="ANOTHER"), work / "stranger")

    def beside_first_scan(how: str) -> Row:
        times_s = [_answer_s(node, folder, work) for folder in (stranger, replan)]
        label = tps.stored[-1].StructureSetLabel
        if "Adapted" not in label:
            raise RuntimeError(f"The replan was labelled {label}.")
        what = f"Last slice to RTSTRUCT stored, a replan of {size_of(later)} {how}"
        return Row(what, times_s[1], {"as a first scan": times_s[0]})

    yield beside_first_scan("by registration")
    with subprocess.Popen(sidecar_command(node.path), stderr=subprocess.DEVNULL) as sidecar:
        eventually(lambda: _sign_off(node)["fine_tuning"] in ("done", "not used"))
        cpu_s = sum(psutil.Process(sidecar.pid).cpu_times()[:2])
        sidecar.terminate()
    what = (
        f"CPU time from a sign-off of {len(drawn)} organs to a fine-tuned model, {size_of(volume)}"
    )
    yield Row(what, cpu_s, note=f"with the sidecar's start; {_sign_off(node)['fine_tuning']}")
    yield beside_first_scan("with a fine-tuned network")


def _sign_off(node: Node) -> dict[str, object]:
    return next(iter(list_sign_offs(node.config, None)), {})


def _answer_s(node: Node, ct: Path, work: Path) -> float:
    times_s = []
    for _ in range(REPEATS):
        folder, slices = fresh_copy(ct, work)
        store(folder, node.port)
        times_s.append(timings(node, slices)["last_slice_to_delivery_s"])
    return median(times_s)
