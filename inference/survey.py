"""What every model needs to know of a scan, found once."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from inference import body
from inference.geometry import Array, Volume
from inference.mask import Mask
from inference.stage import upright


@dataclass(frozen=True, eq=False)
class Survey:
    """`patient` marks the voxels of `coarse`. `outline` is drawn while the networks run."""

    volume: Volume
    coarse: Volume
    patient: Array
    outline: Future[Mask | None]


@contextmanager
def surveyed(volume: Volume) -> Iterator[Survey]:
    coarse = upright(volume, volume.geometry.bounds_mm(), [body.SPACING_MM] * 3, body.SPACING_MM)
    patient = body.find_body(coarse)
    with ThreadPoolExecutor(1) as pool:
        outline = pool.submit(body.outline, volume, patient, coarse.geometry)
        yield Survey(volume, coarse, patient, outline)
