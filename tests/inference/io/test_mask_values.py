"""Masks and label maps whose values are not plain integers."""

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from inference.errors import Refusal
from inference.image.mask import Mask, dice
from inference.io import nifti
from tests.rig.archives import GRID, ORGANS, block, same
from tests.rig.cts import noise

LEFT = ORGANS["Parotid_L"]
INSIDE = LEFT.within(GRID.whole)
# The first two touch.
BLOCKS = [block((2, 10), (4, 14), span) for span in ((3, 10), (10, 17), (22, 29))]


def read(folder, name, values):
    nifti.write_volume(folder / f"{name}.nii", values, GRID)
    return dict(nifti.read_rois(folder / f"{name}.nii", GRID))


def label_map(labels):
    return sum(label * one.within(GRID.whole) for label, one in zip(labels, BLOCKS, strict=True))


def shifted(values, order=1):
    """By less than half a voxel, so that each still belongs to the label that it had."""
    return ndimage.shift(values.astype(float), (0.15, 0.15, 0.2), order=order)


@pytest.mark.parametrize("name", ["Parotid_L", "GTV"])
@pytest.mark.parametrize(
    ("outside", "inside", "dtype"),
    [
        *((0, 1 / 255, "f4"), (0, 0.99998, "f4"), (np.nan, 1, "f4"), (-1, 1, "f4")),
        *((0, -1, "i1"), (-1024, -1023, "i2"), (-32768, 32767, "i2"), (0, 65535, "u2")),
    ],
)
def test_a_mask_may_be_stored_in_any_range(tmp_path, name, outside, inside, dtype):
    found = read(tmp_path, name, np.where(INSIDE, inside, outside).astype(dtype))
    assert list(found) == [name] and same(found[name], LEFT)


@pytest.mark.parametrize("name", ["Parotid_L", "GTV"])
@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize(
    ("full", "dtype"), [(1, "f4"), (7, "f4"), (100, "f4"), (255, "f4"), (255, "i2"), (4095, "i2")]
)
def test_an_interpolated_mask_is_cut_at_half_its_value(tmp_path, name, order, full, dtype):
    found = read(tmp_path, name, (full * shifted(INSIDE, order)).astype(dtype))
    assert list(found) == [name] and dice(found[name], LEFT) > 0.99


LABELS = st.lists(st.integers(1, 120), min_size=3, max_size=3, unique=True)


@given(LABELS, st.sampled_from(["plain", "scaled", "intercept", "linear"]), st.booleans())
def test_a_label_map_keeps_its_labels(tmp_path_factory, labels, change, says_so):
    folder, values = tmp_path_factory.getbasetemp(), label_map(labels)
    name = "label" if says_so else "map"
    changed = {"intercept": values - 1024, "linear": shifted(values)}.get(change, values)
    nifti.write_volume(path := folder / f"{name}.nii", changed.astype(np.float32), GRID)
    if change == "scaled":
        image = nibabel.load(path, mmap=False)
        nibabel.Nifti1Image(image.get_fdata(), image.affine, dtype=np.int16).to_filename(path)
    found = dict(nifti.read_rois(path, GRID))
    assert list(found) == [f"label {label}" for label in sorted(labels)]
    for label, mask in zip(labels, BLOCKS, strict=True):
        assert dice(found[f"label {label}"], mask) >= (0.97 if change == "linear" else 1)


@pytest.mark.parametrize("labels", [(1, 2, 255), (1, 128, 255), (50, 75, 100)])
def test_labels_that_look_like_shades_stay_labels(tmp_path, labels):
    assert len(read(tmp_path, "map", label_map(labels).astype(np.uint8))) == 3


def test_an_organ_in_parts_is_their_union(tmp_path):
    values = label_map([1, 2, 3])
    assert same(read(tmp_path, "Larynx", values.astype("u1"))["Larynx"], Mask.of(values > 0))


def test_a_blurred_label_too_thin_to_recover_is_refused(tmp_path):
    values = label_map([1, 2, 0])
    values[5, 20, 25] = 9
    with pytest.raises(Refusal, match="Resample it by nearest neighbour"):
        read(tmp_path, "label", shifted(values))


@pytest.mark.parametrize("name", ["label", "other"])
def test_a_dose_or_a_shifted_ct_is_no_mask(tmp_path, name):
    dose = 70 * np.exp(-(((np.indices(GRID.shape_zyx).T - [6, 12, 16]) / 12) ** 2).sum(-1)).T
    ct = noise(GRID.shape_zyx).hu + 1024
    with_metal = BLOCKS[0].within(GRID.whole) * ct.clip(500)
    with_metal[5, 5, 5] = 30000
    for values in dose, ct, with_metal:
        with pytest.raises(Refusal, match="is an image, not a mask"):
            read(tmp_path, name, values)
