"""Demons registration with symmetric forces (Vercauteren et al., NeuroImage 45, S61, 2009).

The update is that of ITK's FastSymmetricForcesDemonsRegistrationFilter. This one works in single
precision and only where there is a patient, which makes it three times as fast.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from inference.image.geometry import (
    Array,
    Box,
    offset_box,
    relative_box,
    with_rim,
)
from inference.image.mask import bounding_box
from inference.image.parallel import chunks, parallel_map
from inference.image.separable import BandedMatrix, apply_matrices

# About 15 HU. Demons would take as long a step for noise in the brain as for a real edge.
_NOISE = 0.05
_LONGEST_STEP_VOXELS = 0.5
# What a core's cache holds of all the arrays in a step.
_VOXELS_AT_ONCE = 2**16


class Level(NamedTuple):
    """One resolution: how much the images are shrunk, and the field's smoothing in its voxels."""

    shrink: int
    iterations: int
    smoothing_voxels: float


def demons(fixed: Array, moving: Array, levels: tuple[Level, ...]) -> Array:
    """Return the shift from each voxel of `fixed` to its match in `moving`: (zyx, z, y, x).

    Both have one shape, and are 0 in air.
    """
    shift, scale = np.zeros((3, 1, 1, 1), np.float32), 1
    for level in levels:
        images = _shrunk(fixed, level.shrink), _shrunk(moving, level.shrink)
        shift = _enlarged(shift, images[0].shape, scale / level.shrink)
        _iterate(*images, shift, level)
        scale = level.shrink
    return _enlarged(shift, fixed.shape, scale)


def trilinear(values: Array, index: Array) -> Array:
    """Return float32 `values` at fractional indices (zyx, ...), and the nearest beyond their faces.

    In single precision this is three times as fast as SciPy's `map_coordinates`.
    """
    flat, fractions = np.zeros(index.shape[1:], np.intp), []
    for axis, size in zip(index, values.shape, strict=True):
        inside = axis.clip(0, size - 1)
        below = np.minimum(np.floor(inside), size - 2)
        fractions.append(inside - below)
        flat *= size
        flat += below.astype(np.intp)
    _, rows, columns = values.shape
    steps = [z * rows * columns + y * columns + x for z, y, x in np.ndindex(2, 2, 2)]
    corners = [values.ravel()[step:].take(flat) for step in steps]
    for fraction in reversed(fractions):
        for first, second in zip(corners[::2], corners[1::2], strict=True):
            second -= first
            second *= fraction
            first += second
        corners = corners[::2]
    return corners[0]


def _iterate(fixed: Array, moving: Array, shift: Array, level: Level) -> None:
    """Improve `shift` in place."""
    near_tissue = ndimage.maximum_filter((fixed > _NOISE) | (moving > _NOISE), 3)
    slabs = []
    for planes in chunks(len(fixed), max(_VOXELS_AT_ONCE // fixed[0].size, 4)):
        slab = (planes, *(slice(0, size) for size in fixed.shape[1:]))
        if found := bounding_box(near_tissue[slab]):
            slabs.append(offset_box(found, slab))
    # The force follows the sum of both images' gradients, which is the gradient of their sum.
    total = fixed + moving
    voxels = np.indices(fixed.shape, np.float32)
    blur = [_gaussian(size, level.smoothing_voxels) for size in fixed.shape]

    def warp(slab: Box) -> None:
        total[slab] = fixed[slab] + trilinear(moving, voxels[:, *slab] + shift[:, *slab])

    def push(slab: Box) -> None:
        around = with_rim(slab, fixed.shape)
        gradient = np.stack(
            [axis[relative_box(slab, around)] for axis in np.gradient(total[around])]
        )
        difference = 2 * fixed[slab] - total[slab]
        resistance = np.einsum("a...,a...->...", gradient, gradient)
        resistance += np.square(difference / _LONGEST_STEP_VOXELS) + 1e-9
        gradient *= 2 * difference * (np.abs(difference) >= _NOISE) / resistance
        shift[:, *slab] += gradient

    threaded = fixed.size > 2 * _VOXELS_AT_ONCE
    for _ in range(level.iterations):
        parallel_map(warp, slabs, threaded=threaded)
        parallel_map(push, slabs, threaded=threaded)
        for axis in shift:
            axis[:] = apply_matrices(axis, blur)


def _gaussian(size: int, sigma: float) -> BandedMatrix:
    return BandedMatrix(
        ndimage.gaussian_filter1d(np.eye(size), sigma, 0, mode="nearest", truncate=2)
    )


def _shrunk(values: Array, factor: int) -> Array:
    """Return the means of cubes of `factor` voxels, two or more along each axis."""
    means = []
    for size in values.shape:
        cubes = np.arange(max(size // factor, 2)).clip(max=(size - 1) // factor)
        members = cubes[:, None] == np.arange(size) // factor
        means.append(BandedMatrix(members / members.sum(1, keepdims=True)))
    return apply_matrices(values, means)


def _enlarged(shift: Array, shape: tuple[int, ...], factor: float) -> Array:
    """Return a field on a grid whose voxels are `factor` times smaller."""
    weights = []
    for old, new in zip(shift.shape[1:], shape, strict=True):
        index = ((np.arange(new) + 0.5) / factor - 0.5).clip(0, old - 1)
        weights.append(BandedMatrix(np.maximum(1 - np.abs(index[:, None] - np.arange(old)), 0)))
    return np.stack([apply_matrices(axis, weights) for axis in shift]) * np.float32(factor)
