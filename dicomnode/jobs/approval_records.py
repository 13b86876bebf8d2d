"""Reading what a structure set or plan says about approval."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import uid

from dicomnode.dicom.files import (
    get_date_time,
    get_patient,
    get_text,
    read_dataset,
    refusing_damage,
)
from dicomnode.dicom.rtstruct.read import StructureSet, read_structure_set
from dicomnode.rules.sign_off import ApprovalRecord
from inference.image.geometry import Array

PLAN_CLASSES = (uid.RTPlanStorage, uid.RTIonPlanStorage)


def read_approval_record(
    number: int,
    path: Path,
    direct: bool,
    own_results: Callable[[str], Iterable[Path]],
    *,
    contours: bool = True,
) -> ApprovalRecord:
    """Read a submission. `own_results` gives the node's own structure sets for a patient ID.

    Without `contours`, damage in them goes unnoticed.
    """
    with refusing_damage(path):
        dataset = read_dataset(path)
        record = ApprovalRecord(
            number,
            get_text(dataset, "SOPInstanceUID"),
            get_patient(dataset),
            approval=get_text(dataset, "ApprovalStatus").upper(),
        )
        if dataset.SOPClassUID in PLAN_CLASSES:
            references = dataset.get("ReferencedStructureSetSequence") or []
            return replace(
                record, plan_of=[get_text(item, "ReferencedSOPInstanceUID") for item in references]
            )
        written = get_date_time(dataset, "StructureSet")
        reviewed = get_date_time(dataset, "Review")
    structure_set = read_structure_set(path, contours=contours)
    return replace(
        record,
        direct=direct and not _is_echo(structure_set, own_results(record.patient.id)),
        written=written,
        dated=reviewed or written,
        series_uids=sorted(structure_set.series_uids),
        frame_uids=sorted(structure_set.frame_of_reference_uids),
    )


def _is_echo(structure_set: StructureSet, own_results: Iterable[Path]) -> bool:
    """Return whether it has the very contours of one of the node's results.

    UIDs, names and order do not count, because a TPS changes them on the way through.
    """
    theirs = _areas_and_centres(structure_set)
    for path in own_results:
        ours = _areas_and_centres(read_structure_set(path))
        if ours.shape == theirs.shape and np.allclose(theirs, ours, rtol=1e-4, atol=0.05):
            return True
    return False


def _areas_and_centres(structure_set: StructureSet) -> Array:
    """Return each ROI's enclosed area and centre by the shoelace formula, in order of area."""
    rows = []
    for roi in structure_set.rois:
        if not roi.contours_mm:
            continue
        sizes = [len(contour) for contour in roi.contours_mm]
        x, y, z = np.concatenate(roi.contours_mm).T
        next_x, next_y, _ = np.concatenate(
            [np.roll(contour, -1, 0) for contour in roi.contours_mm]
        ).T
        cross = x * next_y - next_x * y
        # Each contour counts as positive, whichever way it runs.
        signs = np.sign(np.add.reduceat(cross, np.cumsum([0, *sizes])[:-1]))
        cross *= np.repeat(signs, sizes)
        centre = np.stack([x + next_x, y + next_y, 3 * z]) @ cross / 3 / (cross.sum() or 1)
        rows.append([cross.sum() / 2, *centre])
    return np.array(sorted(rows))
