"""`train` from end to end, on simulated scans. Budgets are in steps, so no result needs speed."""

import shutil
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

from dicomnode import cli as node_cli
from dicomnode.offline.archive import find_cases
from finetune import cli
from finetune.train import trainer
from inference.anatomy.names import NameMap
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.image.mask import dice
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import read_manifest
from inference.pipeline.model import Model
from tests.finetune.phantom import ORGANS, phantom, write_case
from tests.rig.cts import save, slices_of
from tests.rig.signing import structure_set

PAROTIDS = ["Parotid_L", "Parotid_R"]
THREE = ["Bone_Mandible", *PAROTIDS]
# Few minutes make the default recipe choose its smallest network.
SMALL = ("--minutes", 1, "--device", "cpu")
# One worker runs these, so that the model is trained once.
WITH_MODEL = pytest.mark.xdist_group("trained model")


def run(app, *arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def train(*arguments):
    return run(cli.app, "train", *SMALL, *arguments)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Three patients to train on, one without a mandible contour, and one to score on."""
    root = tmp_path_factory.mktemp("archive")
    for seed, organs in enumerate([THREE, THREE, PAROTIDS]):
        write_case(root / "train" / f"p{seed}", seed, organs)
    write_case(root / "test" / "p9", 9, [*THREE, "Larynx"])
    return root


@pytest.fixture(scope="module")
def model(archive):
    """In so short a run, the locator needs more than its usual share."""
    arguments = (archive / "train", "--output", archive / "model", "--steps", 200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.train.recipes.default._LOCATOR_SHARE", 0.35)
        train(*arguments, "--validation", archive / "test")
    return archive / "model"


def train_recipe(model, output, *arguments):
    """All recipes have the same locator, so this resumes from one that is trained."""
    archive = model.parent
    with pytest.MonkeyPatch.context() as patch:
        train_all = trainer.Trainer.train_all

        def resumed(self, *plan):
            shutil.copy(model / "training" / "locator.pt", self.checkpoints)
            return train_all(self, *plan)

        patch.setattr(trainer.Trainer, "train_all", resumed)
        train(archive / "train", "--output", output, "--validation", archive / "test", *arguments)
    return read_manifest(output)


def assert_learned(folder, organs):
    scores = read_manifest(folder).scores.dice
    assert scores.keys() == set(organs)
    assert min(scores.values()) > 0.5, scores
    volume, _ = phantom(9)
    water = Volume(np.where(volume.hu > -900, 20, -1000), volume.geometry)
    with pytest.raises(Refusal) as refused:
        Model(folder, Device.CPU).segment(water)
    assert refused.value.code is Code.NOT_HEAD_AND_NECK


def test_a_dicom_export_of_28_organs_teaches_the_node_all_of_them(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.train.recipes.default._LOCATOR_SHARE", 0.2)
    # The cases are ordered by their files' hashes, and random UIDs would make each run another.
    monkeypatch.setattr("dicomnode.offline.cases.Case.digest", property(lambda case: case.patient))
    spacing_zyx_mm = (2, 1.5, 1.5)
    for seed in range(3):
        volume, masks = phantom(seed, ORGANS, spacing_zyx_mm)
        ct, export = slices_of(volume, PatientID=f"P{seed}"), tmp_path / "export"
        masks["Mandible"], masks["PTV70"] = masks.pop("Bone_Mandible"), masks["Larynx"]
        structure_set(ct, masks, export).save_as(export / f"RS{seed}.dcm")
    train(tmp_path / "export", "--output", tmp_path / "model", "--steps", 560)

    volume, drawn = phantom(9, ORGANS, spacing_zyx_mm)
    unseen = save(slices_of(volume), tmp_path / "unseen")
    run(
        node_cli.app,
        "segment",
        unseen,
        "--output",
        unseen / "RS.dcm",
        "--model",
        tmp_path / "model",
    )
    (case,) = find_cases(unseen).cases
    returned = case.read_contours(volume.geometry, NameMap()).masks
    assert len(drawn) == 28
    assert returned.keys() == {*drawn, "Body"}
    scores = {name: round(dice(returned[name], mask), 2) for name, mask in drawn.items()}
    assert min(scores.values()) >= 0.7, scores


@WITH_MODEL
def test_the_model_folder_holds_a_scored_model_and_no_patient_data(model):
    assert_learned(model, THREE)
    assert {path.suffix for path in model.rglob("*.*")} == {".onnx", ".json", ".pt", ".txt"}
    assert [organ.cases for organ in read_manifest(model).organs] == [2, 3, 3]


@WITH_MODEL
def test_two_step_densenet_learns(model, tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.train.recipes.two_step._FIELD_ZYX_MM", (240, 160, 160))
    # Each box gets 40 steps, which are too few to learn both a gland and its absence.
    monkeypatch.setattr("finetune.train.patches._resect_gland", lambda rng, hu, *_: hu)
    options = ("--spacing-mm", 2.5, "--width", 2, "--learning-rate", 0.02, "--steps", 170)
    manifest = train_recipe(model, tmp_path, "--recipe", "two-step-densenet", *options)
    assert [stage.design.organ_names for stage in manifest.refiners] == [[n] for n in THREE]
    assert_learned(tmp_path, THREE)


@WITH_MODEL
def test_pseudo_label_fills_the_gap_marks_it_and_splits_the_pair(model, tmp_path):
    options = ("--spacing-mm", 5, "--width", 8, "--learning-rate", 0.02, "--steps", 300)
    options += ("--recipe", "pseudo-label", "--pseudo-contours", tmp_path / "review")
    manifest = train_recipe(model, tmp_path / "model", *options)
    assert manifest.segmenter.design.channels == (("Bone_Mandible",), tuple(PAROTIDS))
    assert manifest.training.pseudo_contours == {"Bone_Mandible": 1}
    assert_learned(tmp_path / "model", THREE)
    (path,) = (tmp_path / "review").glob("*-p2/pseudo-contours/*")
    volume, masks = phantom(2)
    assert (
        dice(dict(nifti.read_rois(path, volume.geometry))["Bone_Mandible"], masks["Bone_Mandible"])
        > 0.6
    )
    with pytest.raises(Refusal, match="No CT with contours"):
        train(tmp_path / "review", "--report-only")


def test_each_network_of_an_ensemble_leaves_out_other_patients(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.train.recipes.pseudo_label._FOLDS", 2)
    for seed in range(3):
        case = write_case(tmp_path / "data" / f"c{seed}", seed, PAROTIDS)
        (case / "patient.txt").write_text(f"P{min(seed, 1)}")
    seen, sampler = [], trainer.PatchSampler
    monkeypatch.setattr(trainer, "PatchSampler", lambda *a: seen.append(a[0]) or sampler(*a))
    options = ("--recipe", "pseudo-label", "--ensemble", "--spacing-mm", 6, "--width", 2)
    monkeypatch.setattr("finetune.train.run._check_learned", lambda *_: None)
    train(tmp_path / "data", "--output", tmp_path / "model", "--steps", 5, *options)
    everyone, *folds = ({case.name for case in cases} for cases in seen)
    assert [everyone - fold for fold in folds] == [{"c0"}, {"c1", "c2"}]
    graphs = Model(tmp_path / "model", Device.CPU).manifest.segmenter.graphs
    assert len({graph.sha256 for graph in graphs}) == 2


@WITH_MODEL
def test_a_continued_model_learns_a_new_organ_and_keeps_those_that_no_new_case_has(model, tmp_path):
    for seed in (5, 6):
        write_case(tmp_path / "new" / f"p{seed}", seed, ["Larynx"])
    options = ("--from", model, "--validation", model.parent / "test", "--steps", 100)
    options += ("--whole",)
    train(tmp_path / "new", "--output", tmp_path / "model", *options)
    assert_learned(tmp_path / "model", [*THREE, "Larynx"])
    training = read_manifest(tmp_path / "model").training
    assert training.continued_from == read_manifest(model).digest
    assert training.pseudo_contours == dict.fromkeys(THREE, 2)


def test_a_model_that_has_learned_nothing_is_refused(archive, tmp_path):
    with pytest.raises(Refusal, match="learned nothing"):
        train(archive / "train", "--output", tmp_path, "--steps", 2, "--width", 2)
    assert not (tmp_path / "manifest.json").exists()


def test_memory_does_not_grow_with_the_number_of_cases(tmp_path, monkeypatch):
    for seed in range(12):
        write_case(tmp_path / "data" / f"p{seed}", seed, PAROTIDS)

    class Trained(Exception):
        pass

    def stop(*_):
        raise Trained

    monkeypatch.setattr(trainer, "export", stop)
    peaks = {}
    for count in (1, 2, 12):  # The first run loads the modules.
        tracemalloc.start()
        with pytest.raises(Trained):
            train(
                tmp_path / "data",
                "--output",
                tmp_path / f"{count}",
                "--max-cases",
                count,
                "--steps",
                20,
            )
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[12] - peaks[2] < 2 * phantom(0)[0].hu.nbytes


def test_the_report_alone_uses_the_sites_names_and_trains_nothing(archive, tmp_path):
    (tmp_path / "names.toml").write_text('Jaw = ["Bone_Mandible"]\nignore = ["Parotid_R"]')
    options = ("--report-only", "--names", tmp_path / "names.toml", "--output", tmp_path / "model")
    report = train(archive / "train", *options)
    assert [name in report for name in ("Jaw", "Parotid_L", "Parotid_R")] == [True, True, False]
    assert not (tmp_path / "model").exists()


@WITH_MODEL
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--validation", "{archive}/train/p0"], "Score on other patients"),
        (["--validation", "{archive}/test", "--hold-out", "0.3"], "either"),
        (["--whole"], "needs --from"),
        (["--ensemble"], "Only pseudo-label"),
        (["--ensemble", "--recipe", "pseudo-label"], "needs 5 patients"),
        (["--from", "{model}", "--recipe", "pseudo-label"], "keeps the model's recipe"),
        (["--from", "{model}", "--width", "8"], "keeps the spacing and width"),
        (["--from", "{archive}"], "Give a model folder"),
        (["--output", "{model}", "--max-cases", "2"], "other cases or settings"),
    ],
)
def test_bad_requests_are_refused(archive, model, tmp_path, options, reason):
    options = [option.format(archive=archive, model=model) for option in options]
    with pytest.raises(Refusal, match=reason):
        train(archive / "train", "--output", tmp_path, *options)
