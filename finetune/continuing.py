"""`--from`: a new run that starts with the networks of a finished model."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from finetune.cohort import Case, with_labels
from finetune.export import load_network
from finetune.networks import build
from finetune.plan import Overrides, StagePlan
from inference.device import Device
from inference.engine import Engine
from inference.manifest import Stage
from inference.refusal import Code, Refusal

# At the full rate a few new cases would wipe out what many old ones taught. A new organ needs it.
_SHARE_OF_RATE = 1 / 3


class Parent:
    def __init__(self, folder: Path, device: Device) -> None:
        self._folder = folder
        self._engine = Engine(folder, device)
        self.manifest = self._engine.manifest
        if not isinstance(self.manifest.segmenter, Stage):
            raise Refusal(
                Code.INVALID_MODEL, f"{folder} was imported, and cannot be trained on. Omit --from."
            )
        self._segmenter = self.manifest.segmenter

    def overrides(self, asked: Overrides) -> Overrides:
        """The spacing and width at which the recipe plans the parent's networks again."""
        if asked.spacing_mm or asked.width:
            raise Refusal(
                Code.INVALID_INPUT,
                "--from keeps the spacing and width. Omit those options.",
            )
        design = self._segmenter.design
        if design.network == "densenet":
            return replace(asked, spacing_mm=design.spacing_zyx_mm[2] / 2, width=design.widths[1])
        return replace(asked, spacing_mm=design.spacing_zyx_mm[2], width=design.widths[0])

    def remind(self, case: Case, names: set[str]) -> Case:
        """Draw the organs that no new case has, or training would make the model forget them."""
        volume = case.scan.read()
        try:
            masks = self._engine.segment(volume).masks
        except Refusal:
            return case
        masks = {name: masks[name] for name in sorted(names & masks.keys())}
        return with_labels(case, masks, volume.geometry, pseudo=True)

    def hand_down(self, plan: StagePlan, fold: int) -> tuple[StagePlan, nn.Module]:
        """The plan in the shape of the parent's network for that job, and that network."""
        stage = self._stage_for(plan)
        if stage is None:
            return plan, build(plan.design)
        kept = stage.design.model_dump(include={"widths", "range_hu", "spacing_zyx_mm"})
        design = plan.design.model_copy(update=kept)
        network = load_network(self._folder, stage, design, fold)
        nothing_new = set(design.channels) <= set(stage.design.channels)
        rate = plan.rate * (_SHARE_OF_RATE if nothing_new else 1)
        return replace(plan, design=design, rate=rate), network

    def _stage_for(self, plan: StagePlan) -> Stage | None:
        if plan.name in ("locator", "segmenter"):
            return self.manifest.locator if plan.name == "locator" else self._segmenter
        for stage in self.manifest.refiners:
            if set(stage.design.channels) & set(plan.design.channels):
                return stage
        return None
