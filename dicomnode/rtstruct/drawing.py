"""What a structure set says, whoever it is written for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from dicomnode.rtstruct.trace import Contour, trace
from inference.engine import Segmentation
from inference.findings import Finding
from inference.panel import Panel


@dataclass(frozen=True, eq=False)
class Drawing:
    """Contours by organ, what a reviewer must know of them, and the model that drew each."""

    contours: Mapping[str, Sequence[Contour]]
    findings: Sequence[Finding]
    drawn_by: Mapping[str, str]

    @classmethod
    def of(cls, found: Segmentation, panel: Panel) -> Self:
        contours = {organ: trace(mask, found.geometry) for organ, mask in found.masks.items()}
        return cls(contours, found.findings, panel.drawn_by)

    @property
    def models(self) -> str:
        return ", ".join(sorted(set(self.drawn_by.values())))
