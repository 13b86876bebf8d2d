"""The fields from which a model's hash is taken.

Users have written these hashes into their configs, so a new field changes none until it is listed
here. List it only if it shapes the contours, and only if it is left out of the JSON where it is
not set. The fields are hashed in the order of their class.
"""

import hashlib
from typing import Any

from pydantic import BaseModel

# In the form of pydantic's `include`: True takes a plain value whole.
Fields = dict[str, Any]


def _plain(*names: str) -> Fields:
    return dict.fromkeys(names, True)


def _each(fields: Fields) -> Fields:
    return {"__all__": fields}


_GRAPHS = _each(_plain("file", "sha256"))
_DESIGN = _plain(
    "network",
    "widths",
    "range_hu",
    "channels",
    "spacing_zyx_mm",
    "window_zyx",
    "overlap",
    "resolution_mm",
    "regions",
    "branches",
)
_STAGE = _plain("kind", "steps") | {"design": _DESIGN, "graphs": _GRAPHS}
_RESAMPLING = _plain("order", "order_z", "separate_z")
_NNUNET_PART = {
    **_plain("source", "architecture", "classes", "stored_organs", "regions_class_order"),
    **_plain("orientation", "transpose", "spacing_mm", "patch", "mirror_axes", "step"),
    **_plain("range_hu", "mean_and_deviation_hu", "field_mm"),
    "graphs": _GRAPHS,
    "scan_resampling": _RESAMPLING,
    "score_resampling": _RESAMPLING,
}

MANIFEST_V1 = {
    "organs": _each(_plain("name", "cases", "volume_ml", "centre_mm")),
    "locator": _STAGE,
    "segmenter": _STAGE | {"parts": _each(_NNUNET_PART)},
    "refiners": _each(_STAGE),
    "edges": _each(_plain("low_hu", "high_hu", "grows", "unbroken", "reaches")),
}

_SIGNED_STRUCTURE = {
    **_plain("volume_ml", "target", "cut_off", "tuned"),
    "look": _plain("name", "colour", "type"),
}

PATIENT_RECORD_V1 = {
    **_plain("format_version", "method", "general", "contents", "sign_offs", "landmarks_mm"),
    "structures": _each(_SIGNED_STRUCTURE),
    "left_out": _each(_plain("name", "structure", "reason")),
}


def digest_v1(record: BaseModel, fields: Fields, suffix: str = "") -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `fields` as JSON, followed by `suffix`."""
    text = record.model_dump_json(include=fields) + suffix
    return hashlib.sha256(text.encode()).hexdigest()[:16]
