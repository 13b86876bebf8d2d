"""Structure sets whose contours do not lie one to a slice, or whose bookkeeping is wrong."""

import copy

import numpy as np
import pytest
from pydicom import Dataset

from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.offline.archive import find_cases
from dicomnode.qa.evaluation.grid import grid_for
from inference.anatomy.names import NameMap
from inference.errors import Refusal
from inference.io import nifti
from tests.rig.archives import (
    GRID,
    LEFT,
    ORGANS,
    block,
    ct_series,
    same,
    structure_set,
    upright_grid,
)
from tests.rig.malformed import MALFORMATIONS, with_malformed


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return ct_series(tmp_path_factory.mktemp("ct"))


def contour(z_mm, kind="CLOSED_PLANAR"):
    """A square of 1 cm²."""
    item = Dataset()
    item.ContourGeometricType = kind
    corners = [(-5, -5), (5, -5), (5, 5), (-5, 5)]
    item.ContourData = [value for x, y in corners for value in (x, y, round(float(z_mm), 2))]
    return item


def write(path, stack, **contours):
    def edit(dataset):
        for item, own in zip(dataset.ROIContourSequence, contours.values(), strict=True):
            item.ContourSequence = own

    return structure_set(path, stack, dict.fromkeys(contours, LEFT), edit)


def drawn(path, stack, **contours):
    (case,) = find_cases(write(path, stack, **contours)).cases
    return case


def volumes_ml(case, grid):
    masks = case.read_contours(grid, NameMap()).masks
    return {organ: mask.volume_ml(grid) for organ, mask in masks.items()}


def notes_on(case):
    return " ".join(case.read_contours(GRID, NameMap()).notes)


def test_rois_on_planes_of_their_own_have_their_volume_with_and_without_the_ct(tmp_path, stack):
    between, apart = map(contour, 14.5 + 3 * np.arange(8)), map(contour, 15 + 5 * np.arange(6))
    case = drawn(tmp_path / "rs", stack, Brainstem=list(between), Larynx=list(apart))
    for grid in GRID, grid_for([case]):
        assert volumes_ml(case, grid) == pytest.approx({"Brainstem": 2.4, "Larynx": 3.0})
    assert "'Larynx' is drawn 5 mm apart, and not on the slices of 3 mm" in notes_on(case)


def test_even_one_plane_fills_its_thickness_on_the_finer_grid_of_a_mask(tmp_path, stack):
    planes = list(map(contour, [13, 16, 19, 22]))
    case = drawn(tmp_path / "rs", stack, Brainstem=planes, Lens_L=planes[:1], Lens_R=planes[:2])
    fine = upright_grid((30, 24, 32), (1.0, 2.0, 2.0), (-30, -20, 5))
    nifti.write_masks(
        tmp_path / "masks", {"Brainstem": block((7, 19), (8, 13), (13, 18), fine)}, fine
    )
    grid = grid_for([case, *find_cases(tmp_path / "masks").cases])
    assert volumes_ml(case, grid) == pytest.approx({"Brainstem": 1.2, "Lens_L": 0.3, "Lens_R": 0.6})


@pytest.mark.parametrize("kind", ["INTERPOLATED_PLANAR", "CLOSEDPLANAR_XOR", "closed_planar", ""])
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_every_type_of_closed_contour_is_filled(tmp_path, stack, kind):
    case = drawn(tmp_path / "rs", stack, Larynx=[contour(13), contour(16, kind)])
    assert volumes_ml(case, GRID) == pytest.approx({"Larynx": 0.6}) and not notes_on(case)


@pytest.mark.parametrize(
    ("contours", "note"),
    [
        ([contour(13), contour(16, "OPEN_PLANAR")], "enclose nothing: OPEN_PLANAR"),
        ([contour(13, "POINT")], "enclose nothing: POINT"),
        ([contour(13), contour(16), contour(25)], "is in 2 pieces"),
        ([contour(40), contour(43), contour(46)], "1 of its 3 planes beyond the scan"),
        ([contour(400)], "encloses no voxel"),
    ],
)
def test_nothing_of_an_organ_is_passed_over_silently(tmp_path, stack, contours, note):
    assert note in notes_on(drawn(tmp_path / "rs", stack, Larynx=contours))


def test_contours_of_no_roi_or_of_another_frame_are_noted(tmp_path):
    def edit(dataset):
        dataset.ROIContourSequence[1].ReferencedROINumber = 77
        dataset.StructureSetROISequence[2].ReferencedFrameOfReferenceUID = "1.2"

    structure_set(tmp_path / "rs", ct_series(tmp_path / "ct"), ORGANS, edit)
    notes = notes_on(*find_cases(tmp_path).cases)
    assert "ReferencedROINumber 77 belong to no ROI" in notes
    assert "'Brainstem' lies in another frame of reference" in notes


def test_a_refusal_names_the_roi(tmp_path, stack):
    sagittal, ragged = contour(13), contour(13)
    sagittal.ContourData[2], ragged.ContourData = 40, [1, 2, 3, 4]
    with pytest.raises(Refusal, match="ROI 'Larynx': A contour does not lie in a slice"):
        volumes_ml(drawn(tmp_path / "rs", stack, Larynx=[sagittal]), GRID)
    with pytest.raises(Refusal, match=r"rs is .*ContourData of ROI 'Larynx'"):
        read_structure_set(write(tmp_path / "rs", stack, Larynx=[ragged]))


def test_two_rois_with_one_number_are_refused_but_one_listed_twice_is_read(tmp_path, stack):
    def share(dataset):
        dataset.StructureSetROISequence[1].ROINumber = 1
        dataset.ROIContourSequence[1].ReferencedROINumber = 1

    def repeat(dataset):
        dataset.StructureSetROISequence.append(copy.deepcopy(dataset.StructureSetROISequence[0]))

    with pytest.raises(Refusal, match="'Parotid_L' and 'Parotid_R' both have ROINumber 1"):
        read_structure_set(structure_set(tmp_path / "rs", stack, ORGANS, share))
    rois = read_structure_set(structure_set(tmp_path / "rs", stack, ORGANS, repeat)).rois
    assert [roi.name for roi in rois] == list(ORGANS)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_malformed_colour_or_observation_costs_no_contour(tmp_path, stack):
    def explicit(dataset):
        dataset.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.1"
        dataset.ROIContourSequence[0].ROIDisplayColor = [111, 112, 113]

    path = structure_set(tmp_path / "rs", stack, {"Parotid_L": LEFT}, explicit)
    file = path.read_bytes().replace(b"111\\112\\113", b"red\\1.5\\nan")
    optional = ["RTROIObservationsSequence", "StructureSetLabel", "StructureSetDate"]
    for malformation in MALFORMATIONS:
        path.write_bytes(with_malformed(file, malformation, *optional))
        (case,) = find_cases(path).cases
        assert same(case.read_contours(GRID, NameMap()).masks["Parotid_L"], LEFT), malformation
