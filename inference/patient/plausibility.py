"""Could a clinician have meant these contours? They are held against the general model's."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from inference.engine import Segmentation
from inference.geometry import Array, Geometry
from inference.manifest import Organ
from inference.mask import Mask
from inference.organs import OPEN_ENDED, other_side, side_of
from inference.patient.prior import landmarks
from inference.refusal import Code, Refusal

# Wide, because protocols differ threefold and a gland may be half resected.
VOLUME_RATIOS = (0.1, 5.0)
LARGEST_ORGAN_ML = 6000
SHIFT_MM = 5.5
_SHIFT_GAIN = 0.1
_MIDLINE_MM = 10.0


def check_sign_off(
    masks: Mapping[str, Mask], found: Segmentation, typical: Sequence[Organ]
) -> None:
    """`masks` are organs, on the grid of `found`."""
    grid = found.geometry
    swapped = [f"{name} lies on the wrong side" for name in on_wrong_side(masks, found)]
    faults = [*swapped, *_absurd(masks, grid, typical), *_shifted(masks, found)]
    if faults:
        raise Refusal(
            Code.IMPLAUSIBLE_CONTOURS, f"{'; '.join(faults)}. Correct it, and sign off again."
        )


def on_wrong_side(masks: Mapping[str, Mask], found: Segmentation) -> list[str]:
    x_mm = {
        name: mask.centre_mm(found.geometry)[0] for name, mask in masks.items() if side_of(name)
    }
    seen_mm = landmarks(found)
    midline_mm = np.median([mm[0] for n, mm in seen_mm.items() if not side_of(n)] or [np.nan])
    wrong = []
    for name, own_mm in x_mm.items():
        outward = 1 if side_of(name) == "L" else -1
        twin_mm = x_mm.get(other_side(name))
        crossed = twin_mm is not None and (own_mm - twin_mm) * outward < _MIDLINE_MM
        # A turned head takes both eyes past the midline, so a twin is the better guide.
        if crossed or (twin_mm is None and (own_mm - midline_mm) * outward < -_MIDLINE_MM):
            wrong.append(name)
    return wrong


def _absurd(masks: Mapping[str, Mask], grid: Geometry, typical: Sequence[Organ]) -> list[str]:
    limits_ml = {organ.name: np.multiply(VOLUME_RATIOS, organ.volume_ml) for organ in typical}
    faults = []
    for name, mask in masks.items():
        least_ml, most_ml = limits_ml.get(name, (0, LARGEST_ORGAN_ML))
        partial = name in OPEN_ENDED or mask.faces_reached.any()
        volume_ml = mask.volume_ml(grid)
        if volume_ml > most_ml * (2 if name in OPEN_ENDED else 1) or (
            volume_ml < least_ml and not partial
        ):
            faults.append(f"{name} has an unlikely volume of {volume_ml:.1f} cm³")
    return faults


def _shifted(masks: Mapping[str, Mask], found: Segmentation) -> list[str]:
    """Organs that all fit much better after one and the same move belong to another scan."""
    grid = found.geometry
    pairs = [(m, found.masks[name]) for name, m in masks.items() if name in found.masks]
    if len(pairs) < 3:
        return []
    rng = np.random.default_rng(0)
    samples = [(rng.choice(drawn.points_mm(grid), 1500), seen) for drawn, seen in pairs]

    def fit(shift_mm: Array) -> Array:
        return np.array([_share_inside(points + shift_mm, seen, grid) for points, seen in samples])

    shift_mm = np.zeros(3)
    for step_mm in 8, 8, 4, 2, 1:
        moves_mm = shift_mm + step_mm * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)
        shift_mm = max(moves_mm, key=lambda move: fit(move).mean() - 1e-3 * np.linalg.norm(move))
    gains = fit(shift_mm) - fit(np.zeros(3))
    if (distance_mm := np.linalg.norm(shift_mm)) > SHIFT_MM and np.median(gains) > _SHIFT_GAIN:
        return [f"The contours lie about {distance_mm:.0f} mm off the anatomy"]
    return []


def _share_inside(points_mm: Array, mask: Mask, grid: Geometry) -> float:
    index = (grid.to_index(points_mm) - mask.offset_zyx).T
    return float(ndimage.map_coordinates(mask.levels, index, float, order=1).mean() / 255)
