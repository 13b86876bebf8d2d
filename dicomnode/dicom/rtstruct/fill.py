"""From closed polygons to a mask, by the even-odd rule."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low

import numpy as np

from dicomnode.dicom.pydicom_patches import too_large
from dicomnode.dicom.rtstruct.planes import Planes
from dicomnode.dicom.rtstruct.read import Roi
from inference.errors import Code, Refusal
from inference.image.geometry import Array, Geometry, box_between
from inference.image.mask import Mask

MAX_CROSSINGS = 8_000_000


def fill(contours_mm: Sequence[Array], geometry: Geometry, usual_step: float = 1.0) -> Mask | None:
    """Return the voxels whose centres lie inside the (n, 3) polygons, or None if there are none.

    `usual_step` is how many slices a plane stands for, where there are too few planes to tell.
    """
    # A polygon that a system wrote twice would erase itself.
    contours_mm = list({points.tobytes(): points for points in contours_mm}.values())
    if not contours_mm:
        return None
    sizes = np.array([len(points) for points in contours_mm])
    firsts = np.cumsum(sizes) - sizes
    index = geometry.to_index(np.concatenate(contours_mm))
    z = index[:, 0]
    if (np.maximum.reduceat(z, firsts) - np.minimum.reduceat(z, firsts)).max() > 1:
        raise Refusal(
            Code.INVALID_INPUT,
            "A contour does not lie in a slice of this CT. Export axial contours with their CT.",
        )
    planes = Planes.of(np.add.reduceat(z, firsts) / sizes)
    slice_mm = geometry.spacing_zyx_mm[0]
    step = planes.step(slice_mm) or usual_step
    plane_of_slice = planes.of_slices(geometry.shape_zyx[0], step, slice_mm)
    # A plane is drawn on the first of its slices, and copied to any others.
    first_slice = np.full(len(planes.z) + 1, -1)
    numbers, first_slices = np.unique(plane_of_slice, return_index=True)
    first_slice[numbers] = np.where(numbers < 0, -1, first_slices)
    slices = np.repeat(first_slice[planes.of_contour], sizes)
    following = np.arange(len(index)) + 1
    following[firsts + sizes - 1] = firsts
    used = slices >= 0
    edges = slices[used], index[used, 1:], index[following[used], 1:]
    return _scanline_fill(*edges, first_slice[plane_of_slice], geometry)


def fill_roi(roi: Roi, geometry: Geometry, usual_step: float = 1.0) -> Mask | None:
    """Fill an ROI's contours. A refusal names it."""
    try:
        return fill(roi.contours_mm, geometry, usual_step)
    except Refusal as refusal:
        raise Refusal(refusal.code, f"ROI {roi.name!r}: {refusal.reason}") from None


def fill_rois(rois: Sequence[Roi], geometry: Geometry) -> dict[str, Mask]:
    """Return a mask for each ROI that has a voxel on the grid, by the ROI's name."""
    step = usual_plane_step(rois, geometry)
    masks = {}
    for roi in rois:
        mask = fill_roi(roi, geometry, step)
        if mask:
            masks[roi.name] = mask
    return masks


def usual_plane_step(rois: Iterable[Roi], geometry: Geometry) -> float:
    """Return the usual step, in slices, at which the ROIs of one structure set are drawn."""
    slice_mm = geometry.spacing_zyx_mm[0]
    steps = [_planes_of(roi, geometry).step(slice_mm) for roi in rois if roi.contours_mm]
    return median_low(list(filter(None, steps)) or [1.0])


def filling_notes(roi: Roi, geometry: Geometry, usual_step: float) -> Iterator[str]:
    """Say whatever keeps an ROI's mask from being its contours, slice for slice."""
    if roi.skipped_types:
        yield f"{roi.name!r} has contours that enclose nothing: {', '.join(roi.skipped_types)}."
    if not roi.contours_mm:
        return
    planes, slice_mm = _planes_of(roi, geometry), geometry.spacing_zyx_mm[0]
    step = planes.step(slice_mm) or usual_step
    if not planes.lie_on_slices or abs(step - 1) > 0.5:
        yield (
            f"{roi.name!r} is drawn {step * slice_mm:.3g} mm apart, and not on the slices of "
            f"{slice_mm:.3g} mm. Each slice takes the nearest plane."
        )
    gaps = np.count_nonzero(~planes.joined(step, slice_mm))
    if gaps:
        yield f"{roi.name!r} is in {gaps + 1} pieces, with slices left empty between them."
    beyond = np.count_nonzero((planes.z < -0.5) | (planes.z > geometry.shape_zyx[0] - 0.5))
    if beyond:
        yield f"{roi.name!r} has {beyond} of its {len(planes.z)} planes beyond the scan's ends."


def _planes_of(roi: Roi, geometry: Geometry) -> Planes:
    return Planes.of(geometry.to_index([points[0] for points in roi.contours_mm])[:, 0])


def _scanline_fill(
    slices: Array, starts_yx: Array, ends_yx: Array, drawn_on: Array, geometry: Geometry
) -> Mask | None:
    """Mark where each edge crosses each row; a voxel with an odd count to its left is inside.

    `drawn_on` has, for each slice, the slice whose edges fill it, or -1.
    """
    # Both sides of a keyhole must give the very same crossings.
    rising = (starts_yx[:, 0] <= ends_yx[:, 0])[:, None]
    low, high = np.where(rising, starts_yx, ends_yx), np.where(rising, ends_yx, starts_yx)
    first = np.ceil(low[:, 0]).clip(0, geometry.rows).astype(int)
    stop = np.ceil(high[:, 0]).clip(0, geometry.rows).astype(int)
    counts = stop - first
    if counts.sum() > MAX_CROSSINGS:
        raise too_large(f"edges that cross the image's rows over {MAX_CROSSINGS:,} times")
    edge = np.repeat(np.arange(len(counts)), counts)
    if not edge.size:
        return None
    y = np.arange(len(edge)) - (np.cumsum(counts) - counts - first)[edge]
    (y0, x0), (y1, x1) = low[edge].T, high[edge].T
    x = np.ceil(x0 + (y - y0) * (x1 - x0) / (y1 - y0)).clip(0, geometry.columns).astype(int)
    crossings = np.stack([slices[edge], y, x])
    start = np.maximum(crossings.min(1) - 1, 0)
    shown = np.flatnonzero((drawn_on >= crossings[0].min()) & (drawn_on <= crossings[0].max()))
    end = np.minimum(np.array([shown[-1], y.max(), x.max()]) + 2, geometry.shape_zyx)
    shape = (*(end - start)[:2], end[2] - start[2] + 1)
    marks = np.sort(np.ravel_multi_index(tuple(crossings - start[:, None]), shape))
    # Every row is crossed an even number of times, so outside and inside take turns throughout.
    runs = np.diff(marks, prepend=0, append=np.prod(shape))
    inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape)
    copies = shown[drawn_on[shown] != shown]
    inside[copies - start[0]] = inside[drawn_on[copies] - start[0]]
    return Mask.of(inside[..., :-1], box_between(start, end))
