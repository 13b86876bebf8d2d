"""One or more models that contour a scan together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from inference.anatomy.findings import WHOLE_SCAN, Finding, Problem
from inference.anatomy.organs import BODY
from inference.checks.body import check_body
from inference.checks.organ import remarks_on_extent
from inference.errors import Refusal
from inference.image.geometry import Volume
from inference.image.mask import Mask
from inference.model.author import Author
from inference.pipeline.model import Model
from inference.pipeline.prepared_scan import PreparedScan, prepare_scan
from inference.pipeline.result import Result, Segmentation

NEVER_SCORED = "learned from model-labelled contours, and never scored against a person's"


class ModelSet:
    """Models that share out the organs.

    Each organ is left to the first model that knows it, so one that is withheld stays withheld.
    `chosen` leaves single organs to others among them.
    """

    def __init__(self, models: Sequence[Model], chosen: Mapping[str, Model] | None = None) -> None:
        self.models = models
        self._owners: dict[str, Model] = {}
        for model in reversed(models):
            self._owners |= dict.fromkeys(model.manifest.organ_names, model)
        self._owners.setdefault(BODY, models[0])
        self._owners |= chosen or {}

    @property
    def name(self) -> str:
        """The name and hash of each model."""
        return " + ".join(map(_name, self.models))

    @property
    def digests(self) -> list[str]:
        """The hash of each model, once."""
        return list(dict.fromkeys(model.manifest.digest for model in self.models))

    @property
    def organs(self) -> set[str]:
        """All that the models draw."""
        return set(self._owners)

    @property
    def device(self) -> str:
        """Where the models run."""
        return "+".join(dict.fromkeys(model.device for model in self.models))

    @property
    def why_not_gpu(self) -> str:
        """Why a model runs on the CPU though a GPU was wanted; empty if none does."""
        for model in self.models:
            if model.why_not_gpu:
                return model.why_not_gpu
        return ""

    def digest_for(self, organ: str) -> str | None:
        """Return the hash of the model that an organ is left to."""
        if organ not in self._owners:
            return None
        return self._owners[organ].manifest.digest

    def author_of(self, organ: str) -> Author:
        """Return the model that an organ is left to."""
        return Author(_name(self._owners[organ]))

    def segment(self, volume: Volume) -> Result:
        """Contour a scan. The first model decides whether it is refused."""
        with prepare_scan(volume) as prepared:
            return self.segment_prepared(prepared)

    def segment_prepared(self, prepared: PreparedScan) -> Result:
        """Contour a scan that is prepared already."""
        parts = self._parts(prepared)
        masks: dict[str, Mask] = {}
        findings: list[Finding] = []
        for part in parts:
            masks |= part.masks
            findings += part.findings
        body = check_body(prepared.volume, masks)
        remarks = self._remarks(masks)
        if body.remark:
            remarks[BODY] = body.remark
        return Result(
            geometry=prepared.volume.geometry,
            masks=masks,
            findings=tuple(dict.fromkeys(findings + body.findings)),
            clearance_mm=min(part.clearance_mm for part in parts),
            authors={organ: self.author_of(organ) for organ in masks},
            remarks=remarks,
            offset_hu=parts[0].offset_hu,
        )

    def _remarks(self, masks: Mapping[str, Mask]) -> dict[str, str]:
        remarks = {}
        for organ, mask in masks.items():
            own = remarks_on_extent(organ, mask)
            if organ in self._owners[organ].manifest.never_scored:
                own.append(NEVER_SCORED)
            if own:
                remarks[organ] = "; ".join(own)
        return remarks

    def _parts(self, prepared: PreparedScan) -> list[Segmentation]:
        parts = [self._own_part(self.models[0], prepared)]
        for model in self.models[1:]:
            organs = [organ for organ, owner in self._owners.items() if owner is model]
            if not organs:
                continue
            try:
                parts.append(self._own_part(model, prepared))
            except Refusal:
                missing = tuple(Finding(organ, Problem.MISSING) for organ in organs)
                parts.append(replace(parts[0], masks={}, findings=missing))
        return parts

    def _own_part(self, model: Model, prepared: PreparedScan) -> Segmentation:
        found = model.segment_prepared(prepared)
        owners = self._owners | {WHOLE_SCAN: self.models[0]}
        masks = {organ: mask for organ, mask in found.masks.items() if owners[organ] is model}
        findings = [finding for finding in found.findings if owners[finding.organ] is model]
        return replace(found, masks=masks, findings=tuple(findings))


def _name(model: Model) -> str:
    return f"{model.manifest.name} {model.manifest.digest}"
