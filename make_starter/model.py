"""Training the starter's networks, and writing them as a model folder."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch
from torch import nn

from finetune.data.cohort import PreparedCase
from finetune.data.typical import typical_organs
from finetune.networks import build
from finetune.train.export import export
from finetune.train.patches import PatchSampler, Sampler
from finetune.train.plan import StagePlan, channel_per_organ
from finetune.train.run import torch_device
from finetune.train.scoring import score_model
from inference.model.device import Device
from inference.model.manifest import (
    Manifest,
    NetworkDesign,
    Stage,
    TrainingRecord,
    TypicalOrgan,
    read_manifest,
    write_manifest,
)
from inference.pipeline.model import Model
from make_starter import recipe, teacher
from make_starter.labels import with_unknown_ends
from make_starter.networks import MixedSampler, UnderBolus, train_network
from make_starter.teacher import FINE, SUBMANDIBULAR_GLANDS
from make_starter.training_data import TrainingData

PLANS = {plan.name: plan for plan in (*recipe.REFINERS, recipe.LOCATOR, recipe.SEGMENTER)}
# The usual voxel of OpenKBP along x, y and z, before its pixels are halved for labelling.
_RESOLUTION_MM = (3.91, 3.91, 2.5)
_DATA = (
    "OpenKBP (Babier et al., Med Phys 48, 5549, 2021) with the treating clinics' contours; "
    "DeepMind's contours (Nikolov et al., J Med Internet Res 23, e26151, 2021; CC BY 4.0); "
    "model-labelled organs; simulated scans"
)


def train(data: TrainingData, plan: StagePlan) -> tuple[nn.Module, float]:
    """The network, and the minutes that it has been trained for."""
    with data.store.lock(plan.name):
        network = data.start_network(plan, plan.name)
        sampler: Sampler
        if plan in recipe.REFINERS:
            sampler = PatchSampler(data.painted, plan)
        elif plan is recipe.LOCATOR:
            sampler = PatchSampler(_real_cases(data), plan)
        else:
            sampler = _segmenter_sampler(_real_cases(data))
            if not data.parent:
                taught = teacher.PLAN.design.organ_names
                teacher.copy_weights(data.trained_teacher, taught, network, plan.design.organ_names)
        checkpoint = data.store.folder / f"{plan.name}.pt"
        minutes = train_network(network, plan, sampler, data.steps[plan.name], checkpoint)
        if plan is recipe.SEGMENTER and data.parent:
            minutes += _finish_under_bolus(data, network, sampler)
        return network, minutes


def _finish_under_bolus(data: TrainingData, network: nn.Module, usual: Sampler) -> float:
    plan, share = recipe.BOLUS_FINISH, recipe.BOLUS_FINISH_SHARE
    parotids = PatchSampler(_real_cases(data), plan, ("Parotid_L", "Parotid_R"))
    covered = UnderBolus(parotids, plan.design.spacing_zyx_mm)
    sampler = MixedSampler([usual, covered], [1 - share, share])
    checkpoint = data.store.folder / f"{plan.name}.pt"
    return train_network(network, plan, sampler, recipe.BOLUS_FINISH_STEPS, checkpoint)


def write_model(data: TrainingData, output: Path) -> Manifest:
    output.mkdir(parents=True, exist_ok=True)
    parent = read_manifest(data.parent) if data.parent else None
    stages, minutes = {}, parent.training.minutes if parent else 0.0
    for name, plan in PLANS.items():
        network, own_minutes = train(data, plan)
        design = plan.design
        if plan is recipe.SEGMENTER:
            network, design = with_one_protocol(network)
        graph = export(network, design.window_zyx, output / f"{name}.onnx")
        earlier = data.parent_stage(name)
        steps = data.steps[name] + (earlier.steps if earlier else 0)
        if plan is recipe.SEGMENTER and earlier:
            steps += recipe.BOLUS_FINISH_STEPS
        stages[name] = Stage(design=design, graphs=(graph,), steps=steps)
        minutes += own_minutes
    cases = _real_cases(data)
    by_models = [name for case in cases for name, label in case.labels.items() if label.pseudo]
    manifest = Manifest(
        name="starter",
        organs=typical(cases, data.painted),
        locator=stages["locator"],
        segmenter=stages["segmenter"],
        refiners=tuple(stages[plan.name] for plan in recipe.REFINERS),
        edges=recipe.EDGES,
        training=TrainingRecord(
            recipe="default",
            data=_DATA,
            cases=len(cases),
            resolution_mm=_RESOLUTION_MM,
            minutes=round(minutes),
            device=torch_device(Device.AUTO).type,
            finished=date.today(),
            continued_from=parent.digest if parent else None,
            pseudo_contours=Counter(name for name in sorted(by_models) if name in recipe.ORGANS),
        ),
        never_scored=recipe.NEVER_SCORED,
    )
    write_manifest(output, manifest)
    validation = data.sources.read_validation_cases()
    scores = score_model(Model(output, Device.AUTO), validation, "OpenKBP's validation patients")
    manifest = manifest.model_copy(update={"scores": scores})
    write_manifest(output, manifest)
    return manifest


def with_one_protocol(network: nn.Module) -> tuple[nn.Module, NetworkDesign]:
    """Merge each organ's two outputs. The head is linear, so this averages their logits."""
    learned = recipe.SEGMENTER.design.organ_names
    design = recipe.SEGMENTER.design.model_copy(
        update={"channels": channel_per_organ(recipe.ORGANS)}
    )
    mixing = torch.eye(len(recipe.ORGANS), len(learned))
    for organ in recipe.TWO_PROTOCOLS:
        row = mixing[recipe.ORGANS.index(organ)]
        row *= 1 - recipe.OBSERVERS_SHARE
        row[learned.index(FINE + organ)] = recipe.OBSERVERS_SHARE
    weights = network.to("cpu").state_dict()
    for name in "head.weight", "head.bias":
        weights[name] = torch.tensordot(mixing, weights[name], dims=1)
    for organ, offset in recipe.LOGIT_OFFSETS.items():
        weights["head.bias"][recipe.ORGANS.index(organ)] += offset
    merged = build(design)
    merged.load_state_dict(weights)
    return merged, design


def typical(
    real: Sequence[PreparedCase], painted: Sequence[PreparedCase]
) -> tuple[TypicalOrgan, ...]:
    """Places come from the real scans. A small organ's volume is true only in the painted ones."""
    volumes_ml = {organ.name: organ.volume_ml for organ in typical_organs(painted)}
    without_second_protocol = [
        replace(case, labels={n: own for n, own in case.labels.items() if n in recipe.ORGANS})
        for case in real
    ]
    return tuple(
        organ.model_copy(update={"volume_ml": volumes_ml.get(organ.name, organ.volume_ml)})
        for organ in typical_organs(without_second_protocol)
    )


def _real_cases(data: TrainingData) -> list[PreparedCase]:
    return with_unknown_ends([labelled.case for labelled in data.labelled])


def _segmenter_sampler(cases: list[PreparedCase]) -> Sampler:
    """Patches go mostly to the large soft organs, and to people's contours where those are few."""

    def near(*organs: str) -> Sampler:
        return PatchSampler(cases, recipe.SEGMENTER, organs)

    def near_peoples(*organs: str) -> Sampler:
        own = [c for c in cases if any(n in c.labels and not c.labels[n].pseudo for n in organs)]
        return PatchSampler(own, recipe.SEGMENTER, organs)

    shares = {
        near("Parotid_L", "Parotid_R"): 0.16,
        near(*SUBMANDIBULAR_GLANDS): 0.08,
        near("Brainstem"): 0.07,
        near("SpinalCord"): 0.11,
        near("Brain"): 0.09,
        near("Bone_Mandible", "Cavity_Oral", "Lips", "Pharynx"): 0.13,
        near("Glnd_Thyroid", "Esophagus"): 0.05,
        near("Eye_L", "Eye_R", "Pituitary", "Cochlea_L", "Cochlea_R"): 0.08,
        near_peoples("Esophagus"): 0.09,
        near_peoples("Larynx"): 0.07,
        near_peoples(*SUBMANDIBULAR_GLANDS, "SpinalCanal", FINE + "Parotid_L"): 0.07,
    }
    return MixedSampler(list(shares), list(shares.values()))
