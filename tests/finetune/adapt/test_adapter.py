"""`adapt` from a folder, and the gate. Few steps: the benchmark measures what more of them gain."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from dicomnode.offline.segment import open_contourer
from finetune.adapt import gate
from finetune.adapt.adapter import Adapter
from finetune.adapt.replan import simulate_replan
from inference.anatomy.findings import Finding, Problem
from inference.errors import Refusal
from inference.image.mask import dice
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL, read_manifest, write_graph
from inference.model.patient_record import AdaptationMethod
from inference.patient.build import SignedContours
from inference.patient.model import PatientModel
from inference.patient.prior import PropagatedContour
from inference.pipeline.model import Model
from inference.pipeline.model_set import ModelSet
from inference.pipeline.prepared_scan import prepare_scan
from tests.rig.signing import ball, with_margin

pytestmark = pytest.mark.xdist_group("adapt")


@pytest.fixture(scope="module")
def signed(head_found):
    grid, masks = head_found.geometry, head_found.masks
    tumour = ball(masks["Larynx"].centre_mm(grid) + np.array([20, 0, 30]), 14, grid)
    return {"Parotid_L": with_margin(masks["Parotid_L"], grid), "GTV": tumour, "Ring": tumour}


@pytest.fixture(scope="module")
def folder(head, signed, tmp_path_factory):
    work = tmp_path_factory.mktemp("adapt")
    nifti.write_volume(work / "case/ct.nii.gz", head.hu, head.geometry)
    nifti.write_masks(work / "case", signed, head.geometry)
    empty = np.zeros(head.hu.shape, np.uint8)
    nifti.write_volume(work / "case/segmentations/Rt Submand.nii.gz", empty, head.geometry)
    command = [sys.executable, "-m", "finetune", "adapt", work / "case", "--output", work / "model"]
    subprocess.run([*command, "--steps", "30", "--carry-targets"], check=True)
    return work / "model"


def test_a_model_on_the_gpu_is_tuned_on_the_cpu_if_pytorch_has_no_gpu(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    general = Model(STARTER_MODEL, Device.CPU)
    general.device = Device.CUDA
    copy = shutil.copytree(folder, tmp_path / "model")
    assert Adapter(STARTER_MODEL, general, steps=1).tune(copy)
    assert read_manifest(copy / "tuned").digest != read_manifest(folder / "tuned").digest


def test_the_folder_serves_like_any_model_and_marks_its_target(folder, head, head_found, signed):
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 100e6
    replan, truth = simulate_replan(head, head_found.masks | signed, np.random.default_rng(1))
    model = open_contourer([folder], Device.CPU).model
    found, general = model.segment(replan), model.general.segment(replan)
    assert found.masks.keys() == {*head_found.masks, "GTV"} - {"Glnd_Submand_R"}
    assert found.findings == (Finding("GTV", Problem.TARGET),)
    with prepare_scan(replan) as prepared:
        tuned = model.draw_tuned(prepared)
    before, alone, after = (
        dice(masks["Parotid_L"], truth["Parotid_L"])
        for masks in (general.masks, tuned, found.masks)
    )
    assert min(alone, after) > before + 0.03
    # Fine-tuning costs no other organ a voxel.
    for name in general.masks.keys() - {"Parotid_L", "Glnd_Submand_R"}:
        assert dice(found.masks[name], general.masks[name]) == 1, name


def test_the_tuned_network_draws_only_beside_the_model_it_was_tuned_from(
    folder, engine, head, tmp_path
):
    other = shutil.copytree(STARTER_MODEL, tmp_path / "other")
    manifest = json.loads((other / "manifest.json").read_text())
    manifest["organs"][0]["volume_ml"] += 1
    (other / "manifest.json").write_text(json.dumps(manifest | {"name": "other"}))
    other = Model(other, Device.CPU)
    assert PatientModel(folder, Device.CPU, ModelSet([engine, other])).tuned_organs == {"Parotid_L"}
    found = PatientModel(folder, Device.CPU, ModelSet([other, engine])).segment(head)
    assert found.authors["Parotid_L"].method is AdaptationMethod.REGISTRATION
    assert found.authors["Brainstem"].model.startswith("other")


def test_a_patients_contours_are_held_against_the_sign_off(folder, engine, head, head_found):
    model, general = (
        PatientModel(folder, Device.CPU, ModelSet([engine])),
        ModelSet([engine]).segment(head),
    )
    grid, parotids = head.geometry, {side: head_found.masks[f"Parotid_{side}"] for side in "LR"}

    def checked(mask):
        combined = model.combine(
            general, {}, {"Parotid_L": PropagatedContour(mask, 1)}, AdaptationMethod.REGISTRATION
        )
        found = model.checked(combined, general, head)
        problems = [finding.problem for finding in found.findings if finding.organ == "Parotid_L"]
        return problems, "Parotid_L" in found.masks

    assert checked(parotids["L"]) == ([], True)
    assert checked(parotids["R"]) == ([Problem.WRONG_SIDE], False)
    # A usual size for a parotid, but not for this one.
    small = ball(parotids["L"].centre_mm(grid), 13, grid)
    assert checked(small) == ([Problem.UNLIKELY_VOLUME], True)


def test_another_persons_scan_gets_the_general_model(folder, engine, shared_data):
    stranger = nifti.read_volume(min(shared_data.glob("openkbp/validation/*/ct.nii.gz")))
    found = PatientModel(folder, Device.CPU, ModelSet([engine])).segment(stranger)
    assert "skull does not match" in found.notes[0]
    assert "GTV" not in found.masks and found.models.startswith("starter")


def test_an_organ_that_a_later_sign_off_lacks_stays_away(
    folder, engine, head, head_found, tmp_path
):
    later = SignedContours({"Larynx": head_found.masks["Larynx"]})
    Adapter(STARTER_MODEL, engine, AdaptationMethod.REGISTRATION).build(
        head, later, tmp_path / "m", folder
    )
    record = PatientModel(tmp_path / "m", Device.CPU, ModelSet([engine])).record
    assert (record.structures.keys(), record.sign_offs) == ({"Larynx"}, 2)
    assert record.gone == {"Parotid_L", "Glnd_Submand_R"}


def test_changed_files_are_noticed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.copy(copy / "segmentations/GTV.nii.gz", copy / "segmentations/Parotid_L.nii.gz")
    with pytest.raises(Refusal, match="damaged or were changed"):
        PatientModel(copy, Device.CPU)


def diverge(name, values):
    return values * 30 if name == "stem.0.weight" else values


def forget_the_parotid(name, values):
    channels = read_manifest(STARTER_MODEL).segmenter.design.channels
    return (
        values - [100 * ("Parotid_L" in own) for own in channels] if name == "head.bias" else values
    )


@pytest.mark.parametrize("spoil", [diverge, forget_the_parotid])
def test_the_gate_rejects_spoilt_weights(folder, engine, head, head_found, tmp_path, spoil):
    tuned = shutil.copytree(folder / "tuned", tmp_path / "tuned")
    graph = onnx.load(tuned / "segmenter.onnx")
    for tensor in graph.graph.initializer:
        if tensor.name in ("stem.0.weight", "head.bias"):
            values = spoil(tensor.name, numpy_helper.to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    manifest = json.loads((tuned / "manifest.json").read_text())
    written = write_graph(tuned / "segmenter.onnx", graph.SerializeToString())
    manifest["segmenter"]["graphs"] = [written.model_dump()]
    (tuned / "manifest.json").write_text(json.dumps(manifest))
    model = PatientModel(folder, Device.CPU, ModelSet([engine]))
    model.tuned = Model(tuned, Device.CPU)
    drawn = engine.segment(model.prior.volume).masks
    with pytest.raises(Refusal, match="no-better: On altered scans the patient's network"):
        gate.check_model(model, {"Brainstem": drawn["Brainstem"], **model.prior.masks})
