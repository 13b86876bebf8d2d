"""Growing and shrinking a mask by true distances in patient space.

Distances are measured from the points at which the surface crosses the lines between voxel
centres, so they are finer than a voxel. Margins that differ by direction are joined by an eighth of
an ellipsoid in each octant, as in a planning system.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from inference.image.geometry import (
    Array,
    Box,
    Geometry,
    box_between,
    box_start,
    box_stop,
    overlap_of,
    relative_box,
    with_margin,
)
from inference.image.mask import SURFACE_LEVEL, Mask
from inference.image.mask_algebra import cropped_mask
from inference.image.parallel import chunks, parallel_map
from inference.image.resample import resample

# Squared distances are 16-bit integers, in which this stands for "out of reach". Twice it fits.
_FAR = 16_000
# The cosine between an array axis and a patient axis from which they count as one.
_PARALLEL = 0.9999
_MAX_SHEAR_MM = 0.1
# Up to this ratio between the margins within a slice, levels can place the contour in a pixel.
_MAX_MARGIN_RATIO = 4
_SUBPIXELS = 3
# In square pixels: the mean for points that are spread over a surface one to a pixel.
_MEAN_SQUARE_ASIDE = 1 / 6
# Stands in for a margin of zero, by which nothing can be divided.
_NO_MARGIN_MM = 1e-3
_VOXELS_AT_ONCE = 2**22


def apply_margin(
    mask: Mask, grid: Geometry, margins_mm: ArrayLike, within: Box | None = None
) -> Mask | None:
    """Move a mask's surface outwards, or inwards where a margin is negative.

    `margins_mm` is one number, or (low/high, xyz): right, anterior and inferior, then left,
    posterior and superior. Where the scan ends within the mask there is no surface, and nothing is
    taken away. With `within`, only that box of the result is computed.
    """
    margins_mm = np.broadcast_to(np.asarray(margins_mm, float), (2, 3))
    outwards_mm, inwards_mm = margins_mm.clip(0), (-margins_mm).clip(0)
    result: Mask | None = mask
    if outwards_mm.any():
        box = _widened(mask.box, grid, outwards_mm.max())
        result = cropped_mask(_grown(mask.levels_within(box), grid.cropped(box), outwards_mm), box)
    if result and inwards_mm.any():
        result = _shrunk(result, grid, inwards_mm, within or result.box)
    return result


def _shrunk(mask: Mask, grid: Geometry, margins_mm: Array, within: Box) -> Mask | None:
    """Grow what surrounds the mask. To take from the left, that must grow to the right."""
    wanted = overlap_of(mask.box, within)
    if wanted is None:
        return None
    # A mask's own rim is too thin to outlast resampling.
    surroundings = _widened(mask.box, grid, grid.spacing_zyx_mm.max())
    box = overlap_of(surroundings, _widened(wanted, grid, margins_mm.max())) or wanted
    levels = ~_grown(~mask.levels_within(box), grid.cropped(box), margins_mm[::-1])
    return cropped_mask(levels[relative_box(wanted, box)], wanted)


def _widened(box: Box, grid: Geometry, margin_mm: float) -> Box:
    """Return the box of every voxel within `margin_mm` of `box`, and one more on each side."""
    if _is_upright(grid):
        near = grid.box_around(with_margin(grid.bounds_mm(box), margin_mm))
        start, stop = box_start(near), box_stop(near)
    else:
        # Each slice lies shifted against the last, and the shifts need not be even.
        steps = np.ceil(margin_mm / np.array([np.diff(axis).min() for axis in grid.axes_mm]))
        shift_mm = np.linalg.norm(np.diff(_shear_mm(grid), axis=0), axis=1).max() * steps[0]
        steps[1:] += np.ceil(shift_mm / grid.spacing_zyx_mm[1:])
        start, stop = box_start(box) - steps, box_stop(box) + steps
    return box_between(np.maximum(start - 1, 0), np.minimum(stop + 1, grid.shape_zyx))


def _shear_mm(grid: Geometry) -> Array:
    """Return how far each slice is shifted within its own plane, as by a gantry tilt."""
    offsets_mm = grid.slice_origins_mm - grid.slice_origins_mm[0]
    return offsets_mm - np.outer(grid.axes_mm[0], grid.normal)


def _is_upright(grid: Geometry) -> bool:
    """Return whether the array's axes are the patient's, in any order and sense."""
    is_parallel = np.abs(grid.directions).max(1).min() > _PARALLEL
    return bool(is_parallel and np.abs(_shear_mm(grid)).max() < _MAX_SHEAR_MM)


def _grown(levels: Array, grid: Geometry, margins_mm: Array) -> Array:
    """Grow the levels of a grid: on that grid if it will do, or else by way of another."""
    if not _is_upright(grid):
        work = _upright_grid_over(grid)
        grown = _grown(_resampled(levels, grid, work), work, margins_mm)
    else:
        by_axis_mm = _by_array_axis(margins_mm, grid)
        if _levels_suffice(by_axis_mm, grid):
            return _grown_upright(levels, grid, by_axis_mm)
        # For the whole body, subpixels would take gigabytes.
        parts = _SUBPIXELS if levels.size <= _VOXELS_AT_ONCE else 1
        work = _with_subpixels(grid, parts)
        inside = _grown_upright(_resampled(levels, grid, work), work, by_axis_mm) > SURFACE_LEVEL
        grown = ndimage.uniform_filter(inside * np.uint8(255), (1, parts, parts), mode="nearest")
    back = _off_the_surface(_resampled(grown, work, grid))
    # Interpolating twice must lose no voxel of the source.
    return np.where(back > SURFACE_LEVEL, back, np.where(levels > SURFACE_LEVEL, levels, back))


def _resampled(levels: Array, source: Geometry, target: Geometry) -> Array:
    return np.rint(resample(levels, source, target)).astype(np.uint8)


def _by_array_axis(margins_mm: Array, grid: Geometry) -> Array:
    """Return an upright grid's margins as (zyx, towards lower/higher indices)."""
    rows = []
    for direction in grid.directions:
        xyz = np.abs(direction).argmax()
        rows.append(margins_mm[:: int(np.sign(direction[xyz])), xyz])
    return np.maximum(rows, _NO_MARGIN_MM)


def _levels_suffice(by_axis_mm: Array, grid: Geometry) -> bool:
    """Return whether distances vary smoothly enough in a slice to place the contour in a pixel."""
    least_mm, most_mm = by_axis_mm[1:].min(), by_axis_mm[1:].max()
    if least_mm == most_mm:
        return bool(least_mm > _NO_MARGIN_MM)
    return bool(least_mm >= max(grid.spacing_zyx_mm[1:].max(), most_mm / _MAX_MARGIN_RATIO))


def _upright_grid_over(grid: Geometry) -> Geometry:
    pixel_mm = grid.spacing_zyx_mm[1:].min()
    slice_mm = max(pixel_mm, np.diff(grid.axes_mm[0]).min() / 2)
    return Geometry.upright(grid.bounds_mm(), (slice_mm, pixel_mm, pixel_mm))


def _with_subpixels(grid: Geometry, parts: int) -> Geometry:
    return Geometry(
        grid.slice_origins_mm,
        grid.row_step_mm / parts,
        grid.column_step_mm / parts,
        (grid.rows - 1) * parts + 1,
        (grid.columns - 1) * parts + 1,
    )


def _grown_upright(levels: Array, grid: Geometry, margins_mm: Array) -> Array:
    """Grow levels on a grid with square corners. `margins_mm` is (zyx, lower/higher)."""
    axes_mm, spacing_mm = grid.axes_mm, grid.spacing_zyx_mm
    reaches_mm, table = _ramp(margins_mm, spacing_mm)
    z_mm = axes_mm[0]
    grown = np.empty_like(levels)

    def grow_slices(part: slice) -> None:
        first = np.searchsorted(z_mm, z_mm[part.start] - reaches_mm[0, 1]) - 1
        last = np.searchsorted(z_mm, z_mm[part.stop - 1] + reaches_mm[0, 0]) + 1
        near = slice(max(first, 0), last + 1)
        squared = _squared_distances(levels[near], [z_mm[near], *axes_mm[1:]], reaches_mm)
        squared = squared[part.start - near.start : part.stop - near.start]
        squared += (levels[part] > int(SURFACE_LEVEL)) * np.int16(_FAR + 1)
        grown[part] = table[squared]

    # Each part computes the slices within reach of it again, so it must be thick beside those.
    overlap = int(reaches_mm[0].sum() / spacing_mm[0]) + 2
    parallel_map(
        grow_slices, chunks(len(z_mm), max(_VOXELS_AT_ONCE // levels[0].size, 4 * overlap))
    )
    return grown


def _ramp(margins_mm: Array, spacing_mm: Array) -> tuple[Array, Array]:
    """Return the reach, and the level for each squared distance: first outside, then inside.

    A distance is counted in margins, so the new surface lies at 1. The levels fall from 255 to 0
    between `1 - ramp` and `1 + ramp`, which is wide enough to hold a voxel on either side.
    """
    voxel_sizes = spacing_mm / margins_mm.min(1)
    in_plane = voxel_sizes[1:].max()
    # The nearest crossing lies a little to the side of the nearest point of the surface.
    aside = _MEAN_SQUARE_ASIDE * (spacing_mm[1:].mean() / margins_mm[1:].max()) ** 2
    if margins_mm[1:].min() <= _NO_MARGIN_MM:
        # Then only the sign is used.
        in_plane, aside = 0.1, 0
    # A ramp much wider than a pixel would leave too few levels to place the contour with.
    ramp = np.clip(voxel_sizes[0], in_plane, 2.5 * in_plane)
    squares = np.linspace(0, (1 + ramp) ** 2, _FAR + 1)
    distances = np.sqrt(np.maximum(squares - aside, squares / 2))
    distances[-1] = np.inf
    levels = SURFACE_LEVEL * (1 + (1 - np.concatenate([distances, -distances])) / ramp)
    return margins_mm * (1 + ramp), _off_the_surface(np.rint(levels).clip(0, 255))


def _off_the_surface(levels: Array) -> Array:
    """Keep contours off the voxels' very centres, where each reader would fill them its own way."""
    inside = levels > SURFACE_LEVEL
    return np.where(inside, np.maximum(levels, 129), np.minimum(levels, 126)).astype(np.uint8)


def _squared_distances(levels: Array, axes_mm: list[Array], reaches_mm: Array) -> Array:
    """Return each voxel's squared distance to the surface, on a scale on which the reach is _FAR.

    A squared distance is a sum over the axes, so the nearest point is found one axis at a time. A
    crossing lies on the grid in two axes, and between voxels in the third, which comes first.
    """

    def crossings(axis: int, in_slice: Array | None = None) -> Array:
        return _along_lines(levels, axis, axes_mm[axis], reaches_mm[axis], in_slice)

    def over_rows(squared: Array) -> Array:
        return _spread(squared, 1, axes_mm[1], reaches_mm[1])

    def over_columns(squared: Array) -> Array:
        # NumPy is slow on short rows, so the columns are spread as rows.
        transposed = np.ascontiguousarray(squared.swapaxes(1, 2))
        return _spread(transposed, 1, axes_mm[2], reaches_mm[2]).swapaxes(1, 2)

    in_slice = np.minimum(over_rows(crossings(2)), over_columns(crossings(1)), order="C")
    to_contours = _spread(in_slice, 0, axes_mm[0], reaches_mm[0])
    between_slices = over_columns(over_rows(crossings(0, in_slice)))
    return np.minimum(to_contours, between_slices, order="C")


def _along_lines(
    levels: Array, axis: int, axis_mm: Array, reach_mm: Array, in_slice: Array | None
) -> Array:
    """Return the squared distance from each voxel to the nearest crossing along one axis.

    Levels of 0 and 255 do not say where the surface lies between two slices. There it is put on
    the straight line between their contours, by the squared distances `in_slice`.
    """
    squared = np.full(levels.size, _FAR, np.int16)
    size, stride = levels.shape[axis], int(np.prod(levels.shape[axis + 1 :]))
    flat = levels.ravel()
    inside = flat > int(SURFACE_LEVEL)
    before = np.flatnonzero(inside[:-stride] != inside[stride:])
    before = before[before // stride % size < size - 1]
    if not before.size:
        return squared.reshape(levels.shape)
    index = before // stride % size
    low, high = flat[before].astype(np.float32), flat[before + stride].astype(np.float32)
    positions_mm, gaps_mm = axis_mm.astype(np.float32), np.diff(axis_mm).astype(np.float32)
    shares = (SURFACE_LEVEL - low) / (high - low)
    if in_slice is not None:
        sides = in_slice.ravel()[[before, before + stride]]
        is_sloped = (np.abs(high - low) == 255) & (sides.max(0) < _FAR)
        distances = np.sqrt(sides[:, is_sloped] + 1)
        shares[is_sloped] = distances[0] / distances.sum(0)
    crossing_mm = positions_mm[index] + shares * gaps_mm[index]
    down, up = np.ceil(reach_mm / gaps_mm.min()).astype(int)
    for step in range(1 - down, up + 1):
        reached = np.clip(index + step, 0, size - 1)
        costs = _cost(positions_mm[reached] - crossing_mm, reach_mm)
        np.minimum.at(squared, before + (reached - index) * stride, costs)
    return squared.reshape(levels.shape)


def _spread(squared: Array, axis: int, axis_mm: Array, reach_mm: Array) -> Array:
    """Let each voxel take a neighbour's squared distance along one axis, plus that of the step."""
    result = squared.copy()
    source, target = squared.swapaxes(0, axis), result.swapaxes(0, axis)
    for step in range(1, len(axis_mm)):
        gaps_mm = axis_mm[step:] - axis_mm[:-step]
        if gaps_mm.min() >= reach_mm.max():
            break
        lower, upper = slice(None, -step), slice(step, None)
        for sign, start, end in (1, lower, upper), (-1, upper, lower):
            costs = _cost(sign * gaps_mm, reach_mm)
            if costs.min() < _FAR:
                # Only the slices can be unevenly spaced.
                added = costs[:, None, None] if axis == 0 else costs[0]
                np.minimum(target[end], source[start] + added, out=target[end])
    return result


def _cost(steps_mm: Array, reach_mm: Array) -> Array:
    shares = np.maximum(steps_mm / float(reach_mm[1]), steps_mm / -float(reach_mm[0]))
    return (np.minimum(shares * shares, 1) * _FAR + 0.5).astype(np.int16)
