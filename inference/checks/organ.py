"""Checks on one contour: its size, its pieces, and what the scan shows there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from inference.anatomy.findings import ABSENT, Finding, Problem
from inference.anatomy.organs import (
    MAY_BE_CUT,
    OPEN_ENDED,
    RESECTABLE_GLANDS,
    catalogue_entry,
    other_side,
)
from inference.checks.scan import STREAKED_SHARE, streaked_share
from inference.image.components import BY_CORNERS, ConnectedComponents
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask
from inference.model.manifest import TypicalOrgan

# Of the typical volume in training. Few clinicians' contours in OpenKBP lie outside these.
_USUAL_RATIOS = (0.3, 3.0)
_OPEN_ENDED_RATIOS = (0.15, 5.0)
# Of the signed-off volume. A parotid may halve during treatment.
_SAME_PATIENT_RATIOS = (0.4, 2.0)
# So far beyond its likely range, a contour is of no use as a draft.
_ABSURD_RATIOS = (1 / 5, 3.0)
# Of the same gland on the other side. The least among 375 pairs in the starter's training was 0.44.
_LEAST_SHARE_OF_OTHER_SIDE = 0.4
_LOOSE_SHARE = 0.02
PARTLY_SCANNED = "reaches beyond the scan, so its volume and mean dose are those of a part"


@dataclass(frozen=True)
class OrganLimits:
    """How large a contour may be, and in how many pieces."""

    likely_ml: tuple[float, float] = (0, math.inf)
    max_pieces: int | None = None

    @classmethod
    def for_any_patient(cls, name: str, typical: Sequence[TypicalOrgan]) -> Self:
        """Take the catalogue's limits, unless it has none that suit the model's training cases."""
        entry = catalogue_entry(name)
        low_ml, high_ml = entry.likely_ml
        ratios = _USUAL_RATIOS
        if name in OPEN_ENDED:
            ratios = _OPEN_ENDED_RATIOS
        for organ in typical:
            catalogue_suits = low_ml < organ.volume_ml < high_ml < math.inf
            if organ.name == name and not catalogue_suits:
                low_ml, high_ml = np.multiply(ratios, organ.volume_ml)
        return cls((low_ml, high_ml), entry.max_pieces)

    @classmethod
    def after_sign_off(cls, name: str, signed: Mask | None, volume_ml: float) -> Self:
        """Take the limits from the patient's signed-off contour."""
        if signed is None:
            return cls()
        ratios = _SAME_PATIENT_RATIOS
        # A contour that ends with its scan says little about the organ's size.
        if name in OPEN_ENDED or signed.faces_reached.any():
            ratios = _OPEN_ENDED_RATIOS
        low_ml, high_ml = np.multiply(ratios, volume_ml)
        return cls((low_ml, high_ml), len(ConnectedComponents.of(signed.voxels, BY_CORNERS).sizes))


def check_organ(name: str, mask: Mask, volume: Volume, limits: OrganLimits) -> list[Finding]:
    """Return what is wrong with a contour. A finding that withholds the organ stands alone."""
    findings = [
        *_check_cut_off(name, mask),
        *_check_volume(name, mask, volume, limits),
        *_check_pieces(name, mask, limits),
        *_check_tissue(name, mask, volume),
        *_check_metal(name, mask, volume),
    ]
    return [finding for finding in findings if finding.problem in ABSENT] or findings


def check_gland_pairs(masks: Mapping[str, Mask], geometry: Geometry) -> Iterator[Finding]:
    """Find each gland that is far smaller than the other side's.

    Where a gland was removed, a network may draw a part of a lymph node beside its bed.
    """
    for name, mask in masks.items():
        other = masks.get(other_side(name))
        if name in RESECTABLE_GLANDS and other and not mask.faces_reached.any():
            own_ml, other_ml = mask.volume_ml(geometry), other.volume_ml(geometry)
            if own_ml < _LEAST_SHARE_OF_OTHER_SIDE * other_ml:
                yield Finding(name, Problem.UNEQUAL_SIDES, f"{_cc(own_ml)} and {_cc(other_ml)} cc")


def _check_cut_off(name: str, mask: Mask) -> Iterator[Finding]:
    if name not in MAY_BE_CUT and mask.faces_reached.any():
        yield Finding(name, Problem.CUT_OFF)


def _check_volume(name: str, mask: Mask, volume: Volume, limits: OrganLimits) -> Iterator[Finding]:
    volume_ml = mask.volume_ml(volume.geometry)
    low_ml, high_ml = limits.likely_ml
    detail = f"{_cc(volume_ml)} cc, expected {_cc(low_ml)} to {_cc(high_ml)}"
    if mask.faces_reached.any():
        low_ml = 0
    if not low_ml * _ABSURD_RATIOS[0] <= volume_ml <= high_ml * _ABSURD_RATIOS[1]:
        yield Finding(name, Problem.ABSURD_VOLUME, detail)
    elif not low_ml <= volume_ml <= high_ml:
        yield Finding(name, Problem.UNLIKELY_VOLUME, detail)


def _check_pieces(name: str, mask: Mask, limits: OrganLimits) -> Iterator[Finding]:
    if limits.max_pieces:
        sizes = np.sort(ConnectedComponents.of(mask.voxels, BY_CORNERS).sizes)
        if sizes[: -limits.max_pieces].sum() > _LOOSE_SHARE * sizes.sum():
            yield Finding(name, Problem.IN_PIECES, str(len(sizes)))


def _check_tissue(name: str, mask: Mask, volume: Volume) -> Iterator[Finding]:
    likely_hu = catalogue_entry(name).likely_hu
    if likely_hu:
        median_hu = np.median(volume.hu[mask.box][mask.voxels])
        if not likely_hu[0] <= median_hu <= likely_hu[1]:
            yield Finding(name, Problem.UNLIKELY_TISSUE, f"{median_hu:.0f} HU")


def _check_metal(name: str, mask: Mask, volume: Volume) -> Iterator[Finding]:
    if catalogue_entry(name).among_teeth:
        return
    share = streaked_share(volume, mask)
    if share > STREAKED_SHARE:
        yield Finding(name, Problem.METAL, f"{share:.0%} of it")


def remarks_on_extent(name: str, mask: Mask) -> list[str]:
    """Return a remark for an organ that the scan cuts through without a warning."""
    if name in MAY_BE_CUT - OPEN_ENDED and mask.faces_reached.any():
        return [PARTLY_SCANNED]
    return []


def without_withheld(masks: Mapping[str, Mask], findings: Sequence[Finding]) -> dict[str, Mask]:
    """Return the masks that no finding withholds."""
    withheld = {finding.organ for finding in findings if finding.problem in ABSENT}
    return {name: mask for name, mask in masks.items() if name not in withheld}


def _cc(volume_ml: float) -> str:
    if volume_ml >= 10:
        return f"{volume_ml:.0f}"
    return f"{volume_ml:.2g}"
