"""The body outline, by rule: thick tissue, with its cavities and without the couch."""

import numpy as np
from scipy import ndimage

from inference.geometry import Array, Geometry, Volume, box_shape, grown
from inference.mask import Mask, bounding_box
from inference.resample import resample

SPACING_MM = 3.0
SKIN_HU = -400
_TISSUE_HU = (-150, 100)
_LIMB_ML = 100
_SLICES_AT_ONCE = 32
_IN_PLANE = ndimage.generate_binary_structure(2, 1)


def find_body(coarse: Volume) -> Array:
    """The patient's voxels on an upright grid of SPACING_MM."""
    dense = coarse.hu > SKIN_HU
    # Couch tops, head rests and masks are thin shells: opening cuts them off the patient.
    # Cavities are filled in between, or the deeper opening would take the chest wall too.
    trunk = _patient_parts(_opened(dense, 1), coarse.hu)
    trunk = np.stack([_filled(plane) for plane in trunk])
    trunk = _patient_parts(_opened(trunk, 3), coarse.hu)
    # The opening took the nose, ears and chin as well.
    return ndimage.binary_dilation(trunk, iterations=6, mask=trunk | (coarse.hu > SKIN_HU + 150))


def outline(volume: Volume, body: Array, grid: Geometry) -> Mask | None:
    """`body` on the CT's own grid, with its surface moved onto the skin."""
    if (found := bounding_box(body)) is None:
        return None
    core = ndimage.binary_erosion(body, iterations=2, border_value=1)
    depth = body.astype(np.uint8) + core
    box = volume.geometry.box_around(grown(grid.bounds_mm(found), 2 * SPACING_MM))
    levels = np.empty(box_shape(box), np.uint8)
    for start in range(0, len(levels), _SLICES_AT_ONCE):
        first = box[0].start + start
        part = (slice(first, min(first + _SLICES_AT_ONCE, box[0].stop)), *box[1:])
        near = resample(depth, grid, volume.geometry, part)
        skin = ((volume.hu[part] - np.float32(SKIN_HU)) * np.float32(0.25) + 128).clip(0, 255)
        skin[near < 0.05] = 0
        skin[near > 1.5] = 255
        levels[start : start + len(skin)] = skin
    axial = int(np.abs(volume.geometry.directions[:, 2]).argmax())
    crumb = 30 * volume.geometry.spacing_zyx_mm[axial] / volume.geometry.spacing_zyx_mm.prod()
    for plane in np.moveaxis(levels, axial, 0):
        _tidy(plane, crumb)
    return Mask.of(levels, box)


def _opened(voxels: Array, steps: int) -> Array:
    eroded = ndimage.binary_erosion(voxels, _IN_PLANE[None], iterations=steps)
    return ndimage.binary_dilation(eroded, _IN_PLANE[None], iterations=steps)


def _patient_parts(voxels: Array, hu: Array) -> Array:
    """The largest piece, and arms that the end of the scan parts from it."""
    pieces, _ = ndimage.label(voxels)
    sizes_ml = np.bincount(pieces[voxels], minlength=1) * SPACING_MM**3 / 1000
    keep = (sizes_ml == sizes_ml.max()) & (sizes_ml > 0)
    for piece in np.flatnonzero(~keep & (sizes_ml >= _LIMB_ML)):
        keep[piece] = _TISSUE_HU[0] < np.median(hu[pieces == piece]) < _TISSUE_HU[1]
    return keep[pieces]


def _filled(plane: Array) -> Array:
    gaps, _ = ndimage.label(np.pad(~plane, 1, constant_values=True))
    return gaps[1:-1, 1:-1] != gaps[0, 0]


def _tidy(levels: Array, crumb_pixels: float) -> None:
    """Fill the holes of one slice, and drop its crumbs."""
    inside = levels > 127
    filled = _filled(inside)
    levels[filled & ~inside] = 255
    pieces, count = ndimage.label(filled)
    if count > 1:
        levels[filled & (np.bincount(pieces[filled]) < crumb_pixels)[pieces]] = 0
