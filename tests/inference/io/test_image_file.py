"""NIfTI as other libraries write it."""

import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from inference.errors import Refusal
from inference.image.geometry import Geometry
from inference.io import nifti
from tests.rig.archives import GRID, LEFT, same
from tests.rig.cts import noise

HU = noise(GRID.shape_zyx).hu
# GRID, in NIfTI's coordinates.
AFFINE = np.array([[-2.0, 0, 0, 30], [0, -2, 0, 20], [0, 0, 3, 10], [0, 0, 0, 1]])
MOVED = AFFINE + np.outer([40, 0, 0, 0], [0, 0, 0, 1])
MASK = LEFT.within(GRID.whole).astype(np.uint8)


def save(path, values=HU, sform=AFFINE, qform=None, kind=nibabel.Nifti1Image, **header):
    image = kind(values.T, None, dtype=header.pop("dtype", values.dtype))
    image.set_sform(sform, "aligned" if sform is not None else 0)
    image.set_qform(qform, "scanner" if qform is not None else 0)
    for key, value in header.items():
        image.header[key] = value
    image.to_filename(path)
    return path


def assert_is_the_ct(path, hu=HU, atol=0):
    volume = nifti.read_ct(path)
    np.testing.assert_allclose(volume.hu, hu, atol=atol)
    np.testing.assert_allclose(volume.geometry.bounds_mm(), GRID.bounds_mm(), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": nibabel.Nifti2Image},
        {"sform": None, "qform": AFFINE},
        {"values": HU[None]},
        {"values": HU.astype(float)},
        {"sform": np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE, "xyzt_units": 1},
        {"qform_code": 1, "quatern_b": 2},
    ],
    ids=["NIfTI-2", "qform alone", "4D", "float64", "metres", "impossible qform"],
)
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_a_ct_is_the_same_however_it_is_stored(tmp_path, options, suffix):
    assert_is_the_ct(save(tmp_path / f"ct{suffix}", **options))


def test_a_scaled_or_big_endian_ct_is_read(tmp_path):
    assert_is_the_ct(save(tmp_path / "ct.nii", HU + 0.0, dtype=np.uint16), atol=0.1)
    header = nibabel.Nifti1Header(endianness=">")
    nibabel.Nifti1Image(HU.T, AFFINE, header).to_filename(tmp_path / "CT.NII.GZ")
    assert_is_the_ct(tmp_path / "CT.NII.GZ")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_nan_is_air(tmp_path, suffix):
    nifti.write_volume(tmp_path / f"ct{suffix}", np.where(HU < 0, np.nan, HU), GRID)
    assert_is_the_ct(tmp_path / f"ct{suffix}", np.where(HU < 0, -1000, HU))


@given(st.integers(0, 1000), st.sampled_from([0, 0.001, 0.3]))
def test_any_regular_grid_is_written_and_read_back(tmp_path_factory, seed, skew):
    rng = np.random.default_rng(seed)
    steps_mm = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.5, 3, (3, 1))
    steps_mm[0] += skew * steps_mm[1]
    grid = Geometry.regular(rng.uniform(-99, 99, 3), steps_mm, GRID.shape_zyx)
    path = tmp_path_factory.getbasetemp() / "grid.nii"
    nifti.write_volume(path, MASK, grid)
    corner = np.subtract(GRID.shape_zyx, 1)
    np.testing.assert_allclose(
        nifti.read_geometry(path).to_patient(corner), grid.to_patient(corner), atol=0.1
    )
    assert same(dict(nifti.read_rois(path, grid))["grid"], LEFT)
    if not skew:
        by_itk = sitk.ReadImage(path).TransformIndexToPhysicalPoint(corner[::-1].tolist())
        np.testing.assert_allclose(by_itk, grid.to_patient(corner), atol=0.01)


def test_a_skewed_sform_counts_and_not_the_qform_that_approximates_it(tmp_path):
    tilted = AFFINE + np.outer([0, 1, 0, 0], [0, 0, 1, 0])
    grid = nifti.read_geometry(save(tmp_path / "ct.nii", sform=tilted, qform=tilted))
    np.testing.assert_allclose(grid.to_patient([10, 0, 0]), [-30, -30, 40])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"qform": AFFINE @ np.diag([-1, 1, 1, 1])}, "disagree on left and right: RPS against LPS"),
        ({"qform": AFFINE @ np.diag([1, 1, -1, 1])}, "disagree on the directions of its axes"),
        ({"sform": None}, "does not say which side"),
        ({"values": np.stack([HU, HU])}, "one value per voxel"),
        ({"values": HU[:1]}, "not a 3D volume"),
        ({"values": HU + 1024}, "not Hounsfield units: they run from 24 to"),
        ({"values": (HU + 1000) / 3000}, "not Hounsfield units"),
        ({"values": HU.clip(-160, 240)}, "not Hounsfield units"),
        ({"values": np.where(HU > 1000, -1000, -2024.0)}, "not Hounsfield units"),
    ],
)
def test_a_ct_that_cannot_be_trusted_is_refused_with_the_cause(tmp_path, options, reason):
    with pytest.raises(Refusal, match=reason):
        nifti.read_ct(save(tmp_path / "ct.nii", **options))


def test_forms_that_lie_apart_count_only_where_ct_and_mask_agree_on_one(tmp_path):
    ct = save(tmp_path / "ct.nii", sform=MOVED, qform=AFFINE)
    assert_is_the_ct(ct)
    for sform, qform in (AFFINE, None), (MOVED, AFFINE), (AFFINE, MOVED):
        mask = save(tmp_path / "a.nii", MASK, sform, qform)
        nifti.check_placed(ct, [mask])
        assert same(dict(nifti.read_rois(mask, GRID))["a"], LEFT)
    with pytest.raises(Refusal, match=r"two places, and a\.nii may belong on either"):
        nifti.check_placed(ct, [save(mask, MASK, MOVED)])
    with pytest.raises(Refusal, match="two places, and neither is its CT's grid"):
        dict(nifti.read_rois(save(mask, MASK[2:], MOVED, AFFINE), GRID))


def test_a_flipped_bit_in_a_compressed_file_is_refused(tmp_path):
    content = bytearray(gzip.compress(save(tmp_path / "ct.nii").read_bytes(), 0))
    content[5000] ^= 1
    (tmp_path / "ct.nii.gz").write_bytes(content)
    with pytest.raises(Refusal, match="CRC"):
        nifti.read_ct(tmp_path / "ct.nii.gz")


@given(st.integers(0, 351), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_any_damage_to_a_header_is_read_or_refused(tmp_path_factory, place, damage):
    path = save(tmp_path_factory.getbasetemp() / "damaged.nii", qform=AFFINE)
    content = path.read_bytes()
    path.write_bytes(content[:place] + damage + content[place + len(damage) :])
    try:
        volume = nifti.read_ct(path)
    except Refusal as refusal:
        assert "damaged.nii" in refusal.reason or refusal.code == "too-large"
    else:
        assert volume.hu.shape == volume.geometry.shape_zyx
