"""nnU-Net v2's way from a CT to labels, step for step, so that imported models draw as at home."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import ndimage

from inference.image.geometry import Array, Box, Geometry, Volume, box_between, box_shape, box_start
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import Mask, bounding_box
from inference.image.parallel import parallel_map
from inference.image.resample import AIR_HU, resample
from inference.image.separable import BandedMatrix, apply_matrices
from inference.model.manifest import NnUnetPart, Resampling
from inference.onnx.networks import Network
from inference.onnx.sessions import to_device
from inference.onnx.sliding_window import SlidingWindow, WindowFilter
from inference.pipeline.nnunet_labels import to_label_map
from inference.pipeline.prepared_scan import PreparedScan

# The direction in patient coordinates that each letter of an orientation stands for.
DIRECTIONS = dict(zip("LPSRAI", np.concatenate([np.eye(3), -np.eye(3)]), strict=True))
_THICK_SLICE_RATIO = 3
_LEAST_FLOAT16 = 6e-8
_SKIN_MM = 6.0


@dataclass(frozen=True)
class NnUnetRunner:
    """Runs one imported nnU-Net configuration on a CT."""

    networks: Sequence[Network]
    part: NnUnetPart

    def draw(
        self, volume: Volume, head_shift_mm: Array, prepared: PreparedScan | None = None
    ) -> dict[str, Mask]:
        """Return masks on the volume's grid.

        With `prepared`, windows of air and couch are skipped.
        """
        grid = self._grid(volume.geometry, head_shift_mm)
        hu = resample(volume.hu, volume.geometry, grid, fill=AIR_HU)
        # Rounding undoes the noise of a resampling that only turned and flipped the array.
        parallel_map(lambda plane: plane.round(2, out=plane), hu)
        box = bounding_box(hu != 0)
        if box is None:
            return {}
        # nnU-Net reads the spacing from a NIfTI header, and its rounding of sizes can tell.
        spacing_mm = grid.spacing_zyx_mm.astype(np.float32).astype(float)
        part, shape = self.part, np.array(box_shape(box))
        target_mm = np.array([mm or spacing_mm[axis] for axis, mm in enumerate(part.spacing_mm)])
        coarse = np.maximum(np.rint(spacing_mm / target_mm * shape), 1).astype(int)
        values = resized(
            self._normalised(hu[box]), coarse, spacing_mm, target_mm, part.scan_resampling
        )
        del hu
        window_filter = None
        if prepared:
            patient = _patient_on(prepared, grid, box, coarse)
            window_filter = WindowFilter(patient, has_background=not part.regions_class_order)
        scores = self._scores(values, window_filter)
        back = resize_matrices(coarse, shape, target_mm, spacing_mm, part.score_resampling)
        label_map = to_label_map(scores, back, part.regions_class_order)
        masks = {}
        for name, labels in part.organs.items():
            mask = label_map.mask(labels, box)
            if mask:
                masks[name] = mask
        return GriddedMasks(grid, masks).on(volume.geometry)

    def _grid(self, scan: Geometry, head_shift_mm: Array) -> Geometry:
        """Return the scan's own grid, made regular, with the axes that the network expects."""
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

    def _normalised(self, hu: Array) -> Array:
        """Normalise `hu` in place, and return it."""
        mean, deviation = self.part.mean_and_deviation_hu or (hu.mean(), hu.std())

        def normalise(plane: Array) -> None:
            if self.part.range_hu:
                plane.clip(*self.part.range_hu, out=plane)
            plane -= mean
            plane /= max(deviation, 1e-8)

        parallel_map(normalise, hu)
        return hu

    def _scores(self, values: Array, window_filter: WindowFilter | None) -> Array:
        """Return each class's score as (class, z, y, x), and free the networks' memory."""
        part = self.part
        sliding = SlidingWindow(
            self.networks, part.patch, 1 - part.step, _gaussian, 0, part.mirror_axes
        )
        scores = sliding.predict(to_device(values, self.networks[0].device), window_filter)
        for network in self.networks:
            network.release_memory()
        return scores.take_all()


def _patient_on(prepared: PreparedScan, grid: Geometry, box: Box, shape: Array) -> Array:
    """Mark the patient and a voxel around, on `box` of `grid` once that is resized to `shape`."""
    first, scale = box_start(box), box_shape(box) / shape
    origin_mm = grid.to_patient(first + scale / 2 - 0.5)
    steps_mm = grid.directions * (grid.spacing_zyx_mm * scale)[:, None]
    resized_grid = Geometry.regular(origin_mm, steps_mm, np.maximum(shape, 2))
    whole = box_between((0, 0, 0), shape)
    return (
        resample(prepared.patient, prepared.coarse.geometry, resized_grid, whole, blur_mm=_SKIN_MM)
        > 0
    )


def resized(values: Array, shape: Array, from_mm: Array, to_mm: Array, how: Resampling) -> Array:
    """Resize with splines on voxel centres, without anti-aliasing, within the input's range."""
    thick = _thick_axis(from_mm, to_mm, how.separate_z)
    others = tuple(axis for axis in range(3) if axis != thick)
    low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
    own = resize_matrices(np.array(values.shape), shape, from_mm, to_mm, how)
    values = _along(values, own, others)
    values = values.clip(low, high, out=values)
    if thick is None:
        return values
    return _along(values, own, (thick,))


def resize_matrices(
    counts: Array, shape: Array, from_mm: Array, to_mm: Array, how: Resampling
) -> list[Array]:
    """Return a matrix per axis. Interpolation is linear, so it serves every line of voxels."""
    thick = _thick_axis(from_mm, to_mm, how.separate_z)
    orders = [how.order] * 3
    if thick is not None:
        orders[thick] = how.order_z
    return list(map(_matrix, counts.tolist(), shape.tolist(), orders))


def _thick_axis(from_mm: Array, to_mm: Array, separate_z: bool | None) -> int | None:
    """Return the axis along which nnU-Net resamples slice by slice, if there is one."""
    if separate_z is False:
        return None
    for spacing_mm in from_mm, to_mm:
        if separate_z or spacing_mm.max() / spacing_mm.min() > _THICK_SLICE_RATIO:
            if np.count_nonzero(spacing_mm == spacing_mm.max()) > 1:
                return None
            return int(spacing_mm.argmax())
    return None


def _along(values: Array, own: list[Array], axes: tuple[int, ...]) -> Array:
    chosen = list(map(np.eye, values.shape))
    for axis in axes:
        chosen[axis] = own[axis]
    return apply_matrices(values, list(map(BandedMatrix, chosen)))


@lru_cache(maxsize=16)
def _matrix(count: int, size: int, order: int) -> Array:
    if size == count:
        return np.eye(count, dtype=np.float32)
    index = count / size * (np.arange(size) + 0.5) - 0.5
    columns = [
        ndimage.map_coordinates(e, [index], order=order, mode="nearest") for e in np.eye(count)
    ]
    # A spline's far weights are below float32's precision, and would widen the band.
    return np.array(columns).T.round(8).astype(np.float32)


def _gaussian(patch: tuple[int, ...]) -> Array:
    z, y, x = (np.exp(-0.5 * ((np.arange(size) - size // 2) / (size / 8)) ** 2) for size in patch)
    return np.maximum(10 * z[:, None, None] * y[:, None] * x, _LEAST_FLOAT16).astype(np.float32)
