"""One CT at other sizes."""

from pathlib import Path

import numpy as np

from inference.image.geometry import Geometry, Volume
from tests.rig.cts import on_grid, read, save, slices_of

# How many times as many slices, rows and columns.
SMALL, USUAL, TEN_TIMES, SHARP = (1, 0.5, 0.5), (1, 1, 1), (10, 1, 1), (1, 2, 2)


def resized(volume: Volume, times: tuple[float, ...]) -> Volume:
    """The same anatomy in other voxels."""
    if times == USUAL:
        return volume
    old = volume.geometry
    steps_mm = old.directions * (old.spacing_zyx_mm / times)[:, None]
    shape = np.multiply(old.shape_zyx, times).astype(int)
    grid = Geometry.regular(old.slice_origins_mm[0], steps_mm, shape)
    return Volume(on_grid(volume, grid).hu.astype(np.int16), grid)


def resized_copy(ct: Path, times: tuple[float, ...], work: Path) -> Path:
    """A folder of slices that is named for its size."""
    volume = resized(read(ct)[0], times)
    return save(slices_of(volume), work / size_of(volume))


def size_of(volume: Volume) -> str:
    return "×".join(map(str, volume.hu.shape[::-1]))
