"""Scoring a finished model: on other patients for its manifest, and on its own as a check."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from finetune.data.cohort import PreparedCase
from inference.anatomy.organs import kind_of
from inference.checks.layout import OrganLocation, head_shift_mm
from inference.errors import Refusal
from inference.image.geometry import Array, Volume
from inference.image.mask import Mask, dice
from inference.model.manifest import Scores
from inference.pipeline.model import Model

# Below this Dice on the very cases that it trained on, a model has learned nothing.
LEARNED_DICE = 0.2
_CASES_PER_ORGAN = 5


@dataclass(frozen=True)
class OwnCaseResults:
    """A model's Dice on training cases, and how far each lies from its typical layout.

    A case that the model refuses scores 0, and has no shift.
    """

    dice: dict[str, list[float]]
    shifts_mm: dict[PreparedCase, Array]

    def dice_by_kind(self) -> dict[str, float]:
        """Return the mean Dice of each organ, or of both sides of a pair."""
        by_kind: dict[str, list[float]] = defaultdict(list)
        for name in sorted(self.dice):
            by_kind[kind_of(name)] += self.dice[name]
        return {kind: fmean(values) for kind, values in by_kind.items()}


def score_model(
    model: Model, cases: Iterable[tuple[Volume, Mapping[str, Mask]]], data: str
) -> Scores | None:
    """Return each organ's mean Dice, as served: a refused scan or a withheld organ scores 0."""
    scores, count = defaultdict(list), 0
    for volume, drawn in cases:
        count += 1
        try:
            masks = model.segment(volume).masks
        except Refusal:
            masks = {}
        for name in drawn.keys() & model.manifest.organ_names:
            scores[name].append(dice(masks.get(name), drawn[name]))
    means = {name: round(fmean(scores[name]), 3) for name in sorted(scores)}
    return Scores(data=data, cases=count, dice=means) if means else None


def some_of_each_organ(cases: Sequence[PreparedCase]) -> list[PreparedCase]:
    """Return enough of the cases to show each organ a few times."""
    counts = Counter[str]()
    chosen = []
    for case in cases:
        if any(counts[name] < _CASES_PER_ORGAN for name in case.labels):
            counts.update(case.labels.keys())
            chosen.append(case)
    return chosen


def score_own_cases(model: Model, cases: Iterable[PreparedCase]) -> OwnCaseResults:
    """Score a model, as served, on cases that are prepared for training."""
    results = OwnCaseResults(defaultdict(list), {})
    for case in cases:
        volume = case.scan.read()
        grid = volume.geometry
        try:
            masks = model.segment(volume).masks
            seen = {
                name: OrganLocation(mask.centre_mm(grid), mask.volume_ml(grid))
                for name, mask in masks.items()
            }
            results.shifts_mm[case] = head_shift_mm(seen, model.manifest.organs)
        except Refusal:
            masks = {}
        for name, label in case.labels.items():
            results.dice[name].append(dice(masks.get(name), label.read()))
    return results
