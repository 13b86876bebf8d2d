"""The body outline, by rule: thick tissue, with its cavities and without the couch."""

import numpy as np

from inference.geometry import Array, Box, Geometry, Volume, box_shape, grown, nested
from inference.mask import Mask, bounding_box
from inference.pieces import BY_FACES, IN_SLICE, Pieces, holes
from inference.resample import resample
from inference.threads import chunks, each

SPACING_MM = 3.0
SKIN_HU = -400
_TISSUE_HU = (-150, 100)
_LIMB_ML = 100
_CRUMB_MM2 = 30
_HU_PER_LEVEL = 4
_VOXELS_AT_ONCE = 2**21
_IN_PLANE = (1, 2)


def find_body(coarse: Volume) -> Array:
    """The patient's voxels on an upright grid of SPACING_MM."""
    # Couch tops, head rests and masks are thin shells: opening cuts them off the patient.
    # Cavities are filled in between, or the deeper opening would take the chest wall too.
    trunk = _patient_parts(_opened(coarse.hu > SKIN_HU, 1), coarse.hu)
    trunk = _patient_parts(_opened(trunk | holes(trunk), 3), coarse.hu)
    # The opening took the nose, ears and chin as well.
    allowed = trunk | (coarse.hu > SKIN_HU + 150)
    for _ in range(6):
        trunk = _dilated(trunk) & allowed
    return trunk


def outline(volume: Volume, body: Array, grid: Geometry) -> Mask | None:
    """`body` on the CT's own grid, with its surface moved onto the skin."""
    if (found := bounding_box(body)) is None:
        return None
    scan = volume.geometry
    depth = body.astype(np.uint8) + ~_dilated(_dilated(~body))
    box = scan.box_around(grown(grid.bounds_mm(found), 2 * SPACING_MM))
    levels = np.zeros(box_shape(box), np.uint8)
    axial = int(np.abs(scan.directions[:, 2]).argmax())
    crumb_pixels = _CRUMB_MM2 * scan.spacing_zyx_mm[axial] / scan.spacing_zyx_mm.prod()

    def draw(planes: slice) -> None:
        slab = tuple(
            planes if axis == axial else slice(0, n) for axis, n in enumerate(levels.shape)
        )
        if part := _occupied(nested(slab, box), scan, body, grid):
            skin = _skin(volume.hu[part], resample(depth, grid, scan, part))
            _tidy(np.moveaxis(skin, axial, 0), crumb_pixels)
            own = (
                slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True)
            )
            levels[*own] = skin

    count = levels.shape[axial]
    each(draw, chunks(count, max(_VOXELS_AT_ONCE * count // levels.size, 1)))
    return Mask.of(levels, box)


def _occupied(slab: Box, scan: Geometry, body: Array, grid: Geometry) -> Box | None:
    """The part of a slab of the scan that the body may reach: a neck is narrow."""
    near = grid.box_around(scan.bounds_mm(slab))
    if (found := bounding_box(body[near])) is None:
        return None
    reach = scan.box_around(grown(grid.bounds_mm(nested(found, near)), 2 * SPACING_MM))
    sides = zip(slab, reach, strict=True)
    part = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)
    return part if min(box_shape(part)) > 0 else None


def _skin(hu: Array, depth: Array) -> Array:
    """Levels that follow the CT near the coarse surface, and the coarse body elsewhere."""
    low_hu = SKIN_HU - 128 * _HU_PER_LEVEL
    # A CT may come in a type too narrow for these limits.
    hu = hu.astype(np.result_type(hu, np.int16), copy=False)
    above_hu = hu.clip(low_hu, low_hu + 255 * _HU_PER_LEVEL) - low_hu
    levels = (above_hu.astype(np.uint16) // _HU_PER_LEVEL).astype(np.uint8)
    levels *= depth >= 0.05
    levels |= (depth > 1.5) * np.uint8(255)
    return levels


def _tidy(levels: Array, crumb_pixels: float) -> None:
    """Fill the holes of each slice, and drop its crumbs."""
    levels |= holes(levels > 127) * np.uint8(255)
    pieces = Pieces.of(levels > 127, IN_SLICE)
    levels *= ~pieces.voxels(pieces.sizes < crumb_pixels)


def _dilated(voxels: Array, axes: tuple[int, ...] = (0, 1, 2)) -> Array:
    """By one voxel. Shifted copies are twenty times as fast as SciPy's morphology."""
    result = voxels.copy()
    for axis in axes:
        source, target = voxels.swapaxes(0, axis), result.swapaxes(0, axis)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return result


def _opened(voxels: Array, steps: int) -> Array:
    voxels = np.pad(voxels, [(0, 0), (1, 1), (1, 1)])
    for _ in "eroded", "dilated":
        voxels = ~voxels
        for _ in range(steps):
            voxels = _dilated(voxels, _IN_PLANE)
    return voxels[:, 1:-1, 1:-1]


def _patient_parts(voxels: Array, hu: Array) -> Array:
    """The largest piece, and arms that the end of the scan parts from it."""
    pieces = Pieces.of(voxels, BY_FACES)
    sizes_ml = pieces.sizes * SPACING_MM**3 / 1000
    keep = sizes_ml == sizes_ml.max(initial=0)
    for piece in np.flatnonzero(~keep & (sizes_ml >= _LIMB_ML)):
        own = pieces.voxels(np.arange(len(keep)) == piece)
        keep[piece] = _TISSUE_HU[0] < np.median(hu[own]) < _TISSUE_HU[1]
    return pieces.voxels(keep)
