"""Augmented patches, each cut from its case by one interpolation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune import augment
from finetune.cohort import Case, Label, Scan
from finetune.plan import Framing, StagePlan
from inference import body
from inference.geometry import Array, box_between, grown
from inference.manifest import Shape
from inference.mask import bounding_box
from inference.organs import mirror_order
from inference.resample import AIR_HU

_ANYWHERE_SHARE = 0.12
_OFF_CENTRE_MM = 4.0
_LANDMARK_RADIUS_VOXELS = 1.4


class Patch(NamedTuple):
    """`known` is False where nobody said whether a voxel belongs to that organ."""

    hu: Tensor
    target: Tensor
    known: Tensor


class PatchSampler:
    """Draws each organ equally often, however few cases have it.

    `missing_is_background` is wrong for clinical archives, and is there to measure by how much.
    """

    def __init__(
        self, cases: Sequence[Case], plan: StagePlan, missing_is_background: bool = False
    ) -> None:
        self._plan = plan
        self._missing_is_background = missing_is_background
        self._channels = plan.design.channels
        self._spacing_mm = np.array(plan.design.spacing_zyx_mm[::-1])
        names = plan.design.organ_names
        having = {name: [case for case in cases if name in case.labels] for name in names}
        self._having = [(name, own) for name, own in having.items() if own]
        # The locator is served a view of the body's grid.
        blur_mm = self._spacing_mm
        if plan.framing is Framing.LANDMARKS:
            blur_mm = np.full(3, body.SPACING_MM)
        used = {case for _, own in self._having for case in own}
        self._scans = {case: case.scan.blurred(blur_mm) for case in used}
        # A merged pair is its own mirror image.
        self._mirror_order = mirror_order([c[0] if len(c) == 1 else str(c) for c in self._channels])

    def draw(self, rng: np.random.Generator, shape: Shape) -> Patch:
        sizes = zip(shape, self._plan.design.spacing_zyx_mm, strict=True)
        axes = [(torch.arange(size) - (size - 1) / 2) * mm for size, mm in sizes]
        offsets_mm = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], -1)
        case, centre_mm = self._choose(rng, np.array(shape[::-1]) * self._spacing_mm)
        negative = rng.random() < self._plan.negative_share
        pose = augment.wrong_pose(rng) if negative else augment.random_pose(rng)
        points_mm = offsets_mm @ _tensor(pose.T) + _tensor(centre_mm)
        # The knots of a small patch lie close together, and must not tear a lens apart.
        warp_mm = rng.uniform(0, min(3.5, float(offsets_mm[-1, -1, -1].min()) / 15))
        points_mm += augment.smooth_noise(rng, 3, 5, shape).movedim(0, -1) * warp_mm

        ct = np.load(self._scans[case].path, mmap_mode="r")
        index = _index(self._scans[case], points_mm)
        scanned = ((index > -0.5) & (index < _tensor(ct.shape[::-1]) - 0.5)).all(-1)
        hu = torch.where(scanned, _interpolate(ct, index), AIR_HU)
        target = torch.zeros(len(self._channels), *shape)
        known = torch.full(target.shape, negative)
        if not negative:
            self._label(case, points_mm, target, known)
        elif rng.random() < 0.4:
            hu = augment.other_body(rng, shape)
        if rng.random() < 0.3:
            hu = augment.add_couch(rng, hu, offsets_mm)
        hu = augment.vary_scanner(rng, hu)[None]
        if self._plan.mirrored and self._mirror_order and rng.random() < 0.5:
            order = self._mirror_order
            return Patch(hu.flip(-1), target[order].flip(-1), known[order].flip(-1))
        return Patch(hu, target, known)

    def _choose(self, rng: np.random.Generator, extent_mm: Array) -> tuple[Case, Array]:
        name, cases = self._having[rng.integers(len(self._having))]
        case = cases[rng.integers(len(cases))]
        if self._plan.framing is Framing.CENTRED:
            return case, rng.normal(case.labels[name].bounds_mm.mean(0), _OFF_CENTRE_MM)
        low_mm, high_mm = case.scan.bounds_mm
        if rng.random() < _ANYWHERE_SHARE:
            centre_mm = rng.uniform(low_mm, high_mm)
        else:
            seed_mm = rng.choice(case.labels[name].seeds_mm)
            centre_mm = seed_mm + rng.uniform(-0.25, 0.25, 3) * extent_mm
        # A patch that mostly overhangs the scan teaches little.
        inset_mm = np.minimum(extent_mm * 0.38, (high_mm - low_mm) / 2)
        return case, np.clip(centre_mm, low_mm + inset_mm, high_mm - inset_mm)

    def _label(self, case: Case, points_mm: Tensor, target: Tensor, known: Tensor) -> None:
        z_mm = points_mm[..., 2]
        low_mm, high_mm = grown(case.scan.bounds_mm, case.scan.spacing_mm / 2)[:, 2]
        scanned = (z_mm > low_mm) & (z_mm < high_mm)
        index = _index(case.scan, points_mm)
        planes = index.movedim(-1, 0).contiguous().numpy()
        ends = np.stack([planes.min((1, 2, 3)) - 2, planes.max((1, 2, 3)) + 2])
        reach_mm = case.scan.origin_mm + ends * case.scan.spacing_mm
        ball_mm = _LANDMARK_RADIUS_VOXELS * self._spacing_mm.max()
        for channel, names in enumerate(self._channels):
            labels = [case.labels[name] for name in names if name in case.labels]
            for label in labels:
                if self._plan.framing is Framing.LANDMARKS and label.volume_ml < ball_mm**3 / 500:
                    distance_mm = (points_mm - _tensor(label.centre_mm)).norm(dim=-1)
                    target[channel] = (distance_mm < ball_mm).float()
                elif (label.bounds_mm[0] < reach_mm[1]).all() and (
                    label.bounds_mm[1] > reach_mm[0]
                ).all():
                    _paint(label, index, planes, target[channel])
            if self._missing_is_background:
                known[channel] = scanned
            elif len(labels) == len(names):
                known[channel] = scanned
                for from_mm, to_mm in (gap for each in labels for gap in each.unknown_z_mm):
                    known[channel] &= (z_mm <= from_mm) | (z_mm >= to_mm)
            elif labels:
                # Half of a merged pair: the other side could be anywhere else.
                known[channel] = target[channel] > 0.5


def _paint(label: Label, index: Tensor, planes: Array, target: Tensor) -> None:
    levels = np.load(label.path, mmap_mode="r")
    near = np.ones(planes.shape[1:], bool)
    for plane, start, size in zip(planes[::-1], label.offset_zyx, levels.shape, strict=True):
        near &= (plane > start - 0.5) & (plane < start + size - 0.5)
    if box := bounding_box(near):
        share = _interpolate(levels, index[box] - _tensor(label.offset_zyx[::-1])) / 255
        # Steeper than linear, or the edge of a coarse label would stay blurred.
        share = ((share - 0.5) * 2.5 + 0.5).clamp(0, 1)
        target[box] = torch.maximum(target[box], share * torch.from_numpy(near[box]))


def _index(scan: Scan, points_mm: Tensor) -> Tensor:
    return (points_mm - _tensor(scan.origin_mm)) / _tensor(scan.spacing_mm)


def _tensor(values: Array | tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _interpolate(values: Array, index_xyz: Tensor) -> Tensor:
    """Trilinear values at (..., 3) indices, reading only the part of `values` that they touch."""
    corners = index_xyz[::2, ::2, ::2].flatten(0, 2).numpy()[:, ::-1]
    last = np.array(values.shape) - 1
    start = np.clip(np.array([axis.min() for axis in corners.T]) - 8, 0, last).astype(int)
    stop = np.clip(np.array([axis.max() for axis in corners.T]) + 9, start, last).astype(int) + 1
    part = _tensor(values[box_between(start, stop)])
    grid = (index_xyz - _tensor(start[::-1] - 0.5)) * _tensor(2 / (stop - start)[::-1]) - 1
    return functional.grid_sample(
        part[None, None], grid[None], padding_mode="border", align_corners=False
    )[0, 0]
