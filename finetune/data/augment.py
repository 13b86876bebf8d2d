"""Random changes that make the training scans look like everyone else's."""

import numpy as np
import torch
from scipy import special
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from inference.image.geometry import Array
from inference.image.resample import AIR_HU
from inference.model.manifest import Shape, Spacing

# Each as often as planning CTs have it.
_SLICES_MM = (1.0, 1.25, 1.5, 2.0, 2.0, 2.5, 2.5, 2.5, 3.0, 3.0, 3.0, 3.3, 4.0)
_NODE_RADIUS_MM = (3.0, 8.0)


def random_pose(rng: np.random.Generator) -> Array:
    """Return a random rotation and scaling, as a 3×3 matrix on (x, y, z).

    Heads nod further than they turn or lean.
    """
    spread = 2.2 if rng.random() < 0.2 else 1.0
    degrees = rng.normal(0, spread * np.array([6.0, 3.5, 4.5]))
    scale = np.exp(rng.normal(0, 0.06) + rng.normal(0, 0.035, 3))
    return Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * scale


def wrong_pose(rng: np.random.Generator) -> Array:
    """Return a pose in which real tissue no longer makes a head and neck."""
    degrees = [(180, 0, 0), (0, 180, 0), (0, 0, 180), (90, 0, 0), (-90, 0, 0), (0, 90, 0)]
    turn = Rotation.from_euler("xyz", degrees[rng.integers(len(degrees))], degrees=True)
    return turn.as_matrix() @ random_pose(rng) * rng.uniform(0.45, 1.1)


def smooth_noise(rng: np.random.Generator, channels: int, knots: int, shape: Shape) -> Tensor:
    """Return Gaussian noise, interpolated between `knots` points along each axis."""
    coarse = torch.from_numpy(rng.standard_normal((1, channels, knots, knots, knots), np.float32))
    return functional.interpolate(coarse, shape, mode="trilinear", align_corners=True)[0]


def other_body(rng: np.random.Generator, shape: Shape) -> Tensor:
    """Return blobs of fat, muscle, bone and gas, in the place of phantoms and other body parts."""
    tissue, gas = smooth_noise(rng, 2, int(rng.integers(4, 16)), shape)
    hu = torch.where(tissue < rng.uniform(-1.5, 0), -100.0, rng.uniform(0, 70))
    hu[tissue > rng.uniform(0.6, 1.4)] = rng.uniform(200, 1000)
    hu[gas > rng.uniform(0.6, 2.0)] = rng.uniform(AIR_HU, -700)
    hu[smooth_noise(rng, 1, 3, shape)[0] < -0.4] = AIR_HU
    return hu


def replace_by_fat(rng: np.random.Generator, hu: Tensor, organ: Tensor) -> Tensor:
    """Return the scan after a resection. `organ` is from 0 outside to 1 inside."""
    bed = (_box_blur(organ) * rng.uniform(1.2, 3)).clamp(max=1).maximum(organ)
    strands_hu = smooth_noise(rng, 1, 24, _shape(hu))[0] * rng.uniform(0, 15)
    soft_tissue = (hu > -300) & (hu < 300)
    return torch.lerp(hu, strands_hu + rng.uniform(-115, -85), bed * soft_tissue)


def add_lymph_nodes(
    rng: np.random.Generator, hu: Tensor, bed: Tensor, offsets_mm: Tensor
) -> Tensor:
    """Put up to three oval nodes into the fat in and around `bed`, where a gland was."""
    bed_mm = offsets_mm[bed > 0.5]
    for _ in range(rng.integers(4)):
        beside_mm = torch.from_numpy(rng.normal(0, 6, 3).astype(np.float32))
        centre_mm = bed_mm[rng.integers(len(bed_mm))] + beside_mm
        radii_mm = rng.uniform(*_NODE_RADIUS_MM) * rng.uniform(0.75, 1.3, 3)
        axes = Rotation.random(random_state=rng).as_matrix() / radii_mm
        distance = ((offsets_mm - centre_mm) @ torch.from_numpy(axes).float()).norm(dim=-1)
        node = ((1 - distance) * radii_mm.mean() / 4 + 0.5).clamp(0, 1)
        fat = (hu > -200) & (hu < 0)
        hu = torch.lerp(hu, hu.clamp(min=rng.uniform(20, 90)), node * fat)
    return hu


def coarsen(rng: np.random.Generator, hu: Tensor, spacing_zyx_mm: Spacing) -> Tensor:
    """Return a sharp patch as it is served after a scanner measured it in larger, noisy voxels."""
    slice_mm = rng.choice(_SLICES_MM)
    pixel_mm = rng.uniform(0.8, 1.3) if rng.random() < 0.78 else rng.uniform(1.3, 5)
    # Large pixels come from a smooth reconstruction, or from keeping every nth small one.
    pixel_blur_mm = rng.uniform(0.1, 0.7) * (pixel_mm if rng.random() < 0.6 else 1)
    steps_mm = slice_mm, pixel_mm, pixel_mm
    blurs_mm = slice_mm * rng.uniform(0.25, 0.45), pixel_blur_mm, pixel_blur_mm
    measuring, serving = [], []
    for size, own_mm, step_mm, blur_mm in zip(
        hu.shape, spacing_zyx_mm, steps_mm, blurs_mm, strict=True
    ):
        ours_mm = np.arange(size) * own_mm
        step_mm = max(step_mm, own_mm)
        theirs_mm = np.arange(-rng.uniform(0, step_mm), ours_mm[-1] + step_mm, step_mm)
        distances_mm = np.abs(theirs_mm[:, None] - ours_mm)
        # A narrower profile would pick the nearest voxel, and so shift the picture.
        squares = (distances_mm / max(blur_mm, 0.35 * own_mm)) ** 2
        measuring.append(special.softmax(-squares / 2, axis=1))
        serving.append(np.maximum(1 - distances_mm.T / step_mm, 0))
    measured = _weighted(hu, measuring)
    noise = torch.from_numpy(rng.standard_normal(measured.shape, np.float32))
    if rng.random() < 0.6:
        noise = 2 * _mean_of_neighbours(noise) + noise / 2
    noise_hu = rng.uniform(2, 14) if rng.random() < 0.65 else rng.uniform(14, 32)
    return _weighted(measured + noise * noise_hu, serving)


def vary_scanner(rng: np.random.Generator, hu: Tensor) -> Tensor:
    """Return the patch with another calibration, reconstruction kernel and dose."""
    if rng.random() < 0.35:
        hu = torch.lerp(hu, _mean_of_neighbours(hu), rng.uniform(-0.8, 0.8))
    hu = hu * rng.normal(1, 0.05) + rng.normal(0, 10 if rng.random() < 0.85 else 35)
    if rng.random() < 0.25:
        hu += torch.from_numpy(rng.standard_normal(hu.shape, np.float32)) * rng.uniform(0, 20)
    return hu


def add_streaks(rng: np.random.Generator, hu: Tensor) -> Tensor:
    """Add noise that runs from left to right, as it does between the shoulders at a low dose."""
    shape = _shape(hu)
    knots = shape[0], shape[1], rng.integers(2, 9)
    coarse = torch.from_numpy(rng.standard_normal((1, 1, *knots), np.float32))
    streaks = functional.interpolate(coarse, shape, mode="trilinear", align_corners=True)[0, 0]
    return hu + streaks * rng.uniform(5, 35)


def _mean_of_neighbours(values: Tensor) -> Tensor:
    """The mean of each voxel's four neighbours in its slice."""
    padded = functional.pad(values[None], (1, 1, 1, 1), mode="replicate")[0]
    across_rows = padded[:, 2:, 1:-1] + padded[:, :-2, 1:-1]
    return (across_rows + padded[:, 1:-1, 2:] + padded[:, 1:-1, :-2]) / 4


def _box_blur(values: Tensor) -> Tensor:
    return functional.avg_pool3d(values[None], 3, stride=1, padding=1)[0]


def _weighted(values: Tensor, weights_zyx: list[Array]) -> Tensor:
    """Weighted means along each axis. Each matrix is (output, input)."""
    for weights in weights_zyx:
        shares = torch.from_numpy((weights / weights.sum(1, keepdims=True)).round(6)).float()
        values = torch.tensordot(values, shares, ([0], [1]))
    return values


def _shape(values: Tensor) -> Shape:
    slices, rows, columns = values.shape
    return slices, rows, columns
