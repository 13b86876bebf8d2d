"""Each way to run a graph that a machine without a GPU has."""

import numpy as np

from inference.model.device import Device
from inference.onnx.networks import CpuNetwork, HalfNetwork, open_network
from inference.onnx.sessions import to_device


def assert_runs_in_every_precision(graph, window, expected):
    """`window` is (1, 1, z, y, x), and `expected` (1, channel, z, y, x)."""
    errors_allowed = {
        CpuNetwork(graph, "f32"): 1e-4,
        open_network(graph, Device.CPU): 0.03,
        HalfNetwork(graph, Device.CPU): 0.005,
    }
    for network, allowed in errors_allowed.items():
        logits = np.moveaxis(network(to_device(window, Device.CPU)).numpy(), -1, 1)
        assert np.abs(logits - expected).mean() < allowed * np.abs(expected).mean(), network
