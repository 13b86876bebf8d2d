"""Proving that a device draws what the CPU draws in full precision."""

from dataclasses import dataclass
from pathlib import Path

from dicomnode.qa.average_head import AVERAGE_HEAD
from inference.errors import Refusal
from inference.image.geometry import Volume
from inference.image.mask import Mask, dice
from inference.io import nifti
from inference.model.device import Device
from inference.onnx.gpu import try_on_gpu
from inference.pipeline.model import Model
from inference.pipeline.prepared_scan import prepare_scan

LARGE_ML = 5.0
LEAST_DICE_IF_LARGE = 0.98
# A few voxels are much of a small organ, and all of one that is smaller than `_TOO_SMALL_ML`.
LEAST_DICE_IF_SMALL = 0.8
_TOO_SMALL_ML = 0.1


@dataclass(frozen=True)
class DeviceComparison:
    """How a model draws the average head on its device, beside the CPU in full precision.

    `faults` describes each organ that differs too much. The timings are seconds for each stage.
    """

    dice: dict[str, float]
    faults: list[str]
    timings: dict[str, float]
    reference_timings: dict[str, float]


def compare_with_cpu(model: Model) -> DeviceComparison:
    """Contour the average head on the model's device and on the CPU, and compare the masks."""
    head = nifti.read_volume(AVERAGE_HEAD)
    expected, reference_timings = _draw(Model(model.folder, Device.CPU_FLOAT32), head)
    drawn, timings = _draw(model, head)
    scores, faults = {}, []
    for name in sorted(expected.keys() | drawn.keys()):
        scores[name] = dice(expected.get(name), drawn.get(name))
        volume_ml = (expected.get(name) or drawn[name]).volume_ml(head.geometry)
        least = LEAST_DICE_IF_LARGE if volume_ml > LARGE_ML else LEAST_DICE_IF_SMALL
        if volume_ml > _TOO_SMALL_ML and scores[name] < least:
            faults.append(f"{name} at Dice {scores[name]:.2f}")
    return DeviceComparison(scores, faults, timings, reference_timings)


def open_proven_model(folder: Path, device: Device) -> Model:
    """Load a model. A GPU on which it draws other masks than the CPU counts as not working."""
    model = Model(folder, device)
    if model.device is not Device.CUDA:
        return model

    def prove() -> None:
        try:
            faults = compare_with_cpu(model).faults
        except Refusal as refusal:
            faults = [refusal.reason]
        if faults:
            raise ValueError(f"the GPU's masks differ from the CPU's: {', '.join(faults[:3])}")

    if why := try_on_gpu(prove, device):
        model = Model(folder, Device.CPU)
        model.why_not_gpu = why
    return model


def _draw(model: Model, head: Volume) -> tuple[dict[str, Mask], dict[str, float]]:
    with prepare_scan(head) as prepared:
        return model.in_one_pass().segment_prepared(prepared).masks, prepared.stopwatch.timings
