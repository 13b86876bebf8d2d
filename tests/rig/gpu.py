"""A simulated GPU. Its networks are the GPU's own half-precision ones, run on the CPU."""

from dataclasses import dataclass

import numpy as np
import onnxruntime

from inference.model.device import Device
from inference.onnx import gpu, networks
from inference.onnx.sessions import CUDA_PROVIDER, to_device
from inference.pipeline import model


@dataclass
class SimulatedGpu:
    """It has room for so many networks, adds `error` to each logit, and moves them by `shift`."""

    room: int = 99
    error: float = 0
    shift: int = 0

    def install(self, monkeypatch, folder):
        plug_in_card(folder)
        monkeypatch.setattr(gpu, "PCI_DEVICES", folder)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
        monkeypatch.setattr(model, "open_network", self._open)

    def _open(self, graph, device):
        if device is not Device.CUDA:
            return networks.open_network(graph, device)
        self.room -= 1
        if self.room < 0:
            raise RuntimeError("Failed to allocate memory\nfor requested buffer.")
        half = networks.HalfNetwork(graph, Device.CPU)

        def run(window):
            logits = half(to_device(window[None, None], Device.CPU)).numpy()[0]
            return np.roll(logits.transpose(3, 0, 1, 2), self.shift, 1) + self.error

        return networks.FunctionNetwork(run)


def plug_in_card(folder, vendor="0x10de", kind="0x030200"):
    """Write a device into a folder like /sys/bus/pci/devices."""
    (card := folder / f"0000:{vendor}:{kind}").mkdir(parents=True)
    (card / "vendor").write_text(vendor + "\n")
    (card / "class").write_text(kind + "\n")
