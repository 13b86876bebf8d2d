"""`manifest.json`: what a model folder holds, and what the model learned from."""

import hashlib
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from inference.refusal import Code, Refusal

FILE_NAME = "manifest.json"
STARTER_MODEL = Path(__file__).parent / "starter"

# Organ names become file names and DICOM values.
PlainName = Annotated[str, Field(pattern=r"^\w[\w .+-]{0,63}$")]
Vector = tuple[float, float, float]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Organ(_Record):
    """An output channel, and how that organ typically looked in training."""

    name: PlainName
    cases: PositiveInt
    volume_ml: PositiveFloat
    centre_mm: Vector


class Stage(_Record):
    """One network. Its graph maps (1, 1, z, y, x) HU on an upright grid to a logit per organ."""

    graph: PlainName
    sha256: str
    widths: tuple[PositiveInt, ...]
    spacing_mm: PositiveFloat
    window_zyx: tuple[PositiveInt, PositiveInt, PositiveInt]
    steps: int


class Training(_Record):
    data: str
    cases: PositiveInt
    resolution_mm: Vector
    minutes: float
    device: str
    finished: date


class Scores(_Record):
    """Mean Dice per organ on cases that the model did not train on."""

    data: str
    cases: PositiveInt
    dice: dict[str, float]


class Manifest(_Record):
    format_version: Literal[1] = 1
    name: PlainName
    organs: tuple[Organ, ...] = Field(min_length=1)
    locator: Stage
    segmenter: Stage
    training: Training
    scores: Scores | None = None

    @property
    def organ_names(self) -> list[str]:
        return [organ.name for organ in self.organs]

    @property
    def digest(self) -> str:
        """Identifies everything that shapes the contours; a new name or score leaves it alone."""
        parts = self.model_dump_json(include={"organs", "locator", "segmenter"})
        return hashlib.sha256(f"{parts}{self.training.resolution_mm}".encode()).hexdigest()[:16]


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        raise Refusal(Code.INVALID_MODEL, f"{path}: {error.strerror}. Give a model folder.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        raise Refusal(
            Code.INVALID_MODEL,
            f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
            "The model is damaged, or was made by a newer dicomnode.",
        ) from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    partial = folder / f"{FILE_NAME}.partial"
    partial.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    partial.replace(folder / FILE_NAME)


def read_graph(folder: Path, stage: Stage) -> bytes:
    path = folder / stage.graph
    graph = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(graph).hexdigest() != stage.sha256:
        raise Refusal(
            Code.INVALID_MODEL,
            f"{path} is missing or does not match the manifest's hash. Copy the model again.",
        )
    return graph
