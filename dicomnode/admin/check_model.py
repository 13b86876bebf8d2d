"""The part of `dicomnode check` that runs a model, because loading one proves little of a GPU."""

import time
from pathlib import Path

from dicomnode.config import NodeSettings
from dicomnode.qa.average_head import AVERAGE_HEAD
from dicomnode.qa.device_check import DeviceComparison, compare_with_cpu, open_proven_model
from dicomnode.text import describe_device
from inference.errors import Code, Refusal
from inference.io import nifti
from inference.model.device import Device
from inference.onnx.gpu import GPU_REQUIREMENTS, has_nvidia_card


def check_model(node: NodeSettings, folder: Path, benchmark: bool) -> str:
    """Contour the average head as the node would, and say how that went.

    With `benchmark`, also compare the masks and each stage's time with the CPU's in full precision.
    """
    model, head = open_proven_model(folder, node.device), nifti.read_volume(AVERAGE_HEAD)
    if model.why_not_gpu and has_nvidia_card():
        raise Refusal(
            Code.NO_GPU,
            f"An NVIDIA GPU is installed, but is not used: {model.why_not_gpu}.\n"
            f'{GPU_REQUIREMENTS}\nTo do without it, set device = "cpu".',
        )
    start = time.monotonic()
    count = len(model.segment(head).masks)
    device = describe_device(model.device, model.why_not_gpu)
    digest = model.manifest.digest
    standing = "commissioned" if digest in node.commissioned else "not commissioned"
    took = f"{count} structures in {time.monotonic() - start:.1f} s on {device}"
    lines = [f"{digest}, {standing}; {took}"]
    if benchmark:
        comparison = compare_with_cpu(model)
        if comparison.faults:
            raise Refusal(
                Code.INVALID_CONFIG,
                f"On {model.device}, masks differ from those of full precision: "
                f'{", ".join(comparison.faults)}. Set device = "{Device.CPU_FLOAT32}".',
            )
        lines += _table(comparison, model.device)
    return "\n".join(lines)


def _table(comparison: DeviceComparison, device: Device) -> list[str]:
    lines = [f"{'stage':24}{device:>12}{Device.CPU_FLOAT32:>14}"]
    for stage, time_s in comparison.timings.items():
        lines.append(f"{stage:24}{time_s:10.2f} s{comparison.reference_timings[stage]:12.2f} s")
    organ = min(comparison.dice, key=comparison.dice.__getitem__)
    return [
        *lines,
        f"The masks agree. The lowest Dice is {comparison.dice[organ]:.3f}, for {organ}.",
    ]
