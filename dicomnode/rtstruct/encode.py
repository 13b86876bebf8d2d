"""The two long sequences of a structure set, encoded in bulk as implicit VR little endian.

pydicom would make an object of every element and number, which takes seconds.
"""

import struct
from collections.abc import Iterable, Sequence

from pydicom import uid
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from dicomnode.dicom.stack import Image
from dicomnode.rtstruct.trace import Contour

_ITEM = struct.pack("<HH", 0xFFFE, 0xE000)


def image_reference(image: Image) -> bytes:
    header, frame = image
    fields = [
        _element("ReferencedSOPClassUID", header.sop_class_uid.encode(), b"\0"),
        _element("ReferencedSOPInstanceUID", header.sop_instance_uid.encode(), b"\0"),
    ]
    if header.sop_class_uid != uid.CTImageStorage:
        fields.append(_element("ReferencedFrameNumber", b"%d" % (frame.index + 1)))
    return _item(fields)


def contour_item(contour: Contour, references: Sequence[bytes]) -> bytes:
    numbers = (contour.points_mm.round(3) + 0.0).ravel().tolist()
    return _item(
        [
            _element("ContourImageSequence", references[contour.slice_index]),
            _element("ContourGeometricType", b"CLOSED_PLANAR"),
            _element("NumberOfContourPoints", b"%d" % len(contour.points_mm)),
            _element("ContourData", (b"%.8g\\" * len(numbers) % tuple(numbers))[:-1]),
        ]
    )


def sequence(keyword: str, items: Iterable[bytes]) -> RawDataElement:
    value = b"".join(items)
    return RawDataElement(Tag(keyword), "SQ", len(value), value, 0, True, True)


def _item(fields: list[bytes]) -> bytes:
    value = b"".join(fields)
    return _ITEM + struct.pack("<I", len(value)) + value


def _element(keyword: str, value: bytes, padding: bytes = b" ") -> bytes:
    value += padding * (len(value) % 2)
    return struct.pack("<HHI", *divmod(tag_for_keyword(keyword) or 0, 0x10000), len(value)) + value
