"""Interpolation that treats each axis alone, as one weight matrix per axis."""

from collections.abc import Sequence

import numpy as np

from inference.image.geometry import Array
from inference.image.parallel import chunks, parallel_map

_OUTPUTS_AT_ONCE = 32
# About what a core's cache holds.
_VOXELS_AT_ONCE = 2**19


class BandedMatrix:
    """An (output, input) matrix, in blocks along its band: the cost is linear in both sizes."""

    def __init__(self, matrix: Array) -> None:
        self.size = len(matrix)
        self.used = used_inputs(matrix)
        matrix = matrix[:, self.used].astype(np.float32)
        self.blocks: list[tuple[slice, slice, Array]] = []
        for rows in chunks(self.size, _OUTPUTS_AT_ONCE):
            band = used_inputs(matrix[rows])
            self.blocks.append((rows, band, matrix[rows, band].copy()))

    def apply_to_rows(self, values: Array) -> Array:
        """Multiply along the last axis but one."""
        result = np.empty((*values.shape[:-2], self.size, values.shape[-1]), np.float32)
        for rows, band, block in self.blocks:
            np.matmul(block, values[..., band, :], out=result[..., rows, :])
        return result

    def apply_to_columns(self, values: Array, result: Array) -> None:
        """Multiply along the last axis, into `result`."""
        for rows, band, block in self.blocks:
            np.matmul(values[..., band], block.T, out=result[..., rows])


def apply_matrices(values: Array, weights: Sequence[BandedMatrix]) -> Array:
    """Multiply `values` along each of its three axes by that axis's matrix, as float32."""
    z, y, x = weights
    values = values[z.used, y.used, x.used]
    planes = np.empty((len(values), y.size, x.size), np.float32)

    def within_slices(part: slice) -> None:
        x.apply_to_columns(
            y.apply_to_rows(values[part].astype(np.float32, order="C")), planes[part]
        )

    def between_slices(block: tuple[slice, slice, Array]) -> None:
        rows, band, matrix = block
        np.matmul(matrix, planes.reshape(len(planes), -1)[band], out=result[rows])

    plane_size = max(values[0].size, planes[0].size)
    parallel_map(within_slices, chunks(len(values), max(_VOXELS_AT_ONCE // plane_size, 1)))
    result = np.empty((z.size, y.size * x.size), np.float32)
    parallel_map(between_slices, z.blocks, threaded=result.size > _VOXELS_AT_ONCE)
    return result.reshape(z.size, y.size, x.size)


def used_inputs(matrix: Array) -> slice:
    """Return the columns from the first to the last that has a weight."""
    needed = np.flatnonzero(matrix.any(0))
    return slice(needed[0], needed[-1] + 1)
