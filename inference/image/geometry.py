"""Where voxels lie in the patient.

Points are DICOM patient coordinates in millimetres: x grows to the patient's left, y to the
back and z to the head. Arrays are indexed (slice, row, column), written `zyx`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inference.errors import Code, Refusal

Array = NDArray[Any]
Box = tuple[slice, ...]

MAX_VOXELS = 2**31
MAX_EXTENT_MM = 3000.0


@dataclass(frozen=True, eq=False)
class Geometry:
    """Two or more parallel slices, each at its own position.

    This covers gantry tilt and uneven spacing, which one affine matrix does not.
    """

    slice_origins_mm: Array
    row_step_mm: Array
    column_step_mm: Array
    rows: int
    columns: int

    @classmethod
    def regular(cls, origin_mm: ArrayLike, steps_zyx_mm: ArrayLike, shape_zyx: ArrayLike) -> Self:
        """Make an evenly spaced grid. `steps_zyx_mm` has a patient-space vector for each axis."""
        steps = np.asarray(steps_zyx_mm, float)
        slices, rows, columns = np.asarray(shape_zyx).tolist()
        origins = np.asarray(origin_mm) + np.arange(slices)[:, None] * steps[0]
        return cls(origins, steps[1], steps[2], rows, columns)

    @classmethod
    def upright(cls, bounds_mm: Array, spacing_zyx_mm: ArrayLike) -> Self:
        """Make the grid along the patient's axes that is centred on `bounds_mm` and covers them."""
        spacing_mm = np.asarray(spacing_zyx_mm, float)[::-1]
        size = np.maximum(np.ceil((bounds_mm[1] - bounds_mm[0]) / spacing_mm - 1e-3) + 1, 2)
        origin_mm = bounds_mm.mean(0) - (size - 1) / 2 * spacing_mm
        return cls.regular(origin_mm, np.diag(spacing_mm)[::-1], size[::-1].astype(int))

    @property
    def shape_zyx(self) -> tuple[int, int, int]:
        """The numbers of slices, rows and columns."""
        return len(self.slice_origins_mm), self.rows, self.columns

    @property
    def whole(self) -> Box:
        """The box of every voxel."""
        return tuple(slice(0, size) for size in self.shape_zyx)

    @cached_property
    def normal(self) -> Array:
        """The unit normal of the slices, pointing from the first to the last."""
        normal = np.cross(self.column_step_mm, self.row_step_mm)
        towards_last = normal @ (self.slice_origins_mm[-1] - self.slice_origins_mm[0])
        return normal / np.copysign(np.linalg.norm(normal), towards_last)

    @property
    def directions(self) -> Array:
        """A unit vector for each array axis."""
        vectors = np.stack([self.normal, self.row_step_mm, self.column_step_mm])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    @cached_property
    def axes_mm(self) -> tuple[Array, Array, Array]:
        """For each array axis, how far its voxels lie from the first."""
        return (
            (self.slice_origins_mm - self.slice_origins_mm[0]) @ self.normal,
            np.arange(self.rows) * np.linalg.norm(self.row_step_mm),
            np.arange(self.columns) * np.linalg.norm(self.column_step_mm),
        )

    @cached_property
    def spacing_zyx_mm(self) -> Array:
        """The median distance between voxels along each array axis."""
        return np.array([np.median(np.diff(axis)) for axis in self.axes_mm])

    @property
    def spacing_xyz_mm(self) -> Array:
        """For each patient axis, the spacing of the array axis nearest to it."""
        return self.spacing_zyx_mm[np.abs(self.directions).argmax(0)]

    @cached_property
    def voxel_ml(self) -> Array:
        """The volume of one voxel of each slice."""
        return np.gradient(self.axes_mm[0]) * self.spacing_zyx_mm[1:].prod() / 1000

    def to_patient(self, index_zyx: ArrayLike) -> Array:
        """Map (..., 3) fractional indices to patient millimetres."""
        index = np.asarray(index_zyx, float)
        in_plane = index[..., 1:] @ np.stack([self.row_step_mm, self.column_step_mm])
        return self._origin_at(index[..., 0]) + in_plane

    def to_index(self, points_mm: ArrayLike) -> Array:
        """Map (..., 3) patient millimetres to fractional indices."""
        points = np.asarray(points_mm, float)
        if self._inverse_steps is not None:
            return (points - self.slice_origins_mm[0]) @ self._inverse_steps
        offsets = self.axes_mm[0]
        along = (points - self.slice_origins_mm[0]) @ self.normal
        below = np.clip(np.searchsorted(offsets, along) - 1, 0, len(offsets) - 2)
        z = below + (along - offsets[below]) / np.diff(offsets)[below]
        to_plane = np.linalg.pinv(np.stack([self.row_step_mm, self.column_step_mm]))
        return np.concatenate([z[..., None], (points - self._origin_at(z)) @ to_plane], -1)

    def bounds_mm(self, box: Box | None = None) -> Array:
        """Return the lowest and highest patient coordinates of the voxel centres in `box`."""
        points = self.to_patient(list(product(*[(s.start, s.stop - 1) for s in box or self.whole])))
        return np.stack([points.min(0), points.max(0)])

    def box_around(self, bounds_mm: Array) -> Box:
        """Return the box that covers `bounds_mm`. It is empty if they lie outside the grid."""
        index = self.to_index(list(product(*bounds_mm.T)))
        start = np.clip(np.floor(index.min(0) + 1e-3), 0, self.shape_zyx)
        stop = np.clip(np.ceil(index.max(0) - 1e-3) + 1, start, self.shape_zyx)
        return box_between(start, stop)

    def cropped(self, box: Box) -> Self:
        """Return the grid of the voxels in `box`."""
        slices, rows, columns = box
        corners = [(z, rows.start, columns.start) for z in range(slices.start, slices.stop)]
        steps_mm = self.row_step_mm, self.column_step_mm
        return type(self)(self.to_patient(corners), *steps_mm, *box_shape((rows, columns)))

    @cached_property
    def _inverse_steps(self) -> Array | None:
        """The matrix from millimetres to indices, if the slices are evenly spaced."""
        steps_mm = np.diff(self.slice_origins_mm, axis=0)
        if np.ptp(steps_mm, axis=0).max() > 1e-9:
            return None
        return np.linalg.pinv(np.stack([steps_mm.mean(0), self.row_step_mm, self.column_step_mm]))

    def _origin_at(self, z: Array) -> Array:
        origins = self.slice_origins_mm
        below = np.clip(np.floor(z).astype(int), 0, len(origins) - 2)
        return origins[below] + (z - below)[..., None] * np.diff(origins, axis=0)[below]

    @property
    def axial_axis(self) -> int:
        """The array axis that runs most nearly from the feet to the head."""
        return int(np.abs(self.directions[:, 2]).argmax())


@dataclass(frozen=True, eq=False)
class Volume:
    """A CT in Hounsfield units."""

    hu: Array
    geometry: Geometry


def box_between(start: ArrayLike, stop: ArrayLike) -> Box:
    """Return the box from the index `start` up to, but without, the index `stop`."""
    return tuple(slice(int(a), int(b)) for a, b in np.stack([start, stop], axis=1))


def box_start(box: Box) -> Array:
    """Return the index of a box's first voxel."""
    return np.array([side.start for side in box])


def box_stop(box: Box) -> Array:
    """Return the index just beyond a box's last voxel."""
    return np.array([side.stop for side in box])


def enclosing_box(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that holds all of `boxes`."""
    return box_between(
        np.min(list(map(box_start, boxes)), 0), np.max(list(map(box_stop, boxes)), 0)
    )


def enclosing_bounds(bounds_mm: Sequence[Array]) -> Array:
    """Return the smallest (low/high, xyz) bounds that hold all of `bounds_mm`."""
    return np.stack([np.min(bounds_mm, (0, 1)), np.max(bounds_mm, (0, 1))])


def box_shape(box: Box) -> tuple[int, ...]:
    """Return the shape of the array that a box selects."""
    return tuple(side.stop - side.start for side in box)


def with_rim(box: Box, shape: tuple[int, ...]) -> Box:
    """Return a box with one voxel more on every side, as far as an array of `shape` reaches."""
    return box_between(np.maximum(box_start(box) - 1, 0), np.minimum(box_stop(box) + 1, shape))


def offset_box(inner: Box, outer: Box) -> Box:
    """Convert `inner`, a box of the array that covers `outer`, to the whole grid's indices."""
    origin = box_start(outer)
    return box_between(origin + box_start(inner), origin + box_stop(inner))


def relative_box(inner: Box, outer: Box) -> Box:
    """Convert `inner`, a box of the whole grid, to the indices of the array that covers `outer`."""
    origin = box_start(outer)
    return box_between(box_start(inner) - origin, box_stop(inner) - origin)


def overlap_of(first: Box, second: Box) -> Box | None:
    """Return the voxels that two boxes share, or None if there are none."""
    start = np.maximum(box_start(first), box_start(second))
    stop = np.minimum(box_stop(first), box_stop(second))
    if (stop <= start).any():
        return None
    return box_between(start, stop)


def with_margin(bounds_mm: Array, margin_mm: ArrayLike) -> Array:
    """Return (low/high, xyz) bounds that reach `margin_mm` further on every side."""
    return bounds_mm + np.array([[-1], [1]]) * np.asarray(margin_mm)


def check_size(geometry: Geometry) -> None:
    """Refuse, before any pixel is decoded, a grid that no scanner produces."""
    extent_mm = np.ptp(geometry.bounds_mm(), axis=0).max()
    if np.prod(geometry.shape_zyx, dtype=float) > MAX_VOXELS or not extent_mm <= MAX_EXTENT_MM:
        raise Refusal(
            Code.TOO_LARGE,
            f"The scan has {'×'.join(map(str, geometry.shape_zyx))} voxels and spans "
            f"{extent_mm:.0f} mm; the limits are {MAX_VOXELS:,} voxels and {MAX_EXTENT_MM:.0f} mm. "
            "Send the head and neck alone.",
        )
