"""Networks with a fixed window, run over a volume of any size without leaving their device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product, repeat

import numpy as np

from inference.image.geometry import Array, Box, box_between, box_start
from inference.image.resample import AIR_HU
from inference.model.device import Device
from inference.onnx.logits import Logits
from inference.onnx.networks import Network
from inference.onnx.sessions import DeviceArray, operation, to_device

_PAD = """
pad (float[] volume, int64[6] padding, float[1] fill) => (float[] padded)
<int64[2] front = {0, 1}>
{
    filled = Pad(volume, padding, fill)
    padded = Unsqueeze(filled, front)
}
"""
# `offsets` number a window's voxels in the flattened volume. Flipping them mirrors the window.
_CUT = """
cut (float[] volume, int64[] offsets, int64[1] start) => (float[] window)
<int64[1] flat = {-1}, int64[2] front = {0, 1}>
{
    voxels = Add(offsets, start)
    row = Reshape(volume, flat)
    values = Gather(row, voxels)
    window = Unsqueeze(values, front)
}
"""
_ZEROS = "zeros (int64[2] shape) => (float[] total) { total = ConstantOfShape(shape) }"
_ADD = """
add (float[] total, float[] logits, float[] weight, int64[] offsets, int64[1] start)
    => (float[] sum)
<int64[2] ends = {0, 4}>
{
    voxels = Add(offsets, start)
    indices = Unsqueeze(voxels, ends)
    weights = Unsqueeze(weight, ends)
    weighted = Mul(logits, weights)
    sum = ScatterND<reduction = "add">(total, indices, weighted)
}
"""
_FOUND = """
found (float[] total, float[1] background_share) => (bool[] found)
<int64[1] channels = {1}, int64 first = {0}>
{
    best = ReduceMax<keepdims = 0>(total, channels)
    background = Gather<axis = 1>(total, first)
    least = Mul(background, background_share)
    found = Greater(best, least)
}
"""


def hann(window: tuple[int, ...]) -> Array:
    """Return weights for a window that fall from its middle towards its faces."""
    z, y, x = (np.hanning(size + 2)[1:-1].astype(np.float32) for size in window)
    return z[:, None, None] * y[:, None] * x


@dataclass(frozen=True, eq=False)
class WindowFilter:
    """Which windows matter: those that hold a voxel of `seed`, or of something found so far.

    Something is found where a logit exceeds that of the first channel if that `has_background`,
    and otherwise 0.
    """

    seed: Array
    has_background: bool


@dataclass(frozen=True)
class SlidingWindow:
    """Averages the logits of `networks` over windows, and over each window's mirror images.

    Where windows overlap, each counts by its `weighting`. A volume that is smaller than the window
    is padded with `fill`.
    """

    networks: Sequence[Network]
    window: tuple[int, ...]
    overlap: float
    weighting: Callable[[tuple[int, ...]], Array] = hann
    fill: float = AIR_HU
    mirror_axes: tuple[int, ...] = ()

    def predict(self, volume: DeviceArray, window_filter: WindowFilter | None = None) -> Logits:
        """Return the logits of a volume (z, y, x) that is on the networks' device.

        A filter changes no logit of its seed or of what is found. Far from both, they are 0.
        """
        shortfall = np.maximum(np.subtract(self.window, volume.shape), 0)
        padding = np.stack([shortfall // 2, shortfall - shortfall // 2])
        inner = box_between(padding[0], padding[0] + volume.shape)
        pad = operation(_PAD, volume.device)
        (padded,) = pad.run(volume, padding.ravel(), np.array([self.fill], np.float32))
        shape = padded.shape[2:]
        if shape == tuple(self.window) and len(self.networks) == 1 and not self.mirror_axes:
            return Logits(self.networks[0](padded), shape, inner)

        waiting = []
        for start in product(*map(_starts, shape, self.window, repeat(self.overlap))):
            waiting.append(box_between(start, np.add(start, self.window)))
        due = waiting
        if window_filter and window_filter.seed.any():
            seed = np.pad(window_filter.seed, padding.T)
            due = [box for box in waiting if seed[box].any()]
        total = _WindowSum(self, padded)
        while due:
            for network in self.networks:
                total.add(network, due)
                # Otherwise each network of an ensemble would keep a gigabyte.
                if len(self.networks) > 1:
                    network.release_memory()
            waiting = [box for box in waiting if box not in due]
            due = []
            if waiting and window_filter:
                found = total.found(window_filter.has_background)
                due = [box for box in waiting if found[box].any()]
        total.weight[total.weight == 0] = 1
        return Logits(total.values, shape, inner, total.weight)


class _WindowSum:
    """The weighted sum of windows' logits, as (voxel, channel) on the volume's device."""

    def __init__(self, sliding: SlidingWindow, volume: DeviceArray) -> None:
        self._volume, self._device = volume, volume.device
        self.values = to_device(np.zeros(0, np.float32), Device.CPU)
        self.weight = np.zeros(volume.shape[2:], np.float32)
        self._window_weight = sliding.weighting(sliding.window)
        offsets = np.ravel_multi_index(np.indices(sliding.window, sparse=True), self.weight.shape)
        self._mirrorings = []
        for flips in product(*([(), (axis,)] for axis in sliding.mirror_axes)):
            flipped = [np.flip(one, sum(flips, ())) for one in (self._window_weight, offsets)]
            self._mirrorings.append([to_device(one, self._device) for one in flipped])

    def add(self, network: Network, boxes: Sequence[Box]) -> None:
        """Run a network on each of these windows, and add its logits."""
        cut, add = operation(_CUT, self._device), operation(_ADD, self._device)
        for box in boxes:
            start = np.array([np.ravel_multi_index(box_start(box), self.weight.shape)])
            for weight, offsets in self._mirrorings:
                logits = network(*cut.run(self._volume, offsets, start))
                # Only the first logits tell how many channels there are.
                if self.values.shape == (0,):
                    shape = np.array([self.weight.size, logits.shape[-1]])
                    (self.values,) = operation(_ZEROS, self._device).run(shape)
                # ScatterND copies nothing if its input and its output are one array.
                add.run(self.values, logits, weight, offsets, start, into=self.values)
            self.weight[box] += self._window_weight * len(self._mirrorings)

    def found(self, has_background: bool) -> Array:
        """Return the voxels in which something is found so far."""
        share = np.array([has_background], np.float32)
        (found,) = operation(_FOUND, self._device).run(self.values, share)
        return found.numpy().reshape(self.weight.shape)


def _starts(size: int, window: int, overlap: float) -> list[int]:
    count = int(np.ceil((size - window) / max(window * (1 - overlap), 1))) + 1
    return [round(start) for start in np.linspace(0, size - window, count)]
