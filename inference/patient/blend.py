"""A surface between two others."""

import numpy as np
from scipy import ndimage

from inference.image.geometry import (
    Array,
    Box,
    Geometry,
    enclosing_box,
)
from inference.image.mask import Mask


def blend(first: Mask, second: Mask, share_of_first: float, geometry: Geometry) -> Mask | None:
    """Return a weighted mean of two masks.

    It averages signed distances, which unlike probabilities still differ a few voxels away.
    """
    box = enclosing_box([first.box, second.box])
    spacing_mm = geometry.spacing_zyx_mm
    depth_mm = share_of_first * _depth_mm(first, box, spacing_mm)
    depth_mm += (1 - share_of_first) * _depth_mm(second, box, spacing_mm)
    return Mask.of((0.5 + depth_mm / spacing_mm.max() / 2).clip(0, 1), box)


def _depth_mm(mask: Mask, box: Box, spacing_mm: Array) -> Array:
    levels = mask.levels_within(box) / np.float32(255)
    inside, step_mm = levels > 0.5, spacing_mm.prod() ** (1 / 3)
    # Next to the surface the levels say where it lies; further off, the distance does.
    inner = np.maximum(ndimage.distance_transform_edt(inside, spacing_mm) - 1.2 * step_mm, 0)
    outer = np.maximum(ndimage.distance_transform_edt(~inside, spacing_mm) - 1.2 * step_mm, 0)
    return (levels - 0.5) * step_mm + inner - outer
