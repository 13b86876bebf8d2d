"""A signed-off scan with its contours, and how they are propagated onto a new scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inference.anatomy.organs import BODY, OPEN_ENDED
from inference.checks.calibration import without_offset
from inference.errors import Code, Refusal
from inference.image.geometry import Array, Geometry, Volume, enclosing_bounds, with_margin
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import Mask
from inference.image.parallel import parallel_map
from inference.image.resample import resample_upright
from inference.patient import mending, registration, small_structures
from inference.patient.change import changed_share
from inference.patient.skull import (
    MIN_SKULL_CORRELATION,
    MIN_SKULL_HEIGHT_MM,
    SkullFit,
    fit_skull,
    skull_base_mm,
)
from inference.pipeline.result import Segmentation

FINEST_MM = 1.0
# Around the skull base: the whole head, so that the skull can be compared.
_HEAD_MM = np.array([[-95.0, -125, -60], [95, 90, 70]])
_MARGIN_MM = 20.0
_TOO_LITTLE_SKULL = "This scan and the signed-off one share too little of the skull to compare them"
# Less than this beyond the signed-off scan is the registration's own error.
_MIN_COMPLETION_SHARE = 0.01
_CORD = "SpinalCord"
_CORD_DISTANCES_MM = (80, 120, 160, 200, 240)


class PropagatedContour(NamedTuple):
    """A signed-off contour on a new scan.

    `correlation` is that of the two scans around it, and `changed_share` how much of it lies in
    other tissue than before. If the signed-off scan cut it off, `beyond` is the rest of the organ
    as the general model draws it.
    """

    mask: Mask
    correlation: float
    changed_share: float = 0.0
    beyond: Mask | None = None


@dataclass(frozen=True, eq=False)
class Prior:
    """A signed-off scan and its masks. `landmarks_mm` come from a network, as a new scan's will."""

    volume: Volume
    masks: dict[str, Mask]
    landmarks_mm: dict[str, Array]

    @classmethod
    def of(cls, volume: Volume, masks: Mapping[str, Mask], found: Segmentation) -> "Prior":
        """Make a scan upright, and crop it to what is needed. `found` is the general model's."""
        source, landmarks_mm = volume.geometry, landmarks(found)
        organs = dict(masks)
        organs.pop(BODY, None)
        corners_mm = [source.bounds_mm(mask.box) for mask in organs.values()]
        corners_mm.append(skull_base_mm(_organs(landmarks_mm)) + _HEAD_MM)
        wanted_mm = with_margin(enclosing_bounds(corners_mm), _MARGIN_MM)
        spacing_zyx_mm = np.maximum(source.spacing_xyz_mm, FINEST_MM)[::-1]
        # On an ordinary scan this grid has the scan's own voxels.
        whole = Geometry.upright(source.bounds_mm(), spacing_zyx_mm)
        bounds_mm = whole.bounds_mm(whole.box_around(wanted_mm))
        crop = resample_upright(volume, bounds_mm, spacing_zyx_mm, 0.0)
        crop = without_offset(crop, found.offset_hu)
        moved = GriddedMasks(source, organs).on(crop.geometry)
        hu = crop.hu.round().clip(-1024, 32767).astype(np.int16)
        return cls(Volume(hu, crop.geometry), moved, landmarks_mm)

    def propagate(self, volume: Volume, found: Segmentation) -> dict[str, PropagatedContour]:
        """Move the contours onto a new scan. Refuse one that shows somebody else, or no skull."""
        landmarks_mm = landmarks(found)
        old, new, skull = self._fit_skull(volume, landmarks_mm)
        if skull.correlation < MIN_SKULL_CORRELATION:
            if skull.height_mm < MIN_SKULL_HEIGHT_MM:
                raise Refusal(Code.NO_SKULL, _TOO_LITTLE_SKULL)
            raise Refusal(
                Code.OTHER_ANATOMY,
                "The skull does not match the signed-off scan's (correlation "
                f"{skull.correlation:.2f}, {MIN_SKULL_CORRELATION} needed). Check the patient's ID",
            )
        pairs_mm = []
        for name, old_mm in self.landmarks_mm.items():
            is_below_skull = old_mm[2] < skull.old_centre_mm[2] - 40
            if is_below_skull and name in landmarks_mm:
                pairs_mm.append((old_mm, landmarks_mm[name]))
        warp = registration.register(old, new, skull, np.reshape(pairs_mm, (-1, 2, 3)))
        grid = volume.geometry

        def carry(name: str) -> PropagatedContour | None:
            mask = self.masks[name]
            if mask.volume_ml(self.volume.geometry) < small_structures.LARGEST_ML:
                moved = small_structures.propagate_small(mask, self.volume, volume, warp)
            else:
                moved = warp.propagate(mask, self.volume.geometry, grid)
            if moved is None:
                return None
            return PropagatedContour(
                moved,
                registration.local_correlation(moved, grid, warp, old, new),
                changed_share(moved, grid, warp, old, new),
                self._beyond(name, moved, found, warp),
            )

        carried = zip(self.masks, parallel_map(carry, self.masks), strict=True)
        return {name: contour for name, contour in carried if contour}

    def skull_correlation(self, volume: Volume, found: Segmentation) -> float:
        """Return how well another scan's skull matches this one's."""
        _, _, skull = self._fit_skull(volume, landmarks(found))
        return skull.correlation

    def _beyond(
        self, name: str, moved: Mask, found: Segmentation, warp: registration.Warp
    ) -> Mask | None:
        ends_mm = mending.ends_at_edge(name, self.masks[name], self.volume.geometry)
        if name not in found.masks or np.isinf(ends_mm).all():
            return None
        rest = mending.part_beyond(found.masks[name], found.geometry, warp, ends_mm)
        if rest is None:
            return None
        added = np.count_nonzero(rest.voxels & ~moved.within(rest.box))
        if added <= _MIN_COMPLETION_SHARE * np.count_nonzero(moved.voxels):
            return None
        return rest

    def _fit_skull(
        self, volume: Volume, new_mm: dict[str, Array]
    ) -> tuple[Volume, Volume, SkullFit]:
        """Return the old and the new scan as registration takes them, and the fit of the skulls."""
        old_mm = _organs(self.landmarks_mm)
        shifts_mm = [new_mm[name] - mm for name, mm in old_mm.items() if name in new_mm]
        if not shifts_mm:
            raise Refusal(Code.NO_SKULL, _TOO_LITTLE_SKULL)
        shift_mm = np.mean(shifts_mm, 0)
        bounds_mm = self.volume.geometry.bounds_mm()
        old = registration.registration_view(self.volume, bounds_mm)
        new = registration.registration_view(
            volume, with_margin(bounds_mm + shift_mm, [10, 30, 30])
        )
        return old, new, fit_skull(old, new, old_mm, new_mm)


def landmarks(found: Segmentation) -> dict[str, Array]:
    """Return each whole organ's centre, and points of the cord at set distances from the skull."""
    bounded = [name for name in found.masks if name not in OPEN_ENDED]
    chosen = [name for name in bounded if not found.masks[name].faces_reached.any()]
    if len(chosen) <= 2:
        chosen = bounded or list(found.masks)
    points_mm = {name: found.masks[name].centre_mm(found.geometry) for name in chosen}
    if _CORD in found.masks and "Brainstem" in points_mm:
        cord_mm = found.masks[_CORD].points_mm(found.geometry)
        distances_mm = np.linalg.norm(cord_mm - points_mm["Brainstem"], axis=1)
        for distance_mm in _CORD_DISTANCES_MM:
            near = np.abs(distances_mm - distance_mm) < 4
            if near.any():
                points_mm[f"{_CORD}@{distance_mm}"] = cord_mm[near].mean(0)
    return points_mm


def _organs(landmarks_mm: Mapping[str, Array]) -> dict[str, Array]:
    return {name: point_mm for name, point_mm in landmarks_mm.items() if "@" not in name}
