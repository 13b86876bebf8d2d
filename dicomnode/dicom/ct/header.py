"""Reading what one file says of itself, without its pixels."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.ct import suitability
from dicomnode.dicom.files import (
    damaged_file,
    get_date_time,
    get_items,
    get_numbers,
    get_optional,
    get_patient,
    get_text,
    read_dataset,
    refusing_damage,
)
from dicomnode.dicom.patient import Patient
from dicomnode.dicom.pydicom_patches import check_image_size
from inference.errors import Code, Refusal
from inference.image.geometry import Array

_MODALITY = 0x00080060
# The functional groups of an Enhanced CT that hold what the node reads.
_MACROS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "CTXRayDetailsSequence"),
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
)


@dataclass(frozen=True, eq=False)
class Frame:
    """One CT slice. An Enhanced CT file has many, counted by `index`."""

    index: int
    origin_mm: Array
    row_step_mm: Array
    column_step_mm: Array
    rows: int
    columns: int
    thickness_mm: float
    slope: float
    intercept_hu: float


@dataclass(frozen=True, eq=False)
class Header:
    """The header of one file.

    It has either `frames` or a `refusal`, which says why it is no usable CT. `look_alike` is set
    for a cone-beam CT and the like. `scanned` is a DICOM date-time. An image `is_derived` if its
    ImageType says that it was computed from others.
    """

    path: Path
    sop_class_uid: str = ""
    sop_instance_uid: str = ""
    series_uid: str = ""
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    description: str = ""
    patient: Patient = field(default=Patient("", "", "", "", ""), repr=False)
    frames: tuple[Frame, ...] = ()
    look_alike: str = ""
    scanned: str = ""
    refusal: Refusal | None = None
    is_derived: bool = False


def read_header(path: Path) -> Header:
    """Read a file's header. A damaged file still names its series, as far as it can be read."""
    known = Header(path)
    try:
        with refusing_damage(path):
            dataset = read_dataset(path)
            known = _identify(path, dataset)
            return _with_ct_frames(dataset, known)
    except Refusal as refusal:
        # The traceback would keep the whole dataset alive.
        refused = replace(known, refusal=Refusal(refusal.code, refusal.reason))
    if not refused.sop_class_uid:
        return _other_than_a_slice(path) or refused
    return refused


def _identify(path: Path, dataset: Dataset) -> Header:
    meta = dataset.file_meta
    return Header(
        path,
        get_text(dataset, "SOPClassUID") or get_text(meta, "MediaStorageSOPClassUID"),
        get_text(dataset, "SOPInstanceUID") or get_text(meta, "MediaStorageSOPInstanceUID"),
        get_text(dataset, "SeriesInstanceUID"),
        get_text(dataset, "StudyInstanceUID"),
        get_text(dataset, "FrameOfReferenceUID"),
        get_text(dataset, "SeriesDescription"),
        get_patient(dataset),
    )


def _other_than_a_slice(path: Path) -> Header | None:
    """Return a header for a file that cannot be parsed, if its start shows that it is no slice."""
    with suppress(Refusal), refusing_damage(path):
        start = read_dataset(path, last_tag=_MODALITY)
        known = _identify(path, start)
        try:
            if uid.UID(known.sop_class_uid).keyword:
                suitability.check_kind(start, uid.UID(known.sop_class_uid))
        except Refusal as refusal:
            return replace(known, refusal=Refusal(refusal.code, refusal.reason))
    return None


def _with_ct_frames(dataset: Dataset, known: Header) -> Header:
    if not known.sop_class_uid:
        raise damaged_file(known.path, "no SOPClassUID")
    suitability.check_kind(dataset, uid.UID(known.sop_class_uid))
    views = [dataset]
    if known.sop_class_uid != uid.CTImageStorage or "ImagePositionPatient" not in dataset:
        views = _frame_views(dataset)
    # What is no slice is sorted out first, so that nothing else about it can be wrong.
    suitability.check_not_a_picture(views[0])
    directions = list(map(_directions, views))
    axial = [index for index, both in enumerate(directions) if _is_axial(both)]
    if not axial:
        raise Refusal(
            Code.NOT_PLANNING_CT,
            "This is a sagittal or coronal reformat (see its ImageOrientationPatient). "
            "Send the axial series.",
        )
    suitability.check_encoding(dataset.file_meta.TransferSyntaxUID)
    for keyword in "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID":
        if not get_text(dataset, keyword):
            raise damaged_file(known.path, f"no {keyword}")
    # A re-export may renew the series' date, and a replan may join the first scan's study.
    scanned = (
        get_date_time(dataset, "Acquisition")
        or get_date_time(dataset, "Series")
        or get_date_time(dataset, "Study")
    )
    return replace(
        known,
        frames=tuple(_read_frame(index, views[index], directions[index]) for index in axial),
        look_alike=suitability.look_alike(views[0]),
        scanned=scanned,
        is_derived=suitability.is_derived(dataset),
    )


def _frame_views(dataset: Dataset) -> list[Dataset]:
    """Return a dataset for each frame of an Enhanced CT, or else the dataset itself."""
    if "PerFrameFunctionalGroupsSequence" not in dataset:
        return [dataset]
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    own = dataset.PerFrameFunctionalGroupsSequence
    return [_flatten_frame(dataset, *shared, groups) for groups in own] or [dataset]


def _flatten_frame(dataset: Dataset, *groups: Dataset) -> Dataset:
    """One frame of an Enhanced CT, with its functional groups laid out as in a plain slice."""
    view = Dataset(dict(dataset.items()))
    for group in groups:
        for keyword in _MACROS:
            for item in get_items(group, keyword)[:1]:
                view.update(dict(item.items()))
    return view


def _directions(dataset: Dataset) -> Array:
    """Return the unit vectors along a row and along a column."""
    directions = _needed_numbers(dataset, "ImageOrientationPatient", 6).reshape(2, 3)
    if np.abs(directions @ directions.T - np.eye(2)).max() > 0.01:
        raise ValueError("ImageOrientationPatient is not two unit vectors at a right angle")
    return directions


def _read_frame(index: int, dataset: Dataset, directions: Array) -> Frame:
    along_row, along_column = directions
    row_mm, column_mm = _needed_numbers(dataset, "PixelSpacing", 2)
    if min(row_mm, column_mm) <= 0:
        raise ValueError("PixelSpacing is not positive")
    rows, columns = _pixels_along(dataset, "Rows"), _pixels_along(dataset, "Columns")
    check_image_size(rows, columns)
    thickness_mm = get_numbers(dataset, "SliceThickness", 1)
    return Frame(
        index,
        origin_mm=_needed_numbers(dataset, "ImagePositionPatient", 3),
        row_step_mm=along_column * row_mm,
        column_step_mm=along_row * column_mm,
        rows=rows,
        columns=columns,
        thickness_mm=0 if thickness_mm is None else abs(thickness_mm.item()),
        slope=_needed_numbers(dataset, "RescaleSlope", 1).item(),
        intercept_hu=_needed_numbers(dataset, "RescaleIntercept", 1).item(),
    )


def _needed_numbers(dataset: Dataset, keyword: str, count: int) -> Array:
    values = get_numbers(dataset, keyword, count)
    if values is None:
        raise ValueError(f"{keyword} is missing or malformed")
    return values


def _pixels_along(dataset: Dataset, keyword: str) -> int:
    count = get_optional(dataset, keyword)
    if not isinstance(count, int) or count < 2:
        raise ValueError(f"{keyword} is missing, malformed or under 2")
    return count


def _is_axial(directions: Array) -> bool:
    (x1, y1, _), (x2, y2, _) = directions.tolist()
    return abs(x1 * y2 - x2 * y1) > 0.7
