"""Trains a tiny model with nnunetv2 itself, and predicts with its command: `peer.py FOLDER`.

FOLDER holds `plans.json`, `dataset.json`, `labels.nii.gz`, `train.nii.gz` and `in/`.
"""

import json
import os
import sys
from pathlib import Path

DATASET = "Dataset001_Tiny"


def main(folder: Path) -> None:
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(folder / name)
    os.environ.update(nnUNet_n_proc_DA="0", nnUNet_compile="f", nnUNet_def_n_proc="1")
    import numpy as np
    import torch
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans, dataset = (json.loads((folder / f"{n}.json").read_text()) for n in ("plans", "dataset"))
    prepared = folder / "preprocessed" / DATASET
    (prepared / "tiny").mkdir(parents=True)
    (prepared / "dataset_fingerprint.json").write_text("{}")
    (prepared / "splits_final.json").write_text(json.dumps([{"train": ["a"], "val": ["a"]}] * 2))
    manager = PlansManager(plans)
    DefaultPreprocessor(verbose=False).run_case_save(
        str(prepared / "tiny" / "a"),
        [str(folder / "train.nii.gz")],
        str(folder / "labels.nii.gz"),
        manager,
        manager.get_configuration("3d_fullres"),
        dataset,
    )
    for fold in (0, 1):
        torch.manual_seed(fold)
        np.random.seed(fold)
        own = {**plans, "continue_training": False}
        trainer = nnUNetTrainer(own, "3d_fullres", fold, dataset, torch.device("cpu"))
        trainer.num_epochs, trainer.initial_lr = 1, 0.03
        trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 60, 1
        trainer.run_training()
    sys.argv[1:] = ["-i", str(folder / "in"), "-o", str(folder / "out"), "-d", DATASET]
    sys.argv += ["-c", "3d_fullres", "-f", "0", "1", "-device", "cpu", "-npp", "0", "-nps", "0"]
    # The command would take every core, and ask for a thread pool that is running already.
    torch.set_num_threads = torch.set_num_interop_threads = lambda _: None
    predict_entry_point()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
