import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from inference.image.geometry import Geometry, with_margin
from inference.image.mask import Mask, dice
from inference.image.resample import as_separable, resample


def any_grid(seed, turned):
    """Unevenly spaced; if `turned`, also tilted and oblique."""
    rng = np.random.default_rng(seed)
    flips = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], (3, 1))
    axes = Rotation.random(rng=rng).as_matrix() if turned else flips
    steps = axes * rng.uniform(1, 3, (3, 1))
    origins = np.cumsum(rng.uniform(1, 2, (14, 1)) * (steps[0] + 0.2 * turned * steps[1]), 0)
    return Geometry(origins + rng.uniform(-500, 500, 3), steps[1], steps[2], 20, 24)


def points_of(grid):
    return grid.to_patient(np.moveaxis(np.indices(grid.shape_zyx), 0, -1))


@given(st.integers(0, 10**6), st.booleans())
def test_to_index_undoes_to_patient(seed, turned):
    grid = any_grid(seed, turned)
    index = np.random.default_rng(seed).uniform(-5, 30, (50, 3))
    np.testing.assert_allclose(grid.to_index(grid.to_patient(index)), index, atol=1e-6)


@given(st.integers(0, 10**6), st.booleans())
def test_resampling_keeps_a_ramp_where_it_is_in_the_patient(seed, turned):
    source = any_grid(seed, turned)
    target = Geometry.upright(with_margin(source.bounds_mm(), 6), [3, 2, 2.5])
    slope, origin_mm = np.array([1.0, -2, 3]), source.slice_origins_mm[0]
    result = resample((points_of(source) - origin_mm) @ slope, source, target, fill=-999)
    index, last = source.to_index(points_of(target)), np.array(source.shape_zyx) - 1
    inside = ((index >= 0) & (index <= last)).all(-1)
    expected = (points_of(target) - origin_mm) @ slope
    np.testing.assert_allclose(result[inside], expected[inside], atol=0.01)
    assert (result[((index < -0.6) | (index > last + 0.6)).any(-1)] == -999).all()


def test_a_coarser_grid_averages_fine_stripes_away():
    source = Geometry.regular([0, 0, 0], np.eye(3)[::-1], (20, 20, 61))
    target = Geometry.regular([10, 10, 10], 4 * np.eye(3)[::-1], (2, 2, 10))
    stripes = np.broadcast_to(np.arange(61) % 2 * 100.0, source.shape_zyx)
    assert resample(stripes, source, target, blur_mm=4) == pytest.approx(50, abs=1)


def test_dice_and_volume_of_two_cubes():
    first, second = np.zeros((2, 9, 9, 9), bool)
    first[:4, :4, :4] = second[2:6, :4, :4] = True
    assert dice(Mask.of(first), Mask.of(second)) == 0.5
    assert dice(Mask.of(first), None) == 0
    grid = Geometry.regular([0, 0, 0], 10 * np.eye(3), (9, 9, 9))
    assert Mask.of(second).volume_ml(grid) == pytest.approx(64)
    assert Mask.of(second).faces_reached.tolist() == [[False, True, True], [False] * 3]


@pytest.mark.parametrize("seed", range(20))
def test_rounding_at_the_edge_of_a_blur_gives_no_voxel_a_weight(seed):
    """Such a weight would change the order of the sums with the order of the stored slices."""
    origin_mm = np.random.default_rng(seed).uniform(-300, 300, 3).round(1)
    source, target = (
        Geometry.regular(origin_mm, step_mm * np.eye(3)[::-1], (size,) * 3)
        for step_mm, size in ((1.5, 50), (2.5, 29))
    )
    values = np.zeros(source.shape_zyx)
    for matrix in as_separable(values, source, target, target.whole, 2.5).matrices:
        assert matrix[matrix > 0].min() > 0.01
