"""A CT in, its organs out: find the head and neck, segment it, return to the CT's grid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage, special

from inference import anatomy, body
from inference.device import Device
from inference.findings import Finding, Problem
from inference.geometry import Array, Geometry, Volume, grown, nested, with_rim
from inference.manifest import Stage, read_graph, read_manifest
from inference.mask import Mask, bounding_box
from inference.organs import BODY, OPEN_ENDED
from inference.resample import AIR_HU, resample
from inference.runtime import Network, open_network
from inference.windows import predict

LOCATOR_TRIM_SHARE = 0.15
CROP_MARGIN_MM = 15.0
CROP_GROWTH_MM = 60.0
# A piece this small beside the organ's largest is noise. A resected mandible has two large ones.
STRAY_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Segmentation:
    """`clearance_mm` is the gap from the bounded organs to the nearer end of the stack."""

    geometry: Geometry
    masks: dict[str, Mask]
    findings: tuple[Finding, ...]
    clearance_mm: float


class Engine:
    def __init__(self, folder: Path, device: Device) -> None:
        self.manifest = read_manifest(folder)
        locator = read_graph(folder, self.manifest.locator)
        segmenter = read_graph(folder, self.manifest.segmenter)
        self._segmenter, self.why_not_gpu = open_network(segmenter, device)
        self.device = self._segmenter.device
        self._locator, _ = open_network(locator, self.device)

    def segment(self, volume: Volume) -> Segmentation:
        """Raises a Refusal for a scan that shows no head and neck."""
        geometry = volume.geometry
        coarse = _upright(volume, geometry.bounds_mm(), body.SPACING_MM, body.SPACING_MM)
        patient = body.find_body(coarse)
        grid, found = self._segment_around(volume, self._locate(coarse, patient))
        masks = {
            name: mask
            for name, coarse_mask in found.items()
            if (mask := _carried(coarse_mask, grid, geometry))
        }
        findings = anatomy.check_places(_sightings(masks, geometry), self.manifest.organs)
        for finding in findings:
            masks.pop(finding.organ, None)
        bounded = {name: mask for name, mask in masks.items() if name not in OPEN_ENDED}
        findings += [
            Finding(name, Problem.CUT_OFF)
            for name, mask in bounded.items()
            if mask.faces_reached.any()
        ]
        if outline := body.outline(volume, patient, coarse.geometry):
            masks.setdefault(BODY, outline)
        return Segmentation(geometry, masks, tuple(findings), _clearance_mm(bounded, geometry))

    def _locate(self, coarse: Volume, patient: Array) -> Array:
        """The bounds of the organs, in patient millimetres."""
        stage = self.manifest.locator
        bounds_mm = grown(coarse.geometry.bounds_mm(bounding_box(patient)), stage.spacing_mm)
        # A body slightly larger than the window would cost eight windows, for skin alone.
        excess_mm = np.ptp(bounds_mm, axis=0) - _window_mm(stage)
        slight = (excess_mm > 0) & (excess_mm < LOCATOR_TRIM_SHARE * _window_mm(stage))
        bounds_mm = grown(bounds_mm, -excess_mm * slight / 2)
        # The coarse volume is blurred already.
        view = _upright(coarse, bounds_mm, stage.spacing_mm, 0.0)
        found = self._organs(self._locator, stage, view, coarse.geometry)
        seen = _sightings(found, view.geometry)
        wrong = {f.organ for f in anatomy.check_places(seen, self.manifest.organs)}
        corners = [
            view.geometry.bounds_mm(found[name].box) for name in found.keys() - wrong or found
        ]
        return np.stack([np.min(corners, (0, 1)), np.max(corners, (0, 1))])

    def _segment_around(self, volume: Volume, organs_mm: Array) -> tuple[Geometry, dict[str, Mask]]:
        """Segment a crop, and widen it for as long as it cuts an organ short."""
        stage = self.manifest.segmenter
        scan_mm = volume.geometry.bounds_mm()
        blur_mm = np.maximum(self.manifest.training.resolution_mm, stage.spacing_mm)
        bounds_mm = grown(organs_mm, CROP_MARGIN_MM).clip(*scan_mm)
        # What is left of the window costs nothing, so fill it with the scan.
        spare_mm = np.maximum(_window_mm(stage) - np.ptp(bounds_mm, axis=0), 0)
        bounds_mm = grown(bounds_mm, spare_mm / 2)
        while True:
            view = _upright(volume, bounds_mm, stage.spacing_mm, blur_mm)
            found = self._organs(self._segmenter, stage, view, volume.geometry)
            reached = np.zeros((2, 3), bool)
            for mask in found.values():
                reached |= mask.faces_reached[:, ::-1]
            reached &= np.stack([bounds_mm[0] > scan_mm[0], bounds_mm[1] < scan_mm[1]])
            if not reached.any():
                return view.geometry, found
            bounds_mm = grown(bounds_mm, reached * CROP_GROWTH_MM)

    def _organs(
        self, network: Network, stage: Stage, view: Volume, scan: Geometry
    ) -> dict[str, Mask]:
        # Beyond the scan the network only guesses; a voxel of that lets the edge interpolate.
        scanned = view.geometry.box_around(scan.bounds_mm())
        logits = predict(network, view.hu, stage.window_zyx)[:, *scanned]
        masks = {}
        for name, values in zip(self.manifest.organ_names, logits, strict=True):
            if tight := bounding_box(values > 0):
                box = with_rim(tight, values.shape)
                probability = _without_strays(special.expit(values[box]))
                if mask := Mask.of(probability, nested(box, scanned)):
                    masks[name] = mask
        return masks


def _window_mm(stage: Stage) -> Array:
    return (np.array(stage.window_zyx[::-1]) - 1) * stage.spacing_mm


def _upright(volume: Volume, bounds_mm: Array, spacing_mm: float, blur_mm: Array | float) -> Volume:
    grid = Geometry.upright(bounds_mm, [spacing_mm] * 3)
    return Volume(resample(volume.hu, volume.geometry, grid, fill=AIR_HU, blur_mm=blur_mm), grid)


def _without_strays(probability: Array) -> Array:
    inside = probability > 0.5
    pieces, _ = ndimage.label(inside, np.ones((3, 3, 3)))
    sizes = np.bincount(pieces[inside], minlength=1)
    return np.where(inside & (sizes < STRAY_SHARE * sizes.max())[pieces], 0, probability)


def _carried(mask: Mask, grid: Geometry, target: Geometry) -> Mask | None:
    """Interpolate the probabilities, not the voxels, so that the surface stays smooth."""
    box = target.box_around(grid.bounds_mm(mask.box))
    if any(side.start == side.stop for side in box):
        return None
    return Mask.of(resample(mask.levels, grid.cropped(mask.box), target, box) / 255, box)


def _sightings(masks: dict[str, Mask], geometry: Geometry) -> dict[str, anatomy.Sighting]:
    return {
        name: anatomy.Sighting(mask.centre_mm(geometry), mask.volume_ml(geometry))
        for name, mask in masks.items()
    }


def _clearance_mm(masks: dict[str, Mask], geometry: Geometry) -> float:
    z_mm = geometry.axes_mm[0]
    gaps = [(z_mm[m.box[0].start], z_mm[-1] - z_mm[m.box[0].stop - 1]) for m in masks.values()]
    return float(np.min(gaps, initial=z_mm[-1]))
