"""Scoring a candidate and the serving model side by side, organ by organ."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from dicomnode.offline.archive import find_cases
from dicomnode.qa import ALL_ORGANS
from dicomnode.qa.evaluation.paired_tests import ALPHA, paired_test
from dicomnode.qa.evaluation.scoring import Score, ScoringSettings, score_masks
from dicomnode.qa.evaluation.summary import by_patient
from dicomnode.qa.learning.choice import FEWEST_PATIENTS
from dicomnode.store.candidates import OrganComparison
from inference.anatomy.organs import kind_of
from inference.errors import Refusal
from inference.pipeline.model import Model

SERVING, CANDIDATE = "serving", "candidate"
# A smaller gain in Dice is not worth a physicist's time, however sure it is.
LEAST_GAIN = 0.01


def score_models(
    folder: Path, models: Mapping[str, Model], settings: ScoringSettings, pause: Callable[[], None]
) -> list[Score]:
    """Score each model on the cases in a folder. A scan that a model refuses counts as missed."""
    scores = []
    for case in find_cases(folder).cases:
        pause()
        try:
            volume, contours = case.read(settings.names)
        except Refusal:
            continue
        for method, model in models.items():
            try:
                drawn = model.segment(volume).masks
            except Refusal:
                drawn = {}
            scores += score_masks(method, case, contours.masks, drawn, volume.geometry, settings)
    return scores


def compare(
    scores: Sequence[Score], unedited: Sequence[Score], organs: Iterable[str]
) -> list[OrganComparison]:
    """Test for each of `organs` whether the candidate's Dice is the higher.

    The two sides of a pair stand or fall together. `unedited` are the candidate's scores against
    contours that the node drew. An organ with too few patients is left out.
    """
    members = defaultdict(list)
    for organ in sorted(organs):
        members[kind_of(organ)].append(organ)
    table = by_patient([replace(score, organ=kind_of(score.organ)) for score in scores])
    tested = []
    for name, method in table:
        is_enough = len(table[name, method]) >= FEWEST_PATIENTS
        if method == CANDIDATE and name != ALL_ORGANS and name in members and is_enough:
            tested.append(name)

    comparisons = []
    for name in tested:
        ours, theirs = table[name, CANDIDATE], table[name, SERVING]
        gains = np.array([ours[patient]["dice"] - theirs[patient]["dice"] for patient in ours])
        test, _, p = paired_test(gains)
        p_bonferroni = min(p * len(tested), 1.0)
        kept = [score.figures["dice"] for score in unedited if kind_of(score.organ) == name]
        comparisons.append(
            OrganComparison(
                name=name,
                organs=tuple(members[name]),
                patients=len(gains),
                serving_dice=_mean(theirs.values(), "dice"),
                candidate_dice=_mean(ours.values(), "dice"),
                serving_surface_dice=_mean(theirs.values(), "surface_dice"),
                candidate_surface_dice=_mean(ours.values(), "surface_dice"),
                test=test,
                p=p_bonferroni,
                is_better=bool(gains.mean() >= LEAST_GAIN and p_bonferroni < ALPHA),
                unedited=len(kept),
                unedited_dice=round(fmean(kept), 3) if kept else None,
            )
        )
    return comparisons


def _mean(figures: Iterable[Mapping[str, float]], metric: str) -> float:
    return round(fmean(one[metric] for one in figures), 3)
