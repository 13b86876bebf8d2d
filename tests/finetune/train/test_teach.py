"""`train --from`: a branch learns a few organs, and all others stay as they are."""

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from finetune import cli
from finetune.data.cohort import prepare_case
from finetune.data.edge_rules import fit_edge_rule
from finetune.train import branches, teach
from finetune.train.export import load_network
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.image.mask import dice
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import FILE_NAME, STARTER_MODEL, EdgeRule, read_manifest
from inference.pipeline.model import Model
from tests.finetune import department
from tests.finetune.department import GRID, balls
from tests.rig.signing import ball

pytestmark = pytest.mark.xdist_group("department")

LARYNX = ball((0, -26, 0), 13, GRID)


def with_larynx(seed):
    return Volume(np.where(LARYNX.within(GRID.whole), -300, department.scan(seed).hu), GRID)


def train(parent, masks, folder, *options):
    nifti.write_volume(folder / "cases/p/ct.nii.gz", with_larynx(0).hu, GRID)
    nifti.write_masks(folder / "cases/p", masks, GRID)
    arguments = "train", folder / "cases", "--from", parent, "--output", folder / "model", *options
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False).output


def test_a_new_organ_is_learned_and_no_other_changes_by_a_voxel(unet_model, tmp_path, monkeypatch):
    monkeypatch.setattr(teach, "_PATCH_ZYX", department.PATCH_ZYX)
    train(unet_model, {"Larynx": LARYNX}, tmp_path, "--steps", 80, "--learning-rate", 0.03)
    before, after = (
        Model(folder, Device.CPU).segment(with_larynx(1))
        for folder in (unet_model, tmp_path / "model")
    )
    assert dice(after.masks["Larynx"], LARYNX) > 0.8
    assert all(dice(after.masks[name], mask) == 1 for name, mask in before.masks.items())
    manifest = read_manifest(tmp_path / "model")
    (larynx,) = (organ for organ in manifest.organs if organ.name == "Larynx")
    np.testing.assert_allclose(larynx.centre_mm, (0, -26, 0), atol=3)
    assert manifest.training.patients_seen == 2
    assert manifest.training.continued_from == read_manifest(unet_model).digest
    assert {path.suffix for path in (tmp_path / "model").rglob("*.*")} == {
        *(".onnx", ".json", ".pt", ".txt")
    }


def test_a_model_that_has_learned_nothing_is_refused(unet_model, tmp_path):
    with pytest.raises(Refusal, match="learned nothing") as refused:
        train(unet_model, {"Larynx": LARYNX}, tmp_path, "--steps", 1)
    assert refused.value.code is Code.NO_BETTER
    assert not list(tmp_path.rglob(FILE_NAME))


def test_the_word_starter_names_the_starter(tmp_path):
    with pytest.raises(Refusal, match="starter finds no head and neck"):
        train("starter", {"Larynx": LARYNX}, tmp_path)


def test_each_organ_goes_to_the_network_that_draws_it_last():
    organs = ["Bone_Hyoid", "Lens_L", "Parotid_L", "Pituitary"]
    assert teach._channels_to_teach(read_manifest(STARTER_MODEL), organs) == [
        (("Bone_Hyoid",), ("Parotid_L",)),
        (("Lens_L", "Lens_R"),),
        (("Pituitary",),),
        (),
    ]


def test_a_branch_starts_as_the_model_and_goes_once_later_ones_draw_all_its_organs(unet_model):
    stage = read_manifest(unet_model).segmenter
    design, network = stage.design, load_network(unet_model, stage)
    hu = torch.from_numpy(department.scan(0).hu).float()[None, None]
    expected = dict(zip(design.channels, network.eval()(hu)[0], strict=True))
    counts = []
    for names in ["Parotid_L", "Larynx"], ["Parotid_L"], ["Brainstem", "Larynx"]:
        channels = tuple((name,) for name in names)
        new = branches.BranchInTraining(unet_model, stage, channels, torch.device("cpu")).eval()
        if len(counts) == 0:
            torch.testing.assert_close(new(hu)[0, 0], expected[channels[0]], atol=1e-3, rtol=1e-4)
        for weight in new.parameters():
            weight.data *= 1.1 + len(counts) / 10
        expected |= zip(channels, new(hu)[0], strict=True)
        trained = new.finished(1)
        design, network = branches._attach(network, design, trained.branch, trained.outputs)
        counts.append(design.branches)
        for channel, logits in zip(design.channels, network.eval()(hu)[0], strict=True):
            torch.testing.assert_close(logits, expected[channel], atol=1e-2, rtol=1e-3)
    assert counts == [1, 2, 2]


@pytest.mark.parametrize(
    ("radius_mm", "inherited", "follows_bone", "high_hu"),
    [
        (14, None, True, None),
        (20, EdgeRule(low_hu=250, grows=True), False, None),
        (20, EdgeRule(low_hu=250, high_hu=400), False, 400),
        (9, EdgeRule(high_hu=400), False, None),
    ],
)
def test_an_edge_rule_holds_only_where_the_contours_follow_it(
    tmp_path, radius_mm, inherited, follows_bone, high_hu
):
    case = prepare_case("0", "0", department.scan(0), balls({"Brainstem": radius_mm}), tmp_path)
    rule = fit_edge_rule([case], "Brainstem", inherited) or EdgeRule()
    assert (rule.grows, 20 < rule.low_hu < 700) == (follows_bone, follows_bone)
    assert rule.high_hu == (high_hu or EdgeRule().high_hu)
