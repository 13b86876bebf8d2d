import numpy as np
import pytest
import SimpleITK as sitk

from inference.errors import Refusal
from inference.io import nifti
from tests.rig.archives import GRID, LEFT, STEM, same, tissue, upright_grid


def ones(mask):
    return mask.within(GRID.whole).astype(np.uint8)


def read(path):
    return dict(nifti.read_rois(path, GRID))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".nhdr"])
@pytest.mark.parametrize("orientation", ["LPS", "RAS", "PIL"])
def test_a_mask_lands_in_place_in_any_format_and_orientation(tmp_path, suffix, orientation):
    path = tmp_path / f"Parotid_L{suffix}"
    nifti.write_volume(path, ones(LEFT), GRID)
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation), path)
    assert same(read(path)["Parotid_L"], LEFT)


@pytest.mark.parametrize(("outside", "inside"), [(0, 255), (0.0, 1.0), (0.1, 0.9)])
def test_a_mask_may_hold_any_value_or_probabilities(tmp_path, outside, inside):
    nifti.write_volume(tmp_path / "GTV.nrrd", np.where(ones(LEFT), inside, outside), GRID)
    assert same(read(tmp_path / "GTV.nrrd")["GTV"], LEFT)


def test_a_mask_cropped_to_its_organ_lands_in_place(tmp_path):
    nifti.write_volume(tmp_path / "a.nrrd", LEFT.voxels.astype(np.uint8), GRID.cropped(LEFT.box))
    assert same(read(tmp_path / "a.nrrd")["a"], LEFT)


def test_a_label_map_gives_a_structure_for_each_value(tmp_path):
    nifti.write_volume(tmp_path / "seg.nii.gz", ones(LEFT) + 7 * ones(STEM), GRID)
    found = read(tmp_path / "seg.nii.gz")
    assert list(found) == ["label 1", "label 7"]
    assert same(found["label 7"], STEM)


def test_a_mask_that_lost_its_origin_is_refused(tmp_path):
    elsewhere = upright_grid(GRID.shape_zyx, GRID.spacing_zyx_mm, (0, 0, 500))
    nifti.write_volume(tmp_path / "a.nii", ones(LEFT), elsewhere)
    with pytest.raises(Refusal, match="covers no voxel"):
        read(tmp_path / "a.nii")


def test_an_image_among_the_masks_is_refused(tmp_path):
    nifti.write_volume(tmp_path / "replan.nii", tissue().hu - 1000, GRID)
    with pytest.raises(Refusal, match="not a mask"):
        read(tmp_path / "replan.nii")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_refused(tmp_path, suffix, share):
    path = tmp_path / f"ct{suffix}"
    nifti.write_volume(path, tissue().hu, GRID)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(Refusal, match="damaged-file"):
        nifti.read_volume(path)
