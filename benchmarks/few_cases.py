"""Teach a model from a few cases, beside training from scratch and nnU-Net on the same cases.

    python -m benchmarks.few_cases OPENKBP WORK

Everything trains on one thread, and is scheduled by the CPU time that it gets, so other work on
the machine changes little. A run that WORK already holds is not repeated.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import typer
from rich.progress import Progress

from benchmarks.few_cases_data import CURVE, SPINE, make_cases
from dicomnode.qa.evaluation.paired_tests import paired_test
from dicomnode.qa.evaluation.report import as_table
from finetune.data.selection import CaseSources
from finetune.progress import ProgressDisplay
from finetune.train.run import TrainingRequest, train
from inference.anatomy.organs import kind_of
from inference.errors import Refusal
from inference.image.mask import Mask, dice
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import FILE_NAME, STARTER_MODEL
from inference.pipeline.model import Model

BASE_STEPS = 2800
PEERS = "from-scratch", "nnunet"
# The peers learn both organs in one run, which is this many times as long as a short one of ours.
PEER_FACTOR = 10
ORGAN_OF = {"parotids": "Parotid", "spine": SPINE}

# Each organ's Dice on each patient, with the two sides of a pair averaged.
DiceTable = dict[str, dict[str, float]]


class Lesson(NamedTuple):
    task: str
    cases: int
    minutes: float

    @property
    def name(self) -> str:
        return f"{self.task}-{self.cases}-cases-{self.minutes:g}-min"


def run(
    openkbp: Path,
    work: Path,
    minutes: Annotated[float, typer.Option(help="Of each lesson.")] = 2,
    short_minutes: Annotated[float, typer.Option(help="Ours, beside the peers.")] = 0.5,
    only: Annotated[list[str] | None, typer.Option(help="Runs whose names have this.")] = None,
) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    cases = work / "cases"
    if not cases.exists():
        shutil.rmtree(partial := work / "cases.partial", ignore_errors=True)
        make_cases(openkbp, partial)
        partial.rename(cases)
    # With ten minutes, the recipe plans the starter's spacing.
    _train(cases / "base", work / "base", minutes=10, steps=BASE_STEPS)
    parents = {"parotids": work / "base", "spine": STARTER_MODEL}
    short = [Lesson(task, 5, short_minutes) for task in parents]
    full = [Lesson("spine", 5, minutes)]
    full += [Lesson("parotids", count, minutes) for count in CURVE]

    def is_wanted(name: str) -> bool:
        return not only or any(part in name for part in only)

    peers = {}
    for name in filter(is_wanted, PEERS):
        peers[name] = _peer(name, openkbp, work, PEER_FACTOR * short_minutes)
    rows = []
    for lesson in short + full:
        if is_wanted(lesson.name):
            parent, folder = parents[lesson.task], work / lesson.name
            _train(cases / lesson.task / str(lesson.cases), folder, lesson.minutes, parent=parent)
            before = _score(parent, openkbp, work, work / f"before-{lesson.task}.json")
            after = _score(folder, openkbp, work, folder / "dice.json")
            rows.append(_row(lesson, before, after, peers if lesson in short else {}))
    for name, table in peers.items():
        for organ in ORGAN_OF.values():
            rows.append({"Run": f"{name}, {organ}", "Dice": fmean(table[organ].values())})
    columns = dict.fromkeys(key for row in rows for key in row)
    print(
        as_table([dict.fromkeys(columns, "") | row for row in rows], {key: key for key in columns})
    )
    taught = work / full[0].name
    if (taught / FILE_NAME).exists():
        _show_cost_of_branch(taught, min((openkbp / "validation").iterdir()))


def _show_cost_of_branch(taught: Path, case: Path) -> None:
    volume = nifti.read_volume(case / "ct.nii.gz")
    models = {"starter": Model(STARTER_MODEL, Device.CPU), "taught": Model(taught, Device.CPU)}
    times_s = defaultdict(list)
    for name, model in [*models.items()] * 5:
        started_s = time.process_time()
        model.segment(volume)
        times_s[name].append(time.process_time() - started_s)
    for name, own in times_s.items():
        print(f"{name}: {median(own):.2f} CPU s to segment {case.name}")


def _train(
    cases: Path, output: Path, minutes: float, steps: int | None = None, parent: Path | None = None
) -> None:
    if (output / FILE_NAME).exists():
        return
    request = TrainingRequest(
        sources=CaseSources([cases]),
        output=output,
        parent=parent,
        minutes=minutes,
        steps=steps,
        curate=False,
        device=Device.CPU,
    )
    started_s = time.process_time()
    with Progress() as bars, patch("finetune.train.loop.time") as clock:
        clock.monotonic = time.process_time
        train(request, ProgressDisplay(bars))
    print(f"{output.name}: {time.process_time() - started_s:.0f} CPU s in all")


def _peer(name: str, openkbp: Path, work: Path, minutes: float) -> DiceTable:
    both, folder = work / "cases/both", work / f"{name}-{minutes:g}-min"
    if not both.exists():
        shutil.copytree(work / "cases/parotids/5", both, symlinks=True)
        for path in (work / "cases/spine/5").glob("*/segmentations/*"):
            shutil.copy(path, both / path.relative_to(work / "cases/spine/5"))
    if name == "from-scratch":
        _train(both, folder, minutes)
    elif not (folder / "predictions").exists():
        arguments = both, openkbp / "validation", folder, "--minutes", minutes, "--cpu-time"
        command = [sys.executable, "-m", "benchmarks.nnunet_peer", *map(str, arguments)]
        subprocess.run(command, check=True)
    return _score(folder, openkbp, work, folder / "dice.json")


def _score(folder: Path, openkbp: Path, work: Path, stored: Path) -> DiceTable:
    """Score a model as it is served, or nnU-Net's predictions, on the validation patients."""
    if not stored.exists():
        model = Model(folder, Device.CPU) if (folder / FILE_NAME).exists() else None
        table: DiceTable = defaultdict(dict)
        for case in sorted((openkbp / "validation").iterdir()):
            volume = nifti.read_volume(case / "ct.nii.gz")
            truth = nifti.read_masks(case, volume.geometry)
            if (spine := work / "cases/spine/validation" / case.name).exists():
                truth |= nifti.read_masks(spine, volume.geometry)
            drawn: dict[str, Mask] = {}
            if model:
                with suppress(Refusal):
                    drawn = model.segment(volume).masks
            elif (predicted := folder / "predictions" / case.name).exists():
                drawn = nifti.read_masks(predicted, volume.geometry)
            for kind in set(map(kind_of, truth)):
                sides = [name for name in truth if kind_of(name) == kind]
                table[kind][case.name] = fmean(dice(drawn.get(name), truth[name]) for name in sides)
        stored.write_text(json.dumps(table))
    return dict(json.loads(stored.read_text()))


def _row(
    lesson: Lesson, before: DiceTable, after: DiceTable, peers: dict[str, DiceTable]
) -> dict[str, object]:
    organ = ORGAN_OF[lesson.task]
    ours = after[organ]
    losses = [
        fmean(before[other].values()) - fmean(after[other].values())
        for other in before.keys() - {organ}
    ]
    row: dict[str, object] = {
        "Run": lesson.name,
        "Dice": fmean(ours.values()),
        "Patients": len(ours),
        "Lowest": min(ours.values()),
        "Largest loss of another organ": f"{max(losses):.4f}",
    }
    for name, table in peers.items():
        gains = np.array([ours[patient] - table[organ][patient] for patient in ours])
        row[f"p against {name}"] = f"{paired_test(gains)[2]:.2g}"
    return row


if __name__ == "__main__":
    typer.run(run)
