"""Fine-tuning a served model's networks on signed-off cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from finetune.data.cohort import PreparedCase, contoured_by_people, resolution_mm
from finetune.nnunet.trainable import TrainableNnUnet, can_train
from finetune.progress import Budget, TrainingProgress
from finetune.train import loss
from finetune.train.export import load_network, replace_weights
from finetune.train.loop import fit
from finetune.train.patches import PatchSampler
from finetune.train.plan import Framing, Phase, StagePlan
from inference.model.manifest import (
    Graph,
    ImportedSegmenter,
    Manifest,
    NetworkDesign,
    NnUnetPart,
    Stage,
    copy_graphs,
    read_manifest,
    write_manifest,
)

_RATE = 3e-3
_PATCH_ZYX = (64, 48, 48)
_LOSSES = {"plain-unet": loss.softmax_dice_and_entropy, "densenet": loss.dual_entropy}


def tunable_organs(manifest: Manifest) -> set[str]:
    """Return the organs that a network of this model can be fine-tuned on."""
    if isinstance(manifest.segmenter, Stage):
        return set(manifest.organ_names)
    return {name for part in manifest.segmenter.parts if can_train(part) for name in part.organs}


@dataclass(frozen=True)
class FineTuner:
    """Fine-tunes the model folder `start` into `output`.

    Checkpoints in `work` let a killed run resume. `steps` are shared among the networks that draw a
    signed-off organ, and the others are copied. Of an ensemble, only the first network is kept.
    """

    start: Path
    output: Path
    work: Path
    cases: Sequence[PreparedCase]
    device: torch.device
    steps: int
    report: Callable[[TrainingProgress], None]

    def tune(self) -> None:
        """Write the tuned model."""
        manifest = read_manifest(self.start)
        signed = contoured_by_people(self.cases)
        self.output.mkdir(parents=True, exist_ok=True)
        self._copy(manifest.locator.graphs)
        if isinstance(manifest.segmenter, ImportedSegmenter):
            parts = manifest.segmenter.parts
            steps = self._share_steps(
                [can_train(p) and bool(signed & p.organs.keys()) for p in parts]
            )
            changes: dict[str, object] = {
                "segmenter": ImportedSegmenter(parts=tuple(map(self._part, parts, steps)))
            }
        else:
            refined = [set(stage.design.organ_names) for stage in manifest.refiners]
            final = [set(manifest.organ_names).difference(*refined), *refined]
            first, *others = self._share_steps([bool(signed & names) for names in final])
            refiners = zip(manifest.refiners, others, strict=True)
            changes = {
                "segmenter": self._stage(manifest.segmenter, first, set().union(*refined)),
                "refiners": tuple(self._stage(*pair) for pair in refiners),
            }
        training = manifest.training.model_copy(update={"continued_from": manifest.digest})
        changes |= {"name": "tuned", "training": training, "scores": None}
        write_manifest(self.output, manifest.model_copy(update=changes))

    def _share_steps(self, is_tuned: list[bool]) -> list[int]:
        """Return each network's steps: an equal share if it is tuned, and otherwise 0."""
        steps_each = max(self.steps // sum(is_tuned), 1)
        return [steps_each if tuned else 0 for tuned in is_tuned]

    def _stage(self, stage: Stage, steps: int, redrawn: set[str] | None = None) -> Stage:
        """Tune or copy one network.

        For the segmenter, `redrawn` are the organs that it only places for a refiner.
        """
        if not steps:
            self._copy(stage.graphs)
            return stage
        design, network = stage.design, load_network(self.start, stage)
        framing = Framing.CENTRED if redrawn is None else Framing.NEAR
        takes_any_patch = framing is Framing.NEAR and design.network == "unet"
        plan = _plan(stage.graphs[0], design, _PATCH_ZYX if takes_any_patch else design.window_zyx)
        self._fit(network, replace(plan, framing=framing, redrawn=frozenset(redrawn or ())), steps)
        graph = self._write(network, stage.graphs[0])
        # It has now seen this scanner's sharpness, and need not be served a blurred scan.
        design = design.model_copy(update={"resolution_mm": resolution_mm(self.cases)})
        return Stage(design=design, graphs=(graph,), steps=stage.steps + steps)

    def _part(self, part: NnUnetPart, steps: int) -> NnUnetPart:
        if not steps:
            self._copy(part.graphs)
            return part
        network = TrainableNnUnet(self.start, part)
        self._fit(network, _plan(part.graphs[0], network.design, network.design.window_zyx), steps)
        graph = self._write(network.inner, part.graphs[0])
        # It has learned this patient the right way round only.
        return part.model_copy(update={"graphs": (graph,), "mirror_axes": ()})

    def _fit(self, network: nn.Module, plan: StagePlan, steps: int) -> None:
        fit(
            network,
            PatchSampler(self.cases, plan),
            plan,
            budget=Budget(0, steps),
            seed=0,
            device=self.device,
            checkpoint=self.work / f"{plan.name}.pt",
            report=self.report,
        )

    def _write(self, network: nn.Module, graph: Graph) -> Graph:
        return replace_weights(network, self.start, graph, self.output / graph.file)

    def _copy(self, graphs: Sequence[Graph]) -> None:
        copy_graphs(graphs, self.start, self.output)


def _plan(graph: Graph, design: NetworkDesign, patch_zyx: tuple[int, int, int]) -> StagePlan:
    return StagePlan(
        name=Path(graph.file).stem,
        share_of_budget=1,
        design=design,
        # One patient's few patches would spoil the statistics of batch norm.
        phases=(Phase(1, patch_zyx, 1, fixed_norm=True),),
        loss=_LOSSES.get(design.network, loss.dice_and_entropy),
        rate=_RATE,
        # The general model is the one that notices a resection.
        resected_share=0,
        mirrored=False,
        streaked=True,
    )
