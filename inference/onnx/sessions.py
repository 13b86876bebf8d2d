"""ONNX Runtime's sessions and memory, on either device."""

import ctypes
import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx.parser
import onnxruntime as ort

from inference.image.geometry import Array
from inference.image.parallel import available_cores
from inference.model.device import Device

CUDA_PROVIDER = "CUDAExecutionProvider"
_PROVIDERS = {Device.CPU: "CPUExecutionProvider", Device.CUDA: CUDA_PROVIDER}
_PROVIDER_OPTIONS = {
    Device.CPU: {},
    # TF32 would round Hounsfield units as they are resampled.
    Device.CUDA: {"cudnn_conv_algo_search": "EXHAUSTIVE", "use_tf32": "0"},
}
_MEMORY_NAMES = {Device.CPU: "Cpu", Device.CUDA: "Cuda"}
_ARENA_NAMES = {Device.CPU: "cpu:0", Device.CUDA: "gpu:0"}
_GROW_AS_REQUESTED = 1
_NEGATE = "negate (float[1] x) => (float[1] y) { y = Neg(x) }"
_OPSET = '<ir_version: 9, opset_import: ["" : 18]>'

_devices_in_use: set[Device] = set()


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array in the memory of the CPU or the GPU.

    `wrapped` is the NumPy array whose memory it shares, if there is one.
    """

    value: ort.OrtValue
    wrapped: Array | None = None

    @property
    def device(self) -> Device:
        """Whose memory holds it."""
        return Device(self.value.device_name())

    @property
    def shape(self) -> tuple[int, ...]:
        """Its size along each axis."""
        return tuple(self.value.shape())

    def numpy(self) -> Array:
        """Return it in the CPU's memory. Only from the GPU is that a copy."""
        # ONNX Runtime's view of a NumPy array would not keep that array alive.
        return self.value.numpy() if self.wrapped is None else self.wrapped


def to_device(values: Array, device: Device) -> DeviceArray:
    """Copy an array to the GPU, or wrap it for the CPU."""
    values = np.ascontiguousarray(values)
    value = ort.OrtValue.ortvalue_from_numpy(values, device.value, 0)
    return DeviceArray(value, values if device is Device.CPU else None)


class Session:
    """A graph whose outputs stay on its device. Several threads may run it at once."""

    def __init__(self, graph: bytes, device: Device) -> None:
        _open_shared_arena(device)
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = available_cores() if device is Device.CPU else 1
        # Idle spinning takes the listener's core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Weights in the arena would keep its pieces from being given back.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        options.enable_mem_pattern = False
        provider = _PROVIDERS[device]
        # By default ONNX Runtime goes on with the CPU, and drops the cause.
        self._session = ort.InferenceSession(
            graph, options, [provider], [_PROVIDER_OPTIONS[device]], enable_fallback=0
        )
        if self._session.get_providers()[0] != provider:
            raise RuntimeError(f"{provider} did not start")
        _devices_in_use.add(device)
        self._device = device
        self._inputs = [port.name for port in self._session.get_inputs()]
        self._outputs = [port.name for port in self._session.get_outputs()]

    def run(
        self,
        *inputs: DeviceArray | Array,
        into: DeviceArray | None = None,
        options: ort.RunOptions | None = None,
    ) -> list[DeviceArray]:
        """Return the outputs. The first is written `into` an array, if one is given."""
        binding = self._session.io_binding()
        arrays = [to_device(x, Device.CPU) if isinstance(x, np.ndarray) else x for x in inputs]
        for name, values in zip(self._inputs, arrays, strict=True):
            binding.bind_ortvalue_input(name, values.value)
        for name in self._outputs:
            if into is not None and name == self._outputs[0]:
                binding.bind_ortvalue_output(name, into.value)
            else:
                binding.bind_output(name, self._device.value)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        return list(map(DeviceArray, binding.get_outputs()))


@cache
def operation(text: str, device: Device) -> Session:
    """Return a session for a graph in ONNX's textual syntax."""
    return Session(onnx.parser.parse_model(_OPSET + text).SerializeToString(), device)


def release_memory() -> None:
    """Give the working memory of all sessions back, for other processes to use."""
    for device in list(_devices_in_use):
        # An arena shrinks only at the end of a run.
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", _ARENA_NAMES[device])
        try:
            operation(_NEGATE, device).run(np.zeros(1, np.float32), options=options)
        except Exception:  # ONNX Runtime's errors share no narrower base.
            # A GPU that cannot run even this must not stop the models that have left it.
            _devices_in_use.discard(device)


@cache
def _open_shared_arena(device: Device) -> None:
    """With an arena of its own, each session would keep the most that it ever needed."""
    if device is Device.CUDA:
        _load_cuda_libraries()
    memory = ort.OrtMemoryInfo(
        _MEMORY_NAMES[device], ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    settings = ort.OrtArenaCfg({"arena_extend_strategy": _GROW_AS_REQUESTED})
    ort.create_and_register_allocator_v2(_PROVIDERS[device], memory, {}, settings)


def _load_cuda_libraries() -> None:
    """Raise an error that names a missing one. ONNX Runtime would only print that."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise OSError(f"NVIDIA's driver is not installed ({error})") from error
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    for line in printed.getvalue().splitlines():
        if line.startswith("Failed to load"):
            raise OSError(line)
