"""nnU-Net's files, for a tiny network."""

import json
from pathlib import Path

import numpy as np
import torch

from finetune.nnunet.network import build_untrained

RESAMPLER = "resample_data_or_seg_to_shape"


def plans(reader="SimpleITKIO", transpose=(0, 1, 2), **changes) -> dict:
    sizes = len(changes.get("patch_size", "zyx"))
    configuration = {
        "data_identifier": "tiny",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": [32, 32, 32],
        "spacing": [8.0, 8.0, 8.0],
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
            "arch_kwargs": {
                "n_stages": 3,
                "features_per_stage": [4, 8, 16],
                "conv_op": f"torch.nn.modules.conv.Conv{sizes}d",
                "kernel_sizes": [[3] * sizes] * 3,
                "strides": [[1] * sizes, [2] * sizes, [2] * sizes],
                "n_conv_per_stage": [1, 1, 1],
                "n_conv_per_stage_decoder": [1, 1],
                "conv_bias": True,
                "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{sizes}d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "dropout_op": None,
                "dropout_op_kwargs": None,
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
        },
    }
    for what, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        arguments = {
            "is_seg": what == "seg",
            "order": order,
            "order_z": 0,
            "force_separate_z": None,
        }
        configuration[f"resampling_fn_{what}"] = RESAMPLER
        configuration[f"resampling_fn_{what}_kwargs"] = arguments
    statistics = {"mean": 100, "std": 300, "percentile_00_5": -900, "percentile_99_5": 900}
    return {
        "dataset_name": "Dataset001_Tiny",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "label_manager": "LabelManager",
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "foreground_intensity_properties_per_channel": {"0": statistics},
        "configurations": {
            "base": configuration,
            "3d_fullres": {"inherits_from": "base", **changes},
        },
    }


def residual(plans: dict) -> dict:
    """The same plans with a `ResidualEncoderUNet`, as nnU-Net's ResEnc planners write it."""
    architecture = plans["configurations"]["base"]["architecture"]
    name = architecture["network_class_name"].replace("PlainConv", "ResidualEncoder")
    architecture["network_class_name"] = name
    del architecture["arch_kwargs"]["n_conv_per_stage"]
    architecture["arch_kwargs"]["n_blocks_per_stage"] = [1, 2, 2]
    return plans


def dataset(labels, /, **changes) -> dict:
    numbers = {name: number for number, name in enumerate(["background", *labels])}
    usual = {"channel_names": {"0": "CT"}, "numTraining": 1, "file_ending": ".nii.gz"}
    return usual | {"labels": numbers} | changes


def write_results(folder: Path, plans: dict, dataset: dict, classes: int, **extras) -> Path:
    """A results folder whose network has random weights."""
    (folder / "fold_0").mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    base, own = plans["configurations"].values()
    torch.manual_seed(0)
    weights = build_untrained(base | own, classes).state_dict()
    for name, tensor in weights.items():
        if "seg_layers" in name:  # Otherwise one class wins everywhere.
            tensor -= tensor.mean(1, keepdim=True) if tensor.ndim > 1 else tensor
    checkpoint = {
        "network_weights": weights,
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": None,
        "logging": {"mean_fg_dice": [np.float32(0.5), np.float64(0.6)]},
    }
    torch.save(checkpoint | extras, folder / "fold_0" / "checkpoint_final.pth")
    return folder
