import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from inference.patient.demons import Level, demons, trilinear

LEVELS = Level(4, 30, 1.0), Level(2, 25, 1.0), Level(1, 10, 1.15)


@given(st.integers(0, 999))
def test_trilinear_agrees_with_scipy_inside_and_beyond_the_faces(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(2, 9, 3)).astype(np.float32)
    index = rng.uniform(-2, 10, (3, 5, 7)).astype(np.float32)
    expected = ndimage.map_coordinates(values, index, order=1, mode="nearest")
    np.testing.assert_allclose(trilinear(values, index), expected, atol=1e-5)


def test_a_known_shift_is_found_along_each_axis():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(41, 38, 35)), 3)
    fixed = 2 + noise / noise.std() / 2
    shift = demons(fixed, np.roll(fixed, (3, -2, 1), (0, 1, 2)), LEVELS)
    np.testing.assert_allclose(np.median(shift, (1, 2, 3)), (3, -2, 1), atol=0.25)


@given(st.tuples(*[st.integers(2, 9)] * 3))
def test_equal_images_of_any_size_stay_in_place(shape):
    image = np.random.default_rng(0).uniform(0, 3, shape)
    shift = demons(image, image, (Level(4, 1, 1), Level(1, 1, 1)))
    assert shift.shape == (3, *shape) and not shift.any()
