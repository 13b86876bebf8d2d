"""Pseudo-contours: a network's stand-ins for the organs that nobody drew."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finetune.data.cohort import PreparedCase, resolution_mm, with_labels
from finetune.data.typical import expected_centres_mm, typical_organs
from finetune.train.plan import TrainingInputs
from inference.image.geometry import Array, box_between, with_margin
from inference.image.mask import Mask
from inference.io import nifti
from inference.model.manifest import NetworkDesign
from inference.onnx.networks import FunctionNetwork
from inference.pipeline.stage import StageRunner

FOLDER = "pseudo-contours"
_SEARCH_MARGIN_MM = 15.0
# A teacher sees only a patch at a time, and takes whatever resembles its organ for it.
_MIN_SHARE_OF_VOLUME = 0.2


def fill_in(
    cases: Iterable[PreparedCase], teacher: nn.Module, design: NetworkDesign, inputs: TrainingInputs
) -> list[PreparedCase]:
    """Draw the teacher's organs wherever they are missing. What it cannot find stays unknown."""
    device = next(teacher.eval().parameters()).device

    def network(hu: Array) -> Array:
        with torch.inference_mode():
            return teacher(torch.from_numpy(hu)[None, None].to(device))[0].cpu().numpy()

    runner = StageRunner([FunctionNetwork(network)], design, resolution_mm(inputs.cases))
    organs = {organ.name: organ for organ in typical_organs(inputs.cases)}
    reach_mm = {
        n: inputs.extent_zyx_mm(n)[::-1] / 2 + _SEARCH_MARGIN_MM for n in design.organ_names
    }
    filled = []
    for case in cases:
        missing = [name for name in design.organ_names if name not in case.labels]
        if missing:
            volume = case.scan.read()
            places_mm = expected_centres_mm(case, organs.values())
            corners = np.concatenate(
                [with_margin(places_mm[name], reach_mm[name]) for name in missing]
            )
            bounds_mm = np.stack([corners.min(0), corners.max(0)]).clip(*case.scan.bounds_mm)
            found = runner.draw_within(volume, bounds_mm, places_mm).on(volume.geometry)
            masks = {}
            for name, mask in found.items():
                least_ml = _MIN_SHARE_OF_VOLUME * organs[name].volume_ml
                if name in missing and mask.volume_ml(volume.geometry) > least_ml:
                    masks[name] = mask
            case = with_labels(case, masks, volume.geometry, pseudo=True)
        filled.append(case)
    return filled


def count(cases: Sequence[PreparedCase]) -> dict[str, int]:
    """Return the number of pseudo-contours of each organ."""
    names = [name for case in cases for name, label in case.labels.items() if label.pseudo]
    return dict(Counter(sorted(names)))


def export(cases: Iterable[PreparedCase], folder: Path) -> None:
    """Write each case's CT and pseudo-contours as NIfTI, for review.

    They do not go under `segmentations/`, where training or scoring would take them for real.
    """
    for number, case in enumerate(cases, 1):
        labels = {name: label for name, label in case.labels.items() if label.pseudo}
        if labels:
            own = folder / f"{number}-{Path(case.name).name}"
            volume = case.scan.read()
            nifti.write_volume(own / "ct.nii.gz", volume.hu, volume.geometry)
            for name, label in labels.items():
                levels = np.load(label.path)
                box = box_between(label.offset_zyx, label.offset_zyx + levels.shape)
                voxels = Mask(levels, box).within(volume.geometry.whole).view(np.uint8)
                nifti.write_volume(own / FOLDER / f"{name}.nii.gz", voxels, volume.geometry)
