"""Fine-tuning a served model's networks on signed-off cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from finetune import loss
from finetune.cohort import Case, resolution_mm
from finetune.export import export, load_network
from finetune.loop import Budget, Progress, fit
from finetune.patches import PatchSampler
from finetune.plan import Framing, Phase, StagePlan
from inference.manifest import Stage, read_graph, read_manifest, write_graph, write_manifest

RATE = 3e-3
_PATCH_ZYX = (64, 48, 48)
_LOSSES = {"plain-unet": loss.softmax_dice_and_entropy, "densenet": loss.dual_entropy}


@dataclass(frozen=True)
class Tuner:
    """`steps` are shared among the networks. Checkpoints in `work` let a killed run resume."""

    work: Path
    device: torch.device
    steps: int
    report: Callable[[Progress], None]

    def tune(self, start: Path, cases: Sequence[Case], output: Path) -> None:
        """Write a model folder like `start`, which must be one that `train` made."""
        manifest = read_manifest(start)
        signed = {name for case in cases for name, own in case.labels.items() if not own.pseudo}
        refined = {name for stage in manifest.refiners for name in stage.design.organ_names}
        stages = [manifest.locator, cast(Stage, manifest.segmenter), *manifest.refiners]
        wanted = [set(), signed - refined, *[signed] * len(manifest.refiners)]
        framings = [Framing.LANDMARKS, Framing.NEAR, *[Framing.CENTRED] * len(manifest.refiners)]
        chosen = [
            bool(names & set(s.design.organ_names)) for s, names in zip(stages, wanted, strict=True)
        ]
        output.mkdir(parents=True, exist_ok=True)
        for number, stage in enumerate(stages):
            if chosen[number]:
                steps = max(self.steps // sum(chosen), 1)
                stages[number] = self._tuned(start, stage, cases, framings[number], steps, output)
            else:
                for graph in stage.graphs:
                    write_graph(output / graph.file, read_graph(start, graph))
        # It has now seen this scanner's sharpness, and need not be served a blurred scan.
        training = manifest.training.model_copy(
            update={"resolution_mm": resolution_mm(cases), "continued_from": manifest.digest}
        )
        changes = {"name": "tuned", "segmenter": stages[1], "refiners": tuple(stages[2:])}
        write_manifest(
            output, manifest.model_copy(update=changes | {"training": training, "scores": None})
        )

    def _tuned(
        self,
        start: Path,
        stage: Stage,
        cases: Sequence[Case],
        framing: Framing,
        steps: int,
        output: Path,
    ) -> Stage:
        """Of an ensemble, the first network alone goes on."""
        design = stage.design
        roaming = framing is Framing.NEAR and design.network == "unet"
        plan = StagePlan(
            name=Path(stage.graphs[0].file).stem,
            share_of_budget=1,
            design=design,
            # One patient's few patches would spoil the statistics of batch norm.
            phases=(Phase(1, _PATCH_ZYX if roaming else design.window_zyx, 1, fixed_norm=True),),
            loss=_LOSSES.get(design.network, loss.dice_and_entropy),
            rate=RATE,
            framing=framing,
            mirrored=False,
        )
        network = load_network(start, stage)
        fit(
            network,
            PatchSampler(cases, plan),
            plan,
            budget=Budget(0, steps),
            seed=0,
            device=self.device,
            checkpoint=self.work / f"{plan.name}.pt",
            report=self.report,
        )
        graph = export(network, design.window_zyx, output / f"{plan.name}.onnx")
        return Stage(design=design, graphs=(graph,), steps=stage.steps + steps)
