"""What a structure set says, whoever it is written for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from dicomnode.rtstruct.trace import Contour, trace
from inference.engine import Engine, Segmentation
from inference.findings import Finding


@dataclass(frozen=True, eq=False)
class Drawing:
    """Contours by organ, what a reviewer must know of them, and the model that drew them."""

    contours: Mapping[str, Sequence[Contour]]
    findings: Sequence[Finding]
    model: str

    @classmethod
    def of(cls, found: Segmentation, engine: Engine) -> Self:
        contours = {organ: trace(mask, found.geometry) for organ, mask in found.masks.items()}
        return cls(contours, found.findings, model_name(engine))


def model_name(engine: Engine) -> str:
    return f"{engine.manifest.name} {engine.manifest.digest}"
