"""Small contoured cases made of blocks, as a TPS exports them and as files of masks."""

import io

import numpy as np
import pydicom

from dicomnode.dicom.export import ResultExporter
from dicomnode.dicom.rtstruct.label import StructureSetLabel
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask
from inference.io import nifti
from inference.model.author import Author
from inference.pipeline.result import Result
from tests.rig.cts import read, save, slices_of


def upright_grid(shape, spacing_zyx_mm, origin_mm=(0, 0, 0)):
    return Geometry.regular(origin_mm, np.diag(spacing_zyx_mm)[:, ::-1], shape)


GRID = upright_grid((12, 24, 32), (3.0, 2.0, 2.0), (-30, -20, 10))


def block(z, y, x, grid=GRID):
    """From (start, stop) along each axis."""
    voxels = np.zeros(grid.shape_zyx, bool)
    voxels[slice(*z), slice(*y), slice(*x)] = True
    return Mask.of(voxels)


LEFT, RIGHT = block((3, 7), (8, 14), (24, 29)), block((3, 7), (8, 14), (3, 8))
STEM = block((6, 11), (12, 17), (14, 18))
ORGANS = {"Parotid_L": LEFT, "Parotid_R": RIGHT, "Brainstem": STEM}


def same(first, second, grid=GRID):
    return np.array_equal(first.within(grid.whole), second.within(grid.whole))


def tissue(seed=0, grid=GRID):
    """Soft tissue, with the one voxel of air that shows it to be in Hounsfield units."""
    hu = np.random.default_rng(seed).integers(0, 60, grid.shape_zyx, np.int16)
    hu[0, 0, 1] = -1000
    return Volume(hu, grid)


def mask_case(folder, masks, seed=0, grid=GRID):
    nifti.write_volume(folder / "ct.nii.gz", tissue(seed, grid).hu, grid)
    nifti.write_masks(folder, masks, grid)
    return folder


def ct_series(folder, patient="P1", **tags):
    return read(save(slices_of(tissue(), PatientID=patient, **tags), folder))[1]


def result_of(grid, masks, author, findings=()):
    return Result(grid, masks, findings, 0, dict.fromkeys(masks, author))


def structure_set(path, stack, masks, edit=None, **tags):
    """As if from a TPS, unless `tags` name dicomnode as the Manufacturer."""
    exporter = ResultExporter(stack, result_of(stack.geometry, masks, Author("TPS")))
    _, file = exporter.structure_set(StructureSetLabel("Plan", "Plan"))
    dataset = pydicom.dcmread(io.BytesIO(file))
    dataset.update({"Manufacturer": "A TPS", **tags})
    if edit:
        edit(dataset)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path)
    return path
