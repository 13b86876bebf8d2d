"""Opening DICOM files that may be damaged."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import DataElement, Dataset, FileDataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from dicomnode.dicom.patient import PATIENT_KEYWORDS, Patient
from dicomnode.dicom.pydicom_patches import BoundedFile, parsing_limits
from inference.errors import Code, Refusal
from inference.image.geometry import Array

UNDEFINED_LENGTH = 0xFFFFFFFF
_BEFORE_PIXELS = 0x7FE00007
# pydicom first tries to read a keyword as a number, which takes longer than all the rest.
_tag = lru_cache(maxsize=1024)(Tag)


class EncodedInstance(NamedTuple):
    """A DICOM file that the node has made, and its SOP Instance UID."""

    uid: str
    file: bytes


def read_dataset(
    path: Path,
    *,
    pixels: bool = False,
    last_tag: int = _BEFORE_PIXELS,
    defer_bytes: int | None = None,
    only: Sequence[int] = (),
) -> FileDataset:
    """Read a file, with or without its preamble and meta information.

    Unless `pixels` is set, reading stops after `last_tag`. `only` lists the tags to keep.
    """
    # A Tag's own comparison is slow enough to show.
    stop = None if pixels else lambda tag, *_: int.__gt__(tag, last_tag)
    with BoundedFile(path) as file:
        dataset = read_partial(file, stop, defer_bytes, force=True, specific_tags=[*map(Tag, only)])
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Apply the parsing limits, and turn whatever pydicom raises on bad bytes into a Refusal.

    pydicom parses lazily, so the block must enclose the use of a dataset as well as its reading.
    """
    try:
        with parsing_limits():
            yield
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        refusal = _refusal_in(error)
        if refusal is None:
            raise damaged_file(path, " ".join(str(error).split())[:160]) from error
        if refusal.code is Code.TOO_LARGE:
            raise Refusal(refusal.code, f"{path.name}: {refusal.reason}") from None
        raise refusal from None


def _refusal_in(error: Exception) -> Refusal | None:
    """pydicom turns whatever goes wrong inside a sequence into an error of its own."""
    for candidate in error, error.__cause__ or error.__context__:
        if isinstance(candidate, Refusal):
            return candidate
    return None


def damaged_file(path: Path, detail: str) -> Refusal:
    """Return the refusal of a damaged file."""
    return Refusal(
        Code.DAMAGED_FILE,
        f"{path.name} is truncated or damaged ({detail}). Export or send it again.",
    )


def is_truncated(element: DataElement | RawDataElement | None) -> bool:
    """Return whether the file ended inside this value, which pydicom reads without complaint."""
    if not isinstance(element, RawDataElement) or element.length == UNDEFINED_LENGTH:
        return False
    return len(element.value or b"") < element.length


def get_optional(dataset: Dataset, keyword: str | int) -> Any:
    """Return a value that the node can do without: None if it is missing, cut or malformed."""
    try:
        element = dataset.get_item(_tag(keyword))
        if element is None or is_truncated(element):
            return None
        return dataset[element.tag].value
    except MemoryError:
        raise
    except Exception as error:
        # A file that is over a limit is refused all the same.
        if _refusal_in(error):
            raise
        return None


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return a value as text, or "" if it is missing, cut or malformed."""
    # PostgreSQL cannot store a NUL.
    return str(get_optional(dataset, keyword) or "").replace("\0", "").strip()


def get_numbers(dataset: Dataset, keyword: str, count: int) -> Array | None:
    """Return a value as `count` finite numbers, or None if it is anything else."""
    try:
        values = np.array(get_optional(dataset, keyword), float, ndmin=1)
    except (TypeError, ValueError):
        return None
    if values.shape != (count,) or not np.isfinite(values).all():
        return None
    return values


def get_items(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    """Return the items of a sequence that the node can do without. A malformed one has none."""
    items = get_optional(dataset, keyword)
    return items if isinstance(items, pydicom.Sequence) else []


def get_date_time(dataset: Dataset, event: str) -> str:
    """Return `<event>Date` and `<event>Time` as YYYYMMDDHHMMSS, or "" if there is no date."""
    day = re.sub(r"\D", "", get_text(dataset, f"{event}Date"))
    time = re.sub(r"\D", "", get_text(dataset, f"{event}Time"))
    if len(day) != 8:
        return ""
    return day + time[:6].ljust(6, "0")


def get_patient(dataset: Dataset) -> Patient:
    """Return what a dataset says of its patient."""
    # Trailing carets in a name mean nothing (PS3.5 6.2.1), and archives drop them.
    return Patient(*(get_text(dataset, keyword).rstrip("^") for keyword in PATIENT_KEYWORDS))


def attribute_reader(path: Path | None) -> Callable[[str], Sequence[str]]:
    """Return a function that gives the values of any attribute of a file, by its keyword.

    An attribute that is missing has none, as has every attribute of a damaged file or of no file.
    """

    @cache
    def read_values(keyword: str) -> Sequence[str]:
        if path is None:
            return []
        with suppress(Refusal), refusing_damage(path):
            value = read_dataset(path).get(keyword)
            values = value if isinstance(value, MultiValue | list) else [value]
            return [str(one) for one in values if one is not None]
        return []

    return read_values
