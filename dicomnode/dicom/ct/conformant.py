"""A CT's header with its malformed attributes mended or dropped, for libraries that are strict."""

from collections.abc import Callable

from pydicom import Dataset, uid
from pydicom.charset import python_encoding
from pydicom.multival import MultiValue
from pydicom.valuerep import DA, TM

from dicomnode.dicom.files import get_numbers, get_optional, get_text

# Type 2, so scanners may leave them empty, but some leave them out.
_TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_DATES_AND_TIMES = {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}


def make_conformant(dataset: Dataset, step_mm: float) -> None:
    """Mend a header in place. `step_mm` stands in for a slice thickness that it lacks."""
    _drop_unreadable(dataset)
    for keyword in _TYPE_2_KEYWORDS:
        value = dataset.get(keyword) or ""
        setattr(dataset, keyword, value[0] if isinstance(value, MultiValue) else value)
    for keyword, parse in _DATES_AND_TIMES.items():
        setattr(dataset, keyword, _valid_or_empty(get_text(dataset, keyword), parse))
    sex = get_text(dataset, "PatientSex").upper()
    dataset.PatientSex = sex if sex in ("M", "F", "O") else ""
    terms = dataset.get("SpecificCharacterSet", "ISO_IR 6")
    if not terms or isinstance(terms, MultiValue) or terms not in python_encoding:
        # The text is decoded by now, and UTF-8 can hold all of it.
        dataset.SpecificCharacterSet = "ISO_IR 192"
    if get_numbers(dataset, "SpacingBetweenSlices", 1) is None:
        dataset.pop("SpacingBetweenSlices", None)
    if dataset.SOPClassUID == uid.CTImageStorage:
        dataset.pop("NumberOfFrames", None)
        if get_numbers(dataset, "SliceThickness", 1) is None:
            dataset.add_new("SliceThickness", "DS", f"{step_mm:g}")


def _drop_unreadable(dataset: Dataset) -> None:
    for tag in list(dataset.keys()):
        if tag.is_private or get_optional(dataset, tag) is None:
            del dataset[tag]
        elif dataset[tag].VR == "SQ":
            for item in dataset[tag].value:
                _drop_unreadable(item)


def _valid_or_empty(text: str, parse: Callable[[str], object]) -> str:
    try:
        parse(text)
    except ValueError:
        return ""
    return text
