"""Masks to polygons, and back."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

from dicomnode.dicom.rtstruct.encode import decimals
from dicomnode.dicom.rtstruct.fill import fill
from dicomnode.dicom.rtstruct.trace import MAX_POINTS, trace
from inference.errors import Refusal
from inference.image.geometry import Geometry
from inference.image.mask import Mask, dice

GRID = Geometry.regular([0, 0, 0], [[0, 0, 3], [0, 1, 0], [1, 0, 0]], (4, 20, 20))


def square(low, high, z=3.0):
    return np.array([(low, low, z), (high, low, z), (high, high, z), (low, high, z)], float)


def count(*contours):
    mask = fill(contours, GRID)
    return mask.voxels.sum() if mask else 0


@given(arrays(np.uint8, (3, 9, 11), fill=st.nothing()), st.integers(0, 1000))
def test_any_mask_survives_the_round_trip_on_any_grid(levels, seed):
    rng = np.random.default_rng(seed)
    steps = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.5, 3, (3, 1))
    origins = np.cumsum(rng.uniform(1, 2, (3, 1)) * (steps[0] + 0.3 * steps[1]), 0)
    grid = Geometry(origins, steps[1], steps[2], 9, 11)
    if mask := Mask.of(levels):
        contours = trace(mask, grid)
        assert dice(fill([contour.points_mm.round(3) for contour in contours], grid), mask) == 1
        for z, points_mm in contours:
            assert len(points_mm) >= 3
            assert grid.to_index(points_mm)[:, 0] == pytest.approx(z)


def test_a_small_disc_keeps_its_area_and_a_ring_is_one_polygon():
    radius = np.hypot(*np.mgrid[-9.3:10, -9.6:10])
    disc = np.stack([(4.5 - radius).clip(0, 1)] * 4)
    x, y, _ = trace(Mask.of(disc), GRID)[0].points_mm.T
    assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 == pytest.approx(np.pi * 16, rel=0.03)
    assert len(trace(Mask.of(np.stack([(radius > 3) & (radius < 7)] * 4)), GRID)) == 4


def test_a_very_long_outline_is_thinned_to_fit_explicit_vr():
    y, x = np.mgrid[-999:1000, -999:1000]
    levels = (900.5 - np.hypot(x, y) + 20 * np.sin(40 * np.arctan2(y, x))).clip(0, 1)
    grid = Geometry.regular([0, 0, 0], np.eye(3)[::-1], (2, *levels.shape))
    mask = Mask.of(np.stack([levels, 0 * levels]))
    (contour,) = trace(mask, grid)
    assert len(contour.points_mm) == MAX_POINTS
    assert dice(fill([contour.points_mm], grid), mask) > 0.999


@given(st.lists(st.floats(-3999, 3999) | st.floats(-2, 2) | st.floats(-9e4, 9e4), min_size=1))
def test_coordinates_are_written_to_the_micrometre_without_spare_characters(values_mm):
    expected = [b"%.8g" % (value + 0.0) for value in np.round(values_mm, 3)]
    assert decimals(np.array(values_mm)).split(b"\\") == expected


def test_filling_is_even_odd():
    assert count(square(0.5, 10.5), square(2.5, 8.5), square(4.5, 6.5)) == 100 - 36 + 4


def test_a_repeated_polygon_does_not_erase_itself():
    assert count(square(0.5, 10.5), square(0.5, 10.5)) == 100


def test_a_contour_counts_on_the_nearest_slice_and_only_the_nearest_plane_does():
    assert fill([square(0.5, 2.5, z=5.1)], GRID).centre_mm(GRID)[2] == 6
    assert count(square(0.5, 9.5, z=2), square(0.5, 4.5, z=3), square(0.5, 7.5, z=4)) == 16


def stack_of_squares(z_mm, slice_mm):
    """The number of slices that squares at these heights fill, on a grid from 0 to 200 mm."""
    grid = Geometry.regular([0, 0, 0], np.diag([1, 1, slice_mm])[::-1], (int(200 / slice_mm), 6, 6))
    mask = fill([square(0.5, 2.5, z) for z in z_mm], grid)
    assert set(mask.voxels.sum((1, 2))) <= {0, 4}
    return np.flatnonzero(mask.within(grid.whole).any((1, 2)))


@given(st.floats(0.2, 10), st.floats(0.5, 5), st.floats(10, 20), st.integers(3, 15))
@example(step_mm=0.5, slice_mm=3, first_mm=10, planes=3)
def test_evenly_spaced_planes_fill_their_length_on_any_slices(step_mm, slice_mm, first_mm, planes):
    slices = stack_of_squares((first_mm + step_mm * np.arange(planes)).round(2), slice_mm)
    assert (np.diff(slices) == 1).all()
    assert abs(len(slices) * slice_mm - planes * step_mm) < slice_mm + 0.2


def test_planes_halfway_between_slices_fill_one_each_however_they_were_rounded():
    assert len(stack_of_squares((3.27 * (np.arange(20) + 5.5)).round(2), 3.27)) == 20


@pytest.mark.parametrize(
    ("z_mm", "filled"),
    [
        ([3, 6, 9, 15, 18], [1, 2, 3, 5, 6]),
        ([3, 9], [1, 3]),
        ([3, 6, 15], [1, 2, 5]),
        ([3, 15, 27, 39], [1, 5, 9, 13]),
        ([6, 12, 18], [1, 2, 3, 4, 5, 6]),
        ([3, 6, 9, 12, 15, 21, 27, 33], list(range(1, 12))),
    ],
)
def test_a_gap_stays_empty_unless_the_planes_are_evenly_that_far_apart(z_mm, filled):
    assert stack_of_squares(z_mm, 3).tolist() == filled


def test_contours_a_little_off_one_slice_are_filled_together():
    contours = [square(0.5, 2.5, z) for z in (0, 3, 6)]
    assert count(*contours, *(square(4.5, 6.5, z + 0.2) for z in (0, 3, 6))) == 24


def test_what_lies_outside_the_grid_is_left_out():
    assert count(square(-50, 50)) == 400
    assert count(square(30, 50), square(1, 5, z=-40), square(1, 5, z=40)) == 0


def test_a_sagittal_contour_is_refused():
    with pytest.raises(Refusal, match="does not lie in a slice"):
        count(square(0, 9)[:, ::-1])
