"""A CT in, its organs out: find the head and neck, segment it, return to the CT's grid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inference import anatomy
from inference.device import Device
from inference.findings import Finding
from inference.geometry import Array, Geometry, Volume, grown
from inference.imported_checks import check_imported
from inference.manifest import Graph, Stage, read_graph, read_manifest
from inference.mask import Mask, bounding_box
from inference.nnunet import NnUnetRunner
from inference.organ_checks import Expected, check_organ, without_withheld
from inference.organs import BODY, OPEN_ENDED
from inference.runtime import open_network
from inference.scan_checks import check_slices
from inference.stage import Drawing, Places, Runner, upright
from inference.survey import Survey, surveyed
from inference.windows import Predictor, mean_of

LOCATOR_TRIM_SHARE = 0.15
CROP_MARGIN_MM = 15.0
AGREEMENT_MM = 30.0


@dataclass(frozen=True, eq=False)
class Segmentation:
    """`clearance_mm` is the gap from the bounded organs to the nearer end of the stack."""

    geometry: Geometry
    masks: dict[str, Mask]
    findings: tuple[Finding, ...]
    clearance_mm: float


@dataclass(frozen=True, eq=False)
class _Location:
    """What the locator saw, the bounds of that, and how far it lies from the typical layout."""

    seen: dict[str, anatomy.Sighting]
    bounds_mm: Array
    shift_mm: Array


class Engine:
    def __init__(self, folder: Path, device: Device) -> None:
        self.manifest = read_manifest(folder)
        self._folder = folder
        self.device, self.why_not_gpu = device, ""
        segmenter = self.manifest.segmenter
        self._segmenter: Runner | list[NnUnetRunner]
        if isinstance(segmenter, Stage):
            self._segmenter = self._runner(segmenter)
        else:
            self._segmenter = [
                NnUnetRunner(self._open(p.graphs, wide=True), p) for p in segmenter.parts
            ]
        self._locator = self._runner(self.manifest.locator)
        self._refiners = [self._runner(stage) for stage in self.manifest.refiners]

    def segment(self, volume: Volume) -> Segmentation:
        """Raises a Refusal for a scan that shows no head and neck."""
        with surveyed(volume) as survey:
            return self.segment_surveyed(survey)

    def segment_surveyed(self, survey: Survey) -> Segmentation:
        volume, geometry = survey.volume, survey.volume.geometry
        location = self._locate(survey.coarse, survey.patient)
        if isinstance(self._segmenter, Runner):
            masks = self._draw(self._segmenter, volume, location)
            findings = anatomy.check_places(_sightings(masks, geometry), self.manifest.organs)
        else:
            masks = {}
            for part in self._segmenter:
                masks |= part.draw(volume, location.shift_mm, survey)
            names, organs = self.manifest.organ_names, self.manifest.organs
            findings = check_imported(names, masks, geometry, location.seen, organs)
        for name, mask in without_withheld(masks, findings).items():
            expected = Expected.in_anyone(name, self.manifest.organs)
            findings += check_organ(name, mask, volume, expected) if name != BODY else []
        masks = without_withheld(masks, findings)
        findings += check_slices(masks.values(), geometry)
        bounded = {name: mask for name, mask in masks.items() if name not in OPEN_ENDED}
        if outline := survey.outline.result():
            masks.setdefault(BODY, outline)
        return Segmentation(geometry, masks, tuple(findings), _clearance_mm(bounded, geometry))

    def _runner(self, stage: Stage) -> Runner:
        network = self._open(stage.graphs)
        return Runner(network, stage.design, self.manifest.training.resolution_mm)

    def _open(self, graphs: tuple[Graph, ...], *, wide: bool = False) -> Predictor:
        """The first network settles the device for the others."""
        networks = []
        for graph in graphs:
            network, why_not_gpu = open_network(
                read_graph(self._folder, graph), self.device, wide=wide
            )
            self.device, self.why_not_gpu = network.device, self.why_not_gpu or why_not_gpu
            networks.append(network)
        return mean_of(networks)

    def _locate(self, coarse: Volume, patient: Array) -> _Location:
        organs, spacing_zyx_mm = self.manifest.organs, self._locator.design.spacing_zyx_mm
        bounds_mm = grown(coarse.geometry.bounds_mm(bounding_box(patient)), spacing_zyx_mm[::-1])
        # A body slightly larger than the window would cost eight windows, for skin alone.
        window_mm = np.array(self._locator.design.window_mm)
        excess_mm = np.ptp(bounds_mm, axis=0) - window_mm
        slight = (excess_mm > 0) & (excess_mm < LOCATOR_TRIM_SHARE * window_mm)
        bounds_mm = grown(bounds_mm, -excess_mm * slight / 2)
        # The coarse volume is blurred already.
        view = upright(coarse, bounds_mm, spacing_zyx_mm, 0.0)
        found = self._locator.draw(view, coarse.geometry, {}).masks
        seen = _sightings(found, view.geometry)
        trusted = found.keys() - {finding.organ for finding in anatomy.check_places(seen, organs)}
        corners = [view.geometry.bounds_mm(found[name].box) for name in trusted or found]
        return _Location(
            {name: sighting for name, sighting in seen.items() if name in trusted} or seen,
            np.stack([np.min(corners, (0, 1)), np.max(corners, (0, 1))]),
            anatomy.head_shift_mm(seen, organs),
        )

    def _draw(self, segmenter: Runner, volume: Volume, location: _Location) -> dict[str, Mask]:
        places_mm = {o.name: o.centre_mm + location.shift_mm for o in self.manifest.organs}
        places_mm |= {name: sighting.centre_mm for name, sighting in location.seen.items()}
        first = segmenter.draw_around(volume, grown(location.bounds_mm, CROP_MARGIN_MM), places_mm)
        masks = first.on(volume.geometry)
        for refiner in self._refiners:
            boxes_mm = {n: _box_mm(n, first, places_mm) for n in refiner.design.organ_names}
            middles_mm = {name: box_mm.mean(0) for name, box_mm in boxes_mm.items()}
            for name, box_mm in boxes_mm.items():
                drawing = refiner.draw_within(volume, box_mm, middles_mm)
                masks.pop(name, None)
                if mask := drawing.on(volume.geometry).get(name):
                    masks[name] = mask
        return masks


def _box_mm(name: str, first: Drawing, places_mm: Places) -> Array:
    """Where the segmenter drew the organ, unless the locator contradicts it."""
    if rough := first.masks.get(name):
        bounds_mm = first.grid.bounds_mm(rough.box)
        error_mm = bounds_mm.mean(0) - places_mm[name]
        if np.linalg.norm(error_mm[:1] if name in OPEN_ENDED else error_mm) < AGREEMENT_MM:
            return bounds_mm
    return grown(places_mm[name], 0)


def _sightings(masks: dict[str, Mask], geometry: Geometry) -> dict[str, anatomy.Sighting]:
    return {
        name: anatomy.Sighting(mask.centre_mm(geometry), mask.volume_ml(geometry))
        for name, mask in masks.items()
    }


def _clearance_mm(masks: dict[str, Mask], geometry: Geometry) -> float:
    z_mm = geometry.axes_mm[0]
    gaps = [(z_mm[m.box[0].start], z_mm[-1] - z_mm[m.box[0].stop - 1]) for m in masks.values()]
    return float(np.min(gaps, initial=z_mm[-1]))
