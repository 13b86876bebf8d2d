"""The check job: a sign-off is checked, and made into a model that serves by registration."""

import hashlib
import json
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from dicomnode.config import Config
from dicomnode.dicom.ct.pixels import read_volume
from dicomnode.jobs import sent_names
from dicomnode.jobs.loaded_models import LoadedModels
from dicomnode.jobs.retry import ATTEMPTS_WITHOUT_WAIT, RetryPolicy
from dicomnode.jobs.signed_rois import general_models_for, names_for, read_signed_rois
from dicomnode.rules import carry_forward
from dicomnode.rules.sign_off import TuningState
from dicomnode.store import (
    audit,
    notices,
    patient_models,
    series,
    sign_offs,
    submissions,
)
from dicomnode.store.database import Connection
from dicomnode.store.queue import EVERY_PATIENT, Job, JobQueue
from dicomnode.store.sign_offs import SignOff
from dicomnode.store.spool import Spool
from dicomnode.store.stored_ct import read_stack
from dicomnode.store.submissions import SubmissionChanges, SubmissionRow
from inference.anatomy.names import NameMap, read_name_map
from inference.errors import Code, Refusal
from inference.model.patient_record import AdaptationMethod
from inference.patient.build import keep_tuning, write_patient_model
from inference.pipeline.model_set import ModelSet

# Raise this when a change of the code must reach the models that are already made.
_RULES_VERSION = 2
# These are faults of the installation, and say nothing about the sign-off.
_INSTALLATION_CODES = (Code.INVALID_CONFIG, Code.INVALID_MODEL, Code.NO_GPU)


log = structlog.get_logger()


@dataclass(frozen=True)
class _ModelInputs:
    """All that a sign-off's model is made from. `history` ends with the sign-off itself."""

    history: Sequence[SignOff]
    general: ModelSet
    names: NameMap
    digest: str

    @property
    def sign_off(self) -> SignOff:
        return self.history[-1]

    @property
    def are_used(self) -> bool:
        """Whether the sign-off was last checked with these very inputs."""
        return self.sign_off.row.inputs_hash == self.digest

    @property
    def parent_id(self) -> int | None:
        """The latest sign-off of an earlier CT, whose tuned network this one's goes on from."""
        for earlier in reversed(self.history):
            if earlier.scan != self.sign_off.scan:
                return earlier.row.id
        return None


class SignOffChecker:
    """Keeps the model of each current sign-off in step with the config and the other sign-offs."""

    def __init__(self, config: Config, queue: JobQueue, spool: Spool, models: LoadedModels) -> None:
        self._config = config
        self._queue = queue
        self._spool = spool
        self._models = models
        self._retry = RetryPolicy(queue, Job.CHECK)
        self._site_names = read_name_map(config.adaptation.names)
        self._one_at_a_time = threading.Lock()

    def check(self, number: int, waited_after: int | None = None) -> None:
        """Run the check job. With EVERY_PATIENT, it queues one for each recent sign-off.

        An older sign-off is checked only when a scan needs it.
        """
        if number == EVERY_PATIENT:
            with self._queue.transaction() as connection:
                for recent in submissions.recent_sign_offs(
                    connection, self._config.adaptation.window_days
                ):
                    self._queue.add(connection, Job.CHECK, recent)
            return
        with self._queue.database.connect() as connection:
            row = submissions.find(connection, number)
        if row:
            self._retry.run(row, waited_after, lambda: self._update(number))

    def up_to_date(self, number: int) -> SubmissionRow | None:
        """Return a sign-off's row for a scan that needs its model now, checking it if need be.

        Return None if it is not current, or if checking it keeps failing.
        """
        inputs = self._inputs(number)
        if inputs and not inputs.are_used:
            keeps_failing = inputs.sign_off.row.attempts >= ATTEMPTS_WITHOUT_WAIT
            if keeps_failing and not self._one_at_a_time.locked():
                return None
            self._update(number)
            inputs = self._inputs(number)
        if inputs and inputs.are_used:
            return inputs.sign_off.row
        return None

    def discard(self, seen: SubmissionRow) -> None:
        """Have a damaged model made again, unless it has been replaced since it was `seen`."""
        with self._queue.transaction() as connection:
            patient_models.update_if_unchanged(connection, seen, inputs_hash=None, folder=None)

    def _update(self, number: int) -> None:
        with self._one_at_a_time:
            inputs = self._inputs(number)
            if inputs and not inputs.are_used:
                self._retry.count_attempt(number)
                self._remake(inputs)
        with self._queue.transaction() as connection:
            row = submissions.find(connection, number)
            if row and row.needs_tuning(self._config.adaptation):
                self._queue.add(connection, Job.ADAPT, number)

    def _inputs(self, number: int) -> _ModelInputs | None:
        """Gather what a sign-off's model would be made from today. None unless it is current."""
        settings = self._config.adaptation
        with self._queue.database.connect() as connection:
            history = sign_offs.history_of(connection, number, settings.window_days)
            if not history:
                return None
            ct = series.get(connection, history[-1].scan.series_id)
            models = general_models_for(self._config, connection, self._spool, ct.id)
        general = self._models.of(models)
        site = self._read_site_names()
        signer = history[-1].row.sender
        renames = sent_names.configured_renames(self._config, signer, ct.route)
        hashed: dict[str, object] = {
            "version": _RULES_VERSION,
            "sign-offs": [sign_off.row.id for sign_off in history],
            "instances": ct.instances,
            "general": general.digests,
            "names": site.site,
            "renames": renames,
            "targets": settings.carry_targets,
            "tuned": settings.method is not AdaptationMethod.REGISTRATION,
        }
        # These count only where they are set, so that the models of other sites stay as they are.
        if site.patterns:
            hashed["patterns"] = site.patterns
        for template in sent_names.templates_of(self._config, signer, ct.route):
            hashed[f"template {template.digest}"] = str(template.models)
        digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:12]
        return _ModelInputs(history, general, names_for(site, general.organs, renames), digest)

    def _read_site_names(self) -> NameMap:
        """Read the name map. While the file has a mistake, go on with the map as it last was."""
        try:
            self._site_names = read_name_map(self._config.adaptation.names)
        except Refusal as refusal:
            with self._queue.transaction() as connection:
                text = f"The name map as it last was is still in use. {refusal.reason}"
                notices.add_at_most_hourly(connection, refusal.code, text)
        return self._site_names

    def _remake(self, inputs: _ModelInputs) -> None:
        """Check the sign-off, and give it a new model or hold it."""
        number = inputs.sign_off.row.id
        started = time.monotonic()
        work = Path(tempfile.mkdtemp(".checking", f"{number}-", self._spool.patient_model("")))
        try:
            refusal = self._write_model(inputs, work)
            is_recorded = self._record(inputs, work, refusal)
        finally:
            shutil.rmtree(work, ignore_errors=True)
        if is_recorded:
            with self._queue.transaction() as connection:
                patient_models.drop_unused(connection, self._spool, number)
            seconds = round(time.monotonic() - started, 1)
            log.info("held" if refusal else "live", sign_off=number, seconds=seconds)

    def _record(self, inputs: _ModelInputs, work: Path, refusal: Refusal | None) -> bool:
        """Store the outcome of a check. Return False if the sign-off has changed meanwhile."""
        row = inputs.sign_off.row
        changes = SubmissionChanges(
            inputs_hash=inputs.digest,
            parent_id=inputs.parent_id,
            attempts=0,
            code=None,
            reason=None,
        )
        if refusal:
            changes.update({"folder": None, "code": refusal.code, "reason": refusal.reason})
        if not refusal and self._keep_tuned_network(inputs, work):
            changes["tuning"] = TuningState.DONE
        else:
            changes.update({"tuning": None, "tuning_settings": None, "tuning_attempts": 0})
        with self._queue.transaction() as connection:
            if not patient_models.update_if_unchanged(connection, row, **changes):
                return False
            if not refusal:
                patient_models.install(
                    connection, self._spool, row.id, work, f"{row.id}-{inputs.digest}"
                )
            _report(connection, inputs.sign_off, refusal)
            self._queue.add(connection, Job.COMPARE, row.id)
        return True

    def _keep_tuned_network(self, inputs: _ModelInputs, folder: Path) -> bool:
        """Copy the network of the sign-off's last model into `folder`, if it still fits."""
        row = inputs.sign_off.row
        if not row.folder or self._config.adaptation.method is AdaptationMethod.REGISTRATION:
            return False
        # A network that went on from another earlier sign-off may know withdrawn contours.
        if row.parent_id != inputs.parent_id:
            return False
        return keep_tuning(folder, self._spool.patient_model(row.folder))

    def _write_model(self, inputs: _ModelInputs, folder: Path) -> Refusal | None:
        """Write the model, or return why the sign-off is held."""
        try:
            volume = read_volume(read_stack(self._spool, inputs.sign_off.scan.series_id))
            history = [
                read_signed_rois(self._config, self._queue.database, self._spool, one, inputs.names)
                for one in inputs.history
            ]
            latest = history[-1]
            signed = carry_forward.select_rois(
                latest.rois, volume.geometry, latest.names, self._config.adaptation.carry_targets
            )
            signed.follow(carry_forward.dropped_organs(history))
            with self._models.lock:
                general_result = inputs.general.segment(volume)
            signed_scans = {sign_off.scan for sign_off in inputs.history}
            base = inputs.general.models[0].manifest
            write_patient_model(folder, volume, signed, general_result, base, len(signed_scans))
        except Refusal as refusal:
            if refusal.code in _INSTALLATION_CODES:
                raise
            return refusal
        return None


def _report(connection: Connection, sign_off: SignOff, refusal: Refusal | None) -> None:
    """Record a check's outcome. A reason may quote the names of ROIs, so only its code is told."""
    number = sign_off.row.id
    ct_id = sign_off.scan.series_id
    if refusal is None:
        audit.record(
            connection, "live", "node", "by registration", sign_off_id=number, series_id=ct_id
        )
        return
    audit.record(connection, "held", "node", refusal.code, sign_off_id=number, series_id=ct_id)
    text = f"Sign-off {number} made no model ({refusal.code}). See `dicomnode patients list`."
    notices.add(connection, "sign-off held", text, series_id=ct_id)
