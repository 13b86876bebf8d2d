import numpy as np
import pytest

from inference.windows import mean_of, predict


@pytest.mark.parametrize("shape", [(8, 8, 8), (3, 8, 5), (21, 9, 30), (5, 17, 8)])
@pytest.mark.parametrize("overlap", [0, 0.5])
def test_windows_cover_every_voxel_and_leave_it_in_place(shape, overlap):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)

    def network(window):
        assert window.shape == (8, 8, 8)
        return np.stack([window, -window])

    logits = predict(network, values, (8, 8, 8), overlap)
    np.testing.assert_allclose(logits, [values, -values], atol=1e-5)


def test_an_ensemble_averages_logits():
    assert mean_of([lambda hu: hu, lambda hu: 3 * hu])(np.ones(1)) == 2
