"""Which ROIs of a signed-off structure set are anatomy, and so come forward to the next scan."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dicomnode.rtstruct.fill import fill
from dicomnode.rtstruct.read import Roi
from dicomnode.rtstruct.style import TARGET_TYPES
from inference.geometry import Geometry
from inference.mask import Mask
from inference.names import Names, plain_name
from inference.organs import BODY
from inference.patient.record import Look

_ANATOMY_TYPES = ("", "ORGAN", "AVOIDANCE", "CAVITY")
_TARGET = re.compile(r"^i?[gcip]tv", re.IGNORECASE)
# Margins, rings, subtractions, optimisation aids and things that are not the patient.
_AID = re.compile(
    r"\+|\d ?[mc]m|%|\d ?c?gy|[^i][gcip]tv|[gcip]tv.*- ?[a-z]{4}|^[z_]|prv|ring|marg|avoid"
    r"|exten|expan|wall|shell|couch|table|bolus|mask|marker|wire|dose|art[ie]fact|override"
    r"|equivalent"
    r"|(?<![a-z])(opti?(?![a-z]| ?(chiasm|n))|pv|obj|eval|old|air|bb|iso|isocent[a-z]*|exp|skin"
    r"|rest|help|temp|tmp|test|nt|rvr|outline|and)(?![a-z])",
    re.IGNORECASE,
)


@dataclass
class Signed:
    """`masks` by organ, or by ROI name where that spells none. `targets` names some of them."""

    masks: dict[str, Mask] = field(default_factory=dict)
    looks: dict[str, Look] = field(default_factory=dict)
    targets: set[str] = field(default_factory=set)


def kind_of(name: str, interpreted_type: str, names: Names) -> str:
    """One of "organ", "target" and "aid"."""
    if names.ignores(name):
        return "aid"
    if names.organ(name):
        return "organ"
    if _AID.search(name):
        return "aid"
    if interpreted_type in TARGET_TYPES or _TARGET.match(name):
        return "target"
    return "organ" if interpreted_type in _ANATOMY_TYPES else "aid"


def select(rois: Iterable[Roi], geometry: Geometry, names: Names, with_targets: bool) -> Signed:
    """Of several ROIs that spell one organ, only one with its exact name stands for it."""
    signed = Signed()
    kinds = {roi: kind_of(roi.name, roi.interpreted_type, names) for roi in rois if roi.contours_mm}
    keys = {roi: _key(roi, names) for roi in kinds}
    for roi, kind in kinds.items():
        if kind == "aid" or (kind == "target" and not with_targets):
            continue
        key = keys[roi]
        if list(keys.values()).count(key) > 1 and roi.name != key:
            key = plain_name(roi.name)
        if key not in signed.masks and (mask := fill(roi.contours_mm, geometry)):
            signed.masks[key] = mask
            signed.looks[key] = Look(name=roi.name, colour=roi.colour, type=roi.interpreted_type)
            if kind == "target":
                signed.targets.add(key)
    return signed


def select_masks(masks: dict[str, Mask], names: Names, with_targets: bool) -> Signed:
    """The same for mask files, which have a name and nothing else."""
    kinds = {name: kind_of(name, "", names) for name in masks}
    targets = {name for name in masks if kinds[name] == "target" and with_targets}
    chosen = {name: masks[name] for name in masks if kinds[name] == "organ" or name in targets}
    return Signed(chosen, {}, targets)


def _key(roi: Roi, names: Names) -> str:
    organ = names.organ(roi.name) or plain_name(roi.name)
    return BODY if organ == "External" else organ
