"""Union, intersection and difference of masks on one grid, with the surfaces left in place."""

from collections.abc import Sequence

import numpy as np

from inference.image.geometry import (
    Array,
    Box,
    enclosing_box,
    offset_box,
    overlap_of,
    relative_box,
    with_rim,
)
from inference.image.mask import SURFACE_LEVEL, Mask, bounding_box


def union(masks: Sequence[Mask]) -> Mask:
    """Return what lies in any of the masks."""
    first, *others = masks
    if not others:
        return first
    box = enclosing_box([mask.box for mask in masks])
    levels = first.levels_within(box)
    for mask in others:
        part = levels[relative_box(mask.box, box)]
        part[:] = ~_common_part(~part, ~mask.levels)
    return Mask(levels, box)


def intersection(first: Mask, second: Mask) -> Mask | None:
    """Return what lies in both masks, or None if nothing does."""
    box = overlap_of(first.box, second.box)
    if box is None:
        return None
    return cropped_mask(_common_part(first.levels_within(box), second.levels_within(box)), box)


def difference(first: Mask, second: Mask) -> Mask | None:
    """Return what lies in the first mask and not in the second, or None if nothing does."""
    return cropped_mask(_common_part(first.levels, ~second.levels_within(first.box)), first.box)


def cropped_mask(levels: Array, box: Box) -> Mask | None:
    """Crop the levels over `box` to their structure. Unlike `Mask.of`, it changes none of them."""
    tight = bounding_box(levels > int(SURFACE_LEVEL))
    if tight is None:
        return None
    kept = with_rim(tight, levels.shape)
    return Mask(levels[kept], offset_box(kept, box))


def _common_part(first: Array, second: Array) -> Array:
    """Intersect two arrays of levels.

    The lower level is right in sign, but it would drag one contour towards the other wherever the
    two lie close, as in a thin shell. So a voxel beside just one contour keeps that one's level.
    """
    levels = np.minimum(first, second)
    in_first, in_second = first > int(SURFACE_LEVEL), second > int(SURFACE_LEVEL)
    by_first, by_second = _beside_contour(in_first), _beside_contour(in_second)
    np.copyto(levels, first, where=by_first & in_second & ~by_second)
    np.copyto(levels, second, where=by_second & in_first & ~by_first)
    return levels


def _beside_contour(inside: Array) -> Array:
    """Mark the voxels that have a neighbour in their slice on the other side of the surface."""
    beside = np.zeros_like(inside)
    between_rows = inside[:, 1:] != inside[:, :-1]
    beside[:, 1:] |= between_rows
    beside[:, :-1] |= between_rows
    between_columns = inside[:, :, 1:] != inside[:, :, :-1]
    beside[:, :, 1:] |= between_columns
    beside[:, :, :-1] |= between_columns
    return beside
