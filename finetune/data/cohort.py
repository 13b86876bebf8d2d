"""Training cases, prepared once on disk so that memory does not grow with their number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from inference.anatomy.organs import OPEN_ENDED
from inference.image.geometry import Array, Geometry, Volume, box_between
from inference.image.mask import Mask
from inference.image.resample import AIR_HU, resample, resample_upright
from inference.pipeline import body

FINEST_SPACING_MM = 1.0
_SEEDS_PER_ORGAN = 32


@dataclass(frozen=True, eq=False)
class StoredLabel:
    """One contoured organ. `seeds_mm` are points inside it, to centre patches on.

    A `pseudo` label was drawn by a network. Within `unknown_z_mm` the organ may go on undrawn.
    """

    path: Path
    offset_zyx: Array
    bounds_mm: Array
    centre_mm: Array
    seeds_mm: Array
    seeds_hu: Array
    volume_ml: float
    cut_off: bool
    pseudo: bool
    unknown_z_mm: tuple[tuple[float, float], ...] = ()

    def read(self) -> Mask:
        """Return it as a mask on the grid of its case's stored CT."""
        levels = np.load(self.path)
        return Mask(levels, box_between(self.offset_zyx, self.offset_zyx + levels.shape))


@dataclass(frozen=True, eq=False)
class StoredScan:
    """A stored CT on an upright grid."""

    path: Path
    origin_mm: Array
    spacing_mm: Array
    bounds_mm: Array

    def read(self) -> Volume:
        """Return the CT, mapped from its file."""
        hu = np.load(self.path, mmap_mode="r")
        return Volume(
            hu, Geometry.regular(self.origin_mm, np.diag(self.spacing_mm)[::-1], hu.shape)
        )

    def blurred(self, blur_mm: Array) -> "StoredScan":
        """Return a copy as smooth as a network at that spacing is served it.

        The copy is also smaller, and so quicker to read.
        """
        if (blur_mm < 1.3 * self.spacing_mm).all():
            return self
        path = self.path.with_stem("ct-" + "-".join(f"{mm:g}" for mm in blur_mm))
        return _store(self.read(), np.maximum(self.spacing_mm, 0.6 * blur_mm), blur_mm, path)


@dataclass(frozen=True, eq=False)
class PreparedCase:
    """A stored CT with its labels.

    An organ that `labels` lacks is unknown, unless `absent` says that the scan has none.
    """

    name: str
    patient: str
    scan: StoredScan
    labels: dict[str, StoredLabel]
    absent: frozenset[str] = frozenset()


def prepare_case(
    name: str, patient: str, volume: Volume, masks: dict[str, Mask], folder: Path
) -> PreparedCase:
    """Store the case upright and without the couch, at its own spacing unless that is too fine."""
    source = volume.geometry
    alone = Volume(np.where(_near_patient(volume, masks), volume.hu, np.int16(AIR_HU)), source)
    case = PreparedCase(name, patient, store_scan(alone, folder), {})
    return with_labels(case, masks, source, pseudo=False)


def store_scan(volume: Volume, folder: Path) -> StoredScan:
    """Store a CT in `folder`, upright and no finer than `FINEST_SPACING_MM`."""
    spacing_mm = np.maximum(volume.geometry.spacing_xyz_mm, FINEST_SPACING_MM)
    folder.mkdir(parents=True, exist_ok=True)
    return _store(volume, spacing_mm, spacing_mm * 0.99, folder / "ct.npy")


def with_labels(
    case: PreparedCase, masks: dict[str, Mask], source: Geometry, *, pseudo: bool
) -> PreparedCase:
    """Store `masks`, which lie on the grid `source`, and return the case with them added."""
    stored = case.scan.read()
    grid, blur_mm = stored.geometry, case.scan.spacing_mm * 0.99
    labels = dict(case.labels)
    for name, mask in masks.items():
        box = grid.box_around(source.bounds_mm(mask.box))
        levels = resample(mask.levels, source.cropped(mask.box), grid, box, blur_mm=blur_mm)
        path = case.scan.path.with_stem(str(len(labels)))
        np.save(path, np.rint(levels).astype(np.uint8))
        points_mm = mask.points_mm(source)
        seeds_mm = np.random.default_rng(0).choice(points_mm, _SEEDS_PER_ORGAN)
        seeds = np.rint(grid.to_index(seeds_mm)).astype(int).clip(0, np.array(grid.shape_zyx) - 1)
        labels[name] = StoredLabel(
            path=path,
            offset_zyx=np.array([side.start for side in box]),
            bounds_mm=np.stack([points_mm.min(0), points_mm.max(0)]),
            centre_mm=points_mm.mean(0),
            seeds_mm=seeds_mm,
            seeds_hu=np.array(stored.hu[*seeds.T]),
            volume_ml=mask.volume_ml(source),
            cut_off=bool(mask.faces_reached.any()),
            pseudo=pseudo,
        )
    return replace(case, labels=labels)


def _near_patient(volume: Volume, masks: dict[str, Mask]) -> Array:
    """Return the body with a margin, which keeps the skin's soft edge, and all contours."""
    coarse = resample_upright(
        volume, volume.geometry.bounds_mm(), [body.SPACING_MM] * 3, body.SPACING_MM
    )
    near = ndimage.maximum_filter(body.find_body(coarse), 3)
    kept = resample(near, coarse.geometry, volume.geometry) > 0
    for mask in masks.values():
        kept[mask.box] |= mask.voxels
    return kept


def _store(volume: Volume, spacing_mm: Array, blur_mm: Array, path: Path) -> StoredScan:
    grid = Geometry.upright(volume.geometry.bounds_mm(), spacing_mm[::-1])
    if not path.exists():  # Networks of one spacing share their copy.
        hu = resample(volume.hu, volume.geometry, grid, fill=AIR_HU, blur_mm=blur_mm)
        np.save(path, np.rint(hu.clip(AIR_HU, 3000)).astype(np.int16))
    return StoredScan(path, grid.slice_origins_mm[0], spacing_mm, grid.bounds_mm())


def resolution_mm(cases: Sequence[PreparedCase]) -> tuple[float, float, float]:
    """Return the cohort's median voxel size along x, y and z."""
    x, y, z = np.median([case.scan.spacing_mm for case in cases], axis=0).round(2).tolist()
    return x, y, z


def organ_names(cases: Iterable[PreparedCase]) -> list[str]:
    """Return the organs that any case has, sorted."""
    return sorted({name for case in cases for name in case.labels})


def contoured_by_people(cases: Iterable[PreparedCase]) -> set[str]:
    """Return the organs that some case has other than as a pseudo-contour."""
    return {name for case in cases for name, label in case.labels.items() if not label.pseudo}


def usual_lengths_mm(cases: Sequence[PreparedCase]) -> dict[str, float]:
    """Return how far down each open-ended organ is usually drawn.

    That is the length that it has in at least half of the scans that reach so far.
    """
    lengths = {}
    depths_mm = np.arange(0.0, 600.0, 2.5)[:, None]
    for name in OPEN_ENDED.intersection(organ_names(cases)):
        drawn = [(case.labels[name].bounds_mm, case) for case in cases if name in case.labels]
        drawn_mm = np.array([high[2] - low[2] for (low, high), _ in drawn])
        scanned_mm = np.array([high[2] - case.scan.bounds_mm[0, 2] for (_, high), case in drawn])
        usual = (drawn_mm >= depths_mm).sum(1) * 2 > (scanned_mm >= depths_mm).sum(1)
        lengths[name] = float(depths_mm[usual.argmin(), 0])
    return lengths
