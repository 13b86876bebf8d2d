"""`train`: from folders of cases to a scored model folder."""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from statistics import fmean

import torch

from finetune import recipe
from finetune.cohort import Case, organ_names, prepare
from finetune.export import export
from finetune.loop import fit
from finetune.network import UNet
from finetune.patches import PatchSampler
from finetune.progress import Display
from finetune.typical import typical_organs
from inference import nifti
from inference.device import Device
from inference.engine import Engine
from inference.geometry import Volume
from inference.manifest import FILE_NAME, Manifest, Scores, Stage, Training, write_manifest
from inference.mask import Mask, dice
from inference.refusal import Code, Refusal

WORK_FOLDER = "training"


@dataclass(frozen=True)
class Request:
    data: Sequence[Path]
    validation: Sequence[Path]
    output: Path
    name: str
    description: str
    minutes: float
    spacing_mm: float | None
    device: Device
    seed: int


def train(request: Request, display: Display) -> Manifest:
    """Run again with the same request, this goes on from the last checkpoint."""
    device = _torch_device(request.device)
    plans = recipe.plan(device.type == "cuda", request.spacing_mm)
    scans, held_out = _find_scans(request.data), _find_scans(request.validation)
    if shared := scans.keys() & held_out.keys():
        raise Refusal(
            Code.INVALID_INPUT,
            f"{held_out[shared.pop()]} is also a training case. Score on other patients.",
        )
    work = _claim(request.output, json.dumps([sorted(scans), repr(plans), request.seed]))
    cases = []
    for digest, ct in display.track(scans.items(), "Reading cases"):
        cases.append(prepare(*_read_case(ct), work / "cases" / digest))
    if not (organs := organ_names(cases)):
        raise Refusal(Code.INVALID_INPUT, f"No case has a mask in {nifti.MASK_FOLDER}/.")
    typical = typical_organs(cases)
    stages = {p.name: _train_stage(p, cases, organs, request, device, display) for p in plans}
    manifest = Manifest(
        name=request.name,
        organs=typical,
        locator=stages["locator"],
        segmenter=stages["segmenter"],
        training=Training(
            data=request.description,
            cases=len(cases),
            resolution_mm=recipe.resolution_mm(cases),
            minutes=request.minutes,
            device=device.type,
            finished=date.today(),
        ),
    )
    write_manifest(request.output, manifest)
    shutil.rmtree(work / "cases")  # Patient data must not travel with the model.
    if held_out:
        scores = _score(request, list(held_out.values()), display)
        manifest = manifest.model_copy(update={"scores": scores})
        write_manifest(request.output, manifest)
    return manifest


def _train_stage(
    plan: recipe.StagePlan,
    cases: Sequence[Case],
    organs: list[str],
    request: Request,
    device: torch.device,
    display: Display,
) -> Stage:
    torch.manual_seed(request.seed)
    network = UNet(plan.widths, len(organs))
    budget_s = request.minutes * 60 * plan.share_of_budget
    done = fit(
        network,
        PatchSampler(cases, organs, plan.spacing_mm, plan.negative_share),
        plan.phases,
        budget_s=budget_s,
        rate=recipe.LEARNING_RATE,
        seed=request.seed,
        device=device,
        checkpoint=request.output / WORK_FOLDER / f"{plan.name}.pt",
        report=display.stage(plan.name, budget_s),
    )
    graph = request.output / f"{plan.name}.onnx"
    return Stage(
        graph=graph.name,
        sha256=export(network, plan.window_zyx, graph),
        widths=plan.widths,
        spacing_mm=plan.spacing_mm,
        window_zyx=plan.window_zyx,
        steps=done.step,
    )


def _score(request: Request, scans: list[Path], display: Display) -> Scores:
    """Through the engine that serves, so that a refused scan or withheld organ scores 0."""
    engine = Engine(request.output, Device.AUTO)
    scores = defaultdict(list)
    for ct in display.track(scans, "Scoring"):
        volume, drawn = _read_case(ct)
        try:
            masks = engine.segment(volume).masks
        except Refusal:
            masks = {}
        for name in drawn.keys() & engine.manifest.organ_names:
            scores[name].append(dice(masks.get(name), drawn[name]))
    return Scores(
        data=", ".join("/".join(path.resolve().parts[-2:]) for path in request.validation),
        cases=len(scans),
        dice={name: round(fmean(scores[name]), 3) for name in sorted(scores)},
    )


def _torch_device(device: Device) -> torch.device:
    if device is Device.CUDA and not torch.cuda.is_available():
        raise Refusal(Code.NO_GPU, "PyTorch finds no CUDA GPU. Use --device cpu.")
    return torch.device("cuda" if device is not Device.CPU and torch.cuda.is_available() else "cpu")


def _find_scans(roots: Sequence[Path]) -> dict[str, Path]:
    """Every case's CT at or below `roots`, by its hash, so that a copy counts once."""
    found = {}
    for root in roots:
        folders = [Path(folder) for folder, _, _ in sorted(os.walk(root, followlinks=True))]
        if not (scans := list(filter(None, map(nifti.find_ct, folders)))):
            raise Refusal(Code.INVALID_INPUT, f"No ct.nii.gz in or below {root}.")
        found |= {hashlib.sha256(ct.read_bytes()).hexdigest()[:16]: ct for ct in scans}
    return found


def _read_case(ct: Path) -> tuple[Volume, dict[str, Mask]]:
    volume = nifti.read_volume(ct)
    return volume, nifti.read_masks(ct.parent, volume.geometry)


def _claim(output: Path, run: str) -> Path:
    """The work folder, unless `output` holds another model or another run's checkpoints."""
    note = output / WORK_FOLDER / "run.json"
    if note.read_text() != run if note.exists() else (output / FILE_NAME).exists():
        raise Refusal(
            Code.INVALID_INPUT,
            f"{output} holds a model trained on other cases or settings. Choose another --output.",
        )
    note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    note.write_text(run)
    return note.parent
