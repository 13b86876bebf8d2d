"""The frames of a Segmentation: their pixels, and the sequences that have an item for each.

They are encoded in bulk, as implicit VR little endian. highdicom takes a second over them.
"""

import struct
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.datadict import dictionary_description
from pydicom.tag import Tag

from dicomnode.dicom.ct.stack import Stack, StackImage
from dicomnode.dicom.pydicom_patches import keep_encoded_values
from dicomnode.dicom.rtstruct import encode
from inference.image.geometry import Geometry
from inference.image.mask import Mask
from inference.image.mask_algebra import intersection

# Frames follow one another without padding, and eight of any size end on a whole byte.
_FRAMES_AT_ONCE = 8
# The functional group and the attribute of each of a frame's Dimension Index Values.
_DIMENSIONS = (
    ("SegmentIdentificationSequence", "ReferencedSegmentNumber"),
    ("PlanePositionSequence", "ImagePositionPatient"),
)


class _Frame(NamedTuple):
    segment_number: int
    slice_index: int


def replace_frames(segmentation: Dataset, stack: Stack, masks: Sequence[Mask]) -> None:
    """Give a Segmentation a frame for each mask on each slice that it is in."""
    frames = []
    for number, mask in enumerate(masks, 1):
        for index in np.flatnonzero(mask.voxels.any(axis=(1, 2))):
            frames.append(_Frame(number, mask.box[0].start + int(index)))
    segmentation.NumberOfFrames = len(frames)
    segmentation.add_new("PixelData", "OW", _packed_pixels(frames, masks, stack.geometry))
    _describe_layout(segmentation, stack.geometry)
    overlaps = any(intersection(first, second) for first, second in combinations(masks, 2))
    segmentation.SegmentsOverlap = "YES" if overlaps else "NO"

    headers = dict.fromkeys(header for header, _ in stack.images)
    instances = [encode.item(encode.instance_reference(header)) for header in headers]
    series = [
        encode.element("ReferencedInstanceSequence", b"".join(instances)),
        encode.element("SeriesInstanceUID", stack.header.series_uid.encode(), b"\0"),
    ]
    sequences = {
        "ReferencedSeriesSequence": [encode.item(series)],
        "SourceImageSequence": instances,
        "PerFrameFunctionalGroupsSequence": _functional_groups(frames, stack),
    }
    for keyword, items in sequences.items():
        segmentation[keyword] = encode.encode_sequence(keyword, items)
    keep_encoded_values(segmentation)


def _describe_layout(segmentation: Dataset, grid: Geometry) -> None:
    """Undo what highdicom has concluded from the frame that stood in."""
    segmentation.pop("DimensionOrganizationType", None)
    (organization,) = segmentation.DimensionOrganizationSequence
    (shared,) = segmentation.SharedFunctionalGroupsSequence
    segmentation.DimensionIndexSequence = []
    for group, keyword in _DIMENSIONS:
        shared.pop(group, None)
        dimension = Dataset()
        dimension.DimensionOrganizationUID = organization.DimensionOrganizationUID
        dimension.DimensionIndexPointer = Tag(keyword)
        dimension.FunctionalGroupPointer = Tag(group)
        dimension.DimensionDescriptionLabel = dictionary_description(keyword)
        segmentation.DimensionIndexSequence.append(dimension)
    # Readers build their volume on this step, so it is stated only where it is even.
    (measures,) = shared.PixelMeasuresSequence
    measures.pop("SpacingBetweenSlices", None)
    step_mm = grid.spacing_zyx_mm[0]
    if np.allclose(np.diff(grid.axes_mm[0]), step_mm, rtol=0.01):
        measures.SpacingBetweenSlices = f"{step_mm:.9g}"


def _packed_pixels(frames: Sequence[_Frame], masks: Sequence[Mask], grid: Geometry) -> bytes:
    planes = np.empty((_FRAMES_AT_ONCE, grid.rows, grid.columns), bool)
    voxels = [mask.voxels for mask in masks]
    parts = []
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        group = frames[start : start + _FRAMES_AT_ONCE]
        planes.fill(False)
        for plane, (number, index) in zip(planes, group, strict=False):
            slices, rows, columns = masks[number - 1].box
            plane[rows, columns] = voxels[number - 1][index - slices.start]
        parts.append(np.packbits(planes[: len(group)], bitorder="little").tobytes())
    if sum(map(len, parts)) % 2:
        parts.append(b"\0")
    return b"".join(parts)


def _functional_groups(frames: Sequence[_Frame], stack: Stack) -> list[bytes]:
    images = stack.images
    used_slices = sorted({frame.slice_index for frame in frames})
    position_numbers = {index: number for number, index in enumerate(used_slices, 1)}
    derivations = {index: _derivation(images[index]) for index in used_slices}
    positions = {index: _position(images[index]) for index in used_slices}
    items = []
    for number, index in frames:
        dimensions = struct.pack("<II", number, position_numbers[index])
        content = encode.element("DimensionIndexValues", dimensions)
        segment = encode.element("ReferencedSegmentNumber", struct.pack("<H", number))
        groups = [
            derivations[index],
            _sequence_of_one("FrameContentSequence", content),
            positions[index],
            _sequence_of_one("SegmentIdentificationSequence", segment),
        ]
        items.append(encode.item(groups))
    return items


def _derivation(image: StackImage) -> bytes:
    purpose = _dicom_code("121322", "Source image for image processing operation")
    source = _sequence_of_one(
        "SourceImageSequence",
        *encode.frame_reference(image),
        encode.element("SpatialLocationsPreserved", b"YES"),
        _sequence_of_one("PurposeOfReferenceCodeSequence", purpose),
    )
    code = _sequence_of_one("DerivationCodeSequence", _dicom_code("113076", "Segmentation"))
    return _sequence_of_one("DerivationImageSequence", source, code)


def _position(image: StackImage) -> bytes:
    origin = b"\\".join(b"%.9g" % value_mm for value_mm in image.frame.origin_mm)
    return _sequence_of_one("PlanePositionSequence", encode.element("ImagePositionPatient", origin))


def _dicom_code(value: str, meaning: str) -> bytes:
    return (
        encode.element("CodeValue", value.encode())
        + encode.element("CodingSchemeDesignator", b"DCM")
        + encode.element("CodeMeaning", meaning.encode())
    )


def _sequence_of_one(keyword: str, *elements: bytes) -> bytes:
    return encode.element(keyword, encode.item(list(elements)))
