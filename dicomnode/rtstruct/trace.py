"""From a mask to closed polygons on its slices."""

from typing import NamedTuple

import contourpy
import numpy as np
from scipy.spatial import KDTree

from inference.geometry import Array, Geometry
from inference.mask import SURFACE_LEVEL, Mask

# With 9 characters a coordinate and its separator, ContourData stays under explicit VR's 64 KB.
MAX_POINTS = 2150


class Contour(NamedTuple):
    slice_index: int
    points_mm: Array


def trace(mask: Mask, geometry: Geometry) -> list[Contour]:
    """One polygon for each piece on each slice, through the level between voxel centres."""
    corners = [
        (z, mask.box[1].start - 1, mask.box[2].start - 1)
        for z in range(*mask.box[0].indices(geometry.shape_zyx[0]))
    ]
    steps_mm = np.stack([geometry.column_step_mm, geometry.row_step_mm])
    contours = []
    for (z, _, _), corner_mm, levels in zip(
        corners, geometry.to_patient(corners), mask.levels, strict=True
    ):
        if levels.max() < SURFACE_LEVEL:
            continue
        # The rim closes contours that reach the edge of the image.
        tracer = contourpy.contour_generator(z=np.pad(levels, 1), fill_type="OuterOffset")
        for points, offsets in zip(*tracer.filled(SURFACE_LEVEL, 256), strict=True):
            rings = [_corners(ring[:-1]) for ring in np.split(np.asarray(points), offsets[1:-1])]
            contours += [Contour(z, corner_mm + xy @ steps_mm) for xy in _polygons(rings)]
    return contours


def _corners(ring: Array) -> Array:
    """Without the points that lie on a straight line between their neighbours."""
    steps = np.diff(ring, axis=0, prepend=ring[-1:], append=ring[:1])
    return ring[np.abs(steps[:-1, 0] * steps[1:, 1] - steps[:-1, 1] * steps[1:, 0]) > 1e-9]


def _polygons(rings: list[Array]) -> list[Array]:
    """Join the holes to the outer ring by keyholes (PS3.3 C.8.8.6.3).

    Readers disagree on whether a contour within another is a hole; all agree on a keyhole.
    """
    outer, *holes = rings
    outer = _thinned(outer, MAX_POINTS * 3 // 4 if holes else MAX_POINTS)
    loose = []
    for hole in (_thinned(hole, MAX_POINTS) for hole in holes):
        if len(outer) + len(hole) + 2 > MAX_POINTS:
            loose.append(hole)
            continue
        distances, nearest = KDTree(outer).query(hole)
        start = distances.argmin()
        door = nearest[start]
        outer = np.concatenate([outer[: door + 1], hole[start:], hole[: start + 1], outer[door:]])
    return [outer, *loose]


def _thinned(ring: Array, most: int) -> Array:
    return ring if len(ring) <= most else ring[np.arange(most) * len(ring) // most]
