"""Long sequences, such as a structure set's, encoded in bulk as implicit VR little endian.

pydicom would make an object of every element and number, which takes seconds.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from pydicom import uid
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from dicomnode.dicom.ct.header import Header
from dicomnode.dicom.ct.stack import StackImage
from dicomnode.dicom.rtstruct.trace import Contour
from inference.image.geometry import Array

_TABLED_MM = 4000
_ITEM = struct.pack("<HH", 0xFFFE, 0xE000)


def image_reference(image: StackImage) -> bytes:
    """Encode one item of a Contour Image Sequence."""
    return item(frame_reference(image))


def instance_reference(header: Header) -> list[bytes]:
    """Encode the elements that name a file."""
    return [
        element("ReferencedSOPClassUID", header.sop_class_uid.encode(), b"\0"),
        element("ReferencedSOPInstanceUID", header.sop_instance_uid.encode(), b"\0"),
    ]


def frame_reference(image: StackImage) -> list[bytes]:
    """Encode the elements that name a slice: its file, and its frame in an Enhanced CT."""
    header, frame = image
    fields = instance_reference(header)
    if header.sop_class_uid != uid.CTImageStorage:
        fields.append(element("ReferencedFrameNumber", b"%d" % (frame.index + 1)))
    return fields


def contour_item(contour: Contour, references: Sequence[bytes]) -> bytes:
    """Encode one item of a Contour Sequence. `references` has each slice's image reference."""
    return item(
        [
            element("ContourImageSequence", references[contour.slice_index]),
            element("ContourGeometricType", b"CLOSED_PLANAR"),
            element("NumberOfContourPoints", b"%d" % len(contour.points_mm)),
            element("ContourData", decimals(contour.points_mm.ravel())),
        ]
    )


def decimals(values_mm: Array) -> bytes:
    """Encode values as decimal strings, to the micrometre.

    Each is put together from tables of its whole and its fractional part.
    """
    micrometres = np.rint(values_mm * 1000).astype(np.int64)
    whole, fraction = np.divmod(np.abs(micrometres), 1000)
    if whole.max() >= _TABLED_MM:
        return b"\\".join(b"%.8g" % value for value in micrometres / 1000)
    wholes, fractions = _tables()
    cells = np.empty(len(whole), [("whole", "S5"), ("fraction", "S5")])
    cells["whole"] = wholes[whole + _TABLED_MM * (micrometres < 0)]
    cells["fraction"] = fractions[fraction]
    return cells.tobytes().translate(None, b"\0")[:-1]


@cache
def _tables() -> tuple[Array, Array]:
    wholes = [b"%d" % mm for mm in range(_TABLED_MM)]
    wholes += [b"-" + whole for whole in wholes]
    fractions = [(b".%03d" % n).rstrip(b"0").rstrip(b".") + b"\\" for n in range(1000)]
    return np.array(wholes), np.array(fractions)


def encode_sequence(keyword: str, items: Iterable[bytes]) -> RawDataElement:
    """Wrap encoded items as an element that pydicom writes without parsing it."""
    value = b"".join(items)
    return RawDataElement(Tag(keyword), "SQ", len(value), value, 0, True, True)


def item(fields: list[bytes]) -> bytes:
    """Encode an item of a sequence. Its elements must be in the order of their tags."""
    value = b"".join(fields)
    return _ITEM + struct.pack("<I", len(value)) + value


def element(keyword: str, value: bytes, padding: bytes = b" ") -> bytes:
    """Encode an element. The value of a sequence is its items."""
    value += padding * (len(value) % 2)
    return struct.pack("<HHI", *divmod(tag_for_keyword(keyword) or 0, 0x10000), len(value)) + value
