import shutil
import tracemalloc

import numpy as np
import pytest

from dicomnode.offline.archive import find_cases, find_training_cases
from dicomnode.offline.scans import find_scans
from inference.anatomy.names import NameMap
from inference.errors import Refusal
from inference.io import nifti
from tests.rig.archives import (
    GRID,
    LEFT,
    ORGANS,
    RIGHT,
    STEM,
    ct_series,
    mask_case,
    same,
    structure_set,
    tissue,
)


def contours_in(root, names=None):
    (case,) = find_training_cases([root]).cases
    return case.read(names or NameMap())[1]


def without_series(dataset):
    del dataset.ReferencedFrameOfReferenceSequence


@pytest.mark.parametrize("layout", ["flat", "by kind"])
def test_each_structure_set_finds_its_own_ct_in_any_layout(tmp_path, layout):
    root = tmp_path / "export"
    drawn = [("P1", LEFT), ("P1", STEM), ("P2", RIGHT)]
    wanted = {}
    for number, (patient, mask) in enumerate(drawn):
        stack = ct_series(root / "images" / str(number), patient)
        structure_set(root / "rt" / str(9 - number), stack, {"Larynx": mask})
        wanted[stack.header.series_uid] = patient, mask
    if layout == "flat":
        for number, path in enumerate([p for p in root.rglob("*") if p.is_file()]):
            path.rename(root / f"file{number}")
    cases = find_cases(root).cases
    assert [case.name for case in cases] == sorted(scan.case for scan in find_scans(root))
    for case in cases:
        patient, mask = wanted[min(case.series_uids)]
        assert case.patient == patient
        assert same(case.read(NameMap())[1].masks["Larynx"], mask)


@pytest.mark.parametrize(
    ("ct", "mask", "name"),
    [
        ("CT_IMAGE.nrrd", "segmentations/Parotid-Lt.nrrd", "Parotid_L"),
        ("case_01_IMG_CT.nrrd", "case_01_OAR_Parotid_L.seg.nrrd", "Parotid_L"),
        ("image.nii.gz", "Submandibular_L.nii.gz", "Glnd_Submand_L"),
        ("img.nrrd", "structures/OpticNerve_L.nrrd", "OpticNrv_L"),
        ("image.nii.gz", "mask_Parotid-L.nii.gz", "Parotid_L"),
        ("ct.nii.gz", "segmentations/mask_edge.nii.gz", "mask_edge"),
        ("data.nii.gz", "label.nii.gz", "label 1"),
        ("ct.nii.gz", "segmentations/Node level II.nii.gz", "Node level II"),
    ],
)
def test_the_layouts_of_the_public_sets_are_read(tmp_path, ct, mask, name):
    case = tmp_path / "set/case_01"
    for seed, image in enumerate([ct, "image_contrast.nii.gz", "case_01_IMG_MR_T1.nrrd"]):
        nifti.write_volume(case / image, tissue(seed).hu, GRID)
    nifti.write_volume(case / mask, LEFT.within(GRID.whole).view(np.uint8), GRID)
    (found,) = find_training_cases([tmp_path]).cases
    volume, contours = found.read(NameMap())
    assert (found.patient, list(contours.masks)) == ("case_01", [name])
    assert same(contours.masks[name], LEFT) and np.array_equal(volume.hu, tissue().hu)


def test_other_rois_are_listed_and_read_only_if_asked_for(tmp_path):
    rois = {"LT PAROTID": LEFT, "Parotid_L-PTV": STEM, "GTV": RIGHT}
    structure_set(tmp_path / "rs", ct_series(tmp_path / "ct"), rois)
    contours = contours_in(tmp_path)
    assert (list(contours.masks), contours.unmatched) == (["Parotid_L"], ["Parotid_L-PTV", "GTV"])
    assert same(contours_in(tmp_path, NameMap().including(["gtv"])).masks["gtv"], RIGHT)


@pytest.mark.parametrize(
    ("rois", "used", "notes"),
    [
        ({"Stem": LEFT, "Brain Stem": STEM}, None, 1),
        ({"Stem": LEFT, "Brainstem": STEM}, STEM, 1),
        ({"Stem": STEM, "Brain Stem": STEM}, STEM, 0),
    ],
)
def test_two_rois_for_one_organ_are_never_guessed_between(tmp_path, rois, used, notes):
    structure_set(tmp_path / "rs", ct_series(tmp_path / "ct"), rois)
    contours = contours_in(tmp_path)
    assert same(contours.masks["Brainstem"], used) if used else not contours.masks
    assert len(contours.notes) == notes


def test_of_several_structure_sets_the_approved_wins_and_then_the_newest(tmp_path):
    stack = ct_series(tmp_path / "ct")
    best_first = {
        "approved": {"ApprovalStatus": "APPROVED", "StructureSetDate": "20200101"},
        "newer": {"StructureSetDate": "20220101"},
        "older": {"StructureSetDate": "20210101"},
    }
    for name, tags in best_first.items():
        structure_set(tmp_path / name, stack, ORGANS, **tags)
    structure_set(tmp_path / "rejected", stack, ORGANS, ApprovalStatus="REJECTED")
    structure_set(tmp_path / "automatic", stack, ORGANS, Manufacturer="dicomnode")
    for passed_over, name in zip([4, 3, 2], best_first, strict=True):
        archive = find_training_cases([tmp_path])
        assert [case.files for case in archive.cases] == [(tmp_path / name,)]
        assert len(archive.notes) == passed_over
        (tmp_path / name).unlink()
    with pytest.raises(Refusal, match="drawn by a model and not approved"):
        find_training_cases([tmp_path])


@pytest.mark.parametrize("tags", [{"PatientID": "P2"}, {"PatientBirthDate": "19600101"}])
def test_another_patients_structure_set_is_not_joined(tmp_path, tags):
    stack = ct_series(tmp_path / "ct", PatientBirthDate="19500101")
    structure_set(tmp_path / "rs", stack, ORGANS, **tags)
    with pytest.raises(Refusal, match="no CT of this patient"):
        find_training_cases([tmp_path])


def test_the_frame_of_reference_alone_joins_only_while_one_ct_has_it(tmp_path):
    stack = ct_series(tmp_path / "ct")
    structure_set(tmp_path / "rs", stack, ORGANS, edit=without_series)
    assert contours_in(tmp_path).masks.keys() == ORGANS.keys()
    ct_series(tmp_path / "contrast", FrameOfReferenceUID=stack.header.frame_of_reference_uid)
    with pytest.raises(Refusal, match="fits 2 CTs"):
        find_training_cases([tmp_path])


def test_damage_and_copies_cost_only_their_own_case(tmp_path):
    path = structure_set(tmp_path / "a/rs", ct_series(tmp_path / "a/ct"), ORGANS)
    path.write_bytes(path.read_bytes()[:-900])
    shutil.copytree(mask_case(tmp_path / "b", ORGANS), tmp_path / "b copy")
    archive = find_training_cases([tmp_path])
    assert [case.name.name for case in archive.cases] == ["b"]
    assert "truncated" in archive.notes[0] and "a copy of" in archive.notes[-1]


def test_pseudo_contours_are_no_case(tmp_path):
    mask_case(tmp_path, ORGANS)
    (tmp_path / nifti.MASK_FOLDER).rename(tmp_path / nifti.PSEUDO_FOLDER)
    assert not find_cases(tmp_path).cases


def test_a_found_case_holds_no_pixels_headers_or_contours(tmp_path):
    for number in range(8):
        stack = ct_series(tmp_path / f"{number}/ct", f"P{number}")
        structure_set(tmp_path / f"{number}/rs", stack, ORGANS)
    find_cases(tmp_path)
    tracemalloc.start()
    archive = find_cases(tmp_path)
    kept = tracemalloc.take_snapshot().statistics("filename")
    tracemalloc.stop()
    assert sum(each.size for each in kept) / len(archive.cases) < tissue().hu.nbytes


def test_a_real_export_gives_organs_of_a_plausible_size(data):
    (case,) = find_training_cases([data / "same-patient"]).cases
    geometry = case.read_geometry()
    masks = case.read_contours(geometry, NameMap()).masks
    assert (case.name.name, case.patient, len(masks)) == ("planning_ct", "HN-CHUM-001", 9)
    assert 1100 < masks["Brain"].volume_ml(geometry) < 1600
    assert masks["Parotid_L"].centre_mm(geometry)[0] > masks["Parotid_R"].centre_mm(geometry)[0]
