"""Resampling a CT for a network, on the network's device. The CT is copied there once."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from inference.image.geometry import Geometry, Volume
from inference.image.resample import AIR_HU, as_separable, resample
from inference.image.separable import used_inputs
from inference.model.device import Device
from inference.onnx.sessions import DeviceArray, operation, to_device

# `z`, `y` and `x` are (output, input) matrices.
_RESAMPLE = """
resample (
    CT_TYPE[] ct, int64[3] starts, int64[3] stops, float[] z, float[] y, float[] x,
    bool[] scanned, float[1] air
) => (float[] view)
<int64[2] slices = {0, -1}>
{
    part = Slice(ct, starts, stops)
    hu = Cast<to = 1>(part)
    columns = Transpose(x)
    along_x = MatMul(hu, columns)
    along_y = MatMul(y, along_x)
    planes = Reshape(along_y, slices)
    along_z = MatMul(z, planes)
    shape = Shape(scanned)
    resampled = Reshape(along_z, shape)
    view = Where(scanned, resampled, air)
}
"""

_copies: WeakKeyDictionary[Volume, dict[Device, DeviceArray]] = WeakKeyDictionary()


def view_on(device: Device, volume: Volume, grid: Geometry, blur_mm: ArrayLike) -> DeviceArray:
    """Return a CT on an upright grid, with air beyond the scan, in the memory of `device`."""
    separable = as_separable(volume.hu, volume.geometry, grid, grid.whole, blur_mm)
    if separable is None:
        # A tilted scan.
        hu = resample(volume.hu, volume.geometry, grid, fill=AIR_HU, blur_mm=blur_mm)
        return to_device(hu, device)
    hu, matrices = separable.values, separable.matrices
    used = list(map(used_inputs, matrices))
    starts, stops = np.array([(side.start, side.stop) for side in used]).T
    weights = [matrix[:, side] for matrix, side in zip(matrices, used, strict=True)]
    z, y, x = separable.outside
    scanned = ~z[:, None, None] & ~(y[:, None] | x)
    is_int16 = hu.dtype == np.int16
    copies = _copies.setdefault(volume, {})
    if device not in copies:
        copies[device] = to_device(hu if is_int16 else hu.astype(np.float32, copy=False), device)
    graph = operation(_RESAMPLE.replace("CT_TYPE", "int16" if is_int16 else "float"), device)
    air = np.array([AIR_HU], np.float32)
    return graph.run(copies[device], starts, stops, *weights, scanned, air)[0]


def forget_copies() -> None:
    """Free the devices' copies of all CTs."""
    _copies.clear()
