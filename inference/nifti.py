"""NIfTI volumes, and cases laid out as `ct.nii.gz` beside `segmentations/<organ>.nii.gz`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from inference.geometry import Array, Geometry, Volume, check_size
from inference.mask import Mask
from inference.refusal import Code, Refusal
from inference.resample import resample

SUFFIXES = (".nii.gz", ".nii")
MASK_FOLDER = "segmentations"


def stem(path: Path) -> str | None:
    """The name without its NIfTI suffix; None for any other file."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), None)
    return path.name[: -len(suffix)] if suffix and not path.name.startswith(".") else None


def find_ct(case: Path) -> Path | None:
    return next((path for path in sorted(case.iterdir()) if (stem(path) or "").lower() == "ct"), None)


def read_volume(path: Path) -> Volume:
    return Volume(*_read(path))


def read_masks(case: Path, geometry: Geometry) -> dict[str, Mask]:
    """The case's contoured organs on `geometry`. An empty file counts as not contoured."""
    masks = {}
    for path in sorted((case / MASK_FOLDER).glob("*")):
        if name := stem(path):
            values, own = _read(path)
            if mask := Mask.of(resample(values > 0, own, geometry) > 0.5):
                masks[name] = mask
    return masks


def write_volume(path: Path, values: Array, geometry: Geometry) -> None:
    origin_mm = geometry.slice_origins_mm[0]
    slice_step_mm = (geometry.slice_origins_mm[-1] - origin_mm) / (len(values) - 1)
    steps_mm = np.stack([geometry.column_step_mm, geometry.row_step_mm, slice_step_mm])
    spacing_mm = np.linalg.norm(steps_mm, axis=1)
    even_mm = origin_mm + np.arange(len(values))[:, None] * geometry.normal * spacing_mm[2]
    if np.abs(even_mm - geometry.slice_origins_mm).max() > 0.1:
        raise Refusal(
            Code.INVALID_INPUT,
            "NIfTI cannot hold a tilted or unevenly spaced grid. "
            "Give an output ending in .dcm to get an RTSTRUCT.",
        )
    image = sitk.GetImageFromArray(values)
    image.SetOrigin(origin_mm.tolist())
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((steps_mm.T / spacing_mm).ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def write_masks(case: Path, masks: Mapping[str, Mask], geometry: Geometry) -> None:
    for name, mask in masks.items():
        voxels = mask.within(geometry.whole).view(np.uint8)
        write_volume(case / MASK_FOLDER / f"{name}.nii.gz", voxels, geometry)


def _read(path: Path) -> tuple[Array, Geometry]:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        if reader.GetDimension() != 3 or min(reader.GetSize()) < 2:
            raise Refusal(Code.INVALID_INPUT, f"{path} is not a 3D volume: {reader.GetSize()}.")
        steps_mm = (np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()).T
        geometry = Geometry.regular(reader.GetOrigin(), steps_mm[::-1], reader.GetSize()[::-1])
        check_size(geometry)
        return sitk.GetArrayFromImage(reader.Execute()), geometry
    except RuntimeError as error:
        detail = str(error).strip().splitlines()[-1]
        raise Refusal(Code.DAMAGED_FILE, f"{path} cannot be read as NIfTI: {detail}") from error
