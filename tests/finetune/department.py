"""A simulated department: the toy's four balls, a small U-Net that draws them, and clinicians.

Its protocol differs from the model's: it draws the parotids wider, and the mandible narrower.
"""

import tempfile
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

from dicomnode.qa.learning.choice import is_held_out
from finetune.data.cohort import prepare_case
from finetune.networks import build
from finetune.progress import Budget
from finetune.train.export import export
from finetune.train.loop import fit
from finetune.train.patches import PatchSampler
from finetune.train.plan import Phase, StagePlan
from inference.image.geometry import Volume
from inference.model.manifest import Stage, read_manifest, write_manifest
from tests.rig import toy
from tests.rig.signing import ball, dated, masks_of, structure_set

PAROTIDS = ["Parotid_L", "Parotid_R"]
PROTOCOL_MM = {"Parotid_L": 19, "Parotid_R": 19, "Bone_Mandible": 10}
PATCH_ZYX = (24, 16, 32)
GRID = toy.phantom().geometry


def patients(held_out, number):
    return list(islice((f"P{n}" for n in count() if is_held_out(f"P{n}") == held_out), number))


def scan(seed):
    """No two have the same pixels."""
    plain = toy.phantom()
    noise = np.random.default_rng(seed).integers(-10, 10, plain.hu.shape, np.int16)
    return Volume(plain.hu + noise, plain.geometry)


def balls(radii_mm):
    return {name: ball(toy.PLACES_MM[name], mm, GRID) for name, mm in radii_mm.items()}


def unet_model(folder):
    """The toy model, with a trained U-Net as its segmenter."""
    manifest = read_manifest(toy.toy_model(folder, "base"))
    design = manifest.locator.design.model_copy(update={"widths": (8, 16, 16)})
    phases = Phase(0.7, PATCH_ZYX, 2), Phase(1, toy.SHAPE, 1, fixed_norm=True)
    plan = StagePlan("segmenter", 1, design, phases, rate=0.03, resected_share=0)
    torch.manual_seed(0)
    network = build(design)
    with tempfile.TemporaryDirectory() as work:
        masks = balls(dict.fromkeys(toy.PLACES_MM, toy.RADIUS_MM))
        fit(
            network,
            PatchSampler([prepare_case("0", "0", scan(0), masks, Path(work))], plan),
            plan,
            budget=Budget(0, 150),
            seed=0,
            device=torch.device("cpu"),
            checkpoint=Path(work) / "segmenter.pt",
            report=lambda _: None,
        )
    graph = export(network, design.window_zyx, folder / "segmenter.onnx")
    segmenter = Stage(design=design, graphs=[graph], steps=150)
    training = manifest.training.model_copy(update={"recipe": "default"})
    changes = {"segmenter": segmenter, "training": training}
    write_manifest(folder, manifest.model_copy(update=changes))
    return folder


def treat(node, patient, radii_mm, seed=None, day="20270201"):
    """Send a CT, correct the organs in `radii_mm` under their sent names, and sign it off."""
    seed = int(patient[1:]) if seed is None else seed
    ct = dated(scan(seed), day, PatientID=patient)
    drawn = masks_of(node.answer(ct), GRID)
    sent_names = {"Parotid_L": "Glande G"}
    corrected = {sent_names.get(name, name): mask for name, mask in balls(radii_mm).items()}
    node.send([structure_set(ct, drawn | corrected, node.folder / "tps")], "TPS")
    return drawn
