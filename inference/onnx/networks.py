"""A trained graph, ready to run on windows of one fixed shape."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np
import onnx
import openvino

from inference.image.geometry import Array
from inference.model.device import Device
from inference.onnx.sessions import DeviceArray, Session, to_device

# A patient's model has copies of the general model's networks, and is loaded for each scan.
_compiled: WeakValueDictionary[tuple[bytes, str], openvino.CompiledModel] = WeakValueDictionary()


class Network(Protocol):
    """Maps a window (1, 1, z, y, x) to logits (1, z, y, x, channel), both as float32.

    The next call may overwrite the logits.
    """

    @property
    def device(self) -> Device:
        """Where the window and the logits are."""

    def __call__(self, window: DeviceArray) -> DeviceArray:
        """Return the logits."""

    def release_memory(self) -> None:
        """Give back the working memory that this network keeps for itself."""


class CpuNetwork:
    """A graph that OpenVINO runs, whose 3D convolutions are much faster than ONNX Runtime's.

    `precision` is "f32" or "bf16".
    """

    device = Device.CPU

    def __init__(self, graph: bytes, precision: str) -> None:
        key = hashlib.sha256(graph).digest(), precision
        self._compiled = _compiled.get(key) or self._compile(graph, precision)
        _compiled[key] = self._compiled
        self._request: openvino.InferRequest | None = None

    def __call__(self, window: DeviceArray) -> DeviceArray:
        """Return the logits."""
        self._request = self._request or self._compiled.create_infer_request()
        outputs = self._request.infer([window.numpy()], share_inputs=True, share_outputs=True)
        return to_device(outputs[0], Device.CPU)

    def release_memory(self) -> None:
        """Give back the buffers of the logits and of every layer."""
        self._request = None
        self._compiled.release_memory()

    @staticmethod
    def _compile(graph: bytes, precision: str) -> openvino.CompiledModel:
        model = _core().read_model(_with_channels_last(onnx.load_from_string(graph)))
        # Pinned threads of the node and the sidecar would queue for the same cores.
        settings = {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
        return _core().compile_model(model, "CPU", settings)


class HalfNetwork:
    """A graph that ONNX Runtime runs in half precision: for the GPU, or in tests the CPU."""

    def __init__(self, graph: bytes, device: Device) -> None:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        self.device = device
        model = onnx.load_from_string(graph)
        shape = [side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim]
        # The converter passes over constants that are plain numbers, as an instance norm has.
        for node in model.graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.name.startswith("value_float"):
                    numbers = np.array(onnx.helper.get_attribute_value(attribute), np.float32)
                    tensor = onnx.numpy_helper.from_array(numbers)
                    attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))
        # The default limits lift tiny variances and cap large ones, which changes the network.
        half = convert_float_to_float16(
            model, min_positive_val=6e-8, max_finite_val=65504, keep_io_types=True
        )
        self._session = Session(_with_channels_last(half), device)
        # The first run searches for cuDNN's algorithms, and shows whether the network fits.
        self(to_device(np.zeros(shape, np.float32), device))

    def __call__(self, window: DeviceArray) -> DeviceArray:
        """Return the logits."""
        return self._session.run(window)[0]

    def release_memory(self) -> None:
        """Do nothing, because its working memory is that of all sessions."""


@dataclass(frozen=True)
class FunctionNetwork:
    """A function from a window (z, y, x) to logits (channel, z, y, x), such as PyTorch's."""

    function: Callable[[Array], Array]
    device = Device.CPU

    def __call__(self, window: DeviceArray) -> DeviceArray:
        """Return the logits."""
        logits = self.function(window.numpy()[0, 0].copy())
        return to_device(np.moveaxis(logits, 0, -1)[None], Device.CPU)

    def release_memory(self) -> None:
        """Do nothing."""


def open_network(graph: bytes, device: Device) -> Network:
    """Load a graph for the GPU or the CPU."""
    if device is Device.CUDA:
        return HalfNetwork(graph, device)
    has_bfloat16 = "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return CpuNetwork(graph, "bf16" if has_bfloat16 and device is Device.CPU else "f32")


@cache
def _core() -> openvino.Core:
    return openvino.Core()


def _with_channels_last(model: onnx.ModelProto) -> bytes:
    """Move the logits' channels to the end, which is where the CPU's kernels have them anyway."""
    graph = model.graph
    name = "logits_channels_last"
    graph.node.append(onnx.helper.make_node("Transpose", ["logits"], [name], perm=[0, 2, 3, 4, 1]))
    graph.ClearField("output")
    graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    return bytes(model.SerializeToString())
