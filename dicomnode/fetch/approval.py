"""Choosing the structure set that counts for each CT, by the rules of a sign-off."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset, uid

from dicomnode.dicom.files import get_text, read_dataset, refusing_damage
from dicomnode.dicom.rtstruct.write import MANUFACTURER
from dicomnode.jobs.approval_records import read_approval_record
from dicomnode.rules.sign_off import (
    ApprovalRecord,
    CtScan,
    SignOffDecision,
    SignOffStatus,
    decide_sign_offs,
)

_REFERENCED_FRAMES = 0x30060010


@dataclass(frozen=True)
class RtFile:
    """A structure set or plan. `image_uids` are the images that a structure set lists, by series.

    `is_draft` is set for a result of dicomnode's own that nobody has marked as approved.
    """

    path: Path
    record: ApprovalRecord
    is_draft: bool
    image_uids: dict[str, set[str]]


def read_rt_file(number: int, path: Path) -> RtFile:
    """Read a structure set or plan, or refuse a file that is damaged or neither."""
    record = read_approval_record(
        number, path, direct=False, own_results=lambda _: (), contours=False
    )
    with refusing_damage(path):
        start = read_dataset(path, last_tag=_REFERENCED_FRAMES)
        is_own = start.SOPClassUID == uid.RTStructureSetStorage and (
            get_text(start, "Manufacturer") == MANUFACTURER
        )
        is_draft = is_own and record.approval != "APPROVED"
        return RtFile(path, record, is_draft, _referenced_images(start))


def choose_structure_sets(
    records: Sequence[ApprovalRecord], scans: Sequence[CtScan], include_unapproved: bool
) -> list[SignOffDecision]:
    """Return the latest approved structure set of each CT, and those whose CT is not there.

    With `include_unapproved`, a CT that has none gets its latest that is not rejected.
    """
    decisions = decide_sign_offs(records, scans)
    if include_unapproved:
        served = {one.scan for one in decisions if one.status is SignOffStatus.CURRENT}
        approved = {one.record.id for one in decisions}
        for one in decide_sign_offs([replace(record, direct=True) for record in records], scans):
            if one.scan not in served and one.record.id not in approved:
                decisions.append(replace(one, basis=""))
    return [one for one in decisions if one.status in (SignOffStatus.CURRENT, SignOffStatus.NO_CT)]


def _referenced_images(dataset: Dataset) -> dict[str, set[str]]:
    image_uids = {}
    for frame in dataset.get("ReferencedFrameOfReferenceSequence") or []:
        for study in frame.get("RTReferencedStudySequence") or []:
            for series in study.get("RTReferencedSeriesSequence") or []:
                images = series.get("ContourImageSequence") or []
                image_uids[get_text(series, "SeriesInstanceUID")] = {
                    get_text(image, "ReferencedSOPInstanceUID") for image in images
                }
    return image_uids
