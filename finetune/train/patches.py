"""Augmented patches, each cut from its case by one interpolation."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data import accessories, augment
from finetune.data.cohort import PreparedCase, StoredLabel, StoredScan
from finetune.train.plan import Framing, StagePlan
from inference.anatomy.organs import RESECTABLE_GLANDS, mirror_order
from inference.image.geometry import Array, box_between, enclosing_bounds, with_margin
from inference.image.mask import bounding_box
from inference.image.resample import AIR_HU
from inference.model.manifest import Channels, Shape
from inference.pipeline import body

_ANYWHERE_SHARE = 0.12
_BOLUS_SHARE = 0.35
_TUBE_SHARE = 0.15
_COUCH_SHARE = 0.3
_STREAKED_SHARE = 0.12
_OFF_CENTRE_MM = 4.0
_LANDMARK_VOXELS, _LANDMARK_RADIUS_VOXELS = 5.5, 1.4
_REDRAWN_VOXELS, _REDRAWN_RADIUS_VOXELS = 20, 1.8


class Patch(NamedTuple):
    """One training example.

    `known` is False where nobody said whether a voxel belongs to that organ.
    """

    hu: Tensor
    target: Tensor
    known: Tensor


class Sampler(Protocol):
    """A source of training patches."""

    def draw(self, rng: np.random.Generator, shape: Shape) -> Patch:
        """Return a random patch of that shape."""


class PatchSampler:
    """Cuts augmented patches, centred on each organ equally often however few cases have it.

    `near` limits the organs that patches are centred on.
    """

    def __init__(
        self, cases: Sequence[PreparedCase], plan: StagePlan, near: Sequence[str] | None = None
    ) -> None:
        self._plan = plan
        self._channels = plan.design.channels
        self._spacing_mm = np.array(plan.design.spacing_zyx_mm[::-1])
        names = near or plan.design.organ_names
        self._cases_by_organ: list[tuple[str, list[PreparedCase]]] = []
        for name in dict.fromkeys(names):
            with_organ = [case for case in cases if name in case.labels]
            if with_organ:
                self._cases_by_organ.append((name, with_organ))
        blur_mm = np.maximum(self._spacing_mm, plan.design.resolution_mm or 0)
        # The locator is served a view of the body's grid.
        if plan.framing is Framing.LANDMARKS:
            blur_mm = np.full(3, body.SPACING_MM)
        used = {case for _, own in self._cases_by_organ for case in own}
        self._scans = {case: case.scan.blurred(blur_mm) for case in used}
        # A merged pair is its own mirror image.
        self._mirror_order = mirror_order([c[0] if len(c) == 1 else str(c) for c in self._channels])

    def draw(self, rng: np.random.Generator, shape: Shape) -> Patch:
        """Return a random patch of that shape, with its labels."""
        sizes = zip(shape, self._plan.design.spacing_zyx_mm, strict=True)
        axes = [(torch.arange(size) - (size - 1) / 2) * mm for size, mm in sizes]
        offsets_mm = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], -1)
        case, centre_mm = self._choose(rng, np.array(shape[::-1]) * self._spacing_mm)
        negative = rng.random() < self._plan.negative_share
        pose = augment.wrong_pose(rng) if negative else augment.random_pose(rng)
        channels = self._channels
        if self._plan.mirrored and self._mirror_order and rng.random() < 0.5:
            pose = pose * [-1, 1, 1]
            channels = tuple(channels[number] for number in self._mirror_order)
        points_mm = offsets_mm @ _tensor(pose.T) + _tensor(centre_mm)
        # The knots of a small patch lie close together, and must not tear a lens apart.
        warp_mm = rng.uniform(0, min(3.5, float(offsets_mm[-1, -1, -1].min()) / 15))
        points_mm += augment.smooth_noise(rng, 3, 5, shape).movedim(0, -1) * warp_mm

        ct = np.load(self._scans[case].path, mmap_mode="r")
        index = _index(self._scans[case], points_mm)
        scanned = ((index > -0.5) & (index < _tensor(ct.shape[::-1]) - 0.5)).all(-1)
        hu = torch.where(scanned, _interpolate(ct, index), AIR_HU)
        target = torch.zeros(len(channels), *shape)
        known = torch.full(target.shape, negative)
        if not negative:
            self._label(case, channels, points_mm, target, known)
            if rng.random() < self._plan.resected_share:
                hu = _resect_gland(rng, hu, offsets_mm, channels, target)
        elif rng.random() < 0.4:
            hu = augment.other_body(rng, shape)
        z_mm = points_mm[..., 2]
        low_mm, high_mm = case.scan.bounds_mm[:, 2]
        hu = self._vary_setup_and_scanner(rng, hu, offsets_mm, (z_mm > low_mm) & (z_mm < high_mm))
        return Patch(hu[None], target, known)

    def _vary_setup_and_scanner(
        self, rng: np.random.Generator, hu: Tensor, offsets_mm: Tensor, within_slices: Tensor
    ) -> Tensor:
        """Return the same tissue in another department's set-up and scanner."""
        spacing_zyx_mm = self._plan.design.spacing_zyx_mm
        with_accessories = hu
        if rng.random() < _BOLUS_SHARE:
            with_accessories = accessories.add_bolus(rng, with_accessories, spacing_zyx_mm)
        if rng.random() < _TUBE_SHARE:
            with_accessories = accessories.add_tube(rng, with_accessories, offsets_mm)
        hu = torch.where(within_slices, with_accessories, hu)
        if rng.random() < _COUCH_SHARE:
            hu = accessories.add_couch(rng, hu, offsets_mm)
        if self._plan.coarsened:
            hu = augment.coarsen(rng, hu, spacing_zyx_mm)
        hu = augment.vary_scanner(rng, hu)
        if self._plan.streaked and rng.random() < _STREAKED_SHARE:
            hu = augment.add_streaks(rng, hu)
        return hu

    def _choose(self, rng: np.random.Generator, extent_mm: Array) -> tuple[PreparedCase, Array]:
        name, cases = self._cases_by_organ[rng.integers(len(self._cases_by_organ))]
        case = cases[rng.integers(len(cases))]
        if self._plan.framing is Framing.CENTRED:
            region = next(own for own in self._plan.design.organs_by_window if name in own)
            bounds_mm = enclosing_bounds(
                [case.labels[n].bounds_mm for n in region if n in case.labels]
            )
            return case, rng.normal(bounds_mm.mean(0), _OFF_CENTRE_MM)
        low_mm, high_mm = case.scan.bounds_mm
        if rng.random() < _ANYWHERE_SHARE:
            centre_mm = rng.uniform(low_mm, high_mm)
        else:
            seed_mm = rng.choice(case.labels[name].seeds_mm)
            centre_mm = seed_mm + rng.uniform(-0.25, 0.25, 3) * extent_mm
        # A patch that mostly overhangs the scan teaches little.
        inset_mm = np.minimum(extent_mm * 0.38, (high_mm - low_mm) / 2)
        return case, np.clip(centre_mm, low_mm + inset_mm, high_mm - inset_mm)

    def _label(
        self,
        case: PreparedCase,
        channels: Channels,
        points_mm: Tensor,
        target: Tensor,
        known: Tensor,
    ) -> None:
        z_mm = points_mm[..., 2].contiguous()
        low_mm, high_mm = with_margin(case.scan.bounds_mm, case.scan.spacing_mm / 2)[:, 2]
        scanned = (z_mm > low_mm) & (z_mm < high_mm)
        index = _index(case.scan, points_mm)
        planes = index.movedim(-1, 0).contiguous().numpy()
        ends = np.stack([planes.min((1, 2, 3)) - 2, planes.max((1, 2, 3)) + 2])
        reach_mm = case.scan.origin_mm + ends * case.scan.spacing_mm
        for channel, names in enumerate(channels):
            labels = [case.labels[name] for name in names if name in case.labels]
            for label in labels:
                ball_mm = self._ball_radius_mm(names[0], label)
                low_corner_mm, high_corner_mm = label.bounds_mm
                if ball_mm:
                    distance_mm = (points_mm - _tensor(label.centre_mm)).norm(dim=-1)
                    target[channel] = (distance_mm < ball_mm).float()
                elif (low_corner_mm < reach_mm[1]).all() and (high_corner_mm > reach_mm[0]).all():
                    _paint(label, index, planes, target[channel])
            if len(labels) + len(case.absent.intersection(names)) == len(names):
                known[channel] = scanned
                for label in labels:
                    for from_mm, to_mm in label.unknown_z_mm:
                        known[channel] &= (z_mm <= from_mm) | (z_mm >= to_mm)
            elif labels:
                # Half of a merged pair: the other side could be anywhere else.
                known[channel] = target[channel] > 0.5

    def _ball_radius_mm(self, name: str, label: StoredLabel) -> float:
        """Return the radius of the ball that stands in for a small organ, or 0.

        An organ that is too small for this grid need only be placed on it.
        """
        voxel_mm = float(self._spacing_mm.max())
        voxels = label.volume_ml * 1000 / voxel_mm**3
        if self._plan.framing is Framing.LANDMARKS:
            return _LANDMARK_RADIUS_VOXELS * voxel_mm if voxels < _LANDMARK_VOXELS else 0
        if name in self._plan.redrawn and voxels < _REDRAWN_VOXELS:
            return _REDRAWN_RADIUS_VOXELS * voxel_mm
        return 0


def _resect_gland(
    rng: np.random.Generator, hu: Tensor, offsets_mm: Tensor, channels: Channels, target: Tensor
) -> Tensor:
    """Put fat and lymph nodes in the place of one gland, and take that gland out of `target`."""
    glands = [
        number
        for number, names in enumerate(channels)
        if names[0] in RESECTABLE_GLANDS and target[number].max() > 0.5
    ]
    if not glands:
        return hu
    gland = target[glands[rng.integers(len(glands))]]
    # Another contour of the same gland, such as its superficial lobe, goes with it.
    same = target.flatten(1) @ gland.flatten() > target.sum((1, 2, 3)) / 2
    bed = torch.cat([target[same], gland[None]]).amax(0)
    hu = augment.add_lymph_nodes(rng, augment.replace_by_fat(rng, hu, bed), bed, offsets_mm)
    target[same] = 0
    gland.zero_()
    return hu


def _paint(label: StoredLabel, index: Tensor, planes: Array, target: Tensor) -> None:
    levels = np.load(label.path, mmap_mode="r")
    near = np.ones(planes.shape[1:], bool)
    for plane, start, size in zip(planes[::-1], label.offset_zyx, levels.shape, strict=True):
        near &= (plane > start - 0.5) & (plane < start + size - 0.5)
    if box := bounding_box(near):
        share = _interpolate(levels, index[box] - _tensor(label.offset_zyx[::-1])) / 255
        # Steeper than linear, or the edge of a coarse label would stay blurred.
        share = ((share - 0.5) * 2.5 + 0.5).clamp(0, 1)
        target[box] = torch.maximum(target[box], share * torch.from_numpy(near[box]))


def _index(scan: StoredScan, points_mm: Tensor) -> Tensor:
    return (points_mm - _tensor(scan.origin_mm)) / _tensor(scan.spacing_mm)


def _tensor(values: Array | tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _interpolate(values: Array, index_xyz: Tensor) -> Tensor:
    """Return trilinear values at (..., 3) indices, reading only the part that they touch."""
    corners = index_xyz[::2, ::2, ::2].flatten(0, 2).numpy()[:, ::-1]
    last = np.array(values.shape) - 1
    start = np.clip(np.array([axis.min() for axis in corners.T]) - 8, 0, last).astype(int)
    stop = np.clip(np.array([axis.max() for axis in corners.T]) + 9, start, last).astype(int) + 1
    part = _tensor(values[box_between(start, stop)])
    grid = (index_xyz - _tensor(start[::-1] - 0.5)) * _tensor(2 / (stop - start)[::-1]) - 1
    return functional.grid_sample(
        part[None, None], grid[None], padding_mode="border", align_corners=False
    )[0, 0]
