"""Training one network of the build, with the product's own loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rich.progress
import torch
from torch import nn

from finetune.data.accessories import add_tight_bolus
from finetune.networks import build
from finetune.progress import Budget, ProgressDisplay
from finetune.train.loop import fit
from finetune.train.patches import Patch, Sampler
from finetune.train.plan import StagePlan
from finetune.train.run import torch_device
from inference.model.device import Device
from inference.model.manifest import Shape, Spacing


@dataclass(frozen=True)
class MixedSampler:
    """Draws from each sampler with its share of the patches."""

    samplers: Sequence[Sampler]
    shares: Sequence[float]

    def draw(self, rng: np.random.Generator, shape: Shape) -> Patch:
        return self.samplers[rng.choice(len(self.samplers), p=self.shares)].draw(rng, shape)


@dataclass(frozen=True)
class UnderBolus:
    """Puts another sampler's patches under the bolus that is hardest to tell from a parotid."""

    sampler: Sampler
    spacing_zyx_mm: Spacing

    def draw(self, rng: np.random.Generator, shape: Shape) -> Patch:
        patch = self.sampler.draw(rng, shape)
        return patch._replace(hu=add_tight_bolus(rng, patch.hu[0], self.spacing_zyx_mm)[None])


def new_network(plan: StagePlan) -> nn.Module:
    torch.manual_seed(0)
    return build(plan.design)


def train_network(
    network: nn.Module, plan: StagePlan, sampler: Sampler, steps: int, checkpoint: Path
) -> float:
    """Train for `steps`, going on from `checkpoint` if it exists. Returns the minutes in all."""
    budget = Budget(0, steps)
    with rich.progress.Progress() as bars:
        done = fit(
            network,
            sampler,
            plan,
            budget=budget,
            seed=0,
            device=torch_device(Device.AUTO),
            checkpoint=checkpoint,
            report=ProgressDisplay(bars).stage(plan.name, budget),
        )
    return done.elapsed_s / 60
