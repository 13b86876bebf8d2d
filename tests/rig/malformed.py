"""DICOM files in which one attribute is malformed, as no library would write them."""

import io
import struct
from itertools import pairwise

from pydicom import dcmread
from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag

_LONG_VRS = ("OB", "OD", "OF", "OL", "OV", "OW", "SQ", "UC", "UN", "UR", "UT")
# A VR, or None for the standard's, and the value's bytes.
MALFORMATIONS = {
    "empty": (None, b""),
    "words": (None, b"not known "),
    "odd length": (None, b"abc"),
    "many values": (None, b"1\\2\\3\\4\\5\\6\\7 "),
    "decimal comma": (None, b"2,5 "),
    "not a number": (None, b"NaN "),
    "binary": (None, b"\xff\x00\x81\x1b\xfe\x01"),
    "too long": (None, b"9" * 400),
    "as a float": ("FD", b"abc"),
    "as a number": ("IS", b"abcd"),
    "as a sequence": ("SQ", b"no item."),
    "as bytes": ("OB", b"\x01\x02\x03"),
    "unknown VR": ("ZZ", b"ab"),
    "empty, unknown VR": ("ZZ", b""),
}


def encoded(tag, malformation):
    """One element in explicit VR little endian."""
    vr, value = MALFORMATIONS[malformation]
    vr = vr or dictionary_VR(tag)[:2]
    length = struct.pack("<HI", 0, len(value)) if vr in _LONG_VRS else struct.pack("<H", len(value))
    return struct.pack("<HH", tag.group, tag.element) + vr.encode() + length + value


def with_malformed(file: bytes, malformation: str, *keywords: str) -> bytes:
    """Put attributes into a file in explicit VR little endian, in place of any that it has."""
    starts = {}
    for tag, element in dcmread(io.BytesIO(file)).items():
        value_start = element.value_tell if element.is_raw else element.file_tell
        starts[tag] = value_start - (12 if element.VR in _LONG_VRS else 8)
    places = [*starts.values(), len(file)]
    elements = {tag: file[slice(*span)] for tag, span in zip(starts, pairwise(places), strict=True)}
    for tag in map(Tag, keywords):
        elements[tag] = encoded(tag, malformation)
    return file[: places[0]] + b"".join(elements[tag] for tag in sorted(elements))
