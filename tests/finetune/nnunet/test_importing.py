import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from dicomnode.qa.average_head import AVERAGE_HEAD
from finetune.nnunet.importing import import_model
from finetune.nnunet.results import ImportOptions
from inference.anatomy.names import NameMap
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.image.resample import resample_upright
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import read_graph
from inference.onnx.networks import open_network
from inference.pipeline.model import Model
from inference.pipeline.nnunet import NnUnetRunner
from tests.finetune.nnunet.folders import dataset, plans, residual, write_results

HEAD = nifti.read_volume(AVERAGE_HEAD)
LPS = ImportOptions(orientation="LPS")


def write_head(path, spacing_zyx_mm) -> Volume:
    view = resample_upright(HEAD, HEAD.geometry.bounds_mm(), spacing_zyx_mm, 0)
    nifti.write_volume(path, view.hu.round().astype(np.int16), view.geometry)
    return nifti.read_volume(path)


def agreement(masks, labels, names) -> float:
    """Of the voxels that either calls foreground, the share with the same label."""
    ours = np.zeros_like(labels)
    for name, mask in masks.items():
        if name in names:
            ours[mask.box][mask.voxels] = names.index(name) + 1
    assert np.bincount(labels.ravel(), minlength=len(names) + 1).min() > 100
    return (ours == labels)[(ours > 0) | (labels > 0)].mean()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two folds with mirroring, on transposed axes, at a spacing unlike that of the scan."""
    pytest.importorskip("nnunetv2")
    folder = tmp_path_factory.mktemp("nnunet")
    head = write_head(folder / "train.nii.gz", (6, 5, 5))
    labels = (head.hu > -300).astype(np.uint8) + (head.hu > 120)
    nifti.write_volume(folder / "labels.nii.gz", labels, head.geometry)
    tiny = plans(transpose=(1, 0, 2), spacing=[7.0, 11.0, 8.0], patch_size=[24, 16, 20])
    (folder / "plans.json").write_text(json.dumps(tiny))
    (folder / "dataset.json").write_text(json.dumps(dataset(["soft", "bone"])))
    write_head(folder / "in" / "thick_0000.nii.gz", (7, 2.2, 2.2))
    subprocess.run(
        [sys.executable, Path(__file__).with_name("peer.py"), folder],
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    import_model([folder / "results"], folder / "model", "tiny", LPS)
    return folder, Model(folder / "model", Device.CPU)


@pytest.mark.xdist_group("nnunet")
def test_a_model_that_nnunet_trained_draws_what_nnunet_predicts(trained):
    folder, engine = trained
    (part,) = engine.manifest.segmenter.parts
    assert (len(part.graphs), part.mirror_axes) == (2, (0, 1, 2))
    masks = engine.segment(nifti.read_volume(folder / "in" / "thick_0000.nii.gz")).masks
    theirs = nifti.read_volume(folder / "out" / "thick.nii.gz").hu
    assert agreement(masks, theirs, ["soft", "bone"]) >= 0.995


@pytest.mark.xdist_group("nnunet")
def test_an_imported_model_refuses_what_is_no_head_and_neck(trained):
    water = Volume(np.where(HEAD.hu > -500, 0, -1000), HEAD.geometry)
    with pytest.raises(Refusal) as refused:
        trained[1].segment(water)
    assert refused.value.code is Code.NOT_HEAD_AND_NECK


REGIONS = {"labels": {"background": 0, "all": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
OLD_PLAN = {
    "UNet_class_name": "PlainConvUNet",
    "UNet_base_num_features": 4,
    "unet_max_num_features": 6,
    "n_conv_per_stage_encoder": [1, 1],
    "n_conv_per_stage_decoder": [1],
    "conv_kernel_sizes": [[1, 3, 3], [3, 3, 3]],
    "pool_op_kernel_sizes": [[1, 1, 1], [1, 2, 2]],
    "num_pool_per_axis": [0, 1, 1],
}


@pytest.mark.parametrize("kind", ["old plan, reoriented", "2D regions", "residual encoder"])
def test_other_kinds_of_model_draw_what_nnunet_predicts(tmp_path, monkeypatch, kind):
    peer = pytest.importorskip("nnunetv2.inference.predict_from_raw_data")
    if kind == "2D regions":
        changes = {"normalization_schemes": ["ZScoreNormalization"], "spacing": [7.0, 9.0]}
        own, labels, classes = plans(patch_size=[32, 24], **changes), dataset([], **REGIONS), 2
    elif kind == "residual encoder":
        own, labels, classes = residual(plans()), dataset("ab"), 3
    else:
        own, labels, classes = plans("NibabelIOWithReorient", **OLD_PLAN), dataset("ab"), 3
        del own["configurations"]["base"]["architecture"]
    folder = write_results(
        tmp_path / "in", own, labels, classes, inference_allowed_mirroring_axes=(1,)
    )
    head = write_head(tmp_path / "ct.nii.gz", (9, 6, 6))
    # Random weights draw in the corners too, where nnU-Net's half-precision sums underflow.
    monkeypatch.setattr(torch, "half", torch.float32)
    predictor = peer.nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), use_folds=(0,))
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([str(tmp_path / "ct.nii.gz")])
    theirs = predictor.predict_single_npy_array(image, properties)
    reader.write_seg(theirs, str(tmp_path / "theirs.nii.gz"), properties)
    theirs = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "theirs.nii.gz"))

    choices = ImportOptions() if "reoriented" in kind else LPS
    (part,) = import_model([folder], tmp_path / "out", "other", choices).segmenter.parts
    network = open_network(read_graph(tmp_path / "out", part.graphs[0]), Device.CPU_FLOAT32)
    masks = NnUnetRunner([network], part).draw(head, np.zeros(3))
    assert agreement(masks, theirs, list(labels["labels"])[1:]) >= 0.999


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path):
    payload = Payload(tmp_path / "ran")
    folder = write_results(tmp_path / "in", plans(), dataset("a"), 2, extra=payload)
    with pytest.raises(Refusal, match="None of it was run"):
        import_model([folder], tmp_path / "out", "bad", LPS)
    assert not payload.path.exists()


@pytest.mark.parametrize(
    ("plan", "labels", "choices", "reason"),
    [
        ({}, {}, ImportOptions(), "swaps left and right"),
        ({}, {}, ImportOptions(orientation="LRS"), "swaps left and right"),
        ({"reader": "NibabelIOWithReorient"}, {}, LPS, "always gives RAS"),
        ({}, {}, ImportOptions(orientation="LPS", folds=["3"]), "does not exist"),
        ({"previous_stage": "3d_lowres"}, {}, LPS, "cascade"),
        ({"preprocessor_name": "Mine"}, {}, LPS, "uses Mine"),
        ({"resampling_fn_data": "resample_torch_fornnunet"}, {}, LPS, "resamples with"),
        ({"spacing": None}, {}, LPS, "not as nnU-Net v2 writes it"),
        ({}, {"channel_names": {"0": "CT", "1": "PET"}}, LPS, "takes 2 images"),
        ({}, {"channel_names": {"0": "T1"}}, LPS, "not CT"),
        ({}, {"labels": {"background": 0, "a": 1, "b": 2}}, LPS, "do not fit"),
    ],
)
def test_what_cannot_be_served_faithfully_is_refused(tmp_path, plan, labels, choices, reason):
    folder = write_results(tmp_path / "in", plans(**plan), dataset("a") | labels, 2)
    with pytest.raises(Refusal, match=reason):
        import_model([folder], tmp_path / "out", "bad", choices)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_plan_cannot_name_code_to_import(tmp_path):
    folder = write_results(tmp_path / "in", plans(), dataset("a"), 2)
    text = (folder / "plans.json").read_text()
    (folder / "plans.json").write_text(text.replace("torch.nn.LeakyReLU", "builtins.print"))
    with pytest.raises(Refusal, match=r"asks for builtins\.print"):
        import_model([folder], tmp_path / "out", "bad", LPS)


@pytest.mark.parametrize(
    ("label", "organ"),
    [
        ("parotid_gland_left", "Parotid_L"),
        ("auditory_canal_right", "auditory_canal_R"),
        ("Lt masseter", "masseter_L"),
        ("hard_palate", "hard_palate"),
        ("gtv", None),
    ],
)
def test_labels_get_standard_names_and_sides(label, organ):
    assert ImportOptions(NameMap({"gtv": "ignore"})).organ(label) == organ
