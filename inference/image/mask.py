"""One structure on a grid: a box and its offset, never the whole grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from inference.image.geometry import (
    Array,
    Box,
    Geometry,
    box_shape,
    box_start,
    offset_box,
    overlap_of,
    relative_box,
    with_rim,
)

SURFACE_LEVEL = 127.5


@dataclass(frozen=True, eq=False)
class Mask:
    """A structure as uint8 `levels` over `box`, which exceed SURFACE_LEVEL inside it.

    Levels between 0 and 255 place the surface between voxel centres, which keeps contours smooth.
    """

    levels: Array
    box: Box

    @classmethod
    def of(cls, values: Array, within: Box | None = None) -> Self | None:
        """Crop booleans, probabilities or uint8 levels to the structure; None if it is empty.

        `within` is the box of the grid that `values` cover.
        """
        if values.dtype == bool:
            inside = values
        elif values.dtype == np.uint8:
            inside = values > 127
        else:
            inside = values > 0.5
        tight = bounding_box(inside)
        if tight is None:
            return None
        box = with_rim(tight, values.shape)
        levels = values[box]
        if values.dtype != np.uint8:
            levels = (levels * np.uint8(255)).astype(np.uint8)
        if values.dtype != bool:
            # A contour through a voxel's very centre would be filled differently by each reader,
            # so levels inside are at least 134 and those outside at most 121.
            limits = inside[box] * np.uint8(134)
            levels = np.maximum(levels, limits)
            limits += 121
            np.minimum(levels, limits, out=levels)
        if within:
            box = offset_box(box, within)
        return cls(levels, box)

    @property
    def voxels(self) -> Array:
        """The structure as booleans over its own box."""
        return self.levels > int(SURFACE_LEVEL)

    @property
    def offset_zyx(self) -> Array:
        """The index of the box's first voxel on the whole grid."""
        return box_start(self.box)

    @property
    def faces_reached(self) -> Array:
        """Where the grid ends before the structure does, as (first/last, zyx) booleans.

        Elsewhere the box has a rim of outside voxels.
        """
        reached = np.zeros((2, 3), bool)
        for axis in range(3):
            for end in 0, -1:
                reached[end, axis] = self.levels.take(end, axis).max() > SURFACE_LEVEL
        return reached

    def within(self, box: Box) -> Array:
        """Return the structure as booleans over any box of its grid."""
        return self.levels_within(box) > int(SURFACE_LEVEL)

    def levels_within(self, box: Box) -> Array:
        """Return a copy of the levels over any box of its grid."""
        levels = np.zeros(box_shape(box), np.uint8)
        shared = overlap_of(self.box, box)
        if shared:
            levels[relative_box(shared, box)] = self.levels[relative_box(shared, self.box)]
        return levels

    def volume_ml(self, geometry: Geometry) -> float:
        """Return the volume of the voxels inside."""
        return float(self.voxels.sum((1, 2)) @ geometry.voxel_ml[self.box[0]])

    def centre_mm(self, geometry: Geometry) -> Array:
        """Return the centre of mass. It is summed by slice, as each has an origin of its own."""
        voxels = self.voxels
        by_row = np.count_nonzero(voxels, 2)
        by_column = np.count_nonzero(voxels, 1)
        counts = by_row.sum(1)
        rows = by_row @ np.arange(by_row.shape[1]) / np.maximum(counts, 1)
        columns = by_column @ np.arange(by_column.shape[1]) / np.maximum(counts, 1)
        middles = np.stack([np.arange(len(counts)), rows, columns], 1)
        return np.average(geometry.to_patient(middles + self.offset_zyx), 0, counts)

    def points_mm(self, geometry: Geometry) -> Array:
        """Return the (n, xyz) centres of the voxels inside."""
        return geometry.to_patient(np.argwhere(self.voxels) + self.offset_zyx)


def bounding_box(voxels: Array) -> Box | None:
    """Return the smallest box around the true voxels, or None if there are none."""
    slices = np.flatnonzero(voxels.any((1, 2)))
    if not slices.size:
        return None
    plane = np.asarray(voxels[slices[0] : slices[-1] + 1].any(0))
    hits = slices, np.flatnonzero(plane.any(1)), np.flatnonzero(plane.any(0))
    return tuple(slice(int(hit[0]), int(hit[-1]) + 1) for hit in hits)


def dice(first: Mask | None, second: Mask | None) -> float:
    """Return the Dice coefficient of two masks on one grid. A missing mask scores 0."""
    if first is None or second is None:
        return 0.0
    shared = np.count_nonzero(first.voxels & second.within(first.box))
    return float(2 * shared / (np.count_nonzero(first.voxels) + np.count_nonzero(second.voxels)))
