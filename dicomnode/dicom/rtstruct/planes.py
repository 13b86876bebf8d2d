"""Which slices each plane of contours fills.

A plane stands for a slab as thick as the step between planes, and a slice takes the plane whose
slab holds its centre. All positions here are in slices.
"""

from dataclasses import dataclass

import numpy as np

from inference.image.geometry import Array

# Planes that lie further apart are separate pieces, however evenly they lie.
MAX_PLANE_STEP_MM = 10.0
_SAME_PLANE = 0.1
_SAME_FINE_PLANE = 0.005
_EQUAL_STEPS = 0.25
# Planes that lie halfway between slices must all fall the same way, however they were rounded.
_TIE_BREAK = 0.02


@dataclass(frozen=True, eq=False)
class Planes:
    """An ROI's planes in rising order, and the number of each contour's plane."""

    z: Array
    of_contour: Array

    @classmethod
    def of(cls, contours_z: Array) -> "Planes":
        """Group contours that lie in one plane, or a little off it."""
        order = np.argsort(contours_z)
        z = contours_z[order]
        starts = np.diff(z, prepend=-np.inf) > _SAME_PLANE
        ends = np.roll(starts, -1)
        # Planes much closer together than the slices would all be chained into one.
        if (z[ends] - z[starts]).max() > 2 * _SAME_PLANE:
            starts = np.diff(z, prepend=-np.inf) > _SAME_FINE_PLANE
        of_contour = np.empty(len(z), int)
        of_contour[order] = np.cumsum(starts) - 1
        return cls(np.bincount(of_contour, contours_z) / np.bincount(of_contour), of_contour)

    @property
    def lie_on_slices(self) -> bool:
        """Whether every plane is a slice's."""
        return bool((np.abs(self.z - self.z.round()) <= _SAME_PLANE).all())

    def step(self, slice_mm: float) -> float | None:
        """Return the usual step between planes, or None if they are too few to show one."""
        gaps = np.sort(np.diff(self.z))
        if len(gaps) < 2:
            return None
        step = float(gaps[(len(gaps) - 1) // 2])
        if np.count_nonzero(_are_equal(gaps, step)) < 2 or step > _widest_step(slice_mm):
            return None
        return step

    def joined(self, step: float, slice_mm: float) -> Array:
        """Return whether the structure runs on from each plane to the next."""
        gaps = np.diff(self.z)
        joined = gaps <= (1 + _EQUAL_STEPS) * step
        # Three equal gaps in a row are a stretch of thicker slices, and not three holes.
        is_even = _are_equal(gaps[:-2], gaps[1:-1]) & _are_equal(gaps[2:], gaps[1:-1])
        for middle in np.flatnonzero(is_even & (gaps[1:-1] <= _widest_step(slice_mm))) + 1:
            joined[middle - 1 : middle + 2] = True
        return joined

    def of_slices(self, count: int, step: float, slice_mm: float) -> Array:
        """Return the number of the plane that fills each slice, or -1."""
        centres = np.arange(count) + _TIE_BREAK * min(step, 1)
        nearest = np.searchsorted((self.z[:-1] + self.z[1:]) / 2, centres)
        offsets = centres - self.z[nearest]
        joined = self.joined(step, slice_mm)
        between = np.r_[False, joined, False][np.searchsorted(self.z, centres)]
        filled = between | ((-step / 2 <= offsets) & (offsets < step / 2))
        planes = np.where(filled, nearest, -1)
        if not filled.any():
            # Each piece is thinner than a slice, and goes to the nearest one.
            for piece in np.split(np.arange(len(self.z)), np.flatnonzero(~joined) + 1):
                number = round(self.z[piece].mean())
                if 0 <= number < count:
                    planes[number] = piece[len(piece) // 2]
        return planes


def _are_equal(gaps: Array, step: Array | float) -> Array:
    return np.abs(gaps - step) <= _EQUAL_STEPS * step


def _widest_step(slice_mm: float) -> float:
    return max(MAX_PLANE_STEP_MM / slice_mm, 1) + _SAME_PLANE
