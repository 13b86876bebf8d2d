"""A patient's own model: the signed-off contours by registration, and perhaps a tuned network."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from inference.anatomy.findings import WHOLE_SCAN, Finding, Problem
from inference.anatomy.organs import BODY, MAY_BE_CUT, OPEN_ENDED, VITAL
from inference.checks.organ import OrganLimits, check_organ, remarks_on_extent, without_withheld
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.image.mask import Mask, dice
from inference.image.mask_algebra import union
from inference.image.parallel import parallel_map
from inference.model.author import Author
from inference.model.device import Device
from inference.model.patient_record import (
    GENERAL_FOLDER,
    TUNED_FOLDER,
    AdaptationMethod,
    Omission,
    read_record,
)
from inference.patient.blend import blend
from inference.patient.change import MAX_CHANGED_SHARE
from inference.patient.files import read_prior
from inference.patient.mending import without_crumbs
from inference.patient.plausibility import misplaced_by_side
from inference.patient.prior import Prior, PropagatedContour, landmarks
from inference.pipeline.model import Model
from inference.pipeline.model_set import ModelSet
from inference.pipeline.prepared_scan import PreparedScan, prepare_scan
from inference.pipeline.result import Result, ResultSource

# The better the registered scans match around an organ, the more the propagated contour counts.
CORRELATIONS, REGISTRATION_SHARES = (0.82, 0.95), (0.7, 0.94)
# Below this Dice between the two, one of them has failed, and a blend would hide that.
AGREEMENT_NEEDED = 0.3
_MIN_SHARED_LANDMARKS = 3
_WHY_LEFT_OUT = {
    Omission.EMPTY: "empty in the sign-off",
    Omission.DELETED: "deleted in a later sign-off",
    Omission.NOT_SIGNED_AGAIN: "not in the latest sign-off",
    Omission.OFF_SCAN: "outside the signed-off scan",
    Omission.TARGET: "targets",
    Omission.IGNORED: "ignored by the name map",
    Omission.AID: "planning aids",
}


@dataclass
class _AdaptedStructure:
    """What becomes of one signed-off structure on a new scan."""

    mask: Mask | None
    method: AdaptationMethod = AdaptationMethod.REGISTRATION
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    is_completed: bool = False


class PatientModel:
    """A model that draws the signed-off structures of one patient.

    `general` draws the other organs, and all of another person's scan.

    The tuned network draws only organs that `general` leaves to the model it was tuned from. So it
    never stands in for a route's own model, and is commissioned exactly when its base is.
    """

    def __init__(self, folder: Path, device: Device, general: ModelSet | None = None) -> None:
        self.record = read_record(folder)
        self.general = general or ModelSet([Model(folder / GENERAL_FOLDER, device)])
        self.name = f"patient {self.record.digest}"
        self.device = self.general.device
        self.why_not_gpu = self.general.why_not_gpu
        self._signed = dict(self.record.structures)
        self._signed.pop(BODY, None)
        self.tuned_organs = set()
        for name, structure in self._signed.items():
            if structure.tuned and self.general.digest_for(name) == self.record.general:
                self.tuned_organs.add(name)
        self.tuned = None
        with ThreadPoolExecutor(1) as pool:
            prior = pool.submit(read_prior, folder)
            if self.tuned_organs:
                self.tuned = Model(folder / TUNED_FOLDER, device)
        self.prior = prior.result()

    def segment(self, volume: Volume) -> Result:
        """Contour a scan by the model's own method."""
        return self.segment_by(volume, [self.record.method])[0]

    def segment_by(self, volume: Volume, methods: Sequence[AdaptationMethod]) -> list[Result]:
        """Return a result for each method, from one run of the networks and one registration."""
        with prepare_scan(volume) as prepared, ThreadPoolExecutor(1) as pool:
            volume = prepared.volume
            found = self.general.segment_prepared(prepared)
            prior = self._guiding_prior()
            drawing = pool.submit(self.draw_tuned, prepared)
            try:
                propagated = prior.propagate(volume, found)
            except Refusal as refusal:
                problem = None
                if refusal.code is Code.OTHER_ANATOMY:
                    problem = Problem.OTHER_SKULL
                return [as_fallback(found, refusal.reason, problem)] * len(methods)
            tuned = drawing.result()
        results = []
        for method in methods:
            combined = self.combine(found, tuned, propagated, method)
            results.append(self.checked(combined, found, volume))
        return results

    def draw_tuned(self, prepared: PreparedScan) -> dict[str, Mask]:
        """Return the signed-off organs as the tuned network draws them, if there is one."""
        if self.tuned is None:
            return {}
        try:
            masks = self.tuned.segment_prepared(prepared).masks
        except Refusal:
            return {}
        return {name: mask for name, mask in masks.items() if name in self.tuned_organs}

    def combine(
        self,
        found: Result,
        tuned: Mapping[str, Mask],
        propagated: Mapping[str, PropagatedContour],
        method: AdaptationMethod,
    ) -> Result:
        """Put the signed-off structures in the place of the general model's, which is `found`."""
        gone = self.record.gone
        masks = {name: mask for name, mask in found.masks.items() if name not in gone}
        authors = dict(found.authors)
        remarks = dict(found.remarks)
        replaced = gone | self._signed.keys()
        findings = [finding for finding in found.findings if finding.organ not in replaced]
        findings += [Finding(name, Problem.LEFT_OUT) for name in sorted(VITAL & gone)]
        completed = []

        def draw(name: str) -> _AdaptedStructure:
            return self._draw(name, found, tuned.get(name), propagated.get(name), method)

        for name, drawn in zip(self._signed, parallel_map(draw, self._signed), strict=True):
            findings += drawn.findings
            masks.pop(name, None)
            if drawn.mask:
                masks[name] = drawn.mask
                authors[name] = Author(self.name, drawn.method)
                remarks[name] = "; ".join(drawn.remarks)
            if drawn.is_completed:
                completed.append(name)
        notes = self._left_out_notes()
        if completed:
            what = "Completed by the general model beyond the signed-off scan"
            notes.insert(0, f"{what}: {', '.join(completed)}")
        return replace(
            found,
            masks=masks,
            findings=tuple(findings),
            authors={name: authors[name] for name in masks},
            appearances={name: s.look for name, s in self.record.structures.items() if s.look},
            remarks=remarks,
            notes=(*found.notes, *notes),
            source=ResultSource.ADAPTED,
            gone=frozenset(gone),
        )

    def checked(self, combined: Result, found: Result, volume: Volume) -> Result:
        """Check each structure against its sign-off. `found` is the general model's result."""
        own = {name: mask for name, mask in combined.masks.items() if name in self._signed}
        wrong = misplaced_by_side(own, found, combined.appearances)
        findings = [Finding(name, Problem.WRONG_SIDE) for name in wrong]
        for name, mask in without_withheld(own, findings).items():
            signed = self.prior.masks.get(name)
            limits = OrganLimits.after_sign_off(name, signed, self._signed[name].volume_ml)
            findings += check_organ(name, mask, volume, limits)
        kept = combined.only(without_withheld(combined.masks, findings))
        return replace(kept, findings=tuple(dict.fromkeys([*combined.findings, *findings])))

    def _draw(
        self,
        name: str,
        found: Result,
        tuned: Mask | None,
        propagated: PropagatedContour | None,
        method: AdaptationMethod,
    ) -> _AdaptedStructure:
        structure, grid = self._signed[name], found.geometry
        drawn = _choose(name, tuned, propagated, method, found)
        if drawn.mask is None:
            if name in self.general.organs and not _is_in_scan(name, found):
                return _AdaptedStructure(None)
            return _AdaptedStructure(None, findings=[Finding(name, Problem.MISSING)])
        if propagated and propagated.changed_share > MAX_CHANGED_SHARE:
            detail = f"{propagated.changed_share:.0%} of it"
            if name in self.general.organs and name not in found.masks and not structure.target:
                return _AdaptedStructure(None, findings=[Finding(name, Problem.REMOVED, detail)])
            drawn.findings.append(Finding(name, Problem.CHANGED, detail))
        signed = self.prior.masks.get(name)
        if signed:
            drawn.mask = without_crumbs(drawn.mask, signed, is_target=structure.target)
        change = drawn.mask.volume_ml(grid) / structure.volume_ml - 1
        drawn.remarks.append(f"volume {change:+.0%} since sign-off")
        if structure.target:
            drawn.findings.append(Finding(name, Problem.TARGET))
        elif propagated and propagated.beyond:
            drawn.mask = union([drawn.mask, propagated.beyond])
            drawn.is_completed = True
            added = f"{propagated.beyond.volume_ml(grid):.1f} cc beyond the signed-off scan"
            drawn.remarks.append(f"completed by {found.authors[name]} with {added}")
        # The general model has said where an open-ended organ that it knows is to stop.
        may_stop = name in OPEN_ENDED and name in found.masks
        may_stop |= name in MAY_BE_CUT and bool(drawn.mask.faces_reached.any())
        drawn.remarks += remarks_on_extent(name, drawn.mask)
        if structure.cut_off and not drawn.is_completed and not may_stop:
            drawn.findings.append(Finding(name, Problem.CUT_OFF, "as it was signed off"))
        return drawn

    def _guiding_prior(self) -> Prior:
        """Return the prior, with new landmarks if the general model now draws other organs."""
        shared = self.prior.landmarks_mm.keys() & self.general.organs
        if len(shared) >= _MIN_SHARED_LANDMARKS:
            return self.prior
        try:
            landmarks_mm = landmarks(self.general.segment(self.prior.volume))
        except Refusal:
            return self.prior
        return replace(self.prior, landmarks_mm=landmarks_mm)

    def _left_out_notes(self) -> list[str]:
        notes = []
        for reason, why in _WHY_LEFT_OUT.items():
            names = [roi.name for roi in self.record.left_out if roi.reason is reason]
            if names:
                notes.append(f"Not carried ({why}): {', '.join(names)}")
        return notes


def as_fallback(general: Result, why: str, problem: Problem | None = None) -> Result:
    """Mark the general model's result as standing in for a patient's own, and say why."""
    findings = general.findings
    if problem:
        findings = Finding(WHOLE_SCAN, problem), *findings
    notes = f"General model: {why.rstrip('.')}", *general.notes
    return replace(general, findings=findings, notes=notes, source=ResultSource.GENERAL)


def _is_in_scan(name: str, found: Result) -> bool:
    """Return whether the scan reaches an organ. If not, a general model says nothing of it."""
    return name in found.masks or any(finding.organ == name for finding in found.findings)


def _choose(
    name: str,
    tuned: Mask | None,
    propagated: PropagatedContour | None,
    method: AdaptationMethod,
    found: Result,
) -> _AdaptedStructure:
    """Take the propagated contour, the tuned network's, or a blend of the two."""
    if tuned is None or method is AdaptationMethod.REGISTRATION:
        if propagated is None:
            return _AdaptedStructure(None)
        return _AdaptedStructure(propagated.mask)
    if method is AdaptationMethod.FINE_TUNING:
        return _AdaptedStructure(tuned, method)
    if propagated is None or dice(tuned, propagated.mask) < AGREEMENT_NEEDED:
        unsure = Finding(name, Problem.UNSURE)
        return _AdaptedStructure(tuned, AdaptationMethod.FINE_TUNING, [unsure])
    share = float(np.interp(propagated.correlation, CORRELATIONS, REGISTRATION_SHARES))
    return _AdaptedStructure(blend(propagated.mask, tuned, share, found.geometry), method)
