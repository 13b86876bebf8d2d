"""`segment`, `evaluate`, `train` and `adapt`, each timed once as the command that a user types.

They get the CT on another grid than its own, which no code was tuned on.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.timing import Row, seconds
from dicomnode.cli.console import EXIT_REFUSED
from dicomnode.offline.archive import find_cases
from inference.anatomy.names import NameMap
from inference.anatomy.organs import BODY
from inference.image.geometry import Geometry
from inference.image.gridded_masks import GriddedMasks
from inference.model.manifest import STARTER_MODEL, read_manifest
from tests.rig import archives
from tests.rig.cts import on_grid, read, save, slices_of

SPACING_ZYX_MM = (2.0, 1.3, 1.3)
TRAINING_STEPS = 40
ADAPTING_STEPS = 50


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    work /= "offline"
    case = work / "case"
    size = _write_case(ct, rtstruct, case)
    segment_s = _command_s("dicomnode", "segment", case / "ct", "--output", work / "ours.dcm")
    yield Row(f"`segment` to an RTSTRUCT, cold, {size}", segment_s)
    yield Row(
        f"`evaluate` of that, {size}", _command_s("dicomnode", "evaluate", case, work / "ours.dcm")
    )
    yield _training(case, work / "trained")
    options = "--output", work / "adapted", "--steps", ADAPTING_STEPS
    yield Row(
        f"`adapt` with {ADAPTING_STEPS} steps, {size}",
        _command_s("finetune", "adapt", case, *options),
    )


def _write_case(ct: Path, rtstruct: Path, case: Path) -> str:
    """With the structures that the starter draws too."""
    volume, _ = read(ct)
    grid = Geometry.upright(volume.geometry.bounds_mm(), SPACING_ZYX_MM)
    drawn = find_cases(rtstruct).cases[0].read_contours(volume.geometry, NameMap()).masks
    known = drawn.keys() & {BODY, *read_manifest(STARTER_MODEL).organ_names}
    masks = GriddedMasks(volume.geometry, {name: drawn[name] for name in known}).on(grid)
    _, stack = read(save(slices_of(on_grid(volume, grid)), case / "ct"))
    archives.structure_set(case / "RS.dcm", stack, masks)
    return "×".join(map(str, grid.shape_zyx[::-1]))


def _command_s(*arguments: object) -> float:
    command = [sys.executable, "-m", *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), 1)


def _training(case: Path, model: Path) -> Row:
    command = [sys.executable, "-m", "finetune", "train", case, "--output", model]
    start, busy = time.perf_counter(), []
    with subprocess.Popen(
        [*command, "--steps", str(TRAINING_STEPS)], stdout=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            stepping = (model / "training/segmenter.pt").exists() and not (
                model / "segmenter.onnx"
            ).exists()
            if stepping and torch.cuda.is_available():
                busy.append(_gpu_percent())
            time.sleep(0.1)
    # So short a run may learn nothing, and is then refused after all its work.
    if run.returncode not in (0, EXIT_REFUSED):
        raise subprocess.CalledProcessError(run.returncode, run.args)
    total_s = time.perf_counter() - start
    notes = []
    for stage in "locator", "segmenter":
        saved = torch.load(model / f"training/{stage}.pt", "cpu", weights_only=True)["progress"]
        notes.append(f"{stage} {saved['step'] / saved['elapsed_s']:.1f} steps/s")
    notes.append(f"GPU {fmean(busy):.0f}% busy" if busy else "GPU use not measured")
    return Row(f"`train`, {TRAINING_STEPS} steps on one case", total_s, note=", ".join(notes))


def _gpu_percent() -> float:
    query = "nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
    return float(subprocess.check_output(query).split()[0])
