"""`--from` with `--whole`: a new run that starts with the networks of a finished model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from finetune.data.cohort import PreparedCase, contoured_by_people, with_labels
from finetune.networks import build
from finetune.train.export import load_network
from finetune.train.plan import Framing, Overrides, Phase, StagePlan, TrainingPlan
from inference.errors import Code, Refusal
from inference.model.device import Device
from inference.model.manifest import Stage, copy_graphs
from inference.pipeline.model import Model

# At the full rate a few new cases would wipe out what many old ones taught. A new organ needs it.
_SHARE_OF_RATE = 1 / 3
_REFINER_SHARE = 0.08


class WarmStart:
    """The parent model of a run: its networks are the starting point of the new ones."""

    def __init__(self, folder: Path, device: Device) -> None:
        self.folder = folder
        self.model = Model(folder, device)
        self.manifest = self.model.manifest
        if not isinstance(self.manifest.segmenter, Stage):
            raise Refusal(
                Code.INVALID_MODEL, f"{folder} was imported, and cannot be trained on. Omit --from."
            )
        self._segmenter = self.manifest.segmenter

    def overrides(self, asked: Overrides) -> Overrides:
        """Return the spacing and width at which the recipe plans the parent's networks again."""
        if asked.spacing_mm or asked.width:
            raise Refusal(
                Code.INVALID_INPUT,
                "--from keeps the spacing and width. Omit those options.",
            )
        design = self._segmenter.design
        if design.network == "densenet":
            return replace(asked, spacing_mm=design.spacing_zyx_mm[2] / 2, width=design.widths[1])
        return replace(asked, spacing_mm=design.spacing_zyx_mm[2], width=design.widths[0])

    def add_pseudo_labels(self, case: PreparedCase, names: set[str]) -> PreparedCase:
        """Add the parent's drawing of the organs `names` to a case."""
        volume = case.scan.read()
        try:
            masks = self.model.segment(volume).masks
        except Refusal:
            return case
        masks = {name: masks[name] for name in sorted(names & masks.keys())}
        return with_labels(case, masks, volume.geometry, pseudo=True)

    def with_own_refiners(self, plan: TrainingPlan, cases: Sequence[PreparedCase]) -> TrainingPlan:
        """Keep the refiners that draw whole regions, which no recipe plans.

        One whose organs nobody has contoured in `cases` gets no share of the time, and is copied.
        """
        stages = [stage for stage in self.manifest.refiners if stage.design.regions]
        if not stages:
            return plan
        contoured = contoured_by_people(cases)
        redrawn = {name for stage in stages for name in stage.design.organ_names}
        refiners = []
        for planned in plan.refiners:
            channels = tuple(filter(redrawn.isdisjoint, planned.design.channels))
            if channels:
                design = planned.design.model_copy(update={"channels": channels})
                refiners.append(replace(planned, design=design))
        for stage in stages:
            has_contours = not contoured.isdisjoint(stage.design.organ_names)
            refiners.append(
                StagePlan(
                    name=Path(stage.graphs[0].file).stem,
                    share_of_budget=_REFINER_SHARE if has_contours else 0,
                    design=stage.design,
                    phases=(Phase(1, stage.design.window_zyx, 1, fixed_norm=True),),
                    framing=Framing.CENTRED,
                )
            )
        share = 1 - plan.locator.share_of_budget - sum(each.share_of_budget for each in refiners)
        segmenter = replace(plan.segmenter, share_of_budget=share, redrawn=frozenset(redrawn))
        return replace(plan, segmenter=segmenter, refiners=tuple(refiners))

    def copy_stage(self, plan: StagePlan, output: Path) -> Stage:
        """Write the parent's network for that job, unchanged."""
        stage = next(stage for stage in self.manifest.refiners if stage.design == plan.design)
        copy_graphs(stage.graphs, self.folder, output)
        return stage

    def start_network(self, plan: StagePlan, fold: int) -> tuple[StagePlan, nn.Module]:
        """Return the plan in the shape of the parent's network, and that network."""
        stage = self._stage_for(plan)
        if stage is None:
            return plan, build(plan.design)
        kept = stage.design.model_dump(include={"widths", "range_hu", "spacing_zyx_mm", "branches"})
        design = plan.design.model_copy(update=kept)
        network = load_network(self.folder, stage, design, fold)
        nothing_new = set(design.channels) <= set(stage.design.channels)
        rate = plan.rate * (_SHARE_OF_RATE if nothing_new else 1)
        return replace(plan, design=design, rate=rate), network

    def _stage_for(self, plan: StagePlan) -> Stage | None:
        if plan.name == "locator":
            return self.manifest.locator
        if plan.name == "segmenter":
            return self._segmenter
        for stage in self.manifest.refiners:
            if set(stage.design.channels) & set(plan.design.channels):
                return stage
        return None
