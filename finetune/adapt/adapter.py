"""Fine-tuning a patient's model, and `adapt`, which makes one from a signed-off case."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from finetune.adapt import gate, tuning
from finetune.data.cohort import PreparedCase, prepare_case, with_labels
from finetune.progress import TrainingProgress
from finetune.train.run import torch_device
from inference.anatomy.organs import BODY
from inference.durable import commit_folder
from inference.errors import Refusal
from inference.image.geometry import Volume
from inference.image.mask import Mask
from inference.model.patient_record import (
    DEFAULT_STEPS,
    GENERAL_FOLDER,
    TUNED_FOLDER,
    AdaptationMethod,
    Omission,
    OmittedRoi,
    PatientRecord,
    read_record,
)
from inference.patient.build import SignedContours, record_tuning, write_patient_model
from inference.patient.files import read_prior
from inference.patient.model import PatientModel
from inference.patient.skull import MIN_SKULL_CORRELATION
from inference.pipeline.model import Model
from inference.pipeline.model_set import ModelSet
from inference.pipeline.result import Segmentation


@dataclass(frozen=True)
class Adapter:
    """Builds, fine-tunes and tests a patient's model.

    `report` is told how many of the `steps` are done.
    """

    general_folder: Path
    general: Model
    method: AdaptationMethod = AdaptationMethod.COMBINED
    steps: int = DEFAULT_STEPS
    report: Callable[[int], None] = lambda _: None

    def adapt(
        self, volume: Volume, signed: SignedContours, output: Path, earlier: Path | None = None
    ) -> tuple[float, float]:
        """Write a patient's model, and return the gate's Dice for the general model and for it.

        Run again, it resumes. `earlier` is the patient's model from the sign-off before this one.
        """
        work = work_folder(output)
        work.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self.build(volume, signed, work / "model", earlier)
            scores = self.test(work / "model")
        except Refusal:
            shutil.rmtree(work)
            raise
        commit_folder(work / "model", output)
        shutil.rmtree(work)
        return scores

    def build(
        self, volume: Volume, signed: SignedContours, folder: Path, earlier: Path | None = None
    ) -> None:
        """Write a model that holds its own copy of the general one, untested."""
        found = self.general.segment(volume)
        if earlier and not _is_same_patient(earlier, volume, found):
            earlier = None
        count = 1
        if earlier:
            before = read_record(earlier)
            signed.follow(_as_dropped(before))
            count += before.sign_offs
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700, parents=True)
        write_patient_model(folder, volume, signed, found, self.general.manifest, count)
        shutil.copytree(self.general_folder, folder / GENERAL_FOLDER, ignore=_not_the_model)
        self.tune(folder, earlier)

    def tune(self, folder: Path, earlier: Path | None = None) -> bool:
        """Add a tuned network to a model. False if the general one can learn none of its organs.

        Checkpoints go beside `folder`. It goes on from `earlier`'s network if that has one base.
        """
        manifest, record = self.general.manifest, read_record(folder)
        signed = record.structures.keys() - {BODY}
        tunable = signed & tuning.tunable_organs(manifest)
        if self.method is AdaptationMethod.REGISTRATION or not tunable:
            return False
        start = self.general_folder
        has_network = earlier and (earlier / TUNED_FOLDER).exists()
        if earlier and has_network and read_record(earlier).general == manifest.digest:
            start = earlier / TUNED_FOLDER
        volume, masks = self._with_other_organs(folder)
        known = {name: mask for name, mask in masks.items() if name in manifest.organ_names}
        shutil.rmtree(folder.parent / "case", ignore_errors=True)
        case = training_case(volume, known, signed, folder.parent / "case")
        # ONNX Runtime may have a GPU where this build of PyTorch has none.
        device, output = torch_device(self.general.device.or_cpu), folder / TUNED_FOLDER
        shutil.rmtree(output, ignore_errors=True)
        counter = _StepCounter(self.report)
        tuning.FineTuner(start, output, folder.parent, [case], device, self.steps, counter).tune()
        record_tuning(folder, tunable, self.method)
        return True

    def test(self, folder: Path) -> tuple[float, float]:
        """Put a model through the gate, and return the general model's Dice and its own."""
        model = PatientModel(folder, self.general.device.or_cpu, ModelSet([self.general]))
        targets = {name for name, one in model.record.structures.items() if one.target}
        _, masks = self._with_other_organs(folder)
        organs = {name: mask for name, mask in masks.items() if name not in targets}
        return gate.check_model(model, organs)

    def _with_other_organs(self, folder: Path) -> tuple[Volume, dict[str, Mask]]:
        """Return the model's scan and masks, with the general model's drawing of the rest."""
        prior, not_drawn = read_prior(folder), {BODY, *read_record(folder).gone}
        drawn = self.general.segment(prior.volume).masks
        others = {name: mask for name, mask in drawn.items() if name not in not_drawn}
        return prior.volume, others | prior.masks


class _StepCounter:
    """Adds up the steps of networks that are tuned one after another."""

    def __init__(self, report: Callable[[int], None]) -> None:
        self._report, self._of_earlier, self._latest = report, 0, 0

    def __call__(self, now: TrainingProgress) -> None:
        if now.step < self._latest:
            self._of_earlier += self._latest
        self._latest = now.step
        self._report(self._of_earlier + now.step)


def training_case(
    volume: Volume, masks: dict[str, Mask], signed: set[str], folder: Path
) -> PreparedCase:
    """Prepare the signed-off scan for training.

    Organs that were not signed off become pseudo-contours, so that the network does not forget
    them.
    """
    own = {name: mask for name, mask in masks.items() if name in signed}
    others = {name: mask for name, mask in masks.items() if name not in signed}
    case = prepare_case(folder.name, folder.name, volume, own, folder)
    return with_labels(case, others, volume.geometry, pseudo=True)


def work_folder(output: Path) -> Path:
    """Return the folder in which the model `output` is made, with its checkpoints."""
    return output.with_name(f"{output.name}.partial")


def _is_same_patient(earlier: Path, volume: Volume, found: Segmentation) -> bool:
    prior = read_prior(earlier)
    try:
        return prior.skull_correlation(volume, found) >= MIN_SKULL_CORRELATION
    except Refusal:
        return False


def _as_dropped(record: PatientRecord) -> list[OmittedRoi]:
    """Return an earlier model's organs as they are listed if a later sign-off lacks them."""
    dropped = []
    for name, structure in record.structures.items():
        if not structure.target:
            roi_name = structure.look.name if structure.look else name
            dropped.append(OmittedRoi(name=roi_name, structure=name, reason=Omission.DELETED))
    return dropped + [roi for roi in record.left_out if roi.is_gone]


def _not_the_model(_folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not name.endswith((".onnx", ".json"))]
