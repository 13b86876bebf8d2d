"""A network's logits, which stay on its device until a part of them is needed."""

from dataclasses import dataclass

import numpy as np

from inference.image.geometry import (
    Array,
    Box,
    box_start,
    box_stop,
    offset_box,
)
from inference.onnx.sessions import DeviceArray, operation

_PEAKS = """
peaks (float[] values, int64[4] shape) => (float[] by_z, float[] by_y, float[] by_x)
<int64[1] first = {0}, int64[1] second = {1}, int64[2] middle = {1, 2}>
{
    logits = Reshape(values, shape)
    by_z = ReduceMax<keepdims = 0>(logits, middle)
    plane = ReduceMax<keepdims = 0>(logits, first)
    by_y = ReduceMax<keepdims = 0>(plane, second)
    by_x = ReduceMax<keepdims = 0>(plane, first)
}
"""
_CROP = """
crop (float[] values, int64[4] shape, int64[4] starts, int64[4] stops) => (float[] part)
{
    logits = Reshape(values, shape)
    part = Slice(logits, starts, stops)
}
"""


@dataclass(frozen=True, eq=False)
class Logits:
    """`values` (z, y, x, channel), in any shape, on a grid that was padded to `padded_zyx`.

    `inner` is the grid without its padding, and the methods' boxes count from there. Where windows
    were summed, `total_weight` is what the values must be divided by.
    """

    values: DeviceArray
    padded_zyx: tuple[int, ...]
    inner: Box
    total_weight: Array | None = None

    def boxes_above_zero(self) -> list[Box | None]:
        """Return for each channel a box that holds all its positive logits, if it has any."""
        peaks = operation(_PEAKS, self.values.device).run(self.values, self._shape)
        boxes: list[Box | None] = []
        for along_axes in zip(*(one.numpy().T > 0 for one in peaks), strict=True):
            hits = [
                np.flatnonzero(one[side]) for one, side in zip(along_axes, self.inner, strict=True)
            ]
            if all(map(len, hits)):
                boxes.append(tuple(slice(int(hit[0]), int(hit[-1]) + 1) for hit in hits))
            else:
                boxes.append(None)
        return boxes

    def crop(self, channel: int, box: Box) -> Array:
        """Return one channel within a box."""
        box = offset_box(box, self.inner)
        starts = np.array([*box_start(box), channel])
        stops = np.array([*box_stop(box), channel + 1])
        crop = operation(_CROP, self.values.device)
        part = crop.run(self.values, self._shape, starts, stops)[0].numpy()[..., 0]
        if self.total_weight is None:
            return part
        return part / self.total_weight[box]

    def take_all(self) -> Array:
        """Return every logit, as (channel, z, y, x). This uses the values up."""
        values = self.values.numpy().reshape(self._shape)
        if self.total_weight is not None:
            values /= self.total_weight[..., None]
        return np.moveaxis(values[self.inner], -1, 0)

    @property
    def _shape(self) -> Array:
        return np.array([*self.padded_zyx, self.values.shape[-1]])
