"""Against a local server, with tiny networks in the layout of the published archives."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from finetune.cli import app
from finetune.nnunet import catalogue
from finetune.nnunet.catalogue import MODELS
from finetune.nnunet.network import build_untrained
from inference.anatomy.findings import Finding, Problem
from inference.image.geometry import Geometry
from inference.model.device import Device
from inference.model.manifest import read_manifest
from inference.pipeline.model import Model
from tests.finetune.nnunet.folders import dataset, plans, write_results

CONFIGURATION = "nnUNetTrainer__nnUNetPlans__3d_fullres"


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture
def publish(releases, tmp_path, monkeypatch):
    """Put a results folder in the place of a model of the catalogue."""

    def publish(name, plans, labels, **extras):
        model, source = MODELS[name], tmp_path / "source" / name
        folder = source / model.dataset / CONFIGURATION
        write_results(folder, plans, dataset(labels), len(labels) + 1, **extras)
        (folder / "fold_0").rename(folder / f"fold_{model.publisher.fold}")
        files = {str(path.relative_to(source)): path.read_bytes() for path in folder.rglob("*.*")}
        monkeypatch.setitem(MODELS, name, releases.publish(model, files))

    return publish


@pytest.fixture(scope="module")
def parotids(head, head_found):
    """The plans and weights of a network that paints the demo's parotids into a RAS array.

    Its one window holds the whole head, and its one transposed convolution is the picture.
    """
    size = [40] * 3
    own = plans(patch_size=size, spacing=[9.0, 7.0, 7.0])
    base, changes = own["configurations"].values()
    base["architecture"]["arch_kwargs"] |= {
        **{"n_stages": 2, "features_per_stage": [2, 1], "strides": [[1] * 3, size]},
        **{"kernel_sizes": [[1] * 3] * 2, "n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1},
        "norm_op": None,
    }
    steps_mm = np.diag([-7, -7, 9])[::-1]
    grid = Geometry.regular(
        head.geometry.bounds_mm().mean(0) - 19.5 * steps_mm.sum(0), steps_mm, size
    )
    network = build_untrained(base | changes, 3).requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    network.encoder.stages[1][0].convs[0].conv.bias[:] = 1
    decoder = network.decoder
    for channel, name in enumerate(["Parotid_L", "Parotid_R"]):
        points_mm = head_found.masks[name].points_mm(head.geometry)
        decoder.transpconvs[0].weight[
            0, channel, *grid.to_index(points_mm).round().astype(int).T
        ] = 1
        decoder.stages[0].convs[0].conv.weight[channel, channel] = 1
        decoder.seg_layers[0].weight[channel + 1, channel] = 10
    decoder.seg_layers[0].bias[0] = 7
    return own, network.state_dict()


def test_a_model_is_added_in_one_command_and_tests_itself(
    publish, releases, parotids, tmp_path, monkeypatch
):
    own, weights = parotids
    monkeypatch.setitem(MODELS, "cads-head-neck", replace(MODELS["cads-head-neck"], field_mm=None))
    publish("cads-head-neck", own, ["OAR_Parotid_L", "OAR_Parotid_R"], network_weights=weights)
    releases.cuts = [20_000]
    monkeypatch.chdir(tmp_path)
    result = run("models", "add", "CADS-head-neck", "--url", releases.url)
    assert result.exit_code == 0, result.exception
    assert "under CC BY-SA 4.0" in result.output
    assert "Side and place agree with the starter: Parotid_L, Parotid_R." in result.output
    assert "Dataset558_OAR258 has no label for A_Carotid_L," in result.output
    folder = Path("models/cads-head-neck")
    files = {path.name for path in folder.iterdir()}
    assert files == {"manifest.json", "NOTICE.txt", "locator.onnx", "part1-fold_all.onnx"}
    assert "Xu et al." in (folder / "NOTICE.txt").read_text()
    (part,) = read_manifest(folder).segmenter.parts
    assert (part.orientation, part.scan_resampling.order) == ("RAS", 3)


def test_a_wrong_orientation_is_refused_and_writes_no_model(parotids, tmp_path):
    own, weights = parotids
    labels = dataset(["Parotid_L", "Parotid_R"])
    folder = write_results(tmp_path / "in", own, labels, 3, network_weights=weights)
    result = run("import-nnunet", folder, "--orientation", "LAS", "--output", tmp_path / "model")
    assert "Parotid_L is on the wrong side; Parotid_R is on the wrong" in result.exception.reason
    assert not any((tmp_path / "model").iterdir())


def test_the_list_gives_each_licence_and_size_and_admits_a_missing_hash():
    rows = {row["name"]: row for row in json.loads(run("models", "list", "--json").output)}
    assert rows["cads-cord"] == {
        "name": "cads-cord",
        "licence": "CC BY-SA 4.0",
        "size": "760 MB",
        "checked_by": "SHA-256",
        "organs": "SpinalCord",
    }
    assert rows["totalseg-mandible"]["checked_by"] == "size only"


def test_the_models_of_a_bundle_draw_different_organs_and_all_have_a_hash():
    for bundle in catalogue.BUNDLES:
        assert [model.checked_by for model in catalogue.choose([bundle]).values()] == [
            "SHA-256"
        ] * 4


@pytest.mark.parametrize(
    ("names", "reason"),
    [(["cadz"], "Known are cads, "), (["cads", "totalseg-brain"], "both draw Brain")],
)
def test_a_wrong_choice_is_refused_before_any_download(releases, tmp_path, names, reason):
    result = run("models", "add", *names, "--url", releases.url, "--output", tmp_path / "model")
    assert reason in result.exception.reason
    assert not (tmp_path / "model").exists()


def test_tasks_are_downloaded_into_one_model_of_their_head_and_neck_organs(
    publish, releases, tmp_path, head, head_found
):
    own, mirrored = plans("NibabelIOWithReorient"), {"inference_allowed_mirroring_axes": (0,)}
    labels = ["eye_right", "nasopharynx", "hard_palate", "oropharynx"]
    publish("totalseg-glands", own, labels, **mirrored)
    publish("totalseg-brain", own, ["spinal_cord", "brain"], **mirrored)
    options = ["--output", tmp_path / "model", "--url", releases.url, "--no-self-test"]
    result = run("import-totalsegmentator", "--task", "brain", "--task", "glands", *options)
    assert result.exit_code == 0, result.exception
    engine = Model(tmp_path / "model", Device.CPU)
    brain, glands = engine.manifest.segmenter.parts
    assert brain.organs == {"Brain": (2,), "SpinalCanal": (1,)}
    assert glands.organs == {"Eye_R": (1,), "Pharynx_Air": (2, 4)}
    assert (glands.orientation, glands.mirror_axes) == ("RAS", ())
    found = engine.segment(head)
    # Random weights draw everywhere that they are shown, and so on both sides.
    assert "Eye_R" not in found.masks
    brainstem_z_mm = head_found.masks["Brainstem"].centre_mm(head.geometry)[2]
    lowest_mm = found.masks["Pharynx_Air"].points_mm(head.geometry)[:, 2].min()
    assert lowest_mm == pytest.approx(brainstem_z_mm - 160, abs=12)
    assert lowest_mm > head.geometry.bounds_mm()[0, 2] + 20
    assert Finding("Brain", Problem.ABSURD_VOLUME) in found.findings and "Brain" not in found.masks

    # As version 0.1.0 wrote it. The names are corrected, and the hash is still that of the file.
    path = tmp_path / "model/manifest.json"
    old = path.read_text().replace('"Pharynx_Air"', '"Pharynx"')
    stored = json.loads(old)
    stored["segmenter"]["parts"][0]["organs"] = {"SpinalCord": [1], "Brain": [2]}
    path.write_text(json.dumps(stored))
    earlier = read_manifest(path.parent)
    assert earlier.organ_names == engine.manifest.organ_names
    assert json.loads(earlier.model_dump_json())["segmenter"] == stored["segmenter"]
