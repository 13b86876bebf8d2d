"""Adapting from a folder, without a node."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dicomnode.config.template import EVERY_ORGAN, Template
from dicomnode.dicom.ct.header import read_header
from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.offline.archive import find_training_cases
from dicomnode.offline.scans import ScanSource
from dicomnode.rules import carry_forward
from dicomnode.rules.template_returns import clinicians_rois
from finetune.adapt.adapter import Adapter, work_folder
from inference.anatomy.names import NameMap
from inference.errors import Code, Refusal
from inference.hashing import Verbatim, encode_v1
from inference.image.geometry import Array, Volume
from inference.image.mask import Mask
from inference.io import nifti
from inference.model.device import Device
from inference.model.patient_record import GENERAL_FOLDER, is_patient_model
from inference.patient.build import SignedContours
from inference.pipeline.model import Model


def read_signed(
    folder: Path, names: NameMap, with_targets: bool, template: Template = EVERY_ORGAN
) -> tuple[Volume, SignedContours]:
    """Read the one case in `folder`: its CT, and the contours that can be carried forward."""
    cases = find_training_cases([folder]).cases
    if len(cases) > 1:
        raise Refusal(Code.INVALID_INPUT, f"{folder} holds {len(cases)} cases. Give one.")
    if not cases[0].is_dicom:
        volume, contours = cases[0].read(names)
        empty = [path for path in cases[0].files if not any(nifti.read_rois(path, volume.geometry))]
        stems = map(nifti.organ_name, empty)
        masks = dict.fromkeys(names.organ(stem) or stem for stem in stems) | contours.masks
        return volume, carry_forward.select_masks(masks, names, with_targets)
    volume, _ = ScanSource(cases[0].name, [read_header(Path(path)) for path in cases[0].ct]).read()
    rois = read_structure_set(cases[0].files[0]).rois
    here = [roi for roi in rois if roi.frame_of_reference_uid in ("", *cases[0].frame_uids)]
    here = clinicians_rois(here, names, [template], sent=())
    return volume, carry_forward.select_rois(here, volume.geometry, names, with_targets)


def adapt_case(
    volume: Volume,
    signed: SignedContours,
    model: Path,
    output: Path,
    device: Device,
    **settings: Any,
) -> tuple[float, float]:
    """Write a patient's model, and return the gate's Dice for the general model and for it.

    `model` is a general one, or the patient's own from an earlier sign-off.
    """
    if output.is_dir() and not any(output.iterdir()):
        output.rmdir()
    if output.exists():
        raise Refusal(Code.INVALID_INPUT, f"{output} is in use. Choose another --output.")
    earlier = model if is_patient_model(model) else None
    general = model / GENERAL_FOLDER if earlier else model
    adapter = Adapter(general, Model(general, device), **settings)
    digest = adaptation_digest_v1(volume.hu, signed.masks.values(), model.resolve(), adapter.steps)
    # A checkpoint of another run may be another patient's.
    mark = work_folder(output) / digest
    if not mark.exists():
        shutil.rmtree(mark.parent, ignore_errors=True)
        mark.parent.mkdir(mode=0o700, parents=True)
        mark.touch()
    return adapter.adapt(volume, signed, output, earlier)


def adaptation_digest_v1(hu: Array, masks: Iterable[Mask], model: Path, steps: int) -> str:
    """Return the hash that tells whether a work folder's checkpoints are this run's."""
    digest = hashlib.sha256(hu.tobytes())
    parts = [Verbatim(f"PosixPath({encode_v1(str(model))})"), steps]
    for part in *parts, *(mask.levels.tobytes() for mask in masks):
        digest.update(encode_v1(part).encode())
    return digest.hexdigest()
