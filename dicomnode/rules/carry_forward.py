"""Which ROIs of a signed-off structure set come forward to the next scan, and which do not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dicomnode.dicom.rtstruct.fill import fill_roi, usual_plane_step
from dicomnode.dicom.rtstruct.naming import unused_name
from dicomnode.dicom.rtstruct.read import Roi
from dicomnode.rules.roi_kinds import RoiKind, classify_roi
from dicomnode.rules.roi_matching import RoiMatch, best_matches, match_rois
from inference.anatomy.names import NameMap, plain_name
from inference.anatomy.organs import BODY
from inference.image.geometry import Geometry
from inference.image.mask import Mask
from inference.model.patient_record import Omission, OmittedRoi, RoiAppearance
from inference.patient.build import SignedContours


@dataclass(frozen=True)
class SignedRois:
    """The ROIs of one sign-off, and the names that they are matched by.

    `scan` is the number of its CT. `offered` are the organs that the node had sent for that CT, or
    None if it had sent nothing.
    """

    rois: Sequence[Roi]
    names: NameMap
    scan: int
    offered: Collection[str] | None


def select_rois(
    rois: Sequence[Roi], geometry: Geometry, names: NameMap, with_targets: bool
) -> SignedContours:
    """Fill the ROIs that come forward, and list the others."""
    signed = SignedContours()
    step = usual_plane_step(rois, geometry)
    for structure, match in _by_structure(rois, names).items():
        roi = match.roi
        omission = _omission(roi.name, match.kind, bool(roi.contours_mm), names, with_targets)
        if structure == BODY:
            # The outline is drawn afresh, under the clinic's name and colour.
            omission = None
        mask = None if omission else fill_roi(roi, geometry, step)
        if mask:
            signed.masks[structure] = mask
            signed.appearances[structure] = RoiAppearance(
                name=roi.name, colour=roi.colour, type=roi.interpreted_type
            )
            if match.kind is RoiKind.TARGET:
                signed.targets.add(structure)
        elif structure != BODY:
            reason = omission or Omission.OFF_SCAN
            signed.left_out.append(OmittedRoi(name=roi.name, structure=structure, reason=reason))
    return signed


def select_masks(
    masks: Mapping[str, Mask | None], names: NameMap, with_targets: bool
) -> SignedContours:
    """Do as `select_rois` for mask files, which have only a name. An empty one is None."""
    signed = SignedContours()
    for name, mask in masks.items():
        if names.is_derived(name):
            continue
        kind = classify_roi(name, "", names)
        omission = _omission(name, kind, mask is not None, names, with_targets)
        if mask and not omission:
            signed.masks[name] = mask
            if kind is RoiKind.TARGET:
                signed.targets.add(name)
        elif omission and name != BODY:
            signed.left_out.append(OmittedRoi(name=name, structure=name, reason=omission))
    return signed


def dropped_organs(history: Sequence[SignedRois]) -> list[OmittedRoi]:
    """Return the organs that earlier sign-offs name and the last does not. Oldest comes first.

    An organ that a later sign-off lacks has been deleted, and stays away. But on another scan the
    clinician cannot have deleted one that the node's result did not hold.
    """
    drawn_on: dict[str, int] = {}
    lacking: dict[str, OmittedRoi] = {}
    present: dict[str, RoiMatch] = {}
    for sign_off in history:
        for structure, match in present.items():
            if match.kind is RoiKind.ORGAN:
                reason = Omission.NOT_SIGNED_AGAIN if match.roi.contours_mm else Omission.EMPTY
                lacking[structure] = OmittedRoi(
                    name=match.roi.name, structure=structure, reason=reason
                )
        present = _by_structure(sign_off.rois, sign_off.names)
        for structure in present:
            lacking.pop(structure, None)
        for structure, one in lacking.items():
            was_seen = sign_off.offered is None or structure in sign_off.offered
            if not one.is_gone and (was_seen or drawn_on[structure] == sign_off.scan):
                lacking[structure] = one.model_copy(update={"reason": Omission.DELETED})
        drawn_on |= dict.fromkeys(present, sign_off.scan)
    return list(lacking.values())


def drawn_structures(rois: Iterable[Roi], names: NameMap) -> set[str]:
    """Return the organs, and other structures, that have contours among some ROIs."""
    return set(_by_structure([roi for roi in rois if roi.contours_mm], names))


def _omission(
    name: str, kind: RoiKind, is_drawn: bool, names: NameMap, with_targets: bool
) -> Omission | None:
    if kind is RoiKind.AID and names.ignores(name):
        return Omission.IGNORED
    if kind is RoiKind.AID:
        return Omission.AID
    if kind is RoiKind.TARGET and not (with_targets and is_drawn):
        return Omission.TARGET
    if not is_drawn:
        return Omission.EMPTY
    return None


def _by_structure(rois: Iterable[Roi], names: NameMap) -> dict[str, RoiMatch]:
    """Give each ROI a name of its own: its organ's if it has the best claim to that."""
    matches = match_rois(rois, names)
    rivals = defaultdict(list)
    for match in matches:
        if match.organ == "External" or match.roi.interpreted_type == "EXTERNAL":
            rivals[BODY].append(match)
        elif match.organ:
            rivals[match.organ].append(match)
    organ_of = {}
    for organ, candidates in rivals.items():
        # An empty ROI says that an organ is gone only if no other has it drawn.
        drawn = [match for match in candidates if match.roi.contours_mm] or candidates
        anatomy = [match for match in drawn if match.kind is RoiKind.ORGAN] or drawn
        organ_of[best_matches(anatomy)[0]] = organ
    taken = {organ.casefold() for organ in rivals}
    structures = {}
    for match in matches:
        structure = organ_of.get(match) or unused_name(plain_name(match.roi.name), taken)
        taken.add(structure.casefold())
        structures[structure] = match
    return structures
