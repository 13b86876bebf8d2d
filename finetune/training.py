"""`train`: from folders of cases to a scored model folder."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from statistics import fmean

import torch

from finetune import pseudo
from finetune.cohort import Case, organ_names, prepare, resolution_mm
from finetune.continuing import Parent
from finetune.loop import Budget
from finetune.plan import Brief, Overrides
from finetune.progress import Display
from finetune.recipes import Recipe, default, pseudo_label, two_step
from finetune.trainer import Trainer
from finetune.typical import typical_organs
from inference import nifti
from inference.device import Device
from inference.engine import Engine
from inference.geometry import Volume
from inference.manifest import FILE_NAME, Manifest, Scores, Training, write_manifest
from inference.mask import Mask, dice
from inference.refusal import Code, Refusal

WORK_FOLDER = "training"
PLANNERS = {
    Recipe.DEFAULT: default.plan,
    Recipe.TWO_STEP_DENSENET: two_step.plan,
    Recipe.PSEUDO_LABEL: pseudo_label.plan,
}


@dataclass(frozen=True)
class Request:
    """The options of `dicomnode-finetune train`."""

    data: Sequence[Path]
    output: Path
    name: str = "model"
    description: str = ""
    validation: Sequence[Path] = ()
    recipe: Recipe | None = None
    overrides: Overrides = field(default_factory=Overrides)
    parent: Path | None = None
    minutes: float = 60
    steps: int | None = None
    max_cases: int | None = None
    pseudo_contours: Path | None = None
    missing_is_background: bool = False
    device: Device = Device.AUTO
    seed: int = 0


def train(request: Request, display: Display) -> Manifest:
    """Run again with the same request, this goes on from the last checkpoint."""
    device = _torch_device(request.device)
    parent = Parent(request.parent, request.device) if request.parent else None
    recipe, overrides = _method(request, parent)
    scans, held_out = _find_scans(request.data), _find_scans(request.validation)
    if shared := scans.keys() & held_out.keys():
        raise Refusal(
            Code.INVALID_INPUT,
            f"{held_out[shared.pop()]} is also a training case. Score on other patients.",
        )
    scans = dict(sorted(scans.items())[: request.max_cases])
    work = request.output / WORK_FOLDER
    settings = [recipe, overrides, request.seed, request.missing_is_background]
    _claim(work / "run.txt", repr([sorted(scans), settings, parent and parent.manifest.digest]))
    cases = []
    for digest, ct in display.track(scans.items(), "Reading cases"):
        cases.append(prepare(str(ct.parent), digest, *_read_case(ct), work / "cases" / digest))
    if not (cases := [case for case in cases if case.labels]):
        raise Refusal(Code.INVALID_INPUT, f"No case has a mask in {nifti.MASK_FOLDER}/.")
    if parent:
        cases = _reminded(cases, parent, display)

    threads = torch.get_num_threads() if device.type == "cpu" else None
    brief = Brief(cases, threads, request.minutes, overrides)
    plan = PLANNERS[recipe](brief)
    _claim(work / "plan.txt", repr([stage.design for stage in plan]))
    trainer = Trainer(
        output=request.output,
        checkpoints=work,
        budget=Budget(request.minutes * 60, request.steps),
        device=device,
        seed=request.seed,
        parent=parent,
        missing_is_background=request.missing_is_background,
        display=display,
    )
    trained = trainer.carry_out(plan, brief)
    manifest = Manifest(
        name=request.name,
        organs=typical_organs(cases),
        locator=trained.locator,
        segmenter=trained.segmenter,
        refiners=trained.refiners,
        training=Training(
            recipe=recipe,
            data=request.description,
            cases=len(cases),
            resolution_mm=resolution_mm(cases),
            minutes=request.minutes,
            device=device.type,
            finished=date.today(),
            continued_from=parent.manifest.digest if parent else None,
            pseudo_contours=pseudo.count(trained.cases),
        ),
    )
    write_manifest(request.output, manifest)
    if request.pseudo_contours:
        pseudo.export(trained.cases, request.pseudo_contours)
    shutil.rmtree(work / "cases")  # Patient data must not travel with the model.
    if held_out:
        scores = _score(request, list(held_out.values()), display)
        manifest = manifest.model_copy(update={"scores": scores})
        write_manifest(request.output, manifest)
    return manifest


def _method(request: Request, parent: Parent | None) -> tuple[Recipe, Overrides]:
    recipe, overrides = request.recipe or Recipe.DEFAULT, request.overrides
    if parent:
        recipe, overrides = Recipe(parent.manifest.training.recipe), parent.overrides(overrides)
        if request.recipe not in (None, recipe):
            raise Refusal(Code.INVALID_INPUT, f"--from keeps the model's recipe, {recipe}.")
    if overrides.ensemble and recipe is not Recipe.PSEUDO_LABEL:
        raise Refusal(Code.INVALID_INPUT, f"Only {Recipe.PSEUDO_LABEL} has an --ensemble.")
    return recipe, overrides


def _reminded(cases: list[Case], parent: Parent, display: Display) -> list[Case]:
    if not (absent := set(parent.manifest.organ_names).difference(organ_names(cases))):
        return cases
    cases = [parent.remind(case, absent) for case in display.track(cases, "Drawing old organs")]
    if lost := absent.difference(organ_names(cases)):
        raise Refusal(
            Code.INVALID_INPUT,
            f"No case has {', '.join(sorted(lost))}, and the model finds none in them, so it "
            "would forget that. Add a case that has it, or omit --from.",
        )
    return cases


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
    found: dict[str, Path] = {}
    for root in roots:
        folders = [Path(folder) for folder, _, _ in sorted(os.walk(root, followlinks=True))]
        if not (scans := list(filter(None, map(nifti.find_ct, folders)))):
            raise Refusal(Code.INVALID_INPUT, f"No ct.nii.gz in or below {root}.")
        found |= {hashlib.sha256(ct.read_bytes()).hexdigest()[:16]: ct for ct in scans}
    return found


def _read_case(ct: Path) -> tuple[Volume, dict[str, Mask]]:
    volume = nifti.read_volume(ct)
    return volume, nifti.read_masks(ct.parent, volume.geometry)


def _claim(note: Path, run: str) -> None:
    """Refuse an output folder that holds another model, or another run's checkpoints."""
    output = note.parent.parent
    if note.read_text() != run if note.exists() else (output / FILE_NAME).exists():
        raise Refusal(
            Code.INVALID_INPUT,
            f"{output} holds a model trained on other cases or settings. Choose another --output.",
        )
    note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    note.write_text(run)
