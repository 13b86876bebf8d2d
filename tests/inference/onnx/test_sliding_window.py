import numpy as np
import pytest

from inference.image.mask import bounding_box
from inference.model.device import Device
from inference.onnx.networks import FunctionNetwork
from inference.onnx.sessions import to_device
from inference.onnx.sliding_window import SlidingWindow, WindowFilter

WINDOW = (8, 8, 8)


def predict(functions, values, overlap=0.5, window_filter=None, **options):
    sliding = SlidingWindow(list(map(FunctionNetwork, functions)), WINDOW, overlap, **options)
    return sliding.predict(to_device(values, Device.CPU), window_filter)


def noise(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(8, 8, 8), (3, 8, 5), (21, 9, 30), (5, 17, 8)])
@pytest.mark.parametrize("overlap", [0, 0.5])
@pytest.mark.parametrize("mirror_axes", [(), (0, 2)])
def test_windows_cover_every_voxel_and_leave_it_in_place(shape, overlap, mirror_axes):
    def network(window):
        assert window.shape == WINDOW
        return np.stack([window, -window])

    values = noise(shape)
    logits = predict([network], values, overlap, mirror_axes=mirror_axes).take_all()
    np.testing.assert_allclose(logits, [values, -values], atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 8, 8), (5, 17, 12)])
def test_each_channel_is_found_and_cropped_on_the_device(shape):
    values = noise(shape)
    logits = predict([lambda window: np.stack([window - 2, window * 0 - 1])], values)
    box, nothing = logits.boxes_above_zero()
    assert (box, nothing) == (bounding_box(values > 2), None)
    np.testing.assert_allclose(logits.crop(0, box), values[box] - 2, atol=1e-5)


def test_an_ensemble_averages_logits():
    values = noise(WINDOW)
    logits = predict([lambda hu: hu[None], lambda hu: 3 * hu[None]], values).take_all()
    np.testing.assert_allclose(logits[0], 2 * values, 1e-5)


def test_mirroring_averages_over_the_mirror_image_of_each_window():
    values = noise(WINDOW)
    logits = predict([lambda hu: np.roll(hu, 1, 2)[None]], values, mirror_axes=(2,)).take_all()
    expected = (np.roll(values, 1, 2) + np.roll(values, -1, 2)) / 2
    np.testing.assert_allclose(logits[0], expected, atol=1e-5)


@pytest.mark.parametrize("has_background", [False, True])
def test_a_filter_skips_windows_but_follows_what_is_found_to_its_end(has_background):
    values = np.full((8, 40, 40), -1, np.float32)
    values[:, 2, :] = 1
    seed, calls = np.zeros(values.shape, bool), []
    seed[:, :3, :3] = True

    def network(window):
        calls.append(1)
        logits = window * (2 + window.mean())
        return np.stack([window * 0 + 5, logits + 5]) if has_background else logits[None]

    whole = predict([network], values).take_all()[-1]
    assert len(calls) == 81
    only_some = WindowFilter(seed, has_background)
    filtered = predict([network], values, window_filter=only_some).take_all()[-1]
    assert len(calls) == 81 + 9
    assert ((filtered > 5 * has_background) == (values > 0)).all()
    np.testing.assert_allclose(filtered[:, :3], whole[:, :3], 1e-5)
