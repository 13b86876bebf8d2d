"""Whether this machine has a GPU, and why it cannot be used."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime as ort

from inference.errors import Code, Refusal
from inference.model.device import Device
from inference.onnx.sessions import CUDA_PROVIDER

# Those of onnxruntime-gpu 1.32, which is built for CUDA 13.
GPU_REQUIREMENTS = (
    "The `gpu` extra needs NVIDIA's driver 580 or later, with its nvidia_uvm module loaded, and a "
    "card of compute capability 7.5 to 9.0 or 12.0: not a V100, a Pascal or a B200."
)
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def has_nvidia_card() -> bool:
    """Return whether one is plugged in. This needs no driver."""
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in PCI_DEVICES.glob("*")
    )


def try_on_gpu(start: Callable[[], None], asked: Device) -> str:
    """Run `start`, and return why it failed, or "". Refuse instead if CUDA was `asked` for."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        why = "onnxruntime-gpu is not installed"
    else:
        try:
            start()
        except Refusal:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            why = " ".join(str(error).split()).rstrip(".")
        else:
            return ""
    if asked is Device.CUDA:
        raise Refusal(Code.NO_GPU, f"CUDA was asked for, but {why}. {GPU_REQUIREMENTS}")
    return why
