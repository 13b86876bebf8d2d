import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dicomnode.offline.archive import find_cases, find_training_cases
from dicomnode.offline.scans import find_scans
from dicomnode.qa.evaluation.scoring import ScoringSettings, score_methods
from inference.anatomy.names import NameMap
from inference.errors import Refusal
from inference.io import nifti
from tests.rig.archives import GRID, LEFT, ORGANS, same, tissue

LABELS = {"background": 0, "parotid_left": 1, "parotid_right": 2, "brainstem": 3}


def write_raw(folder, channel="_0000", **dataset):
    labels = sum(n * mask.within(GRID.whole) for n, mask in enumerate(ORGANS.values(), 1))
    for seed, (split, case) in enumerate([("Tr", "hn_000"), ("Tr", "hn_001"), ("Ts", "hn_002")]):
        nifti.write_volume(folder / f"images{split}/{case}{channel}.nii.gz", tissue(seed).hu, GRID)
        if split == "Tr":
            nifti.write_volume(folder / f"labelsTr/{case}.nii.gz", labels.astype("u1"), GRID)
    if dataset:
        (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


@pytest.mark.parametrize(
    ("channel", "dataset"),
    [
        ("_0000", {"channel_names": {"0": "zscore"}, "labels": LABELS}),
        ("_0001", {"channel_names": {"0": "PET", "1": "CT"}, "labels": LABELS}),
        ("", {"modality": {"0": "CT"}, "labels": {str(n): name for name, n in LABELS.items()}}),
    ],
    ids=["version 2", "two channels", "Decathlon"],
)
def test_each_label_map_is_a_case_with_its_ct_and_named_organs(tmp_path, channel, dataset):
    raw = write_raw(tmp_path / "Dataset001_Neck", channel, **dataset)
    if channel == "_0001":
        for path in list(raw.glob("images*/*")):
            nifti.write_volume(Path(str(path).replace("_0001.", "_0000.")), tissue(9).hu, GRID)
    archive = find_training_cases([tmp_path])
    assert archive.notes == [f"{raw}/imagesTs/hn_002{channel}.nii.gz: no label map."]
    assert [case.patient for case in archive.cases] == ["hn_000", "hn_001"]
    volume, contours = archive.cases[1].read(NameMap())
    assert np.array_equal(volume.hu, tissue(1).hu)
    assert all(same(contours.masks[organ], mask) for organ, mask in ORGANS.items())
    names = [scan.case for scan in find_scans(tmp_path)]
    assert names == [Path(f"Dataset001_Neck/hn_00{number}") for number in range(3)]
    assert [case.name for case in archive.cases] == names[:2]


def test_without_a_dataset_file_the_name_map_names_the_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(write_raw(tmp_path) / "labelsTr")
    case, _ = find_training_cases([Path()]).cases
    masks = case.read(NameMap({"label1": "Parotid_L"}))[1].masks
    assert list(masks) == ["Parotid_L", "label 2", "label 3"] and same(masks["Parotid_L"], LEFT)


def test_a_region_is_the_union_of_its_labels_and_renaming_one_changes_the_digest(tmp_path):
    write_raw(tmp_path, labels={"background": 0, "parotids": [1, 2], "ignore": 3})
    case, _ = find_cases(tmp_path).cases
    masks = case.read(NameMap())[1].masks
    assert list(masks) == ["parotids"]
    assert masks["parotids"].volume_ml(GRID) == pytest.approx(2 * LEFT.volume_ml(GRID))
    digest = case.digest
    assert find_cases(write_raw(tmp_path, labels=LABELS)).cases[0].digest != digest


def test_nnunets_predictions_are_scored_against_its_labels(tmp_path):
    raw = write_raw(tmp_path / "raw", labels=LABELS)
    predicted = shutil.copytree(raw / "labelsTr", tmp_path / "predicted")
    shutil.copy(raw / "dataset.json", predicted)
    (predicted / "plans.json").write_text("{}")
    scores, _ = score_methods(raw, {"nnU-Net": predicted}, ScoringSettings())
    assert [score.figures["dice"] for score in scores] == [1] * 6


def test_a_data_set_without_a_ct_channel_is_refused(tmp_path):
    with pytest.raises(Refusal, match="is called CT"):
        find_cases(write_raw(tmp_path, channel_names={"0": "T1", "1": "T2"}))
