"""Opening DICOM files that may be damaged."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pydicom
from pydicom import DataElement, Dataset, uid
from pydicom.dataelem import RawDataElement

from inference.refusal import Code, Refusal

_UNDEFINED_LENGTH = 0xFFFFFFFF

# Real scanners break the rules for values daily, and pydicom's warnings quote patient data.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
pydicom.config.logger.disabled = True
warnings.filterwarnings("ignore", module=r"pydicom\.")


def read_dataset(path: Path, *, pixels: bool = False) -> Dataset:
    dataset = pydicom.dcmread(path, force=True, stop_before_pixels=not pixels)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


@contextmanager
def damage_refused(path: Path) -> Iterator[None]:
    """pydicom parses lazily, and what it raises on bad bytes shares no narrower base."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise damaged(path, " ".join(str(error).split())[:160]) from error


def damaged(path: Path, detail: str) -> Refusal:
    return Refusal(
        Code.DAMAGED_FILE,
        f"{path.name} is truncated or damaged ({detail}). Export or send it again.",
    )


def is_cut(element: DataElement | RawDataElement | None) -> bool:
    """pydicom reads a file that ends inside a value without complaint."""
    if not isinstance(element, RawDataElement) or element.length == _UNDEFINED_LENGTH:
        return False
    return len(element.value or b"") < element.length


def text(dataset: Dataset, keyword: str) -> str:
    """Empty if the value is missing, or only partly there."""
    return "" if is_cut(dataset.get_item(keyword)) else str(dataset.get(keyword) or "").strip()


def when(dataset: Dataset, event: str) -> str:
    """`<event>Date` and `<event>Time` as YYYYMMDDHHMMSS, which sorts; empty without a date."""
    day, time = (re.sub(r"\D", "", text(dataset, event + part)) for part in ("Date", "Time"))
    return day + time[:6].ljust(6, "0") if len(day) == 8 else ""
