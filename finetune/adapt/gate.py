"""A patient's model goes live only if it is no worse than the general one on altered scans."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np

from finetune.adapt.replan import simulate_replan
from inference.geometry import Volume
from inference.mask import Mask, dice
from inference.panel import Panel, Result
from inference.patient.model import PatientModel
from inference.refusal import Code, Refusal

COPIES = 2
# How far Dice may fall: in the mean and for one organ, if signed off; and for any other organ,
# whose reference is the general model's own drawing and so favours it.
MEAN_SLACK = 0.01
ORGAN_SLACK = 0.05
UNSIGNED_SLACK = 0.15

Dice = dict[str, float]


def check_model(model: PatientModel, truth: Mapping[str, Mask]) -> tuple[float, float]:
    """The general and the patient's mean Dice. `truth` has every organ, on the prior's grid.

    The network alone must be within the widest slack too, as registration would hide its faults.
    """
    scores: dict[str, list[Dice]] = {"general": [], "network": [], "model": []}
    for copy in range(COPIES):
        volume, moved = simulate_replan(model.prior.volume, truth, np.random.default_rng([7, copy]))
        scores["general"].append(_dice(_answer(model.general, volume), moved))
        found = _answer(model.networks, volume)
        scores["network"].append(_dice(found, moved))
        if found:
            found = model.combine(found, model.prior.carry(volume, found), model.record.method)
        scores["model"].append(_dice(found, moved))
    means = {
        who: {name: fmean(one.get(name, 0) for one in own) for name in truth}
        for who, own in scores.items()
    }
    signed = truth.keys() & model.record.structures.keys()
    for who, strictly in ("network", set()), ("model", signed):
        if fault := verdict(means["general"], means[who], strictly):
            raise Refusal(Code.NO_BETTER, f"On altered scans the patient's {who} {fault}.")
    general, own = (fmean(means[who][name] for name in signed) for who in ("general", "model"))
    return general, own


def verdict(general: Dice, own: Dice, signed: set[str]) -> str:
    """What is wrong with `own`; empty if nothing is."""
    for name, before in general.items():
        if own[name] < before - (ORGAN_SLACK if name in signed else UNSIGNED_SLACK):
            return f"has Dice {own[name]:.2f} for {name}, and the general model {before:.2f}"
    if signed and fmean(general[name] - own[name] for name in signed) > MEAN_SLACK:
        return "has a lower mean Dice than the general model"
    return ""


def _answer(panel: Panel, volume: Volume) -> Result | None:
    try:
        return panel.segment(volume)
    except Refusal:
        return None


def _dice(found: Result | None, truth: Mapping[str, Mask]) -> Dice:
    return (
        {name: dice(found.masks.get(name), mask) for name, mask in truth.items()} if found else {}
    )
