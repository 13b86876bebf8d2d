"""Augmented patches, each cut from its case by one interpolation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune import augment
from finetune.augment import Shape
from finetune.cohort import Case, usual_lengths_mm
from inference.geometry import Array, box_between
from inference.mask import bounding_box
from inference.organs import mirror_order
from inference.resample import AIR_HU

_ANYWHERE_SHARE = 0.12


class Patch(NamedTuple):
    """`known` is False where nobody said whether a voxel belongs to that organ."""

    hu: Tensor
    target: Tensor
    known: Tensor


class PatchSampler:
    """Draws each organ equally often, however few cases have it."""

    def __init__(
        self, cases: Sequence[Case], organs: list[str], spacing_mm: float, negative_share: float
    ) -> None:
        self._cases = cases
        self._organs = organs
        self._spacing_mm = spacing_mm
        self._negative_share = negative_share
        self._having = {name: [case for case in cases if name in case.labels] for name in organs}
        self._lengths_mm = usual_lengths_mm(cases)
        self._mirror_order = mirror_order(organs)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Patch:
        axes = [(torch.arange(size) - (size - 1) / 2) * self._spacing_mm for size in shape]
        offsets_mm = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], -1)
        case, centre_mm = self._choose(rng, np.array(shape[::-1]) * self._spacing_mm)
        negative = rng.random() < self._negative_share
        pose = augment.wrong_pose(rng) if negative else augment.random_pose(rng)
        points_mm = offsets_mm @ _tensor(pose.T) + _tensor(centre_mm)
        points_mm += augment.smooth_noise(rng, 3, 5, shape).movedim(0, -1) * rng.uniform(0, 3.5)
        index = (points_mm - _tensor(case.origin_mm)) / _tensor(case.spacing_mm)

        ct = np.load(case.path, mmap_mode="r")
        scanned = ((index > -0.5) & (index < _tensor(ct.shape[::-1]) - 0.5)).all(-1)
        hu = torch.where(scanned, _interpolate(ct, index), AIR_HU)
        target = torch.zeros(len(self._organs), *shape)
        known = torch.full(target.shape, negative)
        if not negative:
            self._label(case, index, target, known)
        elif rng.random() < 0.4:
            hu = augment.other_body(rng, shape)
        if rng.random() < 0.3:
            hu = augment.add_couch(rng, hu, offsets_mm)
        hu = augment.vary_scanner(rng, hu)[None]
        if self._mirror_order and rng.random() < 0.5:
            order = self._mirror_order
            return Patch(hu.flip(-1), target[order].flip(-1), known[order].flip(-1))
        return Patch(hu, target, known)

    def _choose(self, rng: np.random.Generator, extent_mm: Array) -> tuple[Case, Array]:
        name = self._organs[rng.integers(len(self._organs))]
        case = self._having[name][rng.integers(len(self._having[name]))]
        low_mm, high_mm = case.bounds_mm
        if rng.random() < _ANYWHERE_SHARE:
            centre_mm = rng.uniform(low_mm, high_mm)
        else:
            seed_mm = rng.choice(case.labels[name].seeds_mm)
            centre_mm = seed_mm + rng.uniform(-0.25, 0.25, 3) * extent_mm
        # A patch that mostly overhangs the scan teaches little.
        inset_mm = np.minimum(extent_mm * 0.38, (high_mm - low_mm) / 2)
        return case, np.clip(centre_mm, low_mm + inset_mm, high_mm - inset_mm)

    def _label(self, case: Case, index: Tensor, target: Tensor, known: Tensor) -> None:
        z_mm = index[..., 2] * case.spacing_mm[2] + case.origin_mm[2]
        half_mm = case.spacing_mm[2] / 2
        scanned = (z_mm > case.bounds_mm[0, 2] - half_mm) & (z_mm < case.bounds_mm[1, 2] + half_mm)
        planes = index.movedim(-1, 0).contiguous().numpy()
        for channel, name in enumerate(self._organs):
            if (label := case.labels.get(name)) is None:
                continue
            known[channel] = scanned
            if name in self._lengths_mm:
                # Between where this contour stops and where most do, the organ goes on undrawn.
                stop_mm, top_mm = label.bounds_mm[:, 2]
                known[channel] &= (z_mm >= stop_mm) | (z_mm < top_mm - self._lengths_mm[name])
            levels = np.load(label.path, mmap_mode="r")
            near = np.ones(planes.shape[1:], bool)
            for plane, start, size in zip(planes[::-1], label.offset_zyx, levels.shape, strict=True):
                near &= (plane > start - 0.5) & (plane < start + size - 0.5)
            if box := bounding_box(near):
                share = _interpolate(levels, index[box] - _tensor(label.offset_zyx[::-1])) / 255
                # Steeper than linear, or the edge of a coarse label would stay blurred.
                share = ((share - 0.5) * 2.5 + 0.5).clamp(0, 1)
                target[channel][box] = share * torch.from_numpy(near[box])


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
