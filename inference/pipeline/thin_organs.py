"""Keeping organs whole that are thinner than the scan's slices, such as a cochlea or a nerve."""

import numpy as np
from scipy.spatial import KDTree

from inference.image.components import BY_CORNERS, ConnectedComponents
from inference.image.geometry import Array, Geometry, enclosing_box, with_margin
from inference.image.mask import Mask
from inference.image.resample import resample

_THIN_ML = 2.0
_LEAST_KEPT_SHARE = 0.6
# An optic nerve's canal and its way on to the chiasm are together about this long.
_LONGEST_GAP_MM = 22.0
_BRIDGE_RADIUS_MM = 1.6
# In voxels: enough for a bridge to stay in one piece where it passes between two slices.
_LEAST_BRIDGE_RADIUS = 0.7
_END_MM = 2.0
# With more, the network has failed, and the check for pieces must see that.
_MOST_PIECES = 5


def with_volume_kept(
    resampled: Mask | None, drawn: Mask, grid: Geometry, scan: Geometry
) -> Mask | None:
    """Return `resampled`, unless `drawn` fell between the scan's voxels and lost its volume.

    In that case, return as many of the voxels that it covers most as make up that volume.
    """
    volume_ml = drawn.volume_ml(grid)
    kept_ml = resampled.volume_ml(scan) if resampled else 0
    if volume_ml > _THIN_ML or kept_ml >= _LEAST_KEPT_SHARE * volume_ml:
        return resampled
    low_mm, high_mm = scan.bounds_mm()
    centre_mm = drawn.centre_mm(grid)
    if (centre_mm < low_mm).any() or (centre_mm > high_mm).any():
        return resampled
    box = scan.box_around(with_margin(grid.bounds_mm(drawn.box), 2 * scan.spacing_xyz_mm))
    rim = np.ceil(scan.spacing_zyx_mm.max() / grid.spacing_zyx_mm.min()).astype(int)
    steps_mm = grid.directions * grid.spacing_zyx_mm[:, None]
    levels = np.pad(drawn.levels, rim)
    padded = Geometry.regular(grid.to_patient(drawn.offset_zyx - rim), steps_mm, levels.shape)
    covered = resample(levels, padded, scan, box, blur_mm=scan.spacing_xyz_mm)
    count = max(round(volume_ml / scan.voxel_ml[box[0]].mean()), 1)
    least = np.sort(covered, axis=None)[-min(count, np.count_nonzero(covered))]
    return Mask.of((covered * 0.51 / least).clip(0, 1), box) if least else resampled


def bridged(mask: Mask, other: Mask | None, scan: Geometry) -> Mask:
    """Join the pieces of `mask` to each other, and then to `other`, by short straight rods."""
    pieces = ConnectedComponents.of(mask.voxels, BY_CORNERS)
    if len(pieces.sizes) > _MOST_PIECES:
        return mask
    apart_mm = []
    for number in np.argsort(pieces.sizes):
        voxels = pieces.voxels(np.arange(len(pieces.sizes)) == number)
        apart_mm.append(scan.to_patient(np.argwhere(voxels) + mask.offset_zyx))
    joined_mm = apart_mm.pop()
    while apart_mm:
        nearest = np.argmin([_gaps_mm(piece_mm, joined_mm).min() for piece_mm in apart_mm])
        piece_mm = apart_mm.pop(nearest)
        mask = _with_bridge(mask, joined_mm, piece_mm, scan)
        joined_mm = np.concatenate([joined_mm, piece_mm])
    if other:
        mask = _with_bridge(mask, joined_mm, other.points_mm(scan), scan)
    return mask


def _gaps_mm(points_mm: Array, others_mm: Array) -> Array:
    """Return each point's distance from the nearest of the others."""
    return KDTree(others_mm).query(points_mm)[0]


def _with_bridge(mask: Mask, first_mm: Array, second_mm: Array, scan: Geometry) -> Mask:
    """Add a rod between the nearest ends of two sets of points, unless they lie far apart."""
    gaps_mm = _gaps_mm(first_mm, second_mm)
    if not 0 < gaps_mm.min() <= _LONGEST_GAP_MM:
        return mask
    near_mm = gaps_mm.min() + _END_MM
    start_mm = first_mm[gaps_mm <= near_mm].mean(0)
    end_mm = second_mm[_gaps_mm(second_mm, first_mm) <= near_mm].mean(0)
    radii_mm = np.maximum(_BRIDGE_RADIUS_MM, _LEAST_BRIDGE_RADIUS * scan.spacing_xyz_mm)
    around = scan.box_around(with_margin(np.sort([start_mm, end_mm], axis=0), 2 * radii_mm))
    box = enclosing_box([mask.box, around])
    # In units of the radii, from the start.
    points = (scan.to_patient(np.moveaxis(np.mgrid[box], 0, -1)) - start_mm) / radii_mm
    rod = (end_mm - start_mm) / radii_mm
    along = (points @ rod / (rod @ rod)).clip(0, 1)
    probability = (1.5 - np.linalg.norm(points - along[..., None] * rod, axis=-1)).clip(0, 1)
    return Mask.of(np.maximum(probability, mask.levels_within(box) / 255), box) or mask
