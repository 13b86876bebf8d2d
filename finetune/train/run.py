"""`train`: from folders of cases to a scored model folder."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from finetune.data.cohort import (
    PreparedCase,
    contoured_by_people,
    organ_names,
    prepare_case,
    resolution_mm,
)
from finetune.data.curation import curate
from finetune.data.selection import CaseSelection, CaseSources
from finetune.data.typical import typical_organs
from finetune.progress import Budget, ProgressDisplay
from finetune.train import pseudo
from finetune.train.branches import can_take_branches
from finetune.train.plan import Overrides, TrainingInputs
from finetune.train.recipes import Recipe, default, pseudo_label, two_step
from finetune.train.resume import claim_output, designs_digest_v1, run_digest_v1
from finetune.train.scoring import LEARNED_DICE, score_model, score_own_cases, some_of_each_organ
from finetune.train.teach import TRIAL_FOLDER, Teacher
from finetune.train.trainer import Trainer
from finetune.train.warm_start import WarmStart
from inference.errors import Code, Refusal
from inference.model.device import Device
from inference.model.manifest import (
    FILE_NAME,
    Manifest,
    Scores,
    TrainingRecord,
    read_manifest,
    write_manifest,
)
from inference.pipeline.model import Model

WORK_FOLDER = "training"
TRAINING_MINUTES = 60
# With reading, export and the check, a few cases then take under five.
TEACHING_MINUTES = 4
PLANNERS = {
    Recipe.DEFAULT: default.plan,
    Recipe.TWO_STEP_DENSENET: two_step.plan,
    Recipe.PSEUDO_LABEL: pseudo_label.plan,
}


@dataclass(frozen=True)
class TrainingRequest:
    """The options of `dicomnode-finetune train`."""

    sources: CaseSources
    output: Path
    name: str = "model"
    description: str = ""
    recipe: Recipe | None = None
    overrides: Overrides = field(default_factory=Overrides)
    parent: Path | None = None
    whole: bool = False
    minutes: float | None = None
    steps: int | None = None
    curate: bool = True
    pseudo_contours: Path | None = None
    device: Device = Device.AUTO
    seed: int = 0

    @cached_property
    def adds_branches(self) -> bool:
        """Whether the parent's weights stay as they are, and only new branches are trained."""
        if self.parent is None or self.whole:
            return False
        return can_take_branches(read_manifest(self.parent))

    @property
    def budget(self) -> Budget:
        """How long all the networks together may train."""
        default_minutes = TEACHING_MINUTES if self.adds_branches else TRAINING_MINUTES
        return Budget((self.minutes or default_minutes) * 60, self.steps)


def train(request: TrainingRequest, display: ProgressDisplay) -> Manifest:
    """Train, write and score a model. The same request again goes on from the last checkpoint."""
    device = torch_device(request.device)
    if request.whole and not request.parent:
        raise Refusal(Code.INVALID_INPUT, "--whole needs --from.")
    parent = WarmStart(request.parent, request.device) if request.parent else None
    recipe, overrides = _recipe_and_overrides(request, parent)
    selection = request.sources.select(request.seed)
    work = request.output / WORK_FOLDER
    digest = run_digest_v1(
        [case.digest for case in selection.training],
        recipe=recipe,
        overrides=overrides,
        names=request.sources.names,
        seed=request.seed,
        curate=request.curate,
        parent_digest=parent.manifest.digest if parent else None,
        adds_branches=request.adds_branches,
    )
    claim_output(work / "run.txt", digest)
    shutil.rmtree(work / "cases", ignore_errors=True)
    try:
        cases = _prepare(selection, work / "cases", display)
        if request.curate:
            cases = curate(cases)
        if parent and request.adds_branches:
            manifest = _teach(request, cases, parent, device, display)
        else:
            manifest = _learn(request, cases, (recipe, overrides), parent, device, display)
            _check_learned(request, cases, display)
    finally:
        # Patient data must not travel with the model.
        shutil.rmtree(work / "cases", ignore_errors=True)
        shutil.rmtree(work / TRIAL_FOLDER, ignore_errors=True)
    if selection.scoring:
        manifest = manifest.model_copy(update={"scores": _score(request, selection, display)})
        write_manifest(request.output, manifest)
    return manifest


def _prepare(
    selection: CaseSelection, folder: Path, display: ProgressDisplay
) -> list[PreparedCase]:
    cases = [
        prepare_case(str(case.name), case.patient, volume, masks, folder / case.digest)
        for case, volume, masks in selection.read(selection.training, display)
    ]
    if not cases:
        raise Refusal(Code.INVALID_INPUT, "No case has an organ to learn. See the report above.")
    return cases


def _teach(
    request: TrainingRequest,
    cases: list[PreparedCase],
    parent: WarmStart,
    device: torch.device,
    display: ProgressDisplay,
) -> Manifest:
    earlier = parent.manifest.training
    training = _training_record(request, Recipe(earlier.recipe), cases, parent, device)
    # The trunk is still to be served scans as blurred as those that it learned from.
    training = training.model_copy(update={"resolution_mm": earlier.resolution_mm})
    teacher = Teacher(
        parent=parent,
        output=request.output,
        work=request.output / WORK_FOLDER,
        budget=request.budget,
        rate=request.overrides.learning_rate,
        device=device,
        seed=request.seed,
        display=display,
    )
    return teacher.teach(cases, request.name, training)


def _learn(
    request: TrainingRequest,
    cases: list[PreparedCase],
    method: tuple[Recipe, Overrides],
    parent: WarmStart | None,
    device: torch.device,
    display: ProgressDisplay,
) -> Manifest:
    recipe, overrides = method
    work = request.output / WORK_FOLDER
    threads = torch.get_num_threads() if device.type == "cpu" else None
    if parent:
        cases = _with_parents_organs(cases, parent, display)
    inputs = TrainingInputs(cases, threads, request.budget.seconds / 60, overrides)
    plan = PLANNERS[recipe](inputs)
    if parent:
        plan = parent.with_own_refiners(plan, cases)
    claim_output(work / "plan.txt", designs_digest_v1(stage.design for stage in plan))
    trainer = Trainer(
        output=request.output,
        checkpoints=work,
        budget=request.budget,
        device=device,
        seed=request.seed,
        parent=parent,
        display=display,
    )
    trained = trainer.train_all(plan, inputs)
    manifest = Manifest(
        name=request.name,
        organs=typical_organs(cases),
        locator=trained.locator,
        segmenter=trained.segmenter,
        refiners=trained.refiners,
        edges=parent.manifest.edges if parent else {},
        never_scored=_never_scored(parent, cases),
        training=_training_record(request, recipe, trained.cases, parent, device),
    )
    write_manifest(request.output, manifest)
    if request.pseudo_contours:
        pseudo.export(trained.cases, request.pseudo_contours)
    return manifest


def _training_record(
    request: TrainingRequest,
    recipe: Recipe,
    cases: Sequence[PreparedCase],
    parent: WarmStart | None,
    device: torch.device,
) -> TrainingRecord:
    data, patients = request.description, len({case.patient for case in cases})
    if parent:
        data += f"; continued from {parent.manifest.name}: {parent.manifest.training.data}"
        patients += parent.manifest.training.patients_seen
    return TrainingRecord(
        recipe=recipe,
        data=data,
        cases=len(cases),
        patients=patients,
        resolution_mm=resolution_mm(cases),
        minutes=request.budget.seconds / 60,
        device=device.type,
        finished=date.today(),
        continued_from=parent.manifest.digest if parent else None,
        pseudo_contours=pseudo.count(cases),
    )


def _check_learned(
    request: TrainingRequest, cases: Sequence[PreparedCase], display: ProgressDisplay
) -> None:
    """Take back and refuse a model that cannot draw the very cases that it trained on."""
    sample = display.track(some_of_each_organ(cases), "Trying the new model")
    results = score_own_cases(Model(request.output, request.device.or_cpu), sample)
    mean_dice = fmean(results.dice_by_kind().values())
    if mean_dice < LEARNED_DICE:
        (request.output / FILE_NAME).unlink()
        raise Refusal(
            Code.NO_BETTER,
            f"The model has learned nothing: its Dice on its own cases is {mean_dice:.2f}. "
            "Repeat the command with more --minutes, or start --from starter.",
        )


def _never_scored(parent: WarmStart | None, cases: list[PreparedCase]) -> tuple[str, ...]:
    """Return the parent's organs that have still not been learned from a person's contours."""
    contoured = contoured_by_people(cases)
    inherited = parent.manifest.never_scored if parent else ()
    return tuple(name for name in inherited if name not in contoured)


def _recipe_and_overrides(
    request: TrainingRequest, parent: WarmStart | None
) -> tuple[Recipe, Overrides]:
    recipe, overrides = request.recipe or Recipe.DEFAULT, request.overrides
    if parent:
        recipe, overrides = Recipe(parent.manifest.training.recipe), parent.overrides(overrides)
        if request.recipe not in (None, recipe):
            raise Refusal(Code.INVALID_INPUT, f"--from keeps the model's recipe, {recipe}.")
    if overrides.ensemble and recipe is not Recipe.PSEUDO_LABEL:
        raise Refusal(Code.INVALID_INPUT, f"Only {Recipe.PSEUDO_LABEL} has an --ensemble.")
    return recipe, overrides


def _with_parents_organs(
    cases: list[PreparedCase], parent: WarmStart, display: ProgressDisplay
) -> list[PreparedCase]:
    """Let the parent draw those of its organs that no case has, so that they are not forgotten."""
    absent = set(parent.manifest.organ_names).difference(organ_names(cases))
    if not absent:
        return cases
    tracked = display.track(cases, "Drawing old organs")
    cases = [parent.add_pseudo_labels(case, absent) for case in tracked]
    lost = absent.difference(organ_names(cases))
    if lost:
        raise Refusal(
            Code.INVALID_INPUT,
            f"No case has {', '.join(sorted(lost))}, and the model finds none in them, so it "
            "would forget that. Add a case that has it, or omit --whole or --from.",
        )
    return cases


def _score(
    request: TrainingRequest, selection: CaseSelection, display: ProgressDisplay
) -> Scores | None:
    model = Model(request.output, request.device.or_cpu)
    display.say("The cases to score on:")
    cases = ((volume, drawn) for _, volume, drawn in selection.read(selection.scoring, display))
    return score_model(model, cases, request.sources.describe_scoring())


def torch_device(device: Device) -> torch.device:
    """Return PyTorch's device for `--device`, and refuse a GPU that is not there."""
    if device.allows_gpu and torch.cuda.is_available():
        return torch.device("cuda")
    if device is Device.CUDA:
        raise Refusal(Code.NO_GPU, "PyTorch finds no CUDA GPU. Use --device cpu.")
    return torch.device("cpu")
