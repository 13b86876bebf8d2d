"""What the values of a mask file mean, however they were scaled, shifted or interpolated."""

import numpy as np
from scipy import ndimage

from inference.image.geometry import Array
from inference.image.mask import bounding_box

MAX_LABELS = 255
# The values that programs give to "inside". Splines overshoot them, and thin organs fall short.
_FULL_SCALES = (1, 100, 255)
_OVERSHOOT = 1.3
# A few small whole numbers are always labels, and never the shades of one mask.
_FEW_LEVELS, _SMALL_LEVEL = 16, 32
_ROUNDING = 0.25
_PLATEAU = 0.02
# Soft tissue is over this share of the highest value of a CT with an offset, even beside metal.
_FAINT_SHARE = 0.01
_RIM_VOXELS = 5


class NotAMaskError(ValueError):
    """The values are no mask and no label map. The message ends a sentence about the file."""


def to_labels(values: Array, *, is_one_organ: bool, is_label_map: bool) -> Array:
    """Return a whole number for each voxel, with 0 for the background.

    The file's name may have shown that it `is_one_organ`, or that it `is_label_map`.
    """
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, posinf=0, neginf=0)
    if values.all():
        values = _without_intercept(values)
    levels = np.unique(values[values != 0]).astype(float)
    if not levels.size:
        return np.zeros(values.shape, np.uint8)
    are_labels = _are_labels(levels)
    if len(levels) == 1 and not are_labels and not values.all():
        # Such as 1/255, or 255 that was read as -1.
        return (values != 0).view(np.uint8)
    if not is_label_map and (not are_labels or _may_be_shades(levels)):
        full = _full_scale(levels[-1])
        if levels[0] >= -0.5 * full and _is_one_mask(values, full, is_one_organ):
            return (values > full / 2).view(np.uint8)
    if not are_labels:
        return _sharpened(values)
    if values.dtype.kind == "f":
        return np.rint(values).astype(np.int32)
    return values


def _without_intercept(values: Array) -> Array:
    """Move a negative background to 0. A mask that is saved with its CT's header gets one."""
    lowest = values.min()
    is_background = values == lowest
    is_binary = (is_background | (values == values.max())).all() and not is_background.all()
    if lowest <= -1 and (is_binary or is_background.mean() > 0.5):
        return values.astype(np.float32) - lowest
    return values


def _are_labels(levels: Array) -> bool:
    """Scaling to fit a stored type leaves each label a little off its whole number."""
    whole = levels.round()
    return bool(
        len(np.unique(whole)) == len(levels) <= MAX_LABELS
        and np.abs(levels - whole).max() < _ROUNDING
        and whole[0] >= 0
        and whole[-1] > 0
    )


def _may_be_shades(levels: Array) -> bool:
    if levels[-1] < _SMALL_LEVEL:
        return False
    has_middle = ((levels > 0.1 * levels[-1]) & (levels < 0.9 * levels[-1])).any()
    return bool(has_middle and (levels[-1] in _FULL_SCALES or len(levels) > _FEW_LEVELS))


def _full_scale(top: float) -> float:
    """Return the value that stood for "inside" before a mask was interpolated."""
    for scale in _FULL_SCALES:
        if top <= _OVERSHOOT * scale and (scale == 1 or top > scale / 2):
            return scale
    return top


def _is_one_mask(values: Array, full: float, is_one_organ: bool) -> bool:
    """The shades of a mask are a thin rim. Those of an image, or other labels, have an interior."""
    if full == 1 or (is_one_organ and full in _FULL_SCALES):
        return True
    shades = (values > 0.5 + _FAINT_SHARE * full) & (values < 0.9 * full)
    box = bounding_box(shades)
    if box is None:
        return True
    if shades.mean() > 0.5 or _has_interior(shades[box], _RIM_VOXELS):
        return False
    return is_one_organ or not (shades[box] & (_plateaus(values[box]) > 0)).any()


def _has_interior(voxels: Array, width: int) -> bool:
    return bool(ndimage.minimum_filter(voxels, width, mode="constant").any())


def _plateaus(values: Array) -> Array:
    """Return the whole number of each voxel that lies in a 2×2×2 block of it, and -1 elsewhere."""
    whole = np.rint(values).astype(np.int32)
    whole[np.abs(values - whole) > _PLATEAU] = -1
    lowest = ndimage.minimum_filter(whole, 2, mode="constant", cval=-1)
    is_corner = (lowest >= 0) & (lowest == ndimage.maximum_filter(whole, 2))
    return np.where(ndimage.maximum_filter(is_corner, 2, mode="constant", origin=-1), whole, -1)


def _sharpened(values: Array) -> Array:
    """Return the labels of a map that was resampled with linear interpolation.

    Between labels 0 and 7, that leaves all of 1 to 6. So a voxel on a rim chooses between the two
    plateaus that are nearest to it, and takes the one that is nearer in value.
    """
    box = bounding_box(values != 0) or ()
    near = np.pad(values[box].astype(np.float32), 2)
    plateaus = _plateaus(near)
    is_image = (
        _has_interior(plateaus < 0, 2 * _RIM_VOXELS)
        or len(np.unique(plateaus)) > MAX_LABELS + 2
        or (near < -0.5).sum() > (plateaus > 0).sum()
        or plateaus.max() < 1
    )
    if is_image:
        raise NotAMaskError("is an image, not a mask. Move it elsewhere.")
    (first, second), (lowest, highest) = _nearest_plateaus(plateaus)
    if ((near < lowest - 0.5) | (near > highest + 0.5)).any():
        raise NotAMaskError(
            "is a label map that was blurred beyond repair. Resample it by nearest neighbour."
        )
    labels = np.zeros(values.shape, np.int32)
    takes_second = (plateaus < 0) & (np.abs(near - second) < np.abs(near - first))
    labels[box] = np.where(takes_second, second, first)[2:-2, 2:-2, 2:-2]
    return labels


def _nearest_plateaus(plateaus: Array) -> tuple[Array, Array]:
    """Return, for each voxel, the two nearest labels, and the lowest and highest within reach."""
    shape = (2, *plateaus.shape)
    distances = np.full(shape, np.inf, np.float32)
    nearest, limits = np.full(shape, np.nan, np.float32), np.full(shape, np.inf, np.float32)
    limits[1] = -np.inf
    for label in np.unique(plateaus[plateaus >= 0]):
        own = bounding_box(plateaus == label) or ()
        box = tuple(slice(max(s.start - _RIM_VOXELS, 0), s.stop + _RIM_VOXELS) for s in own)
        distance = ndimage.distance_transform_edt(plateaus[box] != label)
        in_reach = distance <= _RIM_VOXELS
        is_first = in_reach & (distance < distances[0][box])
        is_second = in_reach & ~is_first & (distance < distances[1][box])
        for ranked, value in (distances, distance), (nearest, label):
            np.copyto(ranked[1][box], ranked[0][box], where=is_first)
            np.copyto(ranked[0][box], value, where=is_first)
            np.copyto(ranked[1][box], value, where=is_second)
        np.minimum(limits[0][box], label, out=limits[0][box], where=in_reach)
        np.maximum(limits[1][box], label, out=limits[1][box], where=in_reach)
    return nearest, limits
