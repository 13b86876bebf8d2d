import shutil

import torch

from finetune.train.export import load_network
from inference.model.manifest import STARTER_MODEL, read_manifest
from make_starter import model, recipe
from make_starter.__main__ import main
from make_starter.model import with_one_protocol
from make_starter.networks import new_network
from make_starter.store import Store
from make_starter.teacher import FINE
from make_starter.training_data import TrainingData


def test_the_shipped_model_is_the_one_that_the_recipe_describes():
    manifest = read_manifest(STARTER_MODEL)
    assert manifest.organ_names == recipe.ORGANS and manifest.edges == recipe.EDGES
    assert [stage.design for stage in manifest.refiners] == [p.design for p in recipe.REFINERS]
    assert manifest.locator.design == recipe.LOCATOR.design
    for stage in manifest.locator, manifest.segmenter, *manifest.refiners:
        name = stage.graphs[0].file.removesuffix(".onnx")
        finish = recipe.BOLUS_FINISH_STEPS * (stage is manifest.segmenter)
        assert stage.steps == recipe.STEPS[name] + recipe.FURTHER_STEPS[name] + finish


def test_a_second_round_starts_both_protocols_from_what_the_first_draws(sources, tmp_path):
    data = TrainingData(sources, Store(tmp_path), STARTER_MODEL)
    stage = read_manifest(STARTER_MODEL).segmenter
    hu = torch.randn(1, 1, 16, 16, 16) * 300
    first = load_network(STARTER_MODEL, stage).eval()(hu)[0]
    second = data.start_network(recipe.SEGMENTER, "segmenter").eval()(hu)[0]
    for name, logits in zip(recipe.SEGMENTER.design.organ_names, second, strict=True):
        expected = first[stage.design.organ_names.index(name.removeprefix(FINE))]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_one_command_builds_both_rounds_and_does_not_repeat_the_first(tmp_path, monkeypatch):
    built = []

    def write_model(data, folder):
        built.append((data.parent, folder, data.steps))
        shutil.copytree(STARTER_MODEL, folder, dirs_exist_ok=True)
        return read_manifest(folder)

    monkeypatch.setattr(model, "write_model", write_model)
    first, output = tmp_path / "work/first-model", tmp_path / "output"
    for _ in range(2):
        main(tmp_path, tmp_path, tmp_path / "work", output)
    second_round = first, output, recipe.FURTHER_STEPS
    assert built == [(None, first, recipe.STEPS), second_round, second_round]


def test_merging_two_protocols_averages_their_logits_and_leaves_other_organs_alone():
    network = new_network(recipe.SEGMENTER).eval()
    merged, design = with_one_protocol(network)
    hu = torch.randn(1, 1, 16, 16, 16) * 300
    before = dict(zip(recipe.SEGMENTER.design.organ_names, network(hu)[0], strict=True))
    after = dict(zip(design.organ_names, merged.eval()(hu)[0], strict=True))
    between = torch.lerp(before["Parotid_R"], before[FINE + "Parotid_R"], recipe.OBSERVERS_SHARE)
    torch.testing.assert_close(after["Parotid_R"], between)
    torch.testing.assert_close(after["Lips"], before["Lips"])


def test_a_step_that_is_done_is_not_done_again(tmp_path):
    assert Store(tmp_path).for_each("step", ["a", "b"], str.upper) == {"a": "A", "b": "B"}
    assert Store(tmp_path).for_each("step", ["c", "a"], str.lower) == {"c": "c", "a": "A"}
