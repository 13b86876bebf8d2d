"""What a clinician did to each organ that the node had drawn."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dicomnode.dicom.files import damage_refused, read_dataset, text
from dicomnode.evaluation.metrics import measure
from dicomnode.monitoring.records import Outcome
from dicomnode.rtstruct.fill import fill
from dicomnode.rtstruct.read import Roi, read_structure_set
from dicomnode.rtstruct.signed import kind_of
from dicomnode.rtstruct.style import TARGET_TYPES, RoiStyle
from inference.geometry import Geometry
from inference.mask import Mask
from inference.names import Names, fold, plain_name
from inference.organs import BODY

# A TPS resamples contours on their way through, even those that nobody touches.
UNTOUCHED_DICE = 0.98
_KEPT = ("dice", "hd95_mm", "added_path_length_mm", "reference_ml", "prediction_ml")


@dataclass(frozen=True)
class Sent:
    roi: Roi
    model: str


def read_sent(path: Path, styles: Mapping[str, RoiStyle], names: Names) -> dict[str, Sent]:
    """By organ, whatever the destination calls it. The body and targets are left out."""
    with damage_refused(path):
        dataset = read_dataset(path)
        models = {
            item.ROINumber: text(item, "ROIGenerationDescription")
            for item in dataset.StructureSetROISequence
        }
        # The file's own word counts first: the config may have changed since.
        coded = {
            item.ReferencedROINumber: text(code, "CodeMeaning")
            for item in dataset.RTROIObservationsSequence
            for code in item.get("RTROIIdentificationCodeSequence", [])
        }
    renamed = {style.name: organ for organ, style in styles.items()}
    sent = {}
    for roi in read_structure_set(path).rois:
        organ = coded.get(roi.number) or renamed.get(roi.name) or names.organ(roi.name)
        target = not organ and kind_of(roi.name, roi.interpreted_type, names) == "target"
        if not (target or organ in (BODY, "External") or roi.interpreted_type in TARGET_TYPES):
            sent[organ or plain_name(roi.name)] = Sent(roi, models[roi.number])
    return sent


def measure_edits(
    sent: Mapping[str, Roi],
    signed: Sequence[Roi],
    lacking: Collection[str],
    geometry: Geometry,
    names: Names,
    tolerance_mm: float,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each organ's figures. `lacking` are those that the node should have drawn, and did not."""
    for organ in sorted({*sent, *lacking}):
        ours = sent.get(organ)
        theirs = _counterparts(organ, ours, signed, names)
        if len(theirs) > 1:
            continue
        final = fill(theirs[0].contours_mm, geometry) if theirs else None
        if final:
            drawn = fill(ours.contours_mm, geometry) if ours else None
            yield organ, _figures(final, drawn, geometry, tolerance_mm)
        elif ours:
            yield organ, {"outcome": Outcome.REMOVED}


def _counterparts(organ: str, ours: Roi | None, signed: Sequence[Roi], names: Names) -> list[Roi]:
    """Where the clinic keeps a copy under its own name beside ours, the copy is what it uses."""
    drawn = [roi for roi in signed if roi.contours_mm]
    kept = [roi for roi in drawn if ours and fold(roi.name) == fold(ours.name)]
    own = [roi for roi in drawn if names.organ(roi.name) == organ and roi not in kept]
    return [roi for roi in own if roi.name == organ] or own or kept


def _figures(
    final: Mask, drawn: Mask | None, geometry: Geometry, tolerance_mm: float
) -> dict[str, Any]:
    figures = measure(final, drawn, geometry, tolerance_mm)
    untouched = figures["dice"] >= UNTOUCHED_DICE and figures["surface_dice"] > 0.999
    return {key: round(figures[key], 3) for key in _KEPT} | {
        "outcome": Outcome.ACCEPTED if untouched else Outcome.EDITED if drawn else Outcome.MISSED,
        "edited_percent": round(100 * (1 - figures["surface_dice"]), 2),
    }
