"""nnU-Net's raw data sets: `imagesTr/<case>_0000.nii.gz` beside `labelsTr/<case>.nii.gz`."""

import re
from pathlib import Path

from inference.errors import Code, Refusal
from inference.io import label_names, nifti

_IMAGE_FOLDERS = ("imagesTr", "imagesTs")


def is_image_folder(folder: Path) -> bool:
    """Return whether each file in a folder is one channel of a case."""
    return folder.absolute().name in _IMAGE_FOLDERS


def is_label_folder(folder: Path) -> bool:
    """Return whether each file in a folder is the label map of a case."""
    is_raw = folder.absolute().name in label_names.NNUNET_LABEL_FOLDERS
    return is_raw or label_names.holds_predictions(folder)


def case_name(root: Path, folder: Path, case: str) -> Path:
    """Return a case's name below `root`, which is the same for its image and its labels."""
    below = folder.relative_to(root)
    if label_names.holds_predictions(folder):
        return below / case
    return below.parent / case


def volume_files(folder: Path) -> dict[str, Path]:
    """Return a folder's NIfTI and NRRD files, by their names without the suffix."""
    return {stem: path for path in sorted(folder.glob("*")) if (stem := nifti.stem(path))}


def cts_for_labels(folder: Path) -> dict[str, Path]:
    """Return the CT of each case in the image folder that goes with a label folder."""
    images = _sibling(folder, "labels", "images")
    return find_cts(images) if is_image_folder(images) else {}


def labels_for_cts(folder: Path) -> dict[str, Path]:
    """Return the label map of each case in the label folder that goes with an image folder."""
    return volume_files(_sibling(folder, "images", "labels"))


def _sibling(folder: Path, own: str, other: str) -> Path:
    folder = folder.absolute()
    return folder.parent / folder.name.replace(own, other)


def find_cts(folder: Path) -> dict[str, Path]:
    """Return the CT of each case in an image folder. Other channels are left out."""
    channel = _ct_channel(folder.absolute().parent / label_names.DATASET_FILE)
    files = volume_files(folder)
    # The Medical Segmentation Decathlon numbers no channels.
    if not any(stem.endswith("_0000") for stem in files):
        return files
    suffix = f"_{channel:04}"
    return {
        stem.removesuffix(suffix): path for stem, path in files.items() if stem.endswith(suffix)
    }


def _ct_channel(dataset: Path) -> int:
    """Return the channel that is called CT. A lone one may be named after its normalisation."""
    if not dataset.is_file():
        return 0
    channels = label_names.read_dataset_table(dataset, "channel_names", "modality")
    for number, name in channels.items():
        if number.isdecimal() and re.search(r"(?<![a-z])(ce|nc)?ct(?![a-z])", str(name), re.I):
            return int(number)
    if len(channels) > 1:
        reason = f"None of the channels in {dataset} is called CT. Rename the one that is."
        raise Refusal(Code.INVALID_INPUT, reason)
    return 0
