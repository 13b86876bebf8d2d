"""A mask's surface and its outlines, as small elements at the corners between voxels.

These are the elements of Nikolov et al. (JMIR 23, e26151, 2021), who defined surface Dice. Each
counts by its size, so that thick slices do not tilt a mean towards the faces within the slices.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from dicomnode.evaluation.cubes import triangle_normals
from inference.geometry import Array, Geometry
from inference.mask import Mask

# Puts the outlines of different slices beyond any tolerance.
_SLICES_APART_MM = 1e6


@dataclass(frozen=True, eq=False)
class Elements:
    """`keys` number the grid's corners, ascending. `sizes` are areas in mm² or lengths in mm."""

    keys: Array
    points_mm: Array
    sizes: Array

    def distances_mm(self, other: "Elements", up_to_mm: float = np.inf) -> Array:
        """From each element to the nearest of `other`; infinite where that is beyond `up_to_mm`."""
        apart = other.keys.take(np.searchsorted(other.keys, self.keys), mode="clip") != self.keys
        tree = KDTree(other.points_mm, leafsize=32, compact_nodes=False, balanced_tree=False)
        distances_mm = np.zeros(len(self.keys))
        distances_mm[apart] = tree.query(self.points_mm[apart], distance_upper_bound=up_to_mm)[0]
        return distances_mm


def surface(mask: Mask, geometry: Geometry) -> Elements:
    codes, index = _cut_cells(mask.voxels, axes=(2, 1, 0))
    index += mask.offset_zyx
    _, row_mm, column_mm = geometry.spacing_zyx_mm
    steps_mm = np.pad(np.diff(geometry.axes_mm[0]).round(6), 1, mode="edge")
    steps_mm, step_of_slice = np.unique(steps_mm, return_inverse=True)
    faces_mm2 = [(row_mm * column_mm, step * column_mm, step * row_mm) for step in steps_mm]
    areas_mm2 = np.linalg.norm(triangle_normals() * np.reshape(faces_mm2, (-1, 1, 1, 3)), axis=-1)
    sizes = areas_mm2.sum(-1)[step_of_slice[index[:, 0]], codes]
    return Elements(_keys(index, geometry), geometry.to_patient(index - 0.5), sizes)


def outlines(mask: Mask, geometry: Geometry) -> Elements:
    """The contours on each axial slice, by marching squares."""
    axial = int(np.abs(geometry.directions[:, 2]).argmax())
    slow, fast = (axis for axis in range(3) if axis != axial)
    codes, index = _cut_cells(mask.voxels, axes=(fast, slow))
    index += mask.offset_zyx
    spacing_mm = np.where(np.arange(3) == axial, _SLICES_APART_MM, geometry.spacing_zyx_mm)
    lengths_mm = np.full(16, np.hypot(spacing_mm[slow], spacing_mm[fast]) / 2)
    lengths_mm[[0b0110, 0b1001]] *= 2
    lengths_mm[[0b0011, 0b1100]] = spacing_mm[fast]
    lengths_mm[[0b0101, 0b1010]] = spacing_mm[slow]
    return Elements(_keys(index, geometry), index * spacing_mm, lengths_mm[codes])


def _cut_cells(voxels: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Where the voxels that meet at a corner along `axes` differ: those as bits, and the index."""
    codes = np.pad(voxels.view(np.uint8), [(1, 1) if a in axes else (0, 0) for a in range(3)])
    for done, axis in enumerate(axes):
        before = (slice(None),) * axis
        codes = codes[*before, :-1] * np.uint8(2**2**done) + codes[*before, 1:]
    cut = np.flatnonzero((codes > 0) & (codes < 2**2 ** len(axes) - 1))
    return codes.ravel()[cut], np.stack(np.unravel_index(cut, codes.shape), axis=1)


def _keys(index: Array, geometry: Geometry) -> Array:
    return index @ [(geometry.rows + 1) * (geometry.columns + 1), geometry.columns + 1, 1]
