"""Reading the structure sets that planning systems write."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.files import (
    damaged_file,
    get_date_time,
    get_items,
    get_numbers,
    get_optional,
    get_patient,
    get_text,
    is_truncated,
    read_dataset,
    refusing_damage,
)
from dicomnode.dicom.patient import Patient
from dicomnode.dicom.pydicom_patches import MAX_CONTOUR_POINTS, too_large
from inference.errors import Code, Refusal
from inference.image.geometry import Array

_CONTOUR_DATA = 0x30060050
MAX_POINTS_IN_CONTOUR = 500_000
# Besides the standard's: some planning systems mark the planes that they fill in, or give none.
_CLOSED_TYPES = ("INTERPOLATED_PLANAR", "")


@dataclass(frozen=True, eq=False)
class Roi:
    """One ROI.

    `contours_mm` has only its closed polygons. `skipped_types` are the types of any others.
    """

    number: int
    name: str
    frame_of_reference_uid: str
    interpreted_type: str
    colour: tuple[int, ...] | None
    description: str
    contours_mm: tuple[Array, ...]
    fma_id: int | None = None
    generation: str = ""
    skipped_types: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class StructureSet:
    """An RT Structure Set.

    `series_uids` is empty where the file does not name its CT. `written` is a DICOM date-time.
    `unlisted_numbers` have contours, but no ROI that would name them.
    """

    sop_instance_uid: str
    label: str
    patient: Patient
    series_uids: frozenset[str]
    approval: str
    written: str
    rois: tuple[Roi, ...]
    unlisted_numbers: tuple[int, ...] = ()

    @property
    def frame_of_reference_uids(self) -> set[str]:
        """The frames of reference that its ROIs name."""
        return {roi.frame_of_reference_uid for roi in self.rois}

    def rois_in(self, frame_uid: str) -> list[Roi]:
        """Return the ROIs of one frame of reference, and those that name none."""
        return [roi for roi in self.rois if roi.frame_of_reference_uid in ("", frame_uid)]


@dataclass
class _Drawing:
    """What the ROI Contour Sequence holds under one number."""

    colour: tuple[int, ...] | None = None
    contours_mm: list[Array] = field(default_factory=list)
    skipped_types: set[str] = field(default_factory=set)


def read_structure_set(path: Path, *, contours: bool = True) -> StructureSet:
    """Read an RT Structure Set, or refuse a file that is none or is damaged.

    Without `contours` it is much quicker, and every ROI is empty.
    """
    with refusing_damage(path):
        dataset = read_dataset(path)
        if dataset.get("SOPClassUID") != uid.RTStructureSetStorage:
            raise Refusal(Code.INVALID_INPUT, f"{path} is not an RT Structure Set.")
        _check_complete(dataset, path)
        listed = _listed_rois(dataset)
        drawings = _read_drawings(dataset, listed) if contours else {}
        _check_numbers(listed, drawings, path)
        unlisted = [n for n, one in drawings.items() if one.contours_mm and n not in listed]
        return StructureSet(
            sop_instance_uid=get_text(dataset, "SOPInstanceUID"),
            label=get_text(dataset, "StructureSetLabel"),
            patient=get_patient(dataset),
            series_uids=frozenset(_referenced_series(dataset)),
            approval=get_text(dataset, "ApprovalStatus").upper(),
            written=get_date_time(dataset, "StructureSet"),
            rois=tuple(_join_rois(dataset, listed, drawings)),
            unlisted_numbers=tuple(unlisted),
        )


def _referenced_series(dataset: Dataset) -> Iterator[str]:
    for frame in _items(dataset, "ReferencedFrameOfReferenceSequence"):
        for study in _items(frame, "RTReferencedStudySequence"):
            for series in _items(study, "RTReferencedSeriesSequence"):
                if series.get("SeriesInstanceUID"):
                    yield series.SeriesInstanceUID


def _check_complete(dataset: Dataset, path: Path) -> None:
    for element in dataset.values():
        if is_truncated(element):
            raise damaged_file(path, f"it ends inside {element.tag}")
    for keyword in "StructureSetROISequence", "ROIContourSequence":
        if keyword not in dataset:
            raise damaged_file(path, f"no {keyword}")


def _listed_rois(dataset: Dataset) -> dict[int, list[Dataset]]:
    """Return the items of the Structure Set ROI Sequence by number. Each should have its own."""
    listed = defaultdict(list)
    for item in _items(dataset, "StructureSetROISequence"):
        number = _number(item, "ROINumber")
        if number is None:
            raise ValueError(f"ROI {get_text(item, 'ROIName')!r} has no ROINumber")
        listed[number].append(item)
    return dict(listed)


def _read_drawings(dataset: Dataset, listed: Mapping[int, list[Dataset]]) -> dict[int, _Drawing]:
    drawings: dict[int, _Drawing] = defaultdict(_Drawing)
    points_left = MAX_CONTOUR_POINTS
    for place, item in enumerate(_items(dataset, "ROIContourSequence"), 1):
        number, contours = _number(item, "ReferencedROINumber"), _items(item, "ContourSequence")
        if number is None:
            if contours:
                raise ValueError(f"item {place} of ROIContourSequence has no ReferencedROINumber")
            continue
        drawing = drawings[number]
        colour = get_numbers(item, "ROIDisplayColor", 3)
        if colour is not None:
            drawing.colour = tuple(map(int, colour.clip(0, 255)))
        for contour in contours:
            try:
                points_left -= _add_contour(drawing, contour, points_left)
            except ValueError as error:
                name = get_text(listed[number][0], "ROIName") if number in listed else number
                raise ValueError(f"ContourData of ROI {name!r} is not a list of points") from error
    return drawings


def _add_contour(drawing: _Drawing, contour: Dataset, points_left: int) -> int:
    """Add a contour if it encloses an area, and return the number of points that were kept."""
    kind = get_text(contour, "ContourGeometricType").upper()
    is_closed = kind in _CLOSED_TYPES or kind.startswith("CLOSED")
    if is_closed or kind == "OPEN_PLANAR":
        points_mm = _points_mm(contour, points_left)
        if len(points_mm) >= 3 and (is_closed or (points_mm[0] == points_mm[-1]).all()):
            drawing.contours_mm.append(points_mm)
            return len(points_mm)
    drawing.skipped_types.add("under three points" if is_closed else kind)
    return 0


def _check_numbers(
    listed: Mapping[int, list[Dataset]], drawings: Mapping[int, _Drawing], path: Path
) -> None:
    for number, items in listed.items():
        names = list(dict.fromkeys(get_text(item, "ROIName") for item in items))
        if len(names) > 1 and number in drawings and drawings[number].contours_mm:
            raise Refusal(
                Code.INVALID_INPUT,
                f"In {path.name}, {names[0]!r} and {names[1]!r} both have ROINumber {number}, so "
                "their contours cannot be told apart. Export the structure set again.",
            )


def _join_rois(
    dataset: Dataset, listed: Mapping[int, list[Dataset]], drawings: Mapping[int, _Drawing]
) -> Iterator[Roi]:
    """Join the three sequences that describe the ROIs, on their numbers."""
    types = {}
    fma_ids = {}
    for item in get_items(dataset, "RTROIObservationsSequence"):
        observed = _number(item, "ReferencedROINumber")
        types[observed] = get_text(item, "RTROIInterpretedType").upper()
        for code in get_items(item, "RTROIIdentificationCodeSequence"):
            value = get_text(code, "CodeValue")
            if get_text(code, "CodingSchemeDesignator") == "FMA" and value.isdecimal():
                fma_ids[observed] = int(value)

    for number, items in listed.items():
        drawing = drawings.get(number, _Drawing())
        for name, item in {get_text(item, "ROIName"): item for item in items}.items():
            yield Roi(
                number=number,
                name=name,
                frame_of_reference_uid=get_text(item, "ReferencedFrameOfReferenceUID"),
                interpreted_type=types.get(number, ""),
                colour=drawing.colour,
                description=get_text(item, "ROIDescription"),
                contours_mm=tuple(drawing.contours_mm),
                fma_id=fma_ids.get(number),
                generation=get_text(item, "ROIGenerationDescription"),
                skipped_types=tuple(sorted(drawing.skipped_types)),
            )


def _number(item: Dataset, keyword: str) -> int | None:
    number = get_numbers(item, keyword, 1)
    return None if number is None else int(number.item())


def _points_mm(contour: Dataset, points_left: int) -> Array:
    # Straight from the bytes: pydicom would make an object of every number.
    raw = contour.get_item(_CONTOUR_DATA)
    values = (raw.value or b"").strip(b" \0\\") if raw else b""
    if values.count(b"\\") >= 3 * min(points_left, MAX_POINTS_IN_CONTOUR):
        raise too_large(
            f"over {MAX_CONTOUR_POINTS:,} points, or {MAX_POINTS_IN_CONTOUR:,} in one contour"
        )
    if not values:
        return np.empty((0, 3))
    points_mm = np.array(values.split(b"\\"), float).reshape(-1, 3)
    if not np.isfinite(points_mm).all():
        raise ValueError("a contour point is not a number")
    return points_mm


def _items(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    """Return the items of a sequence whose loss would change the contours or whose they are."""
    items = get_items(dataset, keyword)
    if not items and keyword in dataset and get_optional(dataset, keyword) != []:
        raise ValueError(f"{keyword} is malformed")
    return items
