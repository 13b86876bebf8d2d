"""Running the model that contours a scan: the patient's own, or the general one and why."""

from dicomnode.config.template import ModelList
from dicomnode.jobs.check_sign_off import SignOffChecker
from dicomnode.jobs.loaded_models import LoadedModels
from dicomnode.store.sign_offs import ModelChoice
from dicomnode.store.spool import Spool
from inference.anatomy.findings import Problem
from inference.errors import Refusal
from inference.image.geometry import Volume
from inference.patient.model import PatientModel, as_fallback
from inference.pipeline.model_set import ModelSet
from inference.pipeline.result import Result


class _NoPatientModel(Exception):
    """A sign-off cannot serve just now. The message says why."""


class Segmenter:
    """Runs the chosen model. A patient's is loaded for one scan, so that memory stays flat."""

    def __init__(self, spool: Spool, models: LoadedModels, checker: SignOffChecker) -> None:
        self._spool = spool
        self._models = models
        self._checker = checker

    def general_models(self, models: ModelList) -> ModelSet:
        """Return the loaded models of a route."""
        return self._models.of(models)

    def segment(self, general: ModelSet, choice: ModelChoice, volume: Volume) -> Result:
        """Segment with the patient's own model, or else with `general` and a note that says why."""
        why_not = choice.why_not
        problem = None
        if choice.sign_off:
            try:
                patient_model = self._load_patient_model(choice.sign_off, general)
            except _NoPatientModel as error:
                why_not = str(error)
                problem = Problem.SIGN_OFF_UNUSED
            else:
                with self._models.lock:
                    return patient_model.segment(volume)
        with self._models.lock:
            result = general.segment(volume)
        if why_not:
            return as_fallback(result, why_not, problem)
        return result

    def _load_patient_model(self, number: int, general: ModelSet) -> PatientModel:
        """Load a sign-off's model. A damaged one is made again from the sign-off, once."""
        # A GPU with no room left for it leaves it to the CPU.
        device = general.models[0].device.or_cpu
        for _ in range(2):
            row = self._checker.up_to_date(number)
            if row is None:
                raise _NoPatientModel(f"sign-off {number} could not be checked yet")
            if not row.folder:
                raise _NoPatientModel(f"sign-off {number} is held")
            try:
                return PatientModel(self._spool.patient_model(row.folder), device, general)
            except (Refusal, FileNotFoundError):
                self._checker.discard(row)
        raise _NoPatientModel(f"the model of sign-off {number} is damaged")
