"""What every model needs to know of a scan, found once."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from inference.checks.calibration import Calibration, measure_calibration, without_offset
from inference.image.geometry import Array, Volume
from inference.image.mask import Mask
from inference.image.resample import resample_upright
from inference.onnx.sessions import release_memory
from inference.onnx.views import forget_copies
from inference.pipeline import body
from inference.stopwatch import Stopwatch


@dataclass(frozen=True, eq=False)
class PreparedScan:
    """A scan with its body found and its calibration measured.

    `patient` marks the voxels of `coarse`. `outline` is drawn while the networks run.

    Both volumes are in true Hounsfield units: the calibration's offset has been taken off.
    """

    volume: Volume
    coarse: Volume
    patient: Array
    outline: Future[Mask | None]
    calibration: Calibration
    stopwatch: Stopwatch


@contextmanager
def prepare_scan(volume: Volume) -> Iterator[PreparedScan]:
    """Prepare a scan for any number of models, and start to draw its outline.

    Afterwards, the memory that the networks shared is given back.
    """
    stopwatch = Stopwatch()
    with stopwatch.timing("finding the patient"):
        bounds_mm = volume.geometry.bounds_mm()
        coarse = resample_upright(volume, bounds_mm, [body.SPACING_MM] * 3, body.SPACING_MM)
        patient = body.find_body(coarse)
        calibration = measure_calibration(volume, patient, coarse.geometry)
        if calibration.offset_hu:
            volume = without_offset(volume, calibration.offset_hu)
            coarse = without_offset(coarse, calibration.offset_hu)
            patient = body.find_body(coarse)
    with ThreadPoolExecutor(1) as pool:
        outline = pool.submit(body.outline, volume, patient, coarse.geometry)
        try:
            yield PreparedScan(volume, coarse, patient, outline, calibration, stopwatch)
        finally:
            forget_copies()
            release_memory()
