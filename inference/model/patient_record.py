"""`patient.json`: what a patient's model folder holds beside its networks and its scan."""

from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from inference.errors import Code, Refusal
from inference.model.digest import PATIENT_RECORD_V1, digest_v1
from inference.model.json_record import JsonRecord

FILE_NAME = "patient.json"
GENERAL_FOLDER = "general"
TUNED_FOLDER = "tuned"
DEFAULT_STEPS = 120


class AdaptationMethod(StrEnum):
    """How a patient's model draws a signed-off organ on a new scan."""

    COMBINED = "combined"
    FINE_TUNING = "fine-tuning"
    REGISTRATION = "registration"


class RoiAppearance(JsonRecord):
    """How the clinic's planning system showed a structure."""

    name: str
    colour: tuple[int, ...] | None = None
    type: str = ""


class SignedStructure(JsonRecord):
    """A structure that was signed off. `cut_off` says that the scan ended within it."""

    look: RoiAppearance | None
    volume_ml: float
    target: bool
    cut_off: bool
    tuned: bool = False


class Omission(StrEnum):
    """Why an ROI of a sign-off does not come forward."""

    AID = "aid"
    DELETED = "deleted"
    EMPTY = "empty"
    IGNORED = "ignored"
    NOT_SIGNED_AGAIN = "not-signed-again"
    OFF_SCAN = "off-scan"
    TARGET = "target"


class OmittedRoi(JsonRecord):
    """An ROI that does not come forward. `structure` is the name that its mask would have."""

    name: str
    structure: str
    reason: Omission

    @property
    def is_gone(self) -> bool:
        """Whether the clinician has said that it is not to be drawn at all."""
        return self.reason in (Omission.DELETED, Omission.EMPTY)


class PatientRecord(JsonRecord):
    """What a patient's model was made from.

    `general` is the hash of the model that it started from, and `contents` that of its files.
    """

    format_version: Literal[1] = 1
    method: AdaptationMethod
    general: str
    contents: str
    sign_offs: int
    structures: dict[str, SignedStructure]
    landmarks_mm: dict[str, tuple[float, ...]]
    left_out: tuple[OmittedRoi, ...] = ()

    @property
    def gone(self) -> set[str]:
        """The organs that no model may draw for this patient."""
        return {roi.structure for roi in self.left_out if roi.is_gone}

    @property
    def digest(self) -> str:
        """The hash that names this patient's model."""
        fields = dict(PATIENT_RECORD_V1)
        if not self.left_out:
            # Version 0.1.0 had no `left_out`, and its models keep their hashes.
            del fields["left_out"]
        return digest_v1(self, fields)


def is_patient_model(folder: Path) -> bool:
    """Return whether a folder holds a patient's own model."""
    return (folder / FILE_NAME).is_file()


def read_record(folder: Path) -> PatientRecord:
    """Read the record of a patient's model, or refuse a folder without a valid one."""
    try:
        return PatientRecord.model_validate_json((folder / FILE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError) as error:
        reason = f"{folder / FILE_NAME} is missing or damaged, or was made by a newer dicomnode"
        raise Refusal(Code.INVALID_MODEL, reason) from error


def write_record(folder: Path, record: PatientRecord) -> None:
    """Write the record of a patient's model."""
    (folder / FILE_NAME).write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
