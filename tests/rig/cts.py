"""CT series in the ways that scanners store them."""

import copy

import numpy as np
from pydicom import Dataset, uid

from dicomnode.demo.series import ct_slices
from dicomnode.scans import find_scans
from inference.geometry import Geometry, Volume
from inference.resample import AIR_HU, resample

# ImageOrientationPatient for each PatientPosition.
POSITIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "HFDR": (0, 1, 0, -1, 0, 0),
    "FFDL": (0, 1, 0, 1, 0, 0),
    "FFDR": (0, -1, 0, -1, 0, 0),
}


def slices_of(volume, **tags):
    slices = list(ct_slices(volume, "Secret^Name", "SECRET-ID"))
    for one in slices:
        one.update(tags)
    return slices


def noise(shape=(12, 16, 20), steps_mm=(2.5, 1.0, 1.5), seed=0):
    hu = np.random.default_rng(seed).integers(-1000, 2000, shape, np.int16)
    return Volume(hu, Geometry.regular([-10, 20, 30], np.diag(steps_mm)[:, ::-1], shape))


def on_grid(volume, grid):
    return Volume(resample(volume.hu, volume.geometry, grid, fill=AIR_HU), grid)


def stored_as(volume, position):
    """The very same voxels of an upright volume, in the order of another patient position."""
    along_row, along_column = np.reshape(POSITIONS[position], (2, 3))
    directions = np.stack([np.cross(along_row, along_column), along_column, along_row])
    low_mm, high_mm = volume.geometry.bounds_mm()
    axes = np.abs(directions).argmax(1)
    spacing_mm = volume.geometry.spacing_zyx_mm[::-1][axes]
    origin_mm = np.where(directions.sum(0) > 0, low_mm, high_mm)
    shape = np.array(volume.hu.shape[::-1])[axes]
    return on_grid(volume, Geometry.regular(origin_mm, directions * spacing_mm[:, None], shape))


def enhanced(slices):
    """One Enhanced CT file, with the frames in the order given."""

    def group(source, **macros):
        item = Dataset()
        for sequence, keywords in macros.items():
            setattr(item, sequence, [Dataset({source[k].tag: source[k] for k in keywords})])
        return item

    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    own = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    whole = copy.deepcopy(slices[0])
    whole.SOPClassUID = uid.EnhancedCTImageStorage
    whole.SharedFunctionalGroupsSequence = [group(slices[0], **shared)]
    whole.PerFrameFunctionalGroupsSequence = [group(one, **own) for one in slices]
    for keywords in (shared | own).values():
        for keyword in keywords:
            del whole[keyword]
    whole.NumberOfFrames = len(slices)
    whole.PixelData = b"".join(one.PixelData for one in slices)
    return whole


def save(slices, folder):
    folder.mkdir(parents=True, exist_ok=True)
    first = len(list(folder.iterdir()))
    for number, one in enumerate(slices, first):
        one.save_as(folder / f"IM{number:04}", enforce_file_format=True)
    return folder


def read(folder, force=False):
    """The volume and the stack of the only CT in a folder."""
    (scan,) = find_scans(folder)
    return scan.read(force=force)
