"""Training cases, prepared once on disk so that memory does not grow with their number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inference.geometry import Array, Geometry, Volume
from inference.mask import Mask
from inference.organs import OPEN_ENDED
from inference.resample import AIR_HU, resample

FINEST_SPACING_MM = 1.5
_SEEDS_PER_ORGAN = 32


@dataclass(frozen=True, eq=False)
class Label:
    """One contoured organ. `seeds_mm` are points inside it, to centre patches on."""

    path: Path
    offset_zyx: Array
    bounds_mm: Array
    centre_mm: Array
    seeds_mm: Array
    volume_ml: float
    cut_off: bool


@dataclass(frozen=True, eq=False)
class Case:
    """A CT on an upright grid. An organ that `labels` lacks is unknown, not absent."""

    path: Path
    origin_mm: Array
    spacing_mm: Array
    bounds_mm: Array
    labels: dict[str, Label]


def prepare(volume: Volume, masks: dict[str, Mask], folder: Path) -> Case:
    """Store the case upright, at its own spacing unless that is finer than any network uses."""
    source = volume.geometry
    own_mm = source.spacing_zyx_mm[np.abs(source.directions).argmax(0)]
    spacing_mm = np.maximum(own_mm, FINEST_SPACING_MM)
    grid = Geometry.upright(source.bounds_mm(), spacing_mm[::-1])
    folder.mkdir(parents=True, exist_ok=True)
    hu = resample(volume.hu, source, grid, fill=AIR_HU, blur_mm=spacing_mm * 0.99)
    np.save(folder / "ct.npy", np.rint(hu.clip(AIR_HU, 3000)).astype(np.int16))
    labels = {}
    for number, (name, mask) in enumerate(masks.items()):
        box = grid.box_around(source.bounds_mm(mask.box))
        share = resample(mask.within(source.whole), source, grid, box, blur_mm=spacing_mm * 0.99)
        path = folder / f"{number}.npy"
        np.save(path, np.rint(share * 255).astype(np.uint8))
        points_mm = mask.points_mm(source)
        labels[name] = Label(
            path=path,
            offset_zyx=np.array([side.start for side in box]),
            bounds_mm=np.stack([points_mm.min(0), points_mm.max(0)]),
            centre_mm=points_mm.mean(0),
            seeds_mm=np.random.default_rng(0).choice(points_mm, _SEEDS_PER_ORGAN),
            volume_ml=mask.volume_ml(source),
            cut_off=bool(mask.faces_reached.any()),
        )
    return Case(folder / "ct.npy", grid.slice_origins_mm[0], spacing_mm, grid.bounds_mm(), labels)


def organ_names(cases: Iterable[Case]) -> list[str]:
    return sorted({name for case in cases for name in case.labels})


def usual_lengths_mm(cases: Sequence[Case]) -> dict[str, float]:
    """How far down each open-ended organ is drawn in at least half the scans that reach so far."""
    lengths = {}
    depths_mm = np.arange(0.0, 600.0, 2.5)[:, None]
    for name in OPEN_ENDED.intersection(organ_names(cases)):
        drawn = [(case.labels[name].bounds_mm, case) for case in cases if name in case.labels]
        drawn_mm = np.array([high[2] - low[2] for (low, high), _ in drawn])
        scanned_mm = np.array([high[2] - case.bounds_mm[0, 2] for (_, high), case in drawn])
        usual = (drawn_mm >= depths_mm).sum(1) * 2 > (scanned_mm >= depths_mm).sum(1)
        lengths[name] = float(depths_mm[usual.argmin(), 0])
    return lengths
