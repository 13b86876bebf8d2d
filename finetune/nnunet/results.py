"""An nnU-Net results folder, read into a part of a model folder."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from finetune.nnunet.catalogue import CHECKPOINT
from finetune.nnunet.network import Json, architecture_of, build_trained, read_checkpoint
from finetune.train.export import export
from inference.anatomy.names import NameMap, plain_name
from inference.errors import Code, Refusal
from inference.model.manifest import NnUnetPart, Resampling
from inference.pipeline.nnunet import DIRECTIONS

_RESAMPLER = "resample_data_or_seg_to_shape"


@dataclass(frozen=True)
class ImportOptions:
    """The options of `import-nnunet`.

    `only`, if given, names the organ of each label that is to be kept.
    """

    names: NameMap = field(default_factory=NameMap)
    orientation: str | None = None
    folds: Sequence[str] = ()
    mirroring: bool = True
    only: Mapping[str, str] | None = None

    def organ(self, label: str) -> str | None:
        """Return the organ of one of nnU-Net's labels, or None if it is left out.

        An unknown label keeps its name, but its side is spelled so that it gets checked.
        """
        if self.only is not None:
            return self.only.get(label)
        known = self.names.organ(label)
        if known or self.names.ignores(label):
            return known
        side = r"(?P<side>l|r)(?:t|eft|ight)?"
        for pattern in (rf"(?P<rest>.+)[ _-]{side}", rf"{side}[ _-](?P<rest>.+)"):
            if parts := re.fullmatch(pattern, label, re.I):
                return f"{plain_name(parts['rest'])[:62]}_{parts['side'].upper()}"
        return plain_name(label)


def find_configurations(root: Path) -> list[Path]:
    """Return the folders of the trained configurations in or below `root`."""
    folders = sorted({path.parent.parent for path in root.glob(f"**/fold_*/{CHECKPOINT}")})
    if not folders:
        raise Refusal(
            Code.INVALID_INPUT,
            f"No fold_*/{CHECKPOINT} in or below {root}. Give the folder that holds plans.json, "
            "once its training has finished.",
        )
    return folders


def training_cases(folder: Path) -> int:
    """Return the number of cases that a configuration was trained on."""
    return int(_read_json(folder / "dataset.json").get("numTraining") or 1)


def convert(folder: Path, options: ImportOptions, output: Path, prefix: str) -> NnUnetPart:
    """Write an ONNX graph per fold into `output`, and return their part of the manifest."""
    try:
        return _convert(folder, options, output, prefix)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise Refusal(
            Code.INVALID_MODEL,
            f"{folder} is not as nnU-Net v2 writes it ({type(error).__name__}: {error}).",
        ) from error


def _convert(folder: Path, options: ImportOptions, output: Path, prefix: str) -> NnUnetPart:
    plans, dataset = _read_json(folder / "plans.json"), _read_json(folder / "dataset.json")
    paths = _checkpoints(folder, options.folds)
    checkpoint = read_checkpoint(paths[0])
    configuration = _resolved(plans, checkpoint["init_args"]["configuration"])
    _check_supported(configuration, dataset)
    orientation = _orientation(plans["image_reader_writer"], options.orientation)
    organs, classes, regions_class_order = _labels(dataset, options.organ)
    # A 2D configuration is a 3D one whose patch is one slice, at the scan's own slice spacing.
    flat = 3 - len(configuration["patch_size"])
    patch = [1] * flat + configuration["patch_size"]
    mirror_axes = options.mirroring and checkpoint.get("inference_allowed_mirroring_axes")
    statistics = plans["foreground_intensity_properties_per_channel"]["0"]
    as_ct = configuration["normalization_schemes"][0] == "CTNormalization"
    graphs = []
    for path in paths:
        network = build_trained(configuration, classes, read_checkpoint(path)["network_weights"])
        graphs.append(export(network, patch, output / f"{prefix}-{path.parent.name}.onnx"))
    return NnUnetPart(
        source="/".join(folder.resolve().parts[-2:]),
        graphs=tuple(graphs),
        architecture=architecture_of(configuration),
        classes=classes,
        organs=organs,
        regions_class_order=regions_class_order,
        orientation=orientation,
        transpose=plans["transpose_forward"],
        spacing_mm=[None] * flat + configuration["spacing"],
        patch=patch,
        mirror_axes=tuple(axis + flat for axis in mirror_axes or ()),
        range_hu=(statistics["percentile_00_5"], statistics["percentile_99_5"]) if as_ct else None,
        mean_and_deviation_hu=(statistics["mean"], statistics["std"]) if as_ct else None,
        scan_resampling=_resampling(configuration["resampling_fn_data_kwargs"]),
        score_resampling=_resampling(configuration["resampling_fn_probabilities_kwargs"]),
    )


def _read_json(path: Path) -> Json:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(Code.INVALID_MODEL, f"{path} is missing or is not JSON.") from error


def _checkpoints(folder: Path, folds: Sequence[str]) -> list[Path]:
    """Return the checkpoints of `folds`, or else of every finished fold, or else `fold_all`."""
    paths = [folder / f"fold_{fold}" / CHECKPOINT for fold in dict.fromkeys(folds)]
    paths = paths or sorted(folder.glob(f"fold_[0-9]*/{CHECKPOINT}"))
    paths = paths or [folder / "fold_all" / CHECKPOINT]
    for path in paths:
        if not path.is_file():
            raise Refusal(Code.INVALID_INPUT, f"{path} does not exist. Check --fold.")
    return paths


def _resolved(plans: Json, name: str) -> Json:
    own = plans["configurations"][name]
    return _resolved(plans, own["inherits_from"]) | own if "inherits_from" in own else own


def _check_supported(configuration: Json, dataset: Json) -> None:
    channels = list((dataset.get("channel_names") or dataset["modality"]).values())
    scheme = configuration["normalization_schemes"][0]
    resamplers = {configuration[f"resampling_fn_{what}"] for what in ("data", "probabilities")}
    faults = {
        "is the second stage of a cascade": configuration.get("previous_stage"),
        f"takes {len(channels)} images, not one CT": len(channels) != 1,
        f"was trained on {channels[0]}, not CT": re.match("MR|T[12]|PE?T|FLAIR", channels[0], re.I),
        f"uses {configuration['preprocessor_name']}": (
            configuration["preprocessor_name"] != "DefaultPreprocessor"
        ),
        f"uses {scheme}": scheme not in ("CTNormalization", "ZScoreNormalization"),
        "normalises within a mask": (
            scheme == "ZScoreNormalization" and configuration["use_mask_for_norm"][0]
        ),
        f"resamples with {', '.join(resamplers)}": resamplers != {_RESAMPLER},
    }
    for fault, holds in faults.items():
        if holds:
            raise Refusal(Code.INVALID_MODEL, f"The model {fault}, so it cannot be imported.")


def _orientation(reader: str, stated: str | None) -> str:
    if reader.endswith("WithReorient"):
        if stated and stated.upper() != "RAS":
            raise Refusal(Code.INVALID_INPUT, f"{reader} always gives RAS. Omit --orientation.")
        return "RAS"
    axes = [DIRECTIONS.get(letter, np.zeros(3)) for letter in (stated or "").upper()]
    if not stated or len(axes) != 3 or not np.linalg.det(axes):
        raise Refusal(
            Code.INVALID_INPUT,
            f"{reader} does not record how the training files lay, and a wrong guess swaps left "
            "and right. Give --orientation: three letters for where their x, y and z indices grow "
            "towards, such as LPS (SimpleITK, from DICOM), LAS (dcm2niix) or RAS.",
        )
    return stated.upper()


def _labels(
    dataset: Json, organ_of: Callable[[str], str | None]
) -> tuple[dict[str, tuple[int, ...]], int, tuple[int, ...] | None]:
    """Return each organ's labels, the number of outputs, and the order of painting regions."""
    labels = {
        name: tuple(int(value) for value in np.atleast_1d(values))
        for name, values in dataset["labels"].items()
        if name not in ("background", "ignore")
    }
    organs: dict[str, tuple[int, ...]] = {}
    for name, values in labels.items():
        if organ := organ_of(name):
            organs[organ] = organs.get(organ, ()) + values
    if not organs:
        raise Refusal(Code.INVALID_INPUT, f"None of {', '.join(labels)} is left to import.")
    if any(len(values) > 1 for values in labels.values()):
        return organs, len(labels), tuple(dataset["regions_class_order"])
    return organs, len(set(labels.values())) + 1, None


def _resampling(arguments: Json) -> Resampling:
    return Resampling(
        order=arguments["order"],
        order_z=arguments["order_z"],
        separate_z=arguments["force_separate_z"],
    )
