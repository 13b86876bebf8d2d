"""From the headers of one series to an ordered stack of slices. No file is opened here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dicomnode.dicom.ct.header import Frame, Header
from dicomnode.dicom.ct.missing_slices import MAX_STEP_MM, missing_positions
from dicomnode.dicom.patient import PATIENT_KEYWORDS
from inference.errors import Code, Refusal
from inference.hashing import sha256_v1
from inference.image.geometry import Array, Geometry, check_size

MIN_SLICES = 8
MAX_SLICES = 5000
_SAME_POSITION_MM = 0.02
_SAME_GRID_MM = 0.25
# No series is exported under more spellings of one patient, and each pair is compared.
_MAX_PATIENT_SPELLINGS = 20
# These may share a series with the CT without spoiling it.
IGNORABLE_CODES = (Code.LOCALIZER, Code.NOT_CT, Code.NOT_PLANNING_CT)


class StackImage(NamedTuple):
    """One slice: a frame, and the file that holds it."""

    header: Header
    frame: Frame

    def __str__(self) -> str:
        return f"{self.header.path.name} (z = {self.frame.origin_mm[2]:g} mm)"


class OverridableFault(NamedTuple):
    """A reason to refuse a stack that an operator may overrule, and what else they can do."""

    code: Code
    description: str
    remedy: str

    def refusal(self) -> Refusal:
        """Return it as a refusal."""
        return Refusal(self.code, f"{self.description}. {self.remedy}.")


@dataclass(frozen=True, eq=False)
class Stack:
    """The slices of one CT, in order.

    `copies` has, from feet to head, the images at each position. All but the first are repeats.
    """

    copies: tuple[tuple[StackImage, ...], ...]
    geometry: Geometry
    overridable_faults: tuple[OverridableFault, ...]

    @property
    def images(self) -> list[StackImage]:
        """One image for each position, from feet to head."""
        return [copies[0] for copies in self.copies]

    @property
    def header(self) -> Header:
        """A header, for what all slices share: patient, study, series and frame of reference."""
        return self.copies[0][0].header

    @property
    def digest(self) -> str:
        """A hash of the slices, however often and in whatever encoding they came."""
        names = [(header.sop_instance_uid, frame.index) for header, frame in self.images]
        return sha256_v1(names)

    @property
    def has_room_between(self) -> bool:
        """Whether the slices lie much further apart than they are thick.

        Every other slice of a series looks like a whole series, but for this.
        """
        thickness_mm = np.median([frame.thickness_mm for _, frame in self.images])
        return bool(0 < 1.5 * thickness_mm < self.geometry.spacing_zyx_mm[0])


def build_stack(headers: Sequence[Header], *, force: bool = False) -> Stack:
    """Order a series' slices, or refuse a series that is no single, whole planning CT.

    With `force`, the overridable faults are listed on the stack instead of being raised.
    """
    usable = _without_extra_images(_usable_headers(headers))
    _check_identity(usable)
    images = []
    for header in usable:
        for frame in header.frames:
            images.append(StackImage(header, frame))
    _check_grid(images)
    copies = _group_by_position(images)
    _check_copies(copies)
    _check_count(len(copies))
    first = images[0].frame
    slices = [group[0] for group in copies]
    origins_mm = np.array([image.frame.origin_mm for image in slices])
    geometry = Geometry(
        origins_mm, first.row_step_mm, first.column_step_mm, first.rows, first.columns
    )
    check_size(geometry)
    _check_step(geometry)
    faults = _overridable_faults(slices, geometry)
    if faults and not force:
        raise faults[0].refusal()
    return Stack(tuple(map(tuple, copies)), geometry, faults)


def _group_by_position(images: Sequence[StackImage]) -> list[list[StackImage]]:
    """Sort images along the slice normal, from feet to head, and group those in one position."""
    first = images[0].frame
    normal = np.cross(first.column_step_mm, first.row_step_mm)
    normal /= np.copysign(np.linalg.norm(normal), normal[2])
    groups: list[list[StackImage]] = []
    last_mm = -np.inf
    for image in sorted(images, key=lambda image: image.frame.origin_mm @ normal):
        position_mm = image.frame.origin_mm @ normal
        if position_mm - last_mm > _SAME_POSITION_MM:
            last_mm = position_mm
            groups.append([])
        groups[-1].append(image)
    return groups


def _usable_headers(headers: Sequence[Header]) -> list[Header]:
    """Return the CT slices. Raise the refusal of any file that the series cannot do without."""
    usable = [header for header in headers if header.frames]
    usable_uids = {header.sop_instance_uid for header in usable}
    ignorable = []
    for header in headers:
        if header.refusal is None or header.sop_instance_uid in usable_uids:
            continue
        if header.refusal.code not in IGNORABLE_CODES:
            raise header.refusal
        ignorable.append(header.refusal)
    if not usable:
        raise min(ignorable, key=lambda refusal: IGNORABLE_CODES.index(refusal.code))
    # Of several copies of an image, the one that says most about the patient stands for it.
    return sorted(
        usable, key=lambda header: (header.sop_instance_uid, header.patient.missing_values)
    )


def _without_extra_images(headers: list[Header]) -> list[Header]:
    """Leave out the few derived images, such as a MIP, that a scanner adds to its own slices.

    One that is like the slices stays, as it may be one of them.
    """
    originals = [header for header in headers if not header.is_derived]
    if len(originals) == len(headers) or 2 * _frame_count(originals) <= _frame_count(headers):
        return headers
    usual = originals[0]
    kept = []
    for header in headers:
        is_unlike = (
            _grid_difference(usual.frames[0], header.frames[0])
            or header.look_alike != usual.look_alike
        )
        if not (header.is_derived and is_unlike):
            kept.append(header)
    return kept


def _frame_count(headers: Sequence[Header]) -> int:
    return sum(len(header.frames) for header in headers)


def _check_step(geometry: Geometry) -> None:
    step_mm = geometry.spacing_zyx_mm[0]
    if step_mm > MAX_STEP_MM:
        raise Refusal(
            Code.TOO_FEW_SLICES,
            f"The slices lie {step_mm:.0f} mm apart; the limit is {MAX_STEP_MM:.0f} mm. "
            "Send the whole CT.",
        )


def _check_identity(headers: Sequence[Header]) -> None:
    """The message names tags and files, and not the patient's details, as it goes into notices."""
    studies = {header.study_uid: header for header in headers}
    frames = {header.frame_of_reference_uid: header for header in headers}
    differing = {
        "patient": _of_two_patients(headers),
        "study": list(studies.values()),
        "frame of reference": list(frames.values()),
    }
    for what, rivals in differing.items():
        if len(rivals) > 1:
            first, second = rivals[:2]
            theirs = _identity(second)
            tags = [tag for tag, value in _identity(first).items() if value != theirs[tag]]
            raise Refusal(
                Code.CONFLICTING_IMAGES,
                f"The slices do not all belong to one {what}: {StackImage(first, first.frames[0])} "
                f"and {StackImage(second, second.frames[0])} differ in {', '.join(tags)}. "
                "Find out which is right, and export that series with new UIDs.",
            )


def _identity(header: Header) -> dict[str, str]:
    return {
        **dict(zip(PATIENT_KEYWORDS, astuple(header.patient), strict=True)),
        "StudyInstanceUID": header.study_uid,
        "FrameOfReferenceUID": header.frame_of_reference_uid,
    }


def _of_two_patients(headers: Sequence[Header]) -> Sequence[Header]:
    """Return slices that disagree on the patient, who may be spelt anew in a second export."""
    spellings = list({header.patient: header for header in headers}.values())
    if len(spellings) > _MAX_PATIENT_SPELLINGS:
        return spellings
    for first, second in combinations(spellings, 2):
        if not first.patient.may_share_series_with(second.patient):
            return first, second
    # A second export may add a birth date or sex. A slice that alone has one is of another scan.
    by_details: dict[tuple[str, str], dict[str, Header]] = defaultdict(dict)
    for header in headers:
        details = header.patient.birth_date, header.patient.sex.upper()
        by_details[details][header.sop_instance_uid] = header
    count = len({header.sop_instance_uid for header in headers})
    if count in map(len, by_details.values()):
        return []
    return [next(iter(images.values())) for images in by_details.values()]


def _check_grid(images: Sequence[StackImage]) -> None:
    """The far corners of every slice must lie as those of every other do."""
    sides_mm = np.array([_sides_mm(frame) for _, frame in images])
    sizes = {(image.frame.rows, image.frame.columns): image for image in images}
    if len(sizes) > 1:
        first, second, *_ = sizes.values()
    elif np.ptp(sides_mm, axis=0).max() > _SAME_GRID_MM:
        most_varied_mm = sides_mm[:, np.ptp(sides_mm, axis=0).argmax()]
        first, second = images[int(most_varied_mm.argmin())], images[int(most_varied_mm.argmax())]
    else:
        return
    raise Refusal(
        Code.INCONSISTENT_SERIES,
        f"{first} and {second} differ in {_grid_difference(first.frame, second.frame)}. "
        "Send one reconstruction as one series.",
    )


def _sides_mm(frame: Frame) -> Array:
    return np.concatenate([frame.row_step_mm * frame.rows, frame.column_step_mm * frame.columns])


def _grid_difference(first: Frame, second: Frame) -> str:
    """Say in which tag two slices' grids differ, or return "" if they are the same."""
    if (first.rows, first.columns) != (second.rows, second.columns):
        sizes = [f"{frame.rows}×{frame.columns}" for frame in (first, second)]
        return f"Rows and Columns: {' against '.join(sizes)}"
    sides_mm = np.reshape([_sides_mm(first), _sides_mm(second)], (2, 2, 3))
    if np.ptp(sides_mm, axis=0).max() <= _SAME_GRID_MM:
        return ""
    lengths_mm = np.linalg.norm(sides_mm, axis=2)
    if np.ptp(lengths_mm, axis=0).max() <= _SAME_GRID_MM:
        return "ImageOrientationPatient"
    spacings = [f"{y:g}×{x:g} mm" for y, x in lengths_mm / (first.rows, first.columns)]
    return f"PixelSpacing: {' against '.join(spacings)}"


def _check_copies(copies: Sequence[Sequence[StackImage]]) -> None:
    """What the headers show of a conflict. Pixels are compared once they are decoded."""
    first_seen: dict[tuple[str, int], Sequence[StackImage]] = {}
    for group in copies:
        for image in group:
            if np.abs(image.frame.origin_mm - group[0].frame.origin_mm).max() > _SAME_GRID_MM:
                raise conflict(group[0], image, "a plane", "ImagePositionPatient")
            name = image.header.sop_instance_uid, image.frame.index
            if first_seen.setdefault(name, group) is not group:
                raise conflict(first_seen[name][0], image, "a UID", "ImagePositionPatient")


def conflict(first: StackImage, second: StackImage, shared: str, keyword: str) -> Refusal:
    """Return the refusal of two different images that claim to be one."""
    return Refusal(
        Code.CONFLICTING_IMAGES,
        f"{first} and {second} share {shared}, but differ in {keyword}. "
        "Export each scan or phase as a series with new UIDs.",
    )


def _check_count(slices: int) -> None:
    if slices < MIN_SLICES:
        raise Refusal(
            Code.TOO_FEW_SLICES,
            f"The series has {slices} of the {MIN_SLICES} slices needed. Send the whole CT.",
        )
    if slices > MAX_SLICES:
        raise Refusal(
            Code.TOO_LARGE,
            f"The series has {slices} slices; the limit is {MAX_SLICES}. Send thicker slices.",
        )


def _overridable_faults(
    images: Sequence[StackImage], geometry: Geometry
) -> tuple[OverridableFault, ...]:
    faults = []
    for header, _ in images:
        if header.look_alike:
            remedy = "Send the planning CT, or force this one"
            faults.append(
                OverridableFault(Code.NOT_PLANNING_CT, f"This is {header.look_alike}", remedy)
            )
            break
    thicknesses_mm = np.array([frame.thickness_mm for _, frame in images])
    missing_mm = missing_positions(geometry.axes_mm[0], thicknesses_mm)
    if missing_mm:
        z_mm = np.interp(missing_mm, geometry.axes_mm[0], geometry.slice_origins_mm[:, 2])
        listed = ", ".join(f"{z:g}" for z in z_mm[:20].round(2))
        description = f"No slice at z = {listed} mm"
        if len(z_mm) > 20:
            description += f" and {len(z_mm) - 20} more"
        faults.append(
            OverridableFault(
                Code.MISSING_SLICES, description, "Send what is missing, or force the series"
            )
        )
    return tuple(faults)
