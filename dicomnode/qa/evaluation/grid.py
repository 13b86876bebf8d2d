"""The grid on which a case is scored: its CT's or, without one, a grid that holds all contours."""

from collections.abc import Iterable, Sequence
from itertools import chain, product

import numpy as np

from dicomnode.dicom.rtstruct.planes import MAX_PLANE_STEP_MM
from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.offline.cases import Case
from inference.errors import Code, Refusal
from inference.image.geometry import Array, Geometry, check_size
from inference.io import nifti

PIXEL_MM = 1.0
_SAME_PLANE_MM = 0.1


def grid_for(cases: Sequence[Case]) -> Geometry:
    """Return the grid to score on. `cases` show one scan, and the reference comes first."""
    for case in cases:
        if case.ct:
            return case.read_geometry()
    mask_grids: list[Geometry] = []
    drawings = []
    for case in cases:
        if case.is_dicom:
            drawings.append(_contours_by_roi_mm(case))
        else:
            mask_grids += map(nifti.read_geometry, case.files)
    contours_mm = chain.from_iterable(chain.from_iterable(drawings))
    points_mm = np.concatenate([np.empty((0, 3)), *map(_corners_mm, mask_grids), *contours_mm])
    if mask_grids:
        grid = _extended_to_hold(mask_grids[0], points_mm)
    else:
        grid = _grid_through_planes(cases[0], drawings[0], points_mm)
    check_size(grid)
    return grid


def _contours_by_roi_mm(case: Case) -> list[Sequence[Array]]:
    return [roi.contours_mm for roi in read_structure_set(case.files[0]).rois]


def _corners_mm(grid: Geometry) -> Array:
    return grid.to_patient(list(product(*[(0, size - 1) for size in grid.shape_zyx])))


def _extended_to_hold(grid: Geometry, points_mm: Array) -> Geometry:
    """Extend a grid to hold the points. Some programs crop each mask's file to its organ."""
    index = np.rint(grid.to_index(points_mm)).astype(int)
    origin_mm = grid.to_patient(index.min(0))
    steps_mm = grid.to_patient(index.min(0) + np.eye(3)) - origin_mm
    return Geometry.regular(origin_mm, steps_mm, np.ptp(index, axis=0) + 1)


def _planes_mm(contours_mm: Iterable[Array]) -> Array:
    z_mm = np.sort([line[:, 2].mean() for line in contours_mm])
    return z_mm[np.diff(z_mm, prepend=-np.inf) > _SAME_PLANE_MM]


def _grid_through_planes(
    reference: Case, rois_mm: list[Sequence[Array]], points_mm: Array
) -> Geometry:
    """Return the reference's planes, with more at their usual step in gaps and at both ends."""
    z_mm = _planes_mm(chain.from_iterable(rois_mm))
    if len(z_mm) < 2:
        raise Refusal(
            Code.INVALID_INPUT,
            f"{reference} has contours on fewer than two slices. Give its CT with --ct.",
        )
    own_steps_mm = np.concatenate([np.diff(_planes_mm(contours)) for contours in rois_mm])
    if own_steps_mm.size and np.diff(z_mm).min() < 0.9 * own_steps_mm.min():
        # The ROIs lie on planes of their own, so no one set of planes suits them all.
        fine_mm = min(PIXEL_MM, own_steps_mm.min())
        z_mm = np.arange(z_mm[0] - MAX_PLANE_STEP_MM, z_mm[-1] + MAX_PLANE_STEP_MM, fine_mm)
    step_mm = np.median(np.diff(z_mm))
    low_mm, high_mm = points_mm.min(0), points_mm.max(0)
    below, above = np.ceil(np.array([z_mm[0] - low_mm[2], high_mm[2] - z_mm[-1]]) / step_mm) + 1
    z_mm = np.r_[z_mm[0] - below * step_mm, z_mm, z_mm[-1] + above * step_mm]
    slices = np.r_[0, np.rint(np.diff(z_mm) / step_mm).clip(1).cumsum()]
    # Whole millimetres, which many contours lie on, fall between the voxels' centres.
    x_mm, y_mm = (np.floor(low_mm[:2] / PIXEL_MM) - 1.5) * PIXEL_MM
    columns, rows = (np.ceil((high_mm - low_mm)[:2] / PIXEL_MM) + 5).astype(int).tolist()
    origins_mm = [(x_mm, y_mm, z) for z in np.interp(np.arange(slices[-1] + 1), slices, z_mm)]
    column_step_mm, row_step_mm, _ = np.eye(3) * PIXEL_MM
    return Geometry(np.array(origins_mm), row_step_mm, column_step_mm, rows, columns)
