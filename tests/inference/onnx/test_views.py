import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from inference.image.geometry import Geometry, Volume
from inference.image.resample import AIR_HU, resample
from inference.model.device import Device
from inference.onnx.views import view_on


@given(
    st.integers(0, 999),
    st.sampled_from(["int16", "float32", "uint16", "float64"]),
    st.sampled_from([[2, 1, 0], [2, 1, 0], [0, 2, 1]]),
)
def test_the_graph_resamples_as_numpy_does(seed, dtype, axes):
    rng = np.random.default_rng(seed)
    steps_mm = np.eye(3)[axes] * rng.uniform(0.7, 4, (3, 1)) * rng.choice([-1, 1], (3, 1))
    scan = Geometry.regular(rng.normal(0, 3, 3), steps_mm, rng.integers(4, 20, 3))
    volume = Volume(rng.uniform(0, 2000, scan.shape_zyx).astype(dtype), scan)
    grid = Geometry.upright(np.sort(rng.uniform(-30, 30, (2, 3)), 0), rng.uniform(1, 3, 3))
    blur_mm = rng.uniform(0, 4, 3)
    expected = resample(volume.hu, scan, grid, fill=AIR_HU, blur_mm=blur_mm)
    view = view_on(Device.CPU, volume, grid, blur_mm).numpy()
    np.testing.assert_allclose(view, expected, atol=0.01)
