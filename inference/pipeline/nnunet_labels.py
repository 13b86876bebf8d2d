"""From class scores on a network's grid to labels on a finer one.

A class can win between voxels only if it beats the background at one of them. So each slab is
interpolated only for such classes, and only in their box.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from inference.image.geometry import Array, Box, enclosing_box, offset_box, with_rim
from inference.image.mask import Mask, bounding_box
from inference.image.parallel import chunks, parallel_map
from inference.image.separable import BandedMatrix, apply_matrices

_PLANES_AT_ONCE = 8
_MIN_LEAD = 0.05


@dataclass(frozen=True, eq=False)
class LabelMap:
    """Each voxel's label, and how sure it is as a level from 128 to 255; 0 is sure background."""

    labels: Array
    levels: Array
    boxes: dict[int, list[Box]]

    def mask(self, labels: Sequence[int], within: Box) -> Mask | None:
        """Return the voxels with any of `labels`. `within` is the box that this map covers."""
        boxes = []
        for label in labels:
            boxes += self.boxes.get(label, [])
        if not boxes:
            return None
        box = with_rim(enclosing_box(boxes), self.labels.shape)
        levels = self.levels[box]
        inside = np.any([self.labels[box] == label for label in labels], 0)
        # The lead over the next class puts the surface between the voxels.
        return Mask.of(np.where(inside, levels, ~levels * (levels > 0)), offset_box(box, within))


def _beats_background(scores: Array, as_regions: bool) -> Array:
    """Return where each class beats the background. Regions have no channel for that."""
    if as_regions:
        return scores > 0
    return scores > scores[0]


def to_label_map(
    scores: Array, matrices: Sequence[Array], region_labels: Sequence[int] | None
) -> LabelMap:
    """Interpolate scores with a matrix per axis, and label each voxel. Regions go in order."""
    shape = tuple(map(len, matrices))
    labels, levels = np.zeros(shape, np.uint16), np.zeros(shape, np.uint8)

    def label_slab(planes: slice) -> dict[int, Box]:
        used = BandedMatrix(matrices[0][planes]).used
        # One more on either side, for the rim of what lies in the next slab.
        near = slice(max(used.start - 1, 0), used.stop + 1)
        contending = _beats_background(scores[:, near], bool(region_labels))
        found = bounding_box(np.asarray(contending.any(0)))
        if found is None:
            return {}
        box = (planes, *map(_reached, matrices[1:], found[1:]))
        weights = [BandedMatrix(matrix[side]) for matrix, side in zip(matrices, box, strict=True)]
        fine = {}
        for channel in np.flatnonzero(contending.any((1, 2, 3))).tolist():
            fine[channel] = apply_matrices(scores[channel], weights)
        if region_labels:
            labels[box], lead = _paint_regions(fine, region_labels)
        else:
            labels[box], lead = _best_classes(apply_matrices(scores[0], weights), fine)
        levels[box] = special.expit(np.maximum(lead, _MIN_LEAD)) * 255
        own = enumerate(ndimage.find_objects(labels[box]), 1)
        return {number: offset_box(inner, box) for number, inner in own if inner}

    boxes: dict[int, list[Box]] = {}
    for slab in parallel_map(label_slab, chunks(shape[0], _PLANES_AT_ONCE)):
        for number, box in slab.items():
            boxes.setdefault(number, []).append(box)
    return LabelMap(labels, levels, boxes)


def _reached(matrix: Array, inputs: slice) -> slice:
    """Return the outputs that lie among `inputs` or next to them, and a rim."""
    size, count = matrix.shape
    start, stop = (np.array([inputs.start - 1, inputs.stop + 1]) * size / count).astype(int)
    return slice(max(int(start) - 1, 0), min(int(stop) + 2, size))


def _best_classes(background: Array, scores: dict[int, Array]) -> tuple[Array, Array]:
    """Return each voxel's best class, and its lead over the second best."""
    best = background
    labels, second = np.zeros(best.shape, np.uint16), np.full_like(best, -np.inf)
    for channel, score in scores.items():
        labels[score > best] = channel
        np.maximum(second, np.minimum(best, score), out=second)
        np.maximum(best, score, out=best)
    return labels, best - second


def _paint_regions(scores: dict[int, Array], region_labels: Sequence[int]) -> tuple[Array, Array]:
    lead = np.abs(next(iter(scores.values())))
    labels = np.zeros(lead.shape, np.uint16)
    for channel, score in scores.items():
        labels[score > 0] = region_labels[channel]
        np.minimum(lead, np.abs(score), out=lead)
    return labels, lead
