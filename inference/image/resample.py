"""Linear resampling between any two grids, without aliasing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from inference.image.geometry import Array, Box, Geometry, Volume, box_shape, box_start
from inference.image.separable import BandedMatrix, apply_matrices

AIR_HU = -1000.0
_LEAST_WEIGHT = 1e-7


def resample(
    values: Array,
    source: Geometry,
    target: Geometry,
    box: Box | None = None,
    *,
    fill: float = 0.0,
    blur_mm: ArrayLike = 0.0,
) -> Array:
    """Return `values` at the voxels in `box` of `target`, as float32; `fill` outside `source`.

    Along each patient axis (x, y, z), voxels closer than `blur_mm` are averaged. Give at least
    the target's spacing when going to a coarser grid.
    """
    box = box or target.whole
    separable = as_separable(values, source, target, box, blur_mm)
    if separable is None:
        return _oblique(values, source, target, box, _along_axes(blur_mm, source), fill)
    return separable.apply(fill)


@dataclass(frozen=True, eq=False)
class Separable:
    """A resampling by one (output, input) matrix per axis, however uneven the slices.

    `outside` marks, along each axis, the outputs that lie beyond `values`.
    """

    values: Array
    matrices: list[Array]
    outside: list[Array]

    def apply(self, fill: float) -> Array:
        """Return the resampled values, as float32."""
        result = apply_matrices(self.values, list(map(BandedMatrix, self.matrices)))
        for axis, outside in enumerate(self.outside):
            np.moveaxis(result, axis, 0)[outside] = fill
        return result


def as_separable(
    values: Array, source: Geometry, target: Geometry, box: Box, blur_mm: ArrayLike
) -> Separable | None:
    """Return the resampling to a box of `target`, or None if the grids' axes are not parallel.

    The values are turned to run as the target does. So the sums, and their rounding, are the same
    in whichever order a scan is stored. In bfloat16 a network would magnify any difference.
    """
    sizes = box_shape(box)
    # The source indices met on a walk along each of the target's axes.
    walks = []
    for size, step in zip(sizes, np.eye(3), strict=True):
        target_index = box_start(box) + np.arange(max(size, 2))[:, None] * step
        walks.append(source.to_index(target.to_patient(target_index)))
    # (target axis, source axis): whether a walk along the one moves along the other.
    moves = np.array([np.ptp(walk, axis=0) > 0.02 for walk in walks])
    if (moves.sum(0) != 1).any() or (moves.sum(1) != 1).any():
        return None
    source_axes, blur_zyx_mm = moves.argmax(1), _along_axes(blur_mm, source)
    values = values.transpose(source_axes)
    matrices, outside = [], []
    for axis, source_axis in enumerate(source_axes):
        walk = walks[axis][:, source_axis]
        index = walk[: sizes[axis]]
        matrix = _weights(index, source.axes_mm[source_axis], blur_zyx_mm[source_axis])
        if walk[1] < walk[0]:
            values, matrix = np.flip(values, axis), matrix[:, ::-1]
        matrices.append(matrix)
        outside.append(_outside(index, values.shape[axis]))
    return Separable(values, matrices, outside)


def resample_upright(
    volume: Volume, bounds_mm: Array, spacing_zyx_mm: ArrayLike, blur_mm: ArrayLike
) -> Volume:
    """Resample a CT to a grid along the patient's axes, with air beyond the scan."""
    grid = Geometry.upright(bounds_mm, spacing_zyx_mm)
    return Volume(resample(volume.hu, volume.geometry, grid, fill=AIR_HU, blur_mm=blur_mm), grid)


def _along_axes(blur_mm: ArrayLike, grid: Geometry) -> Array:
    return np.broadcast_to(blur_mm, 3)[np.abs(grid.directions).argmax(1)]


def _weights(index: Array, axis_mm: Array, blur_mm: float) -> Array:
    """Return triangular weights at each fractional `index`."""
    voxels = np.arange(len(axis_mm))
    index = np.clip(index, 0, voxels[-1])
    width_mm = np.gradient(axis_mm)
    reach = int(blur_mm / np.diff(axis_mm).min()) + 1
    near = index.astype(int)[:, None] + np.arange(-reach, reach + 2)
    exists = (near >= 0) & (near < len(voxels))
    near = near.clip(0, voxels[-1])
    weights = np.maximum(1 - np.abs(index[:, None] - near), 0)
    blurred = np.interp(index, voxels, width_mm)[:, None] < blur_mm
    distance_mm = np.abs(np.interp(index, voxels, axis_mm)[:, None] - axis_mm[near])
    wide = np.maximum(blur_mm - distance_mm, 1e-9 * weights) * width_mm[near]
    weights = np.where(blurred, wide, weights) * exists
    weights /= weights.sum(1, keepdims=True)
    # A weight that only rounding has left would widen the band, and so reorder the sums.
    weights[weights < _LEAST_WEIGHT] = 0
    matrix = np.zeros((len(index), len(voxels)), np.float32)
    matrix[np.nonzero(exists)[0], near[exists]] = weights[exists]
    return matrix


def _oblique(
    values: Array, source: Geometry, target: Geometry, box: Box, blur_zyx_mm: Array, fill: float
) -> Array:
    # Blur on a thinned copy of the source's own grid, then interpolate voxel by voxel.
    strides = np.maximum(blur_zyx_mm / source.spacing_zyx_mm / 2, 1)
    last = np.array(source.shape_zyx) - 1
    counts = np.ceil(last / strides).astype(int) + 1
    thinned = [np.linspace(0, end, count) for end, count in zip(last, counts, strict=True)]
    if blur_zyx_mm.any():
        matrices = list(map(_weights, thinned, source.axes_mm, blur_zyx_mm))
        values = Separable(values, matrices, []).apply(fill)
    elif values.dtype == bool:
        values = values.view(np.uint8)
    result = np.empty(box_shape(box), np.float32)
    for plane, z in zip(result, range(box[0].start, box[0].stop), strict=True):
        grid = np.moveaxis(np.mgrid[z : z + 1, box[1], box[2]][:, 0], 0, -1)
        index = source.to_index(target.to_patient(grid))
        coordinates = np.moveaxis(index * (counts - 1) / last, -1, 0)
        ndimage.map_coordinates(values, coordinates, plane, order=1, mode="nearest")
        plane[_outside(index, last + 1).any(-1)] = fill
    return result


def _outside(index: Array, size: ArrayLike) -> Array:
    return (index < -0.501) | (index > np.asarray(size) - 0.499)
