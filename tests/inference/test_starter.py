"""The model that ships, through the engine that serves it."""

import dataclasses
from collections import defaultdict
from statistics import fmean

import numpy as np
import pytest

from inference.anatomy.findings import WHOLE_SCAN, Finding, Problem
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.image.mask import dice
from inference.io import nifti
from inference.model.manifest import STARTER_MODEL
from tests.rig import alterations
from tests.rig.cts import read


def test_it_fits_the_package():
    assert sum(path.stat().st_size for path in STARTER_MODEL.iterdir()) <= 60e6


def test_it_reaches_the_dice_that_its_manifest_states(engine, shared_data):
    scores = defaultdict(list)
    for case in (shared_data / "openkbp/validation").iterdir():
        volume = nifti.read_volume(case / "ct.nii.gz")
        masks = engine.segment(volume).masks
        for name, drawn in nifti.read_masks(case, volume.geometry).items():
            scores[name].append(dice(masks.get(name), drawn))
    means = {name: fmean(values) for name, values in scores.items()}
    assert fmean(means.values()) >= 0.72 and min(means.values()) >= 0.5
    assert means == pytest.approx(engine.manifest.scores.dice, abs=0.003)


@pytest.fixture(scope="module")
def real(engine, data):
    """A planning CT at full resolution, and what the starter makes of it."""
    volume, _ = read(data / "planning-ct/ct")
    return volume, engine.segment(volume)


def test_it_draws_every_organ_of_a_real_scan_without_a_warning(engine, real):
    _, found = real
    assert found.masks.keys() == {*engine.manifest.organ_names, "Body"}
    assert found.findings == ()


@pytest.mark.parametrize("folder", ["planning-ct/ct", "same-patient/planning_ct"])
def test_the_parotids_stay_out_of_bolus(engine, data, folder):
    """The second patient's glands are fatty, and as dense as this bolus."""
    volume, _ = read(data / folder)
    plain = engine.segment(volume)
    covered, bolus = alterations.with_bolus(volume, plain.masks, 10, -50)
    masks = engine.segment(covered).masks
    for name in "Parotid_L", "Parotid_R":
        assert dice(masks[name], plain.masks[name]) > 0.9
        assert bolus[masks[name].box][masks[name].voxels].mean() < 0.01


def test_shifted_values_are_flagged_and_change_no_organ(engine, real):
    volume, plain = real
    found = engine.segment(alterations.with_values_shifted(volume, -100))
    assert Finding(WHOLE_SCAN, Problem.MISCALIBRATED) in found.findings
    for name in "Parotid_L", "Parotid_R", "SpinalCord", "Glnd_Submand_L", "Eye_R":
        assert dice(found.masks[name], plain.masks[name]) > 0.95


def test_glands_that_were_removed_are_left_out_or_flagged_and_no_others(engine, real):
    volume, plain = real
    removed = {"Parotid_R", "Glnd_Submand_L"}
    for name in removed:
        volume = alterations.with_organ_replaced_by_fat(volume, plain.masks[name])
    assert {finding.organ for finding in engine.segment(volume).findings} == removed


def test_a_lymph_node_beside_a_removed_gland_does_not_pass_for_it(engine, real):
    volume, plain = real
    volume = alterations.with_organ_replaced_by_fat(volume, plain.masks["Glnd_Submand_R"])
    assert {finding.organ for finding in engine.segment(volume).findings} == {"Glnd_Submand_R"}


def test_a_scan_that_ends_below_the_eyes_lacks_them_without_a_warning(engine, real):
    volume, plain = real
    grid = volume.geometry
    bounds_mm = grid.bounds_mm()
    bounds_mm[1, 2] = min(grid.bounds_mm(plain.masks[f"Eye_{side}"].box)[0, 2] for side in "LR") - 3
    box = grid.box_around(bounds_mm)
    found = engine.segment(Volume(volume.hu[box], grid.cropped(box)))
    orbit = {name for name in plain.masks if name.startswith(("Eye", "Lens", "Glnd_Lacrimal"))}
    assert len(orbit) == 6 and "Parotid_L" in found.masks
    assert orbit.isdisjoint([*found.masks, *(finding.organ for finding in found.findings)])


def test_the_lowest_slices_of_a_brain_are_neither_misplaced_nor_flagged(engine, head, head_found):
    box = (slice(0, head_found.masks["Brain"].box[0].start + 4), *head.geometry.whole[1:])
    found = engine.segment(Volume(head.hu[box], head.geometry.cropped(box)))
    assert "Brain" in found.masks and "Brain" not in [each.organ for each in found.findings]


def test_an_organ_that_the_scan_cuts_off_is_flagged(engine, head, head_found):
    assert head_found.findings == ()
    middle = int(np.median(np.arange(999)[head_found.masks["Larynx"].box[0]]))
    box = (slice(middle, len(head.hu)), *head.geometry.whole[1:])
    found = engine.segment(Volume(head.hu[box], head.geometry.cropped(box)))
    assert Finding("Larynx", Problem.CUT_OFF) in found.findings and "Larynx" in found.masks
    assert found.clearance_mm == 0


@pytest.mark.parametrize("hu", [-1000, 0, 1500])
def test_a_plain_cylinder_gets_no_organs(engine, head, hu):
    _, y, x = np.indices(head.hu.shape)
    phantom = dataclasses.replace(head, hu=np.where(np.hypot(x - 45, y - 43) < 30, hu, -1000))
    with pytest.raises(Refusal) as caught:
        engine.segment(phantom)
    assert caught.value.code == Code.NOT_HEAD_AND_NECK


def test_a_thorax_gets_no_organs(engine, data):
    with pytest.raises(Refusal, match="No head and neck"):
        engine.segment(read(data / "thorax/ct")[0])
