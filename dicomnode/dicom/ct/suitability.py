"""What the tags say against contouring an image."""

import re

from pydicom import Dataset, uid

from dicomnode.dicom.files import get_optional, get_text
from inference.errors import Code, Refusal

CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
LOSSLESS_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
)
# These may hold lossless data too, and keep the bit depth when they do not.
READABLE_SYNTAXES = (*LOSSLESS_SYNTAXES, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)

# Any other value of Modality is taken for a slip, and the SOP class decides.
_OTHER_MODALITIES = r"MR|PT|NM|US|CR|DX|MG|XA|RF|OT|SC|SR|RT[A-Z]+|(CB|MV)CT"
# Values of ImageType that scanners give to dose reports, protocol pages and screenshots.
_PICTURES = r"screen[ _]?(save|shot|capture)|dose[ _]?(info|report)|\bprot\b"
_CONE_BEAM = r"cbct|cone.?beam"
_LOOK_ALIKES = (
    ("a cone-beam CT", "ImageType", _CONE_BEAM),
    ("a cone-beam CT", "SeriesDescription", _CONE_BEAM),
    (
        "a cone-beam CT",
        "ManufacturerModelName",
        rf"{_CONE_BEAM}|on.?board imager|patient verification|\b(xvi|obi|pva)\b",
    ),
    ("a megavoltage CT", "ImageType", r"mvct"),
    ("a megavoltage CT", "SeriesDescription", r"mvct|ctrue"),
    ("a megavoltage CT", "KVP", r"^\d{4,5}(\.|$)"),
    ("a reformat", "ImageType", r"reformat|\b(mpr|mip|minip|vrt)\b"),
    (
        "a dual-energy map",
        "ImageType",
        r"\bmat_|material|eff_atomic_num|electron_density|iodine|\b(vnc|zeff|gsi md)\b",
    ),
    ("a dual-energy map", "RescaleType", r"^(z_eff|edw?|mgml|pct|hu_mod)$|mg/|ug/"),
)


def check_kind(dataset: Dataset, sop_class: uid.UID) -> None:
    """Refuse what is no CT slice at all."""
    modality = get_text(dataset, "Modality").upper()
    if sop_class not in CT_CLASSES or re.fullmatch(_OTHER_MODALITIES, modality):
        kind = modality if sop_class in CT_CLASSES else sop_class.name.removesuffix(" Storage")
        raise Refusal(Code.NOT_CT, f"This is {kind}, not a CT. Only a planning CT is contoured.")
    if re.search("localizer|scout|topogram", get_text(dataset, "ImageType"), re.IGNORECASE):
        raise Refusal(Code.LOCALIZER, "This is a localizer (see its ImageType). Send the axial CT.")


def check_not_a_picture(dataset: Dataset) -> None:
    """Refuse a screenshot or a page of text that is stored as a CT image."""
    sign = ""
    if re.search(_PICTURES, get_text(dataset, "ImageType"), re.IGNORECASE):
        sign = "see its ImageType"
    elif re.match("RGB|YBR|PALETTE", get_text(dataset, "PhotometricInterpretation")):
        sign = "see its PhotometricInterpretation"
    elif get_optional(dataset, "SamplesPerPixel") in (3, 4):
        sign = "see its SamplesPerPixel"
    elif is_derived(dataset) and _has_no_place(dataset):
        sign = "it has no ImagePositionPatient"
    if sign:
        raise Refusal(
            Code.NOT_CT, f"This is a picture, not a CT slice ({sign}). Send the axial CT."
        )


def _has_no_place(dataset: Dataset) -> bool:
    """Rows come later in a file, so one that has them did not lose its place by being cut."""
    keywords = "ImagePositionPatient", "ImageOrientationPatient"
    return "Rows" in dataset and not any(get_optional(dataset, keyword) for keyword in keywords)


def is_derived(dataset: Dataset) -> bool:
    """Return whether an image says that it is not the scanner's own reconstruction."""
    return bool(re.search("derived|secondary", get_text(dataset, "ImageType"), re.IGNORECASE))


def check_encoding(syntax: uid.UID) -> None:
    """Refuse a transfer syntax that the node does not decode."""
    if syntax not in READABLE_SYNTAXES:
        raise Refusal(
            Code.UNSUPPORTED_ENCODING,
            f"The images are encoded as {syntax.name}, which may change Hounsfield units. "
            "Send them uncompressed or with lossless compression.",
        )


def look_alike(dataset: Dataset) -> str:
    """Say what a CT slice is, and which tag shows it, if it is not from a planning CT."""
    for kind, keyword, pattern in _LOOK_ALIKES:
        if re.search(pattern, get_text(dataset, keyword), re.IGNORECASE):
            return f"{kind} (see its {keyword})"
    return ""
