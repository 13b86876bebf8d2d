"""`adapt`: check a signed-off case, learn it, test the outcome, and publish it in one step."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dicomnode.rtstruct.signed import Signed
from dicomnode.store.spool import sync
from finetune.adapt import gate, tuning
from finetune.cohort import Case, prepare, with_labels
from finetune.loop import Progress
from finetune.training import torch_device
from inference.engine import Engine, Segmentation
from inference.geometry import Volume
from inference.mask import Mask
from inference.organs import BODY
from inference.panel import Panel
from inference.patient.model import PatientModel, contents_digest, read_prior, write_prior
from inference.patient.plausibility import check_sign_off
from inference.patient.prior import Prior
from inference.patient.record import (
    DEFAULT_STEPS,
    GENERAL_FOLDER,
    TUNED_FOLDER,
    Method,
    Record,
    Structure,
    read_record,
    write_record,
)
from inference.refusal import Code, Refusal


@dataclass(frozen=True)
class Adapter:
    general_folder: Path
    general: Engine
    method: Method = Method.COMBINED
    steps: int = DEFAULT_STEPS
    report: Callable[[Progress], None] = lambda _: None

    def adapt(
        self, volume: Volume, signed: Signed, output: Path, earlier: Path | None = None
    ) -> tuple[float, float]:
        """Returns the gate's Dice for the general and the new model. Run again, it resumes.

        `earlier` is the patient's model from the sign-off before this one.
        """
        work = work_folder(output)
        work.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            truth = self.build(volume, signed, work / "model", earlier)
            model = PatientModel(work / "model", self.general.device, Panel([self.general]))
            scores = gate.check_model(model, truth)
        except Refusal:
            shutil.rmtree(work)
            raise
        for path in (work / "model").rglob("*"):
            sync(path)
        (work / "model").rename(output)
        shutil.rmtree(work)
        return scores

    def build(
        self, volume: Volume, signed: Signed, folder: Path, earlier: Path | None = None
    ) -> dict[str, Mask]:
        """Write the model, untested. Returns every organ on its cropped scan."""
        found = self.general.segment(volume)
        masks = {name: mask for name, mask in signed.masks.items() if name != BODY}
        if not (organs := {name: m for name, m in masks.items() if name not in signed.targets}):
            raise Refusal(Code.IMPLAUSIBLE_CONTOURS, "It holds no organ that lies on this CT.")
        check_sign_off(organs, found, self.general.manifest.organs)
        structures = {
            name: Structure(
                look=signed.looks.get(name),
                volume_ml=mask.volume_ml(volume.geometry),
                target=name in signed.targets,
                cut_off=bool(mask.faces_reached.any()),
            )
            for name, mask in signed.masks.items()
        }
        inherited = _inherited(earlier, volume, found) if earlier else None
        before = read_record(earlier) if earlier and inherited is not None else None
        if before and inherited:
            # An old target is no guide to a new plan that left it out.
            kept = {n: m for n, m in inherited.items() if not before.structures[n].target}
            masks = kept | masks
            structures = {name: before.structures[name] for name in kept} | structures
        drawn = {name: mask for name, mask in found.masks.items() if name != BODY}
        whole = Prior.of(volume, drawn | masks, found)
        own = {name: mask for name, mask in whole.masks.items() if name in masks}
        shutil.rmtree(folder, ignore_errors=True)
        write_prior(folder, Prior(whole.volume, own, whole.landmarks_mm))
        shutil.copytree(self.general_folder, folder / GENERAL_FOLDER, ignore=_not_the_model)
        tuned = self._tune(whole, set(own), folder, earlier if before else None)
        record = Record(
            method=self.method,
            general=self.general.manifest.digest,
            contents=contents_digest(folder),
            sign_offs=before.sign_offs + 1 if before else 1,
            structures={
                n: s.model_copy(update={"tuned": n in tuned}) for n, s in structures.items()
            },
            landmarks_mm={name: tuple(mm.round(2)) for name, mm in whole.landmarks_mm.items()},
        )
        write_record(folder, record)
        return {name: mask for name, mask in whole.masks.items() if name not in signed.targets}

    def _tune(self, prior: Prior, signed: set[str], folder: Path, earlier: Path | None) -> set[str]:
        """Returns the signed-off organs that a network has learned."""
        manifest = self.general.manifest
        known = {name: mask for name, mask in prior.masks.items() if name in manifest.organ_names}
        tunable = signed & tuning.tunable_organs(manifest)
        if self.method is Method.REGISTRATION or not tunable:
            return set()
        start = self.general_folder
        if earlier and read_record(earlier).general == manifest.digest:
            start = earlier / TUNED_FOLDER if (earlier / TUNED_FOLDER).exists() else start
        shutil.rmtree(folder.parent / "case", ignore_errors=True)
        case = training_case(prior.volume, known, signed, folder.parent / "case")
        device, output = torch_device(self.general.device), folder / TUNED_FOLDER
        tuning.Tuner(start, output, folder.parent, [case], device, self.steps, self.report).tune()
        return tunable


def training_case(volume: Volume, masks: dict[str, Mask], signed: set[str], folder: Path) -> Case:
    """The general model's drawing of the organs that were not signed off keeps them in mind."""
    own = {name: mask for name, mask in masks.items() if name in signed}
    others = {name: mask for name, mask in masks.items() if name not in signed}
    case = prepare(folder.name, folder.name, volume, own, folder)
    return with_labels(case, others, volume.geometry, pseudo=True)


def work_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def _inherited(earlier: Path, volume: Volume, found: Segmentation) -> dict[str, Mask] | None:
    """The earlier contours on this scan; None if they are another person's."""
    try:
        return {name: one.mask for name, one in read_prior(earlier).carry(volume, found).items()}
    except Refusal:
        return None


def _not_the_model(_folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not name.endswith((".onnx", ".json"))]
