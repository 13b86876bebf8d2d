"""A network that learns from people's contours alone, and draws them in every training scan.

The clinics and DeepMind's observers follow different protocols, so an organ that both drew has an
output for each. The few scans with fine masks then need to teach only how the two differ.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finetune.data.cohort import PreparedCase, prepare_case
from finetune.data.open_ends import with_open_ends
from finetune.train.patches import PatchSampler
from finetune.train.plan import Phase, StagePlan, channel_per_organ
from inference.anatomy.organs import mirror_order
from inference.image.geometry import Array
from inference.image.mask import Mask
from inference.model.manifest import NetworkDesign
from inference.onnx.networks import FunctionNetwork
from inference.pipeline.stage import StageRunner
from make_starter.networks import MixedSampler, train_network
from make_starter.sources import Sources

FINE = "Fine_"
CLINIC_ORGANS = (
    "Bone_Mandible",
    "Brainstem",
    "Esophagus",
    "Larynx",
    "Parotid_L",
    "Parotid_R",
    "SpinalCord",
)
SUBMANDIBULAR_GLANDS = ("Glnd_Submand_L", "Glnd_Submand_R")
FINE_ORGANS = (
    "Bone_Mandible",
    "Brain",
    "Brainstem",
    "Parotid_L",
    "Parotid_R",
    "SpinalCanal",
    "SpinalCord",
    *SUBMANDIBULAR_GLANDS,
)
_OUTPUTS = [*CLINIC_ORGANS, *(FINE + organ for organ in FINE_ORGANS)]
_SHARE_NEAR_FINE_MASKS = 0.3
PLAN = StagePlan(
    name="teacher",
    share_of_budget=1,
    design=NetworkDesign(
        network="unet",
        widths=(16, 48, 80, 128, 160),
        channels=channel_per_organ(_OUTPUTS),
        spacing_zyx_mm=(2.5, 2.5, 2.5),
        window_zyx=(160, 112, 80),
    ),
    phases=(Phase(0.85, (48, 48, 48), 2), Phase(1, (96, 64, 64), 1, fixed_norm=True)),
)


def prepare_source_case(sources: Sources, name: str, folder: Path) -> PreparedCase:
    case = sources.read_case(name)
    masks, absent = dict(case.masks), set()
    if scan := sources.paired_scans.get(name):
        shapes = sources.read_shapes(scan)
        for organ in shapes.keys() & FINE_ORGANS:
            if mask := shapes[organ].on(case.volume.geometry):
                masks[FINE + organ] = mask
        if sources.is_fully_contoured(scan):
            absent = {FINE + gland for gland in SUBMANDIBULAR_GLANDS if gland not in shapes}
    return replace(prepare_case(name, name, case.volume, masks, folder), absent=frozenset(absent))


def copy_weights(
    source: nn.Module, its_organs: Sequence[str], network: nn.Module, organs: Sequence[str]
) -> None:
    """Start `network` from `source`. An output that `source` lacks takes the other protocol's."""
    weights = source.state_dict()
    for name, tensor in network.state_dict().items():
        if not name.startswith("head."):
            tensor.copy_(weights[name])
            continue
        for row, organ in enumerate(organs):
            spellings = organ, FINE + organ, organ.removeprefix(FINE)
            if known := [each for each in spellings if each in its_organs]:
                tensor[row] = weights[name][its_organs.index(known[0])]


def train_teacher(
    network: nn.Module, cases: list[PreparedCase], steps: int, checkpoint: Path
) -> None:
    cases = with_open_ends(cases)
    near_clinics = PatchSampler(cases, PLAN, near=CLINIC_ORGANS)
    near_fine_masks = PatchSampler(cases, PLAN, near=_OUTPUTS[len(CLINIC_ORGANS) :])
    shares = 1 - _SHARE_NEAR_FINE_MASKS, _SHARE_NEAR_FINE_MASKS
    sampler = MixedSampler([near_clinics, near_fine_masks], shares)
    train_network(network, PLAN, sampler, steps, checkpoint)


def draw(network: nn.Module, case: PreparedCase) -> dict[str, Mask]:
    """Every output on the case's own grid, as the mean of the scan and its mirror image."""
    volume, design = case.scan.read(), PLAN.design
    network.to("cpu").eval()
    swapped = mirror_order(_OUTPUTS)

    def predict(hu: Array) -> Array:
        window = torch.from_numpy(hu)[None, None]
        with torch.inference_mode():
            straight, mirrored = network(window)[0], network(window.flip(-1))[0]
        return ((straight + mirrored[swapped].flip(-1)) / 2).numpy()

    bounds_mm = case.scan.bounds_mm.copy()
    bounds_mm[:, 0] = np.mean([label.centre_mm[0] for label in case.labels.values()])
    # One window of just the scan's length, as most scans are short.
    slices = 16 * math.ceil((np.ptp(bounds_mm[:, 2]) / design.spacing_zyx_mm[0] + 2) / 16)
    design = design.model_copy(update={"window_zyx": (slices, *design.window_zyx[1:])})
    runner = StageRunner([FunctionNetwork(predict)], design, (0, 0, 0))
    return runner.draw_within(volume, bounds_mm, {}).on(volume.geometry)


def one_of_each(drawn: dict[str, Mask]) -> dict[str, Mask]:
    """Under the organs' plain names. Where both protocols have one, the clinics' is the surer."""
    fine = {name.removeprefix(FINE): mask for name, mask in drawn.items() if name.startswith(FINE)}
    return fine | {name: mask for name, mask in drawn.items() if name in CLINIC_ORGANS}
