import numpy as np
import pytest

from dicomnode.qa.commissioning.positions import stored_as
from inference.anatomy.findings import WHOLE_SCAN, Finding, Problem
from inference.checks.organ import OrganLimits, check_gland_pairs, check_organ
from inference.checks.scan import check_slices
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask
from inference.model.manifest import STARTER_MODEL, read_manifest
from inference.pipeline.model_set import ModelSet
from tests.rig.cts import on_grid

ORGANS = read_manifest(STARTER_MODEL).organs
# A voxel is 0.008 ml.
GRID = Geometry.regular([0, 0, 0], 2 * np.eye(3)[::-1], (60, 60, 60))
WATER = np.zeros(GRID.shape_zyx, np.int16)


def cubes(*corners_and_sides):
    voxels = np.zeros(GRID.shape_zyx, bool)
    for corner, side in corners_and_sides:
        voxels[(slice(corner, corner + side),) * 3] = True
    return Mask.of(voxels)


def problems(name, mask, hu=WATER):
    findings = check_organ(name, mask, Volume(hu, GRID), OrganLimits.for_any_patient(name, ORGANS))
    return [finding.problem for finding in findings]


@pytest.mark.parametrize(
    ("name", "parts", "expected"),
    [
        ("Parotid_L", [(5, 15)], []),
        ("Parotid_L", [(5, 8)], [Problem.UNLIKELY_VOLUME]),
        ("Parotid_L", [(5, 25)], [Problem.UNLIKELY_VOLUME]),
        ("Parotid_L", [(5, 4)], [Problem.ABSURD_VOLUME]),
        ("Parotid_L", [(0, 35), (40, 9)], [Problem.ABSURD_VOLUME]),
        ("Parotid_L", [(0, 4)], [Problem.CUT_OFF]),
        ("SpinalCord", [(0, 4)], []),
        ("Parotid_L", [(5, 15), (30, 5)], [Problem.IN_PIECES]),
        ("Parotid_L", [(5, 15), (20, 5)], []),
        ("Parotid_L", [(5, 15), (30, 1)], []),
        ("Glnd_Thyroid", [(5, 10), (30, 10)], []),
        ("Lens_R", [(5, 3)], []),
        ("Lens_R", [(5, 10)], [Problem.ABSURD_VOLUME]),
        ("Nodes", [(5, 1), (20, 30)], []),
    ],
)
def test_size_and_pieces_are_held_against_what_the_organ_can_be(name, parts, expected):
    assert problems(name, cubes(*parts)) == expected


def test_metal_counts_only_where_it_streaks_the_organ():
    hu, parotid = WATER.copy(), cubes((5, 15))
    hu[10, 5:20, 8:13] = -500
    assert problems("Parotid_L", parotid, hu) == [], "air, with no metal"
    hu[11, 40, 40] = 3071
    assert problems("Parotid_L", parotid, hu) == [], "a filling, with no streak"
    hu[10, 40, 40] = 3071
    assert problems("Parotid_L", parotid, hu) == [Problem.METAL]


def test_a_plate_along_the_whole_organ_counts():
    hu = WATER.copy()
    hu[:, 8:10, 8:12] = 3071
    assert problems("Bone_Mandible", cubes((5, 20)), hu) == [Problem.METAL]


def test_slices_are_thick_only_if_they_are_so_at_the_organs():
    z_mm = np.r_[np.arange(30) * 5, 150 + np.arange(30) * 2]
    grid = Geometry(np.outer(z_mm, [0, 0, 1]), GRID.row_step_mm, GRID.column_step_mm, 60, 60)
    assert check_slices([cubes((35, 10))], grid) == []
    assert list(map(str, check_slices([cubes((5, 10))], grid))) == [
        "The scan has thick slices (5.0 mm)"
    ]


def test_thick_slices_reach_the_result(engine, head):
    thick = on_grid(head, Geometry.upright(head.geometry.bounds_mm(), (5, 3, 3)))
    found = ModelSet([engine]).segment(stored_as(thick, "FFDR"))
    assert found.findings == (Finding(WHOLE_SCAN, Problem.THICK_SLICES),)


@pytest.mark.parametrize(
    ("kind", "left", "flagged"),
    [
        ("Glnd_Submand", (5, 7), ["Glnd_Submand_L"]),
        ("Glnd_Submand", (5, 8), []),
        ("Parotid", (5, 14), ["Parotid_R"]),
        ("Parotid", (0, 7), []),
        ("Cochlea", (5, 7), []),
    ],
)
def test_a_whole_gland_far_smaller_than_the_other_sides_is_flagged(kind, left, flagged):
    masks = {f"{kind}_L": cubes(left), f"{kind}_R": cubes((30, 10))}
    assert [finding.organ for finding in check_gland_pairs(masks, GRID)] == flagged
    assert not list(check_gland_pairs({f"{kind}_L": cubes(left)}, GRID))
