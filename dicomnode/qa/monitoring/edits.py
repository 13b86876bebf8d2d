"""What a clinician did to each organ that the node had drawn."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dicomnode.dicom.output_rois import DERIVED
from dicomnode.dicom.rtstruct.fill import fill_roi
from dicomnode.dicom.rtstruct.read import Roi, read_structure_set
from dicomnode.dicom.rtstruct.style import TARGET_TYPES
from dicomnode.qa.evaluation.metrics import measure
from dicomnode.qa.monitoring.trends import EditOutcome
from dicomnode.rules.roi_kinds import RoiKind
from dicomnode.rules.roi_matching import RoiMatch, best_matches, match_rois
from inference.anatomy.names import NameMap, fold, plain_name
from inference.anatomy.organs import BODY, organ_with_code
from inference.image.geometry import Geometry
from inference.image.mask import Mask

# A TPS resamples contours on their way through, even those that nobody touches.
UNTOUCHED_DICE = 0.98
_STORED_FIGURES = ("dice", "hd95_mm", "added_path_length_mm", "reference_ml", "prediction_ml")


def read_sent(path: Path, names: NameMap) -> dict[str, Roi]:
    """Read one of the node's own structure sets, by organ, whatever the destination calls it.

    The body, targets, and a template's derived and empty structures are left out.
    """
    sent: dict[str, Roi] = {}
    for match in match_rois(read_structure_set(path).rois, names):
        if match.roi.generation == DERIVED or not match.roi.contours_mm:
            continue
        # The node wrote this file, so its code is right whatever the name map says today.
        organ = organ_with_code(match.roi.fma_id) or match.organ
        is_target = match.kind is RoiKind.TARGET or match.roi.interpreted_type in TARGET_TYPES
        if not is_target and organ not in (BODY, "External"):
            # A template may send an organ a second time, under another name.
            sent.setdefault(organ or plain_name(match.roi.name), match.roi)
    return sent


def measure_edits(
    sent: Mapping[str, Roi],
    signed: Sequence[RoiMatch],
    missed: Collection[str],
    geometry: Geometry,
    tolerance_mm: float,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each organ's figures. Those of `missed` that were not sent count as missed.

    Of several ROIs with an equal claim to an organ, the most edited counts: the others are copies
    that nobody worked on.
    """
    for organ in sorted({*sent, *missed}):
        ours = sent.get(organ)
        drawn = fill_roi(ours, geometry) if ours else None
        measured = []
        for theirs in _counterparts(organ, ours, signed):
            final = fill_roi(theirs, geometry)
            if final:
                measured.append(_figures(final, drawn, geometry, tolerance_mm))
        if measured:
            figures = max(measured, key=lambda one: (one["edited_percent"], -one["dice"]))
        elif ours:
            figures = {"outcome": EditOutcome.REMOVED}
        else:
            continue
        yield organ, figures | {"tolerance_mm": tolerance_mm}


def _counterparts(organ: str, ours: Roi | None, signed: Sequence[RoiMatch]) -> list[Roi]:
    """Return the signed-off ROIs that stand for an organ which the node sent as `ours`.

    Where the clinic keeps a copy under its own name beside ours, the copy is what it uses.
    """
    under_our_name = []
    under_their_name = []
    for match in signed:
        if not match.roi.contours_mm:
            continue
        if ours and fold(match.roi.name) == fold(ours.name):
            under_our_name.append(match)
        elif match.organ == organ:
            under_their_name.append(match)
    return [match.roi for match in best_matches(under_their_name) or under_our_name]


def _figures(
    final: Mask, drawn: Mask | None, geometry: Geometry, tolerance_mm: float
) -> dict[str, Any]:
    figures = measure(final, drawn, geometry, tolerance_mm)
    if drawn is None:
        outcome = EditOutcome.MISSED
    elif figures["dice"] >= UNTOUCHED_DICE and figures["surface_dice"] > 0.999:
        outcome = EditOutcome.ACCEPTED
    else:
        outcome = EditOutcome.EDITED
    stored: dict[str, Any] = {key: round(figures[key], 3) for key in _STORED_FIGURES}
    stored["outcome"] = outcome
    stored["edited_percent"] = round(100 * (1 - figures["surface_dice"]), 2)
    return stored
