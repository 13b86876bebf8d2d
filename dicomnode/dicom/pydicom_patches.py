"""Every change that the node makes to pydicom, and every use of its internals.

They are why `setup.cfg` pins its minor version. pydicom has no limits on what a file may cost to
parse, so its reader is wrapped here. Each limit is far above what scanners and planning systems
write. The wrapper also corrects a wrong VR on text, which pydicom would fail to convert.
"""

import io
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pydicom
from pydicom import Dataset, charset, filereader
from pydicom._dicom_dict import DicomDictionary
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.pixels.utils import _get_jpg_parameters

from inference.errors import Code, Refusal

MAX_INFLATED_BYTES = 256 * 2**20
MAX_NESTING = 32
MAX_ELEMENTS = 1_000_000
MAX_ITEMS = 200_000
# For text and numbers, of which pydicom makes an object each. ContourData is read apart.
MAX_VALUE_BYTES = 2 * 2**20
MAX_PIXELS_A_SIDE = 4096
MAX_CONTOUR_POINTS = 10_000_000
_CONTOUR_DATA = 0x30060050
_BULK_VRS = ("OB", "OD", "OF", "OL", "OV", "OW", "SQ", "UN", "UT", "OB or OW")
_TEXT_VRS = frozenset(("AE", "AS", "CS", "DA", "DT", "LO", "LT", "PN", "SH", "ST", "TM", "UI"))


@dataclass
class _Usage:
    elements: int = 0
    items: int = 0
    depth: int = 0


_usage: ContextVar[_Usage | None] = ContextVar("usage", default=None)
_read_elements, _read_item = filereader.data_element_generator, filereader.read_sequence_item
_corrected_encoding = charset._python_encoding_for_corrected_encoding


@contextmanager
def parsing_limits() -> Iterator[None]:
    """Count what is parsed inside the block against the limits.

    pydicom parses lazily, so this must enclose the use of a dataset as well as its reading.
    """
    token = _usage.set(_Usage())
    try:
        yield
    finally:
        _usage.reset(token)


class BoundedFile(io.BufferedReader):
    """A file in which a value that claims 4 GB gets no buffer of that size."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.size = os.fstat(self.fileno()).st_size

    def read(self, size: int | None = -1, /) -> bytes:
        """Read no more than the file holds."""
        if size is not None:
            size = min(size, self.size)
        return super().read(size)


def check_image_size(rows: int, columns: int) -> None:
    """Refuse an image that is over the limit."""
    if max(rows, columns) > MAX_PIXELS_A_SIDE:
        raise too_large(f"an image over {MAX_PIXELS_A_SIDE} pixels wide or high")


def too_large(what: str) -> Refusal:
    """Return the refusal of a file that has `what`."""
    return Refusal(Code.TOO_LARGE, f"It has {what}. No scanner or planning system writes that.")


def jpeg_size(stream: bytes) -> tuple[int, int, int]:
    """Return the rows, columns and samples that a JPEG or JPEG-LS codestream claims."""
    parameters = _get_jpg_parameters(stream)
    return parameters["height"], parameters["width"], parameters["components"]


def keep_encoded_values(dataset: Dataset) -> None:
    """Make pydicom write a dataset's raw elements as they are, in its own character set."""
    dataset.set_original_encoding(True, True, dataset._character_set)


def _read_elements_limited(*arguments: Any, **options: Any) -> Iterator[Any]:
    usage = _usage.get() or _Usage()
    for element in _read_elements(*arguments, **options):
        usage.elements += 1
        if usage.elements > MAX_ELEMENTS:
            raise too_large(f"over {MAX_ELEMENTS:,} elements")
        if element.is_raw and len(element.value or b"") > MAX_VALUE_BYTES:
            known = dictionary_VR(element.tag) if dictionary_has_tag(element.tag) else "UN"
            bulk = known in _BULK_VRS and element.VR in (None, *_BULK_VRS)
            if not bulk and element.tag != _CONTOUR_DATA and not element.tag.is_private:
                raise too_large(f"over {MAX_VALUE_BYTES // 2**20} MiB in {element.tag}")
        if isinstance(element, RawDataElement) and element.VR:
            yield _with_text_vr(element)
        else:
            yield element


def _with_text_vr(element: RawDataElement) -> RawDataElement:
    """Give an attribute of text the standard's VR, whichever the file states."""
    known = _text_vrs().get(int(element.tag), element.VR)
    if known == element.VR:
        return element
    return element._replace(VR=known, value=element.value or b"")


@cache
def _text_vrs() -> dict[int, str]:
    return {tag: entry[0] for tag, entry in DicomDictionary.items() if entry[0] in _TEXT_VRS}


def _read_item_limited(*arguments: Any, **options: Any) -> Any:
    usage = _usage.get() or _Usage()
    usage.items += 1
    if usage.items > MAX_ITEMS:
        raise too_large(f"over {MAX_ITEMS:,} sequence items")
    if usage.depth > MAX_NESTING:
        raise too_large(f"sequences nested over {MAX_NESTING} deep")
    usage.depth += 1
    try:
        return _read_item(*arguments, **options)
    finally:
        usage.depth -= 1


def _inflate_limited(deflated: bytes, window_bits: int) -> bytes:
    inflater = zlib.decompressobj(window_bits)
    inflated = inflater.decompress(deflated, MAX_INFLATED_BYTES + 1)
    if len(inflated) > MAX_INFLATED_BYTES:
        raise too_large(f"over {MAX_INFLATED_BYTES // 2**20} MiB once it is inflated")
    if not inflater.eof:
        raise EOFError("the deflated data is cut short")
    return inflated


# Real scanners break the rules for values daily, and pydicom's warnings quote patient data.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
pydicom.config.logger.disabled = True
warnings.filterwarnings("ignore", module=r"pydicom\.")

# pydicom falls back on its default for any unknown character set, unless the name holds a NUL.
vars(charset).update(
    _python_encoding_for_corrected_encoding=lambda name: _corrected_encoding(name.replace("\0", ""))
)
vars(filereader).update(
    data_element_generator=_read_elements_limited,
    read_sequence_item=_read_item_limited,
    zlib=SimpleNamespace(decompress=_inflate_limited, MAX_WBITS=zlib.MAX_WBITS),
)
