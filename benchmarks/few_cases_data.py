"""The cases of `few_cases.py`, made of OpenKBP's. Each folder links to the CTs.

| Folder | Patients | Labels |
|---|---|---|
| `base` | The complete training scans, but for `tuning` | The starter's large organs, no parotid |
| `parotids/N` | N training patients, complete scans first | Their clinics' parotids |
| `spine/5` | The five of `parotids/5` | The cervical spine, by rule |
| `*/tuning` | Twelve training patients, on whom settings are chosen | As above |
| `*/validation` | The validation patients, on whom figures are reported | As above |
"""

import csv
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import ndimage

from inference.image.geometry import Volume
from inference.image.mask import Mask
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL
from inference.pipeline.model import Model

CURVE = 1, 5, 20, 100
PAROTIDS = "Parotid_L", "Parotid_R"
SPINE = "Spine_C"
BASE_ORGANS = (
    *("Bone_Mandible", "Brain", "Brainstem", "Cavity_Oral", "Larynx", "Pharynx", "SpinalCord"),
    *("Glnd_Submand_L", "Glnd_Submand_R", "Joint_TM_L", "Joint_TM_R"),
)
_TUNING_PATIENTS = 12
_BONE_HU = 200
_FROM_CANAL_MM = 35.0


def make_cases(openkbp: Path, work: Path) -> None:
    """Write every folder of cases into `work`."""
    with (openkbp / "cases.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: (row["coverage"], row["case"]))
    folders = {openkbp.resolve() / row["set"] / row["case"]: row for row in rows}
    validation = [folder for folder, row in folders.items() if row["set"] == "validation"]
    training = [folder for folder, row in folders.items() if row["set"] == "train"]
    complete = [folder for folder in training if folders[folder]["coverage"] == "complete"]
    tuning = _with_parotids(complete)[-_TUNING_PATIENTS:]
    pool = [folder for folder in _with_parotids(training) if folder not in tuning]

    sets = {"tuning": tuning, "validation": validation} | {str(n): pool[:n] for n in CURVE}
    for name, sources in sets.items():
        for source in sources:
            contours = [_contour(source, organ) for organ in PAROTIDS]
            if any(path.exists() for path in contours):
                case = _link_ct(source, work / "parotids" / name)
                for path in filter(Path.exists, contours):
                    (case / "segmentations" / path.name).symlink_to(path)

    starter = Model(STARTER_MODEL, Device.CPU)
    for source in complete + validation:
        volume = nifti.read_volume(source / "ct.nii.gz")
        drawn = starter.segment(volume).masks
        if source in complete and source not in tuning:
            organs = {name: drawn[name] for name in BASE_ORGANS if name in drawn}
            nifti.write_masks(_link_ct(source, work / "base"), organs, volume.geometry)
        for name in "5", "tuning", "validation":
            if source in sets[name] and (spine := _cervical_spine(volume, drawn)):
                case = _link_ct(source, work / "spine" / name)
                nifti.write_masks(case, {SPINE: spine}, volume.geometry)


def _cervical_spine(volume: Volume, drawn: dict[str, Mask]) -> Mask | None:
    """Return the bone near the spinal canal, from its top down to the larynx's lower end."""
    if not {"SpinalCanal", "Larynx"} <= drawn.keys():
        return None
    grid = volume.geometry
    outside_canal = ~drawn["SpinalCanal"].within(grid.whole)
    from_canal_mm = ndimage.distance_transform_edt(outside_canal, grid.spacing_xyz_mm[::-1])
    z_mm = grid.slice_origins_mm[:, 2, np.newaxis, np.newaxis]
    top_mm = drawn["SpinalCanal"].points_mm(grid)[:, 2].max()
    bottom_mm = drawn["Larynx"].points_mm(grid)[:, 2].min()
    in_neck = (z_mm >= bottom_mm) & (z_mm <= top_mm)
    return Mask.of((volume.hu >= _BONE_HU) & (from_canal_mm <= _FROM_CANAL_MM) & in_neck)


def _with_parotids(sources: Iterable[Path]) -> list[Path]:
    return [own for own in sources if all(_contour(own, name).exists() for name in PAROTIDS)]


def _contour(source: Path, organ: str) -> Path:
    return source / "segmentations" / f"{organ}.nii.gz"


def _link_ct(source: Path, folder: Path) -> Path:
    case = folder / source.name
    (case / "segmentations").mkdir(parents=True)
    (case / "ct.nii.gz").symlink_to(source / "ct.nii.gz")
    return case
