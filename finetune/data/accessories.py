"""Simulated things that lie on, in or under a patient, and that a network must not contour.

Each takes the place of air only, so no label changes.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from finetune.data.augment import smooth_noise
from inference.anatomy.organs import SKIN_HU
from inference.image.resample import AIR_HU
from inference.model.manifest import Spacing

_FAT_HU = -100.0
_BOLUS_HU = (-100, 100)
_PAROTID_HU = (-70, 20)


def add_bolus(rng: np.random.Generator, hu: Tensor, spacing_zyx_mm: Spacing) -> Tensor:
    """Cover a part of the skin with bolus or a thermoplastic mask, with or without a gap."""
    if (hu < SKIN_HU).all():
        return hu
    if rng.random() < 0.8:
        # Bolus that is as dense as a parotid is the hardest to tell from one.
        range_hu = _PAROTID_HU if rng.random() < 0.6 else _BOLUS_HU
        thickness_mm, material_hu = rng.uniform(3, 15), rng.uniform(*range_hu)
    else:
        thickness_mm, material_hu = rng.uniform(1.5, 4), rng.uniform(-500, 200)
    slices, rows, columns = hu.shape
    extent, unevenness = smooth_noise(rng, 2, 3, (slices, rows, columns))
    gap_mm = (rng.uniform(-7, 5) + 2 * unevenness).clamp(min=0)
    layer = _layer_on_skin(hu, spacing_zyx_mm, thickness_mm, gap_mm)
    return _fill_air(hu, layer * (8 * extent + 3).clamp(0, 1), material_hu)


def add_tight_bolus(rng: np.random.Generator, hu: Tensor, spacing_zyx_mm: Spacing) -> Tensor:
    """Cover all the skin with thick bolus of a fatty gland's density, with at most a faint seam."""
    if (hu < SKIN_HU).all():
        return hu
    gap_mm = torch.tensor(rng.uniform(-0.15, 0.3)).clamp(min=0)
    layer = _layer_on_skin(hu, spacing_zyx_mm, rng.uniform(6, 15), gap_mm)
    return _fill_air(hu, layer, rng.uniform(-80, 10))


def _layer_on_skin(
    hu: Tensor, spacing_zyx_mm: Spacing, thickness_mm: float, gap_mm: Tensor
) -> Tensor:
    """Return the share of each voxel that a layer above the skin takes up."""
    voxel_mm = float(np.mean(spacing_zyx_mm))
    distances_mm = ndimage.distance_transform_edt(hu.numpy() < SKIN_HU, spacing_zyx_mm)
    height_mm = torch.from_numpy(distances_mm.astype(np.float32)) - voxel_mm / 2
    cover = ((gap_mm + thickness_mm - height_mm) / voxel_mm + 0.5).clamp(0, 1)
    # Without a gap it also fills the air in the voxels that the skin runs through.
    under = ((gap_mm - height_mm) / voxel_mm + 0.5).clamp(0, 1) * (gap_mm / voxel_mm).clamp(max=1)
    return cover - under


def add_tube(rng: np.random.Generator, hu: Tensor, offsets_mm: Tensor) -> Tensor:
    """Put a tube, or a solid rod like a bite block, through air near the middle of the patch."""
    middle = tuple(slice(size // 4, size - size // 4) for size in hu.shape)
    in_air_mm = offsets_mm[middle][hu[middle] < SKIN_HU]
    if not len(in_air_mm):
        return hu
    from_centre_mm = offsets_mm - in_air_mm[rng.integers(len(in_air_mm))]
    direction = torch.from_numpy(rng.normal(0, [0.3, 1, 1]).astype(np.float32))
    direction /= direction.norm()
    along_mm = from_centre_mm @ direction
    across_mm = (from_centre_mm - along_mm[..., None] * direction).norm(dim=-1)
    if rng.random() < 0.5:
        radius_mm, length_mm, material_hu = rng.uniform(2, 6), 200.0, rng.uniform(50, 1500)
        cover = (1 - (across_mm - radius_mm).abs() / 2).clamp(0, 1)
    else:
        radius_mm, length_mm = rng.uniform(5, 15), rng.uniform(30, 80)
        material_hu = rng.uniform(-600, 600)
        cover = ((radius_mm - across_mm) / 2).clamp(0, 1)
    return _fill_air(hu, cover * (along_mm.abs() < length_mm / 2), material_hu)


def add_couch(rng: np.random.Generator, hu: Tensor, offsets_mm: Tensor) -> Tensor:
    """Fill some of the air with a slab or a shell: a couch or a head rest."""
    x_mm, y_mm, _ = offsets_mm.unbind(-1)
    depth_mm = y_mm + x_mm.square() * rng.uniform(-0.004, 0.008) - rng.uniform(50, 130)
    slab = (depth_mm > 0) & (depth_mm < rng.uniform(3, 25)) & (hu < -850)
    return torch.where(slab, rng.uniform(-800, 400), hu)


def _fill_air(hu: Tensor, cover: Tensor, material_hu: float) -> Tensor:
    """Replace the share `cover` of each voxel's air by the material."""
    air_share = ((_FAT_HU - hu) / (_FAT_HU - AIR_HU)).clamp(0, 1)
    return hu + air_share * cover.clamp(0, 1) * (material_hu - AIR_HU)
