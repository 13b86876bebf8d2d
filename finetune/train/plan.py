"""What a recipe is given, and what it returns: the networks to train, and how."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import ArrayLike

from finetune.data.cohort import PreparedCase, organ_names
from finetune.train.loss import Loss, dice_and_entropy
from finetune.train.optimiser import OptimiserName
from inference.anatomy.organs import side_of
from inference.image.geometry import Array
from inference.model.manifest import NetworkDesign, Shape


@dataclass(frozen=True)
class Overrides:
    """The user's options that overrule a recipe.

    None leaves the choice to the recipe. None of them touches the locator.
    """

    spacing_mm: float | None = None
    width: int | None = None
    learning_rate: float | None = None
    ensemble: bool = False


@dataclass(frozen=True)
class TrainingInputs:
    """The cases, the machine and the time that a recipe plans for.

    `threads` is None on a GPU.
    """

    cases: Sequence[PreparedCase]
    threads: int | None
    minutes: float
    overrides: Overrides

    @property
    def organs(self) -> list[str]:
        """The organs that any case has, sorted."""
        return organ_names(self.cases)

    def extent_zyx_mm(self, name: str) -> Array:
        """Return the 90th percentile of an organ's extent along each axis."""
        sizes = [np.ptp(c.labels[name].bounds_mm, axis=0) for c in self.cases if name in c.labels]
        return np.quantile(sizes, 0.9, axis=0)[::-1]


class Framing(Enum):
    """Where patches are cut, and what they are labelled with."""

    NEAR = auto()  # Somewhere near an organ.
    CENTRED = auto()  # On the middle of an organ or region, as a refiner is served.
    LANDMARKS = auto()  # As NEAR, but an organ too small for the grid is drawn as a ball.


@dataclass(frozen=True)
class Phase:
    """A part of one network's training, which lasts up to the share `until` of its budget.

    A last phase on large patches with `fixed_norm` makes training see what serving sees: little
    padding, and batch norm that no longer depends on the batch.
    """

    until: float
    patch_zyx: Shape
    batch: int
    fixed_norm: bool = False


@dataclass(frozen=True)
class StagePlan:
    """How one network is built and trained.

    `negative_share` of its patches show something that is no head and neck, and `resected_share`
    have fat in the place of a gland.

    With `coarsened`, patches of sharp scans are shown as scanners with larger voxels would show
    them. A refiner redraws the organs in `redrawn`, so this network learns the smallest of them as
    balls. With `streaked`, some patches have the streaks of a low dose.
    """

    name: str
    share_of_budget: float
    design: NetworkDesign
    phases: tuple[Phase, ...]
    loss: Loss = dice_and_entropy
    method: OptimiserName = "muon"
    rate: float = 3e-3
    framing: Framing = Framing.NEAR
    negative_share: float = 0.0
    resected_share: float = 0.08
    mirrored: bool = True
    coarsened: bool = False
    streaked: bool = False
    redrawn: frozenset[str] = frozenset()


@dataclass(frozen=True)
class TrainingPlan:
    """All the networks of a model.

    Teachers only draw pseudo-contours, and are not kept. With several `folds`, the segmenter is
    trained that often, each time without some of the patients.
    """

    locator: StagePlan
    segmenter: StagePlan
    refiners: tuple[StagePlan, ...] = ()
    teachers: tuple[StagePlan, ...] = ()
    folds: int = 1

    def __iter__(self) -> Iterator[StagePlan]:
        return iter((self.locator, *self.teachers, self.segmenter, *self.refiners))


def plan_locator(inputs: TrainingInputs, share_of_budget: float) -> StagePlan:
    """Plan the locator, which finds the head and refuses other body parts in every recipe."""
    batch = 1 if inputs.threads else 4
    return StagePlan(
        name="locator",
        share_of_budget=share_of_budget,
        design=NetworkDesign(
            network="unet",
            widths=(16, 32, 48, 64),
            channels=channel_per_organ(inputs.organs),
            spacing_zyx_mm=(6, 6, 6),
            window_zyx=(64, 48, 80),
        ),
        phases=(Phase(0.8, (32, 32, 32), 3 * batch), Phase(1.0, (48, 40, 48), 2 * batch, True)),
        framing=Framing.LANDMARKS,
        negative_share=0.2,
        resected_share=0,
    )


def channel_per_organ(names: Sequence[str]) -> tuple[tuple[str], ...]:
    """Return one output channel for each organ."""
    return tuple((name,) for name in names)


def channel_per_pair(organs: list[str]) -> tuple[tuple[str] | tuple[str, str], ...]:
    """Return one output channel for each left-right pair, and one for each other organ."""
    pairs = [(name, name[:-1] + "R") for name in organs if side_of(name) == "L"]
    pairs = [pair for pair in pairs if pair[1] in organs]
    others = [(name,) for name in organs if not any(name in pair for pair in pairs)]
    return (*others, *pairs)


def nearest_shape(size_zyx_mm: ArrayLike, spacing_zyx_mm: ArrayLike, step: int) -> Shape:
    """Return the shape in voxels nearest to a size, with each side a multiple of `step`."""
    # On exactly two slices, PyTorch 2.13's bfloat16 convolution on the CPU returns a weight
    # gradient of uninitialised memory.
    least = (3, 2, 2)
    z, y, x = np.maximum(np.rint(np.divide(size_zyx_mm, spacing_zyx_mm) / step), least) * step
    return int(z), int(y), int(x)
