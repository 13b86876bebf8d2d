"""A CT in, its organs out: find the head and neck, segment it, return to the CT's grid."""

from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inference.anatomy.findings import Problem
from inference.anatomy.organs import BODY
from inference.checks import coverage, layout
from inference.checks.imported import check_imported
from inference.checks.layout import OrganLocation
from inference.checks.organ import OrganLimits, check_gland_pairs, check_organ, without_withheld
from inference.checks.scan import check_slices
from inference.image.geometry import Array, Geometry, Volume, enclosing_bounds, with_margin
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import Mask, bounding_box
from inference.model.device import Device
from inference.model.manifest import Graph, Stage, read_graph, read_manifest
from inference.onnx.gpu import try_on_gpu
from inference.onnx.networks import Network, open_network
from inference.onnx.sessions import release_memory
from inference.pipeline.edges import resample_to_scan
from inference.pipeline.nnunet import NnUnetRunner
from inference.pipeline.prepared_scan import PreparedScan, prepare_scan
from inference.pipeline.refine import refine
from inference.pipeline.result import Segmentation
from inference.pipeline.stage import StageRunner
from inference.pipeline.thin_organs import bridged

LOCATOR_TRIM_SHARE = 0.15
CROP_MARGIN_MM = 15.0


@dataclass(frozen=True, eq=False)
class _HeadLocation:
    """What the locator saw, the bounds of that, and how far it lies from the typical layout."""

    seen: dict[str, OrganLocation]
    bounds_mm: Array
    shift_mm: Array


class Model:
    """One model folder, with its networks loaded.

    All its networks run on one `device`. Under AUTO that is the CPU if any of them fails on the
    GPU, and `why_not_gpu` says how.
    """

    def __init__(self, folder: Path, device: Device) -> None:
        self.manifest = read_manifest(folder)
        self.folder = folder
        self.why_not_gpu = ""
        if not device.allows_gpu:
            self._load(device)
        else:
            self.why_not_gpu = try_on_gpu(lambda: self._load(Device.CUDA), device)
            if self.why_not_gpu:
                self._load(Device.CPU)
        release_memory()

    def in_one_pass(self) -> "Model":
        """Return it without the ensembles, mirroring and overlap that make an import slow."""
        quick = copy(self)
        if not isinstance(self._segmenter, StageRunner):
            changes = {"mirror_axes": (), "step": 1.0}
            quick._segmenter = [
                NnUnetRunner(runner.networks[:1], runner.part.model_copy(update=changes))
                for runner in self._segmenter
            ]
        return quick

    def segment(self, volume: Volume) -> Segmentation:
        """Contour a scan, or refuse one that shows no head and neck."""
        with prepare_scan(volume) as prepared:
            return self.segment_prepared(prepared)

    def segment_prepared(self, prepared: PreparedScan) -> Segmentation:
        """Contour a scan that is prepared already, and run every check on the contours."""
        head, masks = self._draw(prepared)
        with prepared.stopwatch.timing("checks"):
            return self._checked(masks, head, prepared)

    def _draw(self, prepared: PreparedScan) -> tuple[_HeadLocation, dict[str, Mask]]:
        with prepared.stopwatch.timing("locator"):
            head = self._locate(prepared.coarse, prepared.patient)
        if isinstance(self._segmenter, StageRunner):
            return head, self._draw_in_stages(self._segmenter, prepared, head)
        masks: dict[str, Mask] = {}
        with prepared.stopwatch.timing("segmenter"):
            for part in self._segmenter:
                masks |= part.draw(prepared.volume, head.shift_mm, prepared)
        return head, masks

    def _checked(
        self, masks: dict[str, Mask], head: _HeadLocation, prepared: PreparedScan
    ) -> Segmentation:
        volume, geometry = prepared.volume, prepared.volume.geometry
        organs = self.manifest.organs
        drawn = _locations(masks, geometry)
        if isinstance(self._segmenter, StageRunner):
            findings = layout.check_layout(drawn, organs)
        else:
            drawn.pop(BODY, None)
            findings = check_imported(self.manifest.organ_names, masks, geometry, head.seen, organs)

        missing = []
        for finding in findings:
            drawn.pop(finding.organ, None)
            if finding.problem is Problem.MISSING:
                missing.append(finding.organ)
        findings += layout.check_neighbours(drawn)
        unscanned = coverage.outside_scan(missing, head.seen | drawn, organs, geometry)
        findings = [finding for finding in findings if finding.organ not in unscanned]
        for name, mask in without_withheld(masks, findings).items():
            if name != BODY:
                limits = OrganLimits.for_any_patient(name, organs)
                findings += check_organ(name, mask, volume, limits)
        masks = without_withheld(masks, findings)
        findings += check_gland_pairs(masks, geometry)
        findings += check_slices(masks.values(), geometry)
        findings += prepared.calibration.findings

        clearance_mm = coverage.clearance_mm(masks, unscanned, geometry)
        outline = prepared.outline.result()
        if outline:
            masks.setdefault(BODY, outline)
        offset_hu = prepared.calibration.offset_hu
        return Segmentation(geometry, masks, tuple(findings), clearance_mm, offset_hu=offset_hu)

    def _load(self, device: Device) -> None:
        manifest, self.device = self.manifest, device
        self._segmenter: StageRunner | list[NnUnetRunner]
        if isinstance(manifest.segmenter, Stage):
            self._segmenter = self._open_stage(manifest.segmenter)
        else:
            parts = manifest.segmenter.parts
            self._segmenter = [NnUnetRunner(self._open(part.graphs), part) for part in parts]
        self._locator = self._open_stage(manifest.locator)
        self._refiners = list(map(self._open_stage, manifest.refiners))

    def _open_stage(self, stage: Stage) -> StageRunner:
        networks = self._open(stage.graphs)
        return StageRunner(networks, stage.design, self.manifest.training.resolution_mm)

    def _open(self, graphs: tuple[Graph, ...]) -> list[Network]:
        contents = (read_graph(self.folder, graph) for graph in graphs)
        return [open_network(content, self.device) for content in contents]

    def _locate(self, coarse: Volume, patient: Array) -> _HeadLocation:
        organs, design = self.manifest.organs, self._locator.design
        bounds_mm = coarse.geometry.bounds_mm(bounding_box(patient))
        bounds_mm = with_margin(bounds_mm, design.spacing_zyx_mm[::-1])
        # A body slightly larger than the window would cost eight windows, for skin alone.
        bounds_mm = self._locator.trimmed(
            bounds_mm, LOCATOR_TRIM_SHARE * np.array(design.window_mm)
        )
        grid = Geometry.upright(bounds_mm, design.spacing_zyx_mm)
        # The coarse volume is blurred already.
        masks = self._locator.draw(coarse, grid, 0.0, {}).masks
        seen = _locations(masks, grid)
        trusted = dict(seen)
        for finding in layout.check_layout(seen, organs):
            trusted.pop(finding.organ, None)
        trusted = trusted or seen
        corners_mm = [grid.bounds_mm(masks[name].box) for name in trusted]
        shift_mm = layout.head_shift_mm(seen, organs)
        return _HeadLocation(trusted, enclosing_bounds(corners_mm), shift_mm)

    def _draw_in_stages(
        self, segmenter: StageRunner, prepared: PreparedScan, head: _HeadLocation
    ) -> dict[str, Mask]:
        volume, timing = prepared.volume, prepared.stopwatch.timing
        centres_mm = {}
        for organ in self.manifest.organs:
            centres_mm[organ.name] = organ.centre_mm + head.shift_mm
        for name, location in head.seen.items():
            centres_mm[name] = location.centre_mm
        crop_mm = with_margin(head.bounds_mm, CROP_MARGIN_MM).clip(*volume.geometry.bounds_mm())
        # Half of the margin is not worth a second window. The lips need all that is in front.
        front_mm = crop_mm[0, 1]
        crop_mm = segmenter.trimmed(crop_mm, CROP_MARGIN_MM)
        crop_mm[:, 1] += front_mm - crop_mm[0, 1]
        with timing("segmenter"):
            rough = segmenter.draw_around(volume, crop_mm, centres_mm)
        unrefined = set(rough.masks)
        refined: list[GriddedMasks] = []
        for refiner in self._refiners:
            unrefined.difference_update(refiner.design.organ_names)
            with timing("refiners"):
                refined += refine(refiner, volume, rough, centres_mm)
        with timing("back to the CT's grid"):
            return self._on_scan([rough.only(unrefined), *refined], volume)

    def _on_scan(self, drawings: list[GriddedMasks], volume: Volume) -> dict[str, Mask]:
        masks: dict[str, Mask] = {}
        for drawn in drawings:
            masks |= resample_to_scan(drawn, volume, self.manifest.edges)
        for name, rule in self.manifest.edges.items():
            if rule.unbroken and name in masks:
                other = masks.get(rule.reaches) if rule.reaches else None
                masks[name] = bridged(masks[name], other, volume.geometry)
        return {name: masks[name] for name in self.manifest.organ_names if name in masks}


def _locations(masks: dict[str, Mask], geometry: Geometry) -> dict[str, OrganLocation]:
    locations = {}
    for name, mask in masks.items():
        locations[name] = OrganLocation(mask.centre_mm(geometry), mask.volume_ml(geometry))
    return locations
