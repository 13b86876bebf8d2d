"""Train nnU-Net v2 for a fixed time on one CPU thread, and contour the validation cases with it.

    python benchmarks/nnunet_peer.py TRAIN VALIDATION WORK --minutes 60

Planning, preprocessing, network, loss, optimiser, augmentation and prediction are nnU-Net's own.
docs/evidence/comparison.md lists the settings that give it its best chance on a CPU.
"""

import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import typer

from inference.image.geometry import Array, Geometry, with_margin
from inference.image.mask import Mask
from inference.io import nifti

DATASET_ID = 1
DATASET = "Dataset001_HeadAndNeck"
CONFIGURATION = "3d_fullres"
IGNORE_MARGIN_MM = 5.0
Contours = tuple[Geometry, dict[str, Mask]]


def run(
    train: Path,
    validation: Path,
    work: Path,
    minutes: float = 60.0,
    memory_gb: float = 0.2,
    cpu_time: bool = False,
) -> None:
    """Each step is skipped if WORK already holds its result. `cpu_time` counts its minutes so."""
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(work.resolve() / name)
    os.environ.update(nnUNet_n_proc_DA="1", OMP_NUM_THREADS="1")
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning

    if not (work / "prepared").exists():
        _convert(train, work / "raw" / DATASET)
        planning.extract_fingerprint_dataset(DATASET_ID, num_processes=1, verbose=False)
        planning.plan_experiment_dataset(
            DATASET_ID, gpu_memory_target_in_gb=memory_gb, overwrite_plans_name="nnUNetPlans"
        )
        planning.preprocess_dataset(DATASET_ID, "nnUNetPlans", [CONFIGURATION], [1])
        (work / "prepared").touch()
    if not (work / "time.json").exists():
        clock = time.process_time if cpu_time else time.monotonic
        spent = _train(work / "preprocessed" / DATASET, minutes * 60, clock)
        (work / "time.json").write_text(json.dumps(spent))
    (model,) = (work / "results" / DATASET).iterdir()
    if not (work / "predictions").exists():
        _predict(model, validation, work / "predictions.partial")
        (work / "predictions.partial").rename(work / "predictions")


def _read_cases(folder: Path) -> dict[Path, Contours]:
    cases = {}
    for ct in sorted(folder.glob("*/ct.nii.gz")):
        geometry = nifti.read_volume(ct).geometry
        cases[ct] = geometry, nifti.read_masks(ct.parent, geometry)
    return cases


def _convert(train: Path, raw: Path) -> None:
    """One label map per case, with nnU-Net's ignore label where a missing organ may lie."""
    cases = _read_cases(train)
    organs = sorted({name for _, masks in cases.values() for name in masks})
    ignore = len(organs) + 1
    reaches_mm = _reaches_mm(list(cases.values()))
    (raw / "imagesTr").mkdir(parents=True, exist_ok=True)
    for ct, (geometry, masks) in cases.items():
        labels = np.zeros(geometry.shape_zyx, np.uint8)
        for missing in set(organs) - set(masks):
            anchor = min(masks, key=lambda name: np.ptp(reaches_mm[name, missing], axis=0).prod())
            bounds_mm = masks[anchor].centre_mm(geometry) + reaches_mm[anchor, missing]
            labels[geometry.box_around(with_margin(bounds_mm, IGNORE_MARGIN_MM))] = ignore
        for name, mask in masks.items():
            labels[mask.within(geometry.whole)] = organs.index(name) + 1
        shutil.copyfile(ct, raw / "imagesTr" / f"{ct.parent.name}_0000.nii.gz")
        nifti.write_volume(raw / "labelsTr" / f"{ct.parent.name}.nii.gz", labels, geometry)
    description = {
        "channel_names": {"0": "CT"},
        "labels": {name: value for value, name in enumerate(["background", *organs, "ignore"])},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))


def _reaches_mm(cases: list[Contours]) -> dict[tuple[str, str], Array]:
    """For each pair of organs, the box about the first one's centre that holds the second."""
    seen: dict[tuple[str, str], list[Array]] = {}
    for geometry, masks in cases:
        for anchor, mask in masks.items():
            centre_mm = mask.centre_mm(geometry)
            for name, other in masks.items():
                seen.setdefault((anchor, name), []).append(
                    geometry.bounds_mm(other.box) - centre_mm
                )
    return {
        pair: np.stack([np.percentile(boxes, 10, axis=0)[0], np.percentile(boxes, 90, axis=0)[1]])
        for pair, boxes in seen.items()
    }


def _trainer_class() -> Any:
    """Mirroring would teach it that left and right are the same."""
    from nnunetv2.training.nnUNetTrainer.variants.data_augmentation import nnUNetTrainerNoMirroring

    return nnUNetTrainerNoMirroring.nnUNetTrainerNoMirroring


def _train(preprocessed: Path, budget_s: float, clock: Callable[[], float]) -> dict[str, float]:
    """nnU-Net's training step in a loop that the clock schedules, with no validation pauses."""
    import torch

    plans, description = (
        json.loads((preprocessed / name).read_text())
        for name in ("nnUNetPlans.json", "dataset.json")
    )
    os.environ.update(nnUNet_n_proc_DA="0")  # Augment in this process, as our recipes do.
    trainer = _trainer_class()(
        {**plans, "continue_training": False},
        CONFIGURATION,
        "all",
        description,
        torch.device("cpu"),
    )
    trainer.on_train_start()
    trainer.network.train()
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        forward = torch.autocast("cpu", torch.bfloat16)(trainer.network.forward)
        trainer.network.forward = lambda data: [head.float() for head in forward(data)]
    started, cpu_started = clock(), time.process_time()
    losses: list[Any] = []
    while (elapsed_s := clock() - started) < budget_s:
        trainer.lr_scheduler.step(trainer.num_epochs * elapsed_s / budget_s)
        losses.append(trainer.train_step(next(trainer.dataloader_train))["loss"])
        if len(losses) % 50 == 0:
            cpu_s = time.process_time() - cpu_started
            loss = np.mean(losses[-50:])
            print(f"step {len(losses)}: {elapsed_s:.0f} s, {cpu_s:.0f} CPU s, loss {loss:.3f}")
    trainer.on_train_end()
    return {"wall_s": elapsed_s, "cpu_s": time.process_time() - cpu_started, "steps": len(losses)}


def _predict(model: Path, validation: Path, output: Path) -> None:
    import torch
    from nnunetv2.inference import predict_from_raw_data as serving

    predictor = serving.nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    # Its search for the class imports torchvision, whose PyPI build needs PyTorch's CUDA build.
    with patch.object(serving, "recursive_find_trainer_class_by_name", lambda _: _trainer_class()):
        predictor.initialize_from_trained_model_folder(str(model), use_folds=("all",))
    reader = predictor.plans_manager.image_reader_writer_class()
    organs = list(predictor.dataset_json["labels"])[1:-1]
    for ct in sorted(validation.glob("*/ct.nii.gz")):
        labels = predictor.predict_single_npy_array(*reader.read_images([str(ct)]))
        found = {name: Mask.of(labels == value) for value, name in enumerate(organs, 1)}
        masks = {name: mask for name, mask in found.items() if mask}
        nifti.write_masks(output / ct.parent.name, masks, nifti.read_volume(ct).geometry)


if __name__ == "__main__":
    typer.run(run)
