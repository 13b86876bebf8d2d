"""Reading from a few contours how an organ's surface follows the CT."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from finetune.data.cohort import PreparedCase
from inference.image.geometry import Array
from inference.model.manifest import EdgeRule

_BONE_LIMITS_HU = np.arange(150, 610, 10)
# A limit explains a surface if it puts this share of the voxels beside it on their own side.
_SHARE_EXPLAINED = 0.85
# A limit that a contour's rim oversteps this often is not this department's.
_SHARE_OVERSTEPPED = 0.2
_NO_LIMITS = EdgeRule()


def fit_edge_rule(
    cases: Sequence[PreparedCase], name: str, inherited: EdgeRule | None
) -> EdgeRule | None:
    """Return the rule for an organ as `cases` have it contoured.

    One whose surface runs along the edge of bone follows that edge. Any other keeps those limits
    of its `inherited` rule that its contours respect.
    """
    rims = [_rims_hu(case, name) for case in cases if name in case.labels]
    inside_hu, outside_hu = (np.concatenate(own) for own in zip(*rims, strict=True))
    rule = inherited or _NO_LIMITS
    explained = [
        ((inside_hu >= limit_hu).mean() + (outside_hu < limit_hu).mean()) / 2
        for limit_hu in _BONE_LIMITS_HU
    ]
    if max(explained) >= _SHARE_EXPLAINED:
        low_hu = float(_BONE_LIMITS_HU[np.argmax(explained)])
        changes = {"low_hu": low_hu, "high_hu": _NO_LIMITS.high_hu, "grows": True}
        return rule.model_copy(update=changes)
    if (inside_hu < rule.low_hu).mean() > _SHARE_OVERSTEPPED:
        rule = rule.model_copy(update={"low_hu": _NO_LIMITS.low_hu, "grows": False})
    if (inside_hu > rule.high_hu).mean() > _SHARE_OVERSTEPPED:
        rule = rule.model_copy(update={"high_hu": _NO_LIMITS.high_hu})
    if rule == _NO_LIMITS:
        return None
    return rule


def _rims_hu(case: PreparedCase, name: str) -> tuple[Array, Array]:
    """Return the values of the voxels just inside a contour, and of those just outside it."""
    mask = case.labels[name].read()
    hu, inside = case.scan.read().hu[mask.box], mask.voxels
    inner_rim = inside & ~ndimage.binary_erosion(inside)
    outer_rim = ndimage.binary_dilation(inside) & ~inside
    return hu[inner_rim], hu[outer_rim]
