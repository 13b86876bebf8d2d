"""What to train, given the data, the device and the time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.augment import Shape
from finetune.cohort import Case
from finetune.loop import Phase

LEARNING_RATE = 3e-3


@dataclass(frozen=True)
class StagePlan:
    """One network. `negative_share` of its patches show something that is no head and neck."""

    name: str
    share_of_budget: float
    spacing_mm: float
    widths: tuple[int, ...]
    window_zyx: Shape
    phases: tuple[Phase, ...]
    negative_share: float


def resolution_mm(cases: Sequence[Case]) -> tuple[float, float, float]:
    """The cohort's usual voxel along x, y and z."""
    x, y, z = np.median([case.spacing_mm for case in cases], axis=0).round(2).tolist()
    return x, y, z


def plan(on_gpu: bool, spacing_mm: float | None) -> tuple[StagePlan, StagePlan]:
    """The locator and the segmenter. Widths are multiples of 16, which vector units need."""
    batch = 4 if on_gpu else 1
    spacing_mm = spacing_mm or (2.0 if on_gpu else 2.5)
    # One window holds a usual head and neck.
    z, y, x = (16 * round(mm / spacing_mm / 16) for mm in (360, 240, 200))
    locator = StagePlan(
        name="locator",
        share_of_budget=0.13,
        spacing_mm=6.0,
        widths=(16, 32, 48, 64),
        window_zyx=(64, 48, 80),
        phases=(Phase(0.8, (32, 32, 32), 3 * batch), Phase(1.0, (48, 40, 48), 2 * batch, True)),
        negative_share=0.2,
    )
    segmenter = StagePlan(
        name="segmenter",
        share_of_budget=0.87,
        spacing_mm=spacing_mm,
        widths=(32, 48, 80, 112, 128) if on_gpu else (16, 32, 64, 96, 128),
        window_zyx=(z, y, x),
        phases=(
            Phase(0.7, (80, 80, 64) if on_gpu else (48, 48, 48), 2 * batch),
            Phase(1.0, (112, 80, 80) if on_gpu else (96, 64, 64), batch, fixed_norm=True),
        ),
        negative_share=0.02,
    )
    return locator, segmenter
