"""Registration, the identity check, and the checks on a sign-off."""

import numpy as np
import pytest

from dicomnode.cases import find_cases
from inference import nifti
from inference.geometry import Geometry
from inference.mask import Mask, dice
from inference.names import Names
from inference.patient.blend import blend
from inference.patient.plausibility import check_sign_off
from inference.patient.prior import Prior
from inference.refusal import Code, Refusal
from inference.stage import Drawing
from tests.rig.cts import read
from tests.rig.signing import ball


def test_real_contours_follow_a_real_change_of_head_position(engine, data):
    first, contours = find_cases(data / "same-patient").cases[0].read(Names())
    second, _ = read(data / "same-patient/petct_ct", force=True)
    organs, found = {n: m for n, m in contours.masks.items() if n != "Body"}, engine.segment(first)
    check_sign_off(organs, found, engine.manifest.organs)
    carried = Prior.of(first, organs, found).carry(second, engine.segment(second))

    def bone_ml(volume, mask):
        bone = Mask.of(mask.voxels & (volume.hu[mask.box] > 250), mask.box)
        return bone.volume_ml(volume.geometry)

    assert bone_ml(second, carried["Bone_Mandible"].mask) >= 0.9 * bone_ml(
        first, organs["Bone_Mandible"]
    )
    assert carried.keys() == organs.keys()


def test_another_patients_skull_is_refused(engine, shared_data):
    paths = sorted(shared_data.glob("openkbp/validation/*/ct.nii.gz"))[:3]
    (first, found), *others = [(v, engine.segment(v)) for v in map(nifti.read_volume, paths)]
    prior = Prior.of(first, {"Brainstem": found.masks["Brainstem"]}, found)
    assert dice(prior.carry(first, found)["Brainstem"].mask, found.masks["Brainstem"]) > 0.97
    for other in others:
        with pytest.raises(Refusal) as caught:
            prior.carry(*other)
        assert caught.value.code == Code.OTHER_ANATOMY


def test_a_blend_of_two_balls_lies_between_them():
    grid = Geometry.regular([-30] * 3, np.eye(3)[::-1], (61, 61, 61))
    between = blend(ball([0] * 3, 10, grid), ball([0] * 3, 20, grid), 0.7, grid)
    assert dice(between, ball([0] * 3, 13, grid)) > 0.95


def faults(masks, engine, found):
    try:
        check_sign_off(masks, found, engine.manifest.organs)
    except Refusal as refusal:
        return refusal.reason
    return ""


@pytest.fixture
def organs(head_found):
    return {name: mask for name, mask in head_found.masks.items() if name != "Body"}


def test_swapped_sides_and_absurd_volumes_are_held(organs, engine, head_found):
    assert not faults(organs, engine, head_found)
    left, right = organs["Parotid_L"], organs["Parotid_R"]
    for masks, words in [
        ({"Parotid_L": right, "Parotid_R": left}, "Parotid_L lies on the wrong side"),
        ({"Masseter_R": left}, "Masseter_R lies on the wrong side"),
        ({"Larynx": head_found.masks["Body"]}, "Larynx has an unlikely volume"),
        (
            {"Brainstem": ball(left.centre_mm(head_found.geometry), 4, head_found.geometry)},
            "volume",
        ),
    ]:
        assert words in faults(masks, engine, head_found)


@pytest.mark.parametrize("shift_mm", [(10, 0, 0), (0, -10, 0), (0, 0, 10), (0, 0, -10), (6, 6, 5)])
def test_labels_shifted_by_ten_millimetres_are_held(organs, engine, head_found, shift_mm):
    grid = head_found.geometry
    moved = Geometry.upright(grid.bounds_mm() + shift_mm, grid.spacing_zyx_mm)
    assert "off the anatomy" in faults(Drawing(moved, organs).on(grid), engine, head_found)
