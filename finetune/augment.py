"""Random changes that make the training scans look like everyone else's."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from inference.geometry import Array
from inference.manifest import Shape
from inference.resample import AIR_HU


def random_pose(rng: np.random.Generator) -> Array:
    """A 3×3 matrix on (x, y, z). Heads nod further than they turn or lean."""
    spread = 2.2 if rng.random() < 0.2 else 1.0
    degrees = rng.normal(0, spread * np.array([6.0, 3.5, 4.5]))
    scale = np.exp(rng.normal(0, 0.06) + rng.normal(0, 0.035, 3))
    return Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * scale


def wrong_pose(rng: np.random.Generator) -> Array:
    """A pose in which real tissue no longer makes a head and neck."""
    degrees = [(180, 0, 0), (0, 180, 0), (0, 0, 180), (90, 0, 0), (-90, 0, 0), (0, 90, 0)]
    turn = Rotation.from_euler("xyz", degrees[rng.integers(len(degrees))], degrees=True)
    return turn.as_matrix() @ random_pose(rng) * rng.uniform(0.45, 1.1)


def smooth_noise(rng: np.random.Generator, channels: int, knots: int, shape: Shape) -> Tensor:
    coarse = torch.from_numpy(rng.standard_normal((1, channels, knots, knots, knots), np.float32))
    return functional.interpolate(coarse, shape, mode="trilinear", align_corners=True)[0]


def other_body(rng: np.random.Generator, shape: Shape) -> Tensor:
    """Blobs of fat, muscle, bone and gas: a stand-in for phantoms and unseen body parts."""
    tissue, gas = smooth_noise(rng, 2, int(rng.integers(4, 16)), shape)
    hu = torch.where(tissue < rng.uniform(-1.5, 0), -100.0, rng.uniform(0, 70))
    hu[tissue > rng.uniform(0.6, 1.4)] = rng.uniform(200, 1000)
    hu[gas > rng.uniform(0.6, 2.0)] = rng.uniform(AIR_HU, -700)
    hu[smooth_noise(rng, 1, 3, shape)[0] < -0.4] = AIR_HU
    return hu


def add_couch(rng: np.random.Generator, hu: Tensor, offsets_mm: Tensor) -> Tensor:
    """Fill some of the air with a slab or a shell: a couch, head rest or mask."""
    x_mm, y_mm, _ = offsets_mm.unbind(-1)
    depth_mm = y_mm + x_mm.square() * rng.uniform(-0.004, 0.008) - rng.uniform(50, 130)
    slab = (depth_mm > 0) & (depth_mm < rng.uniform(3, 25)) & (hu < -850)
    return torch.where(slab, rng.uniform(-800, 400), hu)


def vary_scanner(rng: np.random.Generator, hu: Tensor) -> Tensor:
    """Another calibration, reconstruction kernel and dose."""
    if rng.random() < 0.35:
        padded = functional.pad(hu[None], (1, 1, 1, 1), mode="replicate")[0]
        around = padded[:, 2:, 1:-1] + padded[:, :-2, 1:-1]
        around += padded[:, 1:-1, 2:] + padded[:, 1:-1, :-2]
        hu = torch.lerp(hu, around / 4, rng.uniform(-0.8, 0.8))
    hu = hu * rng.normal(1, 0.05) + rng.normal(0, 10)
    if rng.random() < 0.25:
        hu += torch.from_numpy(rng.standard_normal(hu.shape, np.float32)) * rng.uniform(0, 20)
    return hu
