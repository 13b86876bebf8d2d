"""nnU-Net v2's way from a CT to labels, step for step, so that imported models draw as at home."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import ndimage, special

from inference.geometry import Array, Geometry, Volume, nested
from inference.manifest import NnUnet, Resampling
from inference.mask import Mask, bounding_box
from inference.resample import AIR_HU, resample
from inference.stage import Drawing
from inference.windows import Predictor, predict

# The direction in patient coordinates that each letter of an orientation stands for.
DIRECTIONS = dict(zip("LPSRAI", np.concatenate([np.eye(3), -np.eye(3)]), strict=True))
_THICK_SLICE_RATIO = 3
_LEAST_FLOAT16 = 6e-8


@dataclass(frozen=True)
class NnUnetRunner:
    network: Predictor
    part: NnUnet

    def draw(self, volume: Volume, head_shift_mm: Array) -> dict[str, Mask]:
        """Masks on the volume's grid."""
        grid = self._grid(volume.geometry, head_shift_mm)
        # Rounding undoes the noise of a resampling that only turned and flipped the array.
        hu = resample(volume.hu, volume.geometry, grid, fill=AIR_HU).round(2)
        if (box := bounding_box(hu != 0)) is None:
            return {}
        # nnU-Net reads the spacing from a NIfTI header, and its rounding of sizes can tell.
        spacing_mm = grid.spacing_zyx_mm.astype(np.float32).astype(float)
        labels, lead = self._label(hu[box], spacing_mm)
        masks = {}
        for name, own in self.part.organs.items():
            inside = np.isin(labels, own)
            if mask := Mask.of(inside):
                # The lead over the next class puts the surface between the voxels.
                signed = np.where(mask.voxels, 1, -1) * lead[mask.box].clip(0.05, None)
                masks[name] = Mask.of(special.expit(signed), nested(mask.box, box)) or mask
        return Drawing(grid, masks).on(volume.geometry)

    def _grid(self, scan: Geometry, head_shift_mm: Array) -> Geometry:
        """The scan's own voxels where it is regular, with axes as the network expects them."""
        spacing_mm = scan.spacing_xyz_mm
        grid = Geometry.upright(scan.bounds_mm(), spacing_mm[::-1])
        bounds_mm = grid.bounds_mm()
        if self.part.field_mm:
            bounds_mm = grid.bounds_mm(grid.box_around(self.part.field_mm + head_shift_mm))
        letters = [self.part.orientation[::-1][axis] for axis in self.part.transpose]
        axes = np.array([DIRECTIONS[letter] for letter in letters])
        shape = np.rint(np.abs(axes) @ (np.ptp(bounds_mm, axis=0) / spacing_mm)).astype(int) + 1
        origin_mm = np.where(axes.sum(0) > 0, *bounds_mm)
        return Geometry.regular(origin_mm, axes * spacing_mm, np.maximum(shape, 2))

    def _label(self, hu: Array, spacing_mm: Array) -> tuple[Array, Array]:
        """Each voxel's label, and by how much it won."""
        part = self.part
        mean, deviation = part.mean_and_deviation_hu or (hu.mean(), hu.std())
        values = ((hu.clip(*part.range_hu) if part.range_hu else hu) - mean) / max(deviation, 1e-8)
        target_mm = np.array(
            [mm or own for mm, own in zip(part.spacing_mm, spacing_mm, strict=True)]
        )
        shape = np.maximum(np.rint(spacing_mm / target_mm * hu.shape), 1).astype(int)
        values = resized(values, shape, spacing_mm, target_mm, part.scan_resampling)
        scores = predict(self._mirrored, values, part.patch, 1 - part.step, _gaussian, fill=0)

        labels = np.zeros(hu.shape, np.uint16)
        best = np.full(hu.shape, -np.inf, np.float32)
        lead = np.full(hu.shape, np.inf, np.float32)
        # One class at a time: all of them on the scan's grid would take gigabytes.
        for channel, coarse in enumerate(scores):
            score = resized(
                coarse, np.array(hu.shape), target_mm, spacing_mm, part.score_resampling
            )
            if part.regions_class_order:
                labels[score > 0] = part.regions_class_order[channel]
                np.minimum(lead, np.abs(score), out=lead)
            else:
                wins = score > best
                labels[wins] = channel
                lead = np.where(wins, score - best, np.minimum(lead, best - score))
                np.maximum(best, score, out=best)
        return labels, lead

    def _mirrored(self, patch: Array) -> Array:
        axes = [axis - 3 for axis in self.part.mirror_axes]
        flips = [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]
        passes = (np.flip(self.network(np.flip(patch, flip).copy()), flip) for flip in flips)
        return np.divide(sum(passes), len(flips), dtype=np.float32)


def resized(values: Array, shape: Array, from_mm: Array, to_mm: Array, how: Resampling) -> Array:
    """Splines on voxel centres, without anti-aliasing, held within the range of the input."""
    thick = _thick_axis(from_mm, to_mm, how.separate_z)
    others = tuple(axis for axis in range(3) if axis != thick)
    low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
    for axis in others:
        values = _along(values, axis, shape[axis], how.order)
    values = values.clip(low, high)
    return values if thick is None else _along(values, thick, shape[thick], how.order_z)


def _thick_axis(from_mm: Array, to_mm: Array, separate_z: bool | None) -> int | None:
    spacings = [from_mm] if separate_z else []
    if separate_z is None:
        spacings = [mm for mm in (from_mm, to_mm) if mm.max() / mm.min() > _THICK_SLICE_RATIO]
    if not spacings or np.count_nonzero(spacings[0] == spacings[0].max()) > 1:
        return None
    return int(spacings[0].argmax())


def _along(values: Array, axis: int, size: int, order: int) -> Array:
    """Interpolation is linear in the values, so one matrix serves every line of voxels."""
    count = values.shape[axis]
    if size == count:
        return values
    index = count / size * (np.arange(size) + 0.5) - 0.5
    columns = [
        ndimage.map_coordinates(e, [index], order=order, mode="nearest") for e in np.eye(count)
    ]
    # A spline's far weights are denormal in float32, which makes the product crawl.
    matrix = np.array(columns).round(12).astype(np.float32)
    return np.moveaxis(
        np.tensordot(values.astype(np.float32, copy=False), matrix, (axis, 0)), -1, axis
    )


def _gaussian(patch: tuple[int, ...]) -> Array:
    z, y, x = (np.exp(-0.5 * ((np.arange(size) - size // 2) / (size / 8)) ** 2) for size in patch)
    return np.maximum(10 * z[:, None, None] * y[:, None] * x, _LEAST_FLOAT16).astype(np.float32)
