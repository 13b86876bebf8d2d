"""One or more models that contour a scan together."""

from collections.abc import Sequence
from dataclasses import replace

from inference.engine import Engine, Segmentation
from inference.findings import Finding, Problem
from inference.geometry import Volume
from inference.organs import BODY
from inference.refusal import Refusal


class Panel:
    """Each organ is left to the first model that knows it, so one withheld stays withheld."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self._owners = {
            organ: engine for engine in engines[::-1] for organ in engine.manifest.organ_names
        }
        self._owners.setdefault(BODY, engines[0])

    @property
    def name(self) -> str:
        return " + ".join(map(_name, self._engines))

    @property
    def drawn_by(self) -> dict[str, str]:
        """For each organ, the name and hash of its model."""
        return {organ: _name(engine) for organ, engine in self._owners.items()}

    @property
    def device(self) -> str:
        return "+".join(dict.fromkeys(engine.device for engine in self._engines))

    @property
    def why_not_gpu(self) -> str:
        return max(engine.why_not_gpu for engine in self._engines)

    def segment(self, volume: Volume) -> Segmentation:
        """The first model decides whether the scan is refused."""
        parts = [self._own_part(self._engines[0], volume)]
        for engine in self._engines[1:]:
            try:
                parts.append(self._own_part(engine, volume))
            except Refusal:
                own = [organ for organ, owner in self._owners.items() if owner is engine]
                missing = tuple(Finding(organ, Problem.MISSING) for organ in own)
                parts.append(replace(parts[0], masks={}, findings=missing))
        return replace(
            parts[0],
            masks={organ: mask for part in parts for organ, mask in part.masks.items()},
            findings=tuple(finding for part in parts for finding in part.findings),
            clearance_mm=min(part.clearance_mm for part in parts),
        )

    def _own_part(self, engine: Engine, volume: Volume) -> Segmentation:
        found = engine.segment(volume)
        return replace(
            found,
            masks={organ: m for organ, m in found.masks.items() if self._owners[organ] is engine},
            findings=tuple(f for f in found.findings if self._owners[f.organ] is engine),
        )


def _name(engine: Engine) -> str:
    return f"{engine.manifest.name} {engine.manifest.digest}"
