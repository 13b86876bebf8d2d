"""Deformable registration of a signed-off scan onto a new one."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.interpolate import RBFInterpolator

from inference.image.geometry import Array, Box, Geometry, Volume, box_shape, with_margin, with_rim
from inference.image.mask import Mask, bounding_box
from inference.image.parallel import parallel_map
from inference.image.resample import AIR_HU, resample, resample_upright
from inference.patient.demons import Level, demons, trilinear
from inference.patient.skull import SkullFit, correlation
from inference.pipeline import body

SPACING_MM = 2.5
_LEVELS = Level(4, 30, 1.0), Level(2, 25, 1.0), Level(1, 10, 1.15)
_BLUR_MM = 3.0
_GUESS_SPACING_MM = 12.0


@dataclass(frozen=True, eq=False)
class Warp:
    """Where each voxel of `grid`, in the new scan, lay in the old, as (xyz, z, y, x)."""

    grid: Geometry
    source_mm: Array

    def propagate(self, mask: Mask, old: Geometry, new: Geometry) -> Mask | None:
        """Move a mask from the old grid to the new. Return None if the new does not reach it."""
        found = self.levels_in_new(mask, old, new)
        if found is None:
            return None
        levels, box = found
        return Mask.of(levels / 255, box)

    def levels_in_new(self, mask: Mask, old: Geometry, new: Geometry) -> tuple[Array, Box] | None:
        """Return a mask's levels in a box of the new scan; None if that does not reach it."""
        bounds_mm = self.bounds_in_new_mm(mask, old)
        if bounds_mm is None:
            return None
        box = new.box_around(with_margin(bounds_mm, SPACING_MM))
        if not all(box_shape(box)):
            return None
        index = self.index_in_old(old, new, box)
        index -= mask.offset_zyx[:, None, None, None] - 1
        return trilinear(np.pad(mask.levels, 1).astype(np.float32), index), box

    def bounds_in_new_mm(self, mask: Mask, old: Geometry) -> Array | None:
        """Return where a mask's box lies in the new scan; None if that does not reach it."""
        bounds_mm = with_margin(old.bounds_mm(mask.box), SPACING_MM).astype(self.source_mm.dtype)
        low_mm, high_mm = bounds_mm[..., None, None, None]
        near = bounding_box(((self.source_mm > low_mm) & (self.source_mm < high_mm)).all(0))
        if near is None:
            return None
        return self.grid.bounds_mm(near)

    def index_in_old(self, old: Geometry, new: Geometry, box: Box | None = None) -> Array:
        """Return where each voxel in `box` of the new grid lies in the old: (zyx, z, y, x)."""
        near = with_rim(self.grid.box_around(new.bounds_mm(box)), self.grid.shape_zyx)
        coarse = np.moveaxis(old.to_index(np.moveaxis(self.source_mm[:, *near], 0, -1)), -1, 0)
        grid = self.grid.cropped(near)
        return np.stack([resample(axis, grid, new, box, fill=-1e5) for axis in coarse])

    def shifted(self, shift_mm: Array) -> "Warp":
        """Return the warp that takes everything this much further."""
        origins_mm = self.grid.slice_origins_mm + shift_mm
        return Warp(replace(self.grid, slice_origins_mm=origins_mm), self.source_mm)


def local_correlation(
    mask: Mask, geometry: Geometry, warp: Warp, old: Volume, new: Volume
) -> float:
    """Correlate the warped old scan with the new, in and just around a propagated mask."""
    box = warp.grid.box_around(with_margin(geometry.bounds_mm(mask.box), SPACING_MM))
    levels = resample(mask.levels, geometry.cropped(mask.box), warp.grid, box)
    near = ndimage.maximum_filter(levels > 100, 3)
    if not near.any():
        return 0.0
    index = old.geometry.to_index(warp.source_mm[:, *box][:, near].T).T
    pair = ndimage.map_coordinates(old.hu, index, order=1, mode="nearest"), new.hu[box][near]
    return correlation(*np.clip(pair, -200, 300))


def registration_view(volume: Volume, bounds_mm: Array) -> Volume:
    """Return the part of a scan within `bounds_mm`, upright, coarse and without its couch."""
    scan_mm = with_margin(volume.geometry.bounds_mm(), volume.geometry.spacing_zyx_mm.min() / 2)
    # The grid may overhang its bounds, and must not reach the air beyond the scan.
    inside_mm = bounds_mm.clip(*with_margin(scan_mm, -SPACING_MM / 2))
    view = resample_upright(volume, inside_mm, [SPACING_MM] * 3, _BLUR_MM)
    patient = ndimage.maximum_filter(body.find_body(view), 3)
    return Volume(np.where(patient, view.hu, np.float32(AIR_HU)), view.geometry)


def register(old: Volume, new: Volume, skull: SkullFit, pairs_mm: Array) -> Warp:
    """Run demons from a first guess. `pairs_mm` are (n, old/new, xyz) points below the skull."""
    grid = new.geometry
    guess_mm = _guess_mm(grid, skull, pairs_mm)
    origin_mm = old.geometry.slice_origins_mm[0].astype(np.float32)[:, None, None, None]
    index = ((guess_mm - origin_mm) / SPACING_MM)[::-1]
    # Where the old scan ends there is nothing to match, and so nothing must pull.
    is_scanned = (_beyond(index, old.geometry) == 0).all(0)
    moved = np.where(is_scanned, trilinear(old.hu, index), new.hu)
    shift = demons(tissue_levels(new.hu), tissue_levels(moved), _LEVELS)
    index = np.indices(grid.shape_zyx, np.float32) + shift
    axes = parallel_map(lambda axis: trilinear(axis, index), guess_mm)
    # Beyond the grid's faces the guess would stand still.
    return Warp(grid, np.stack(axes) + _beyond(index, grid)[::-1] * np.float32(SPACING_MM))


def _beyond(index: Array, grid: Geometry) -> Array:
    """Return how far (zyx, z, y, x) indices lie outside a grid."""
    last = np.array(grid.shape_zyx, np.float32)[:, None, None, None] - 1
    return index - index.clip(0, last)


def _guess_mm(grid: Geometry, skull: SkullFit, pairs_mm: Array) -> Array:
    """Return a warp that is rigid at the skull, and bends smoothly through the pairs of points."""
    corners_mm = 50.0 * (np.indices((2, 2, 2)).reshape(3, -1).T * [2, 2, 1] - [1, 1, 0])
    fixed_mm = skull.old_centre_mm + corners_mm
    old_mm = np.concatenate([fixed_mm, pairs_mm[:, 0]])
    new_mm = np.concatenate([skull.forward(fixed_mm), pairs_mm[:, 1]])
    bend = RBFInterpolator(new_mm, old_mm - skull.backward(new_mm), smoothing=15, kernel="linear")
    coarse = Geometry.upright(grid.bounds_mm(), [_GUESS_SPACING_MM] * 3)
    points_mm = coarse.to_patient(np.indices(coarse.shape_zyx).reshape(3, -1).T)
    axes_mm = (skull.backward(points_mm) + bend(points_mm)).T.reshape(3, *coarse.shape_zyx)
    return np.stack([resample(axis, coarse, grid) for axis in axes_mm])


def tissue_levels(hu: Array) -> Array:
    """Map HU to a scale on which air, fat, muscle and bone are about equally far apart.

    Contrast agent and metal count little on it.
    """
    return np.interp(hu, [-1000, -150, 50, 200, 800], [0, 1, 1.8, 2.1, 3.3])
