"""`--from`: teaching a finished model a few organs, while it goes on drawing the rest as before."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from finetune.data.cohort import PreparedCase, organ_names
from finetune.data.edge_rules import fit_edge_rule
from finetune.data.open_ends import with_open_ends
from finetune.data.typical import typical_organs
from finetune.progress import Budget, ProgressDisplay
from finetune.train import branches
from finetune.train.branches import BranchInTraining, TrainedBranch
from finetune.train.loop import fit
from finetune.train.patches import PatchSampler
from finetune.train.plan import Framing, Phase, StagePlan, channel_per_organ
from finetune.train.scoring import LEARNED_DICE, OwnCaseResults, score_own_cases, some_of_each_organ
from finetune.train.warm_start import WarmStart
from inference.anatomy.organs import kind_of
from inference.errors import Code, Refusal
from inference.model.manifest import Channels, Manifest, Stage, TrainingRecord, TypicalOrgan
from inference.pipeline.model import Model

TRIAL_FOLDER = "trial"
_RATE = 1e-2
_PATCH_ZYX = (48, 48, 48)
# By this much Dice on its own cases, a branch must pass the model that it is added to.
_LEAST_GAIN = 0.005


@dataclass(frozen=True)
class Teacher:
    """Adds a branch to each network of the model `parent` that draws an organ of the cases.

    `work` takes the checkpoints, and the model until it has been tried.
    """

    parent: WarmStart
    output: Path
    work: Path
    budget: Budget
    rate: float | None
    device: torch.device
    seed: int
    display: ProgressDisplay

    def teach(self, cases: Sequence[PreparedCase], name: str, training: TrainingRecord) -> Manifest:
        """Write the taught model. Leave out an organ that it has not learned; refuse if all are."""
        parent = self.parent.model
        sample = some_of_each_organ(cases)
        before = score_own_cases(parent, self.display.track(sample, "Trying the old model"))
        if not before.shifts_mm:
            raise Refusal(
                Code.NOT_HEAD_AND_NECK,
                f"{parent.manifest.name} finds no head and neck in these cases. Omit --from.",
            )
        described = _described(parent.manifest, cases, sample, before)
        described = described.model_copy(update={"name": name, "training": training})
        trained = self._train(parent.manifest, with_open_ends(cases))

        trial = self.work / TRIAL_FOLDER
        organs = branches.taught_organs(trained)
        branches.write_with_branches(self.parent.folder, trained, described, organs, trial)
        tracked = self.display.track(sample, "Trying the new model")
        after = score_own_cases(Model(trial, parent.device), tracked)
        learned = self._learned_kinds(before, after)
        if not learned:
            raise Refusal(
                Code.NO_BETTER,
                "The model has learned nothing: it draws no organ of its own cases better than "
                "before. Check the contours, or give it more --minutes.",
            )
        kept = {organ for organ in organs if kind_of(organ) in learned}
        return branches.take_organs(self.parent.folder, trial, kept, self.output)

    def _train(self, parent: Manifest, cases: Sequence[PreparedCase]) -> list[TrainedBranch | None]:
        """Train the branches. They share the budget by their numbers of channels."""
        stages = branches.drawing_stages(parent)
        channels_by_stage = _channels_to_teach(parent, organ_names(cases))
        total = sum(map(len, channels_by_stage))
        trained: list[TrainedBranch | None] = []
        for stage, channels in zip(stages, channels_by_stage, strict=True):
            if not channels:
                trained.append(None)
                continue
            plan = self._plan(parent, stage, channels, len(channels) / total)
            budget = self.budget.share(plan.share_of_budget)
            torch.manual_seed(self.seed)
            network = BranchInTraining(self.parent.folder, stage, channels, self.device)
            done = fit(
                network,
                PatchSampler(cases, plan),
                plan,
                budget=budget,
                seed=self.seed,
                device=self.device,
                checkpoint=self.work / f"{plan.name}.pt",
                report=self.display.stage(plan.name, budget),
            )
            trained.append(network.finished(done.step))
        return trained

    def _plan(self, parent: Manifest, stage: Stage, channels: Channels, share: float) -> StagePlan:
        # The trunk cannot adjust, so it must see the cases as blurred as it is served them.
        resolution_mm = stage.design.resolution_mm or parent.training.resolution_mm
        design = stage.design.model_copy(
            update={"channels": channels, "resolution_mm": resolution_mm}
        )
        framing, patch_zyx, batch = Framing.CENTRED, design.window_zyx, 1
        if stage is parent.segmenter:
            framing, patch_zyx, batch = Framing.NEAR, _PATCH_ZYX, 2
        return StagePlan(
            name=Path(stage.graphs[0].file).stem,
            share_of_budget=share,
            design=design,
            # A few patients' patches would spoil the statistics of batch norm.
            phases=(Phase(1, patch_zyx, batch, fixed_norm=True),),
            rate=self.rate or _RATE,
            framing=framing,
        )

    def _learned_kinds(self, before: OwnCaseResults, after: OwnCaseResults) -> set[str]:
        """Return the organs, without their sides, that are drawn better now. Report on each."""
        old, new = before.dice_by_kind(), after.dice_by_kind()
        learned = set()
        self.display.say("Dice on its own cases, before and after:")
        for kind in new:
            line = f"  {kind:22}{old[kind]:.3f}  {new[kind]:.3f}"
            if new[kind] >= max(LEARNED_DICE, old[kind] + _LEAST_GAIN):
                learned.add(kind)
            else:
                line += "  not learned, so it is left as it was"
            self.display.say(line)
        return learned


def _channels_to_teach(parent: Manifest, organs: Sequence[str]) -> list[Channels]:
    """Give each organ to the network that draws it last, and a new one to the segmenter."""
    of_refiners: list[Channels] = []
    refined: set[str] = set()
    for refiner in parent.refiners:
        channels = refiner.design.channels
        of_refiners.append(tuple(names for names in channels if set(names).intersection(organs)))
        refined.update(refiner.design.organ_names)
    return [channel_per_organ([name for name in organs if name not in refined]), *of_refiners]


def _described(
    parent: Manifest,
    cases: Sequence[PreparedCase],
    sample: Sequence[PreparedCase],
    before: OwnCaseResults,
) -> Manifest:
    """Return the parent's manifest with the size, place and edge rule of each organ in `cases`."""
    organs = {organ.name: organ for organ in parent.organs}
    edges = dict(parent.edges)
    for own in typical_organs(cases):
        name = own.name
        centre_mm = organs[name].centre_mm if name in organs else _centre_mm(name, before)
        organs[name] = TypicalOrgan(
            name=name, cases=own.cases, volume_ml=own.volume_ml, centre_mm=centre_mm
        )
        if rule := fit_edge_rule(sample, name, edges.pop(name, None)):
            edges[name] = rule
    return parent.model_copy(update={"organs": tuple(organs.values()), "edges": edges})


def _centre_mm(name: str, before: OwnCaseResults) -> tuple[float, float, float]:
    """Return where a new organ lies in the parent's layout of organs."""
    centres_mm = []
    for case, shift_mm in before.shifts_mm.items():
        if name in case.labels:
            centres_mm.append(case.labels[name].centre_mm - shift_mm)
    if not centres_mm:
        reason = f"The model finds no head and neck in the cases that have {name}. Remove those."
        raise Refusal(Code.NOT_HEAD_AND_NECK, reason)
    x, y, z = np.median(centres_mm, axis=0).round(1).tolist()
    return x, y, z
