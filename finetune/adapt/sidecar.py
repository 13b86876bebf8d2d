"""`dicomnode-finetune serve`: keeps each patient's model up to date with the sign-offs."""

import hashlib
import signal
import time
from pathlib import Path

import structlog
from sqlalchemy import Connection, exists, select

from dicomnode import systemd
from dicomnode.config import Config, Role, read_config
from dicomnode.dicom.pixels import read_volume
from dicomnode.jobs import runner
from dicomnode.jobs.queue import EVERY_PATIENT, Job, Queue, retry_after_s
from dicomnode.logs import start_logging
from dicomnode.operate import queue_of
from dicomnode.periodic import Chore
from dicomnode.rtstruct import signed
from dicomnode.rtstruct.read import read_structure_set
from dicomnode.signoff import rules
from dicomnode.store import audit, notices, presence, sign_offs
from dicomnode.store.sign_offs import Entry
from dicomnode.store.spool import Spool
from dicomnode.store.stored_ct import read_stack
from dicomnode.store.tables import State, series
from finetune.adapt.adapting import Adapter
from inference.engine import Engine
from inference.manifest import read_manifest
from inference.names import read_names
from inference.refusal import Code, Refusal

MOST_ATTEMPTS = 5
# With no step of training for this long, systemd's watchdog is left to restart the sidecar.
_HUNG_S = 3600

log = structlog.get_logger()


def serve(config_path: Path) -> None:
    """Runs until SIGTERM or SIGINT, which must have been blocked before any thread started."""
    config = read_config(config_path)
    start_logging()
    read_names(config.adaptation.names)
    node, queue = config.node, queue_of(config)
    sidecar = Sidecar(config_path, queue)
    with presence.occupy(node, presence.SIDECAR):
        jobs = runner.Runner(node, presence.SIDECAR, queue, {})
        jobs.launch({Job.ADAPT: sidecar.adapt})
        log.info("sidecar-ready")
        systemd.notify("READY=1")
        tend = Chore("queue", jobs.tend)
        while not signal.sigtimedwait({signal.SIGTERM, signal.SIGINT}, node.renew_every_s):
            tend()
            if not sidecar.hangs():
                systemd.notify("WATCHDOG=1")
        systemd.notify("STOPPING=1")
        runner.leave(0)


class Sidecar:
    def __init__(self, config_path: Path, queue: Queue) -> None:
        self._config_path, self._queue = config_path, queue
        self._progress_at: float | None = None

    def hangs(self) -> bool:
        return time.monotonic() - (self._progress_at or time.monotonic()) > _HUNG_S

    def adapt(self, number: int, attempts: int | None = None) -> None:
        """`number` is any sign-off of the patient. `attempts` gives it one try more than that."""
        # Read afresh, so that the sidecar follows a node that restarted with another model.
        config = read_config(self._config_path)
        with self._queue.transaction() as connection:
            if number == EVERY_PATIENT:
                patients = sign_offs.recent_patients(connection, config.adaptation.window_days)
            else:
                patients = [row.patient_id] if (row := sign_offs.get(connection, number)) else []
                if row and row.attempts == attempts:
                    sign_offs.change(connection, number, recipe=None)
        for patient_id in patients:
            while due := self._next_due(config, patient_id):
                entry, _, recipe = due
                spare = attempts if entry.row.id == number else None
                self._progress_at = time.monotonic()
                if entry.row.attempts < MOST_ATTEMPTS or entry.row.attempts == spare:
                    self._make(config, *due)
                else:
                    self._set_aside(entry, recipe)
                self._progress_at = None

    def _set_aside(self, entry: Entry, recipe: str) -> None:
        number, attempts = entry.row.id, entry.row.attempts
        reason = f"{Code.WORKER_FAILED}: The sidecar stopped {attempts} times on it."
        with self._queue.transaction() as connection:
            sign_offs.change(connection, number, recipe=recipe, folder=None, reason=reason)
            _note(connection, entry, "held", reason)
            if wait_s := retry_after_s(attempts - MOST_ATTEMPTS):
                self._queue.add(connection, Job.ADAPT, number, attempts, delay_s=wait_s)
        log.error("held", sign_off=number, code=Code.WORKER_FAILED)

    def _next_due(self, config: Config, patient_id: str) -> tuple[Entry, Entry | None, str] | None:
        """The oldest sign-off whose model is out of date, the one it builds on, and its recipe."""
        general = read_manifest(config.node.model[0]).digest
        with self._queue.database.connect() as connection:
            entries = sign_offs.in_force(connection, patient_id)
        built: dict[rules.Scan, Entry] = {}
        for scan in dict.fromkeys(entry.scan for entry in entries):
            guide, _ = rules.guide_for(scan, list(built), config.adaptation.window_days)
            parent = built[guide] if guide else None
            # Where the latest sign-off of a scan is held, the one before it stands in.
            for entry in (entry for entry in entries[::-1] if entry.scan == scan):
                parts = general, config.adaptation.recipe, parent and parent.row.folder
                recipe = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
                if entry.row.recipe != recipe:
                    return entry, parent, recipe
                if entry.row.folder:
                    built[scan] = entry
                    break
        return None

    def _make(self, config: Config, entry: Entry, parent: Entry | None, recipe: str) -> None:
        spool, number, started = Spool(config.node.data_dir), entry.row.id, time.monotonic()
        folder: str | None = f"{number}-{recipe}"
        with self._queue.transaction() as connection:
            sign_offs.change(connection, number, attempts=entry.row.attempts + 1)
        log.info("adapting", sign_off=number)
        try:
            earlier = spool.patient_model(parent.row.folder) if parent else None
            reason = self._learn(config, entry, spool.patient_model(str(folder)), earlier)
        except Refusal as refusal:
            folder, reason = None, str(refusal)
        except OSError:
            # Its files vanish if the patient is forgotten meanwhile.
            with self._queue.database.connect() as connection:
                if sign_offs.get(connection, number):
                    raise
            folder, reason = None, ""
        outcome = "live" if folder else "held"
        with self._queue.transaction() as connection:
            values = {"recipe": recipe, "folder": folder, "reason": reason, "attempts": 0}
            if sign_offs.change(connection, number, **values, parent_id=parent and parent.row.id):
                _note(connection, entry, outcome, reason)
            else:
                folder = None
        spool.drop_patient_models(number, keep=folder)
        log.info(outcome, sign_off=number, seconds=round(time.monotonic() - started))

    def _learn(self, config: Config, entry: Entry, output: Path, earlier: Path | None) -> str:
        if output.exists():
            return "Passed the gate"
        spool, settings = Spool(config.node.data_dir), config.adaptation
        volume = read_volume(read_stack(spool, entry.scan.series_id))
        structure_set = read_structure_set(spool.folder(entry.row.series_id) / entry.row.file)
        here = structure_set.rois_in(entry.scan.frame_uid)
        names = read_names(settings.names)
        chosen = signed.select(here, volume.geometry, names, settings.carry_targets)
        general = config.node.model[0]
        engine = Engine(general, config.node.device)
        adapter = Adapter(
            general, engine, settings.method, settings.steps, lambda _: self._give_way(config)
        )
        before, after = adapter.adapt(volume, chosen, output, earlier)
        return f"Passed the gate: Dice {after:.2f} on altered scans, general model {before:.2f}"

    def _give_way(self, config: Config) -> None:
        """Low priority frees the CPU for a waiting CT, but only a pause frees the GPU."""
        here = series.c.worker == config.node.title(Role.WORKER)
        busy = select(exists().where(series.c.state == State.CONTOURING, here))
        while True:
            self._progress_at = time.monotonic()
            with self._queue.database.connect() as connection:
                if not (connection.scalar(busy) and presence.is_running(config.node)):
                    return
            time.sleep(0.2)


def _note(connection: Connection, entry: Entry, outcome: str, reason: str) -> None:
    """The reason may quote the names of ROIs, so only its code leaves the node."""
    code, number, ct = reason.split(":")[0], entry.row.id, entry.scan.series_id
    audit.note(connection, outcome, "sidecar", code, sign_off_id=number, series_id=ct)
    if outcome == "held":
        text = f"Sign-off {number} made no model ({code}). See `dicomnode patients list`."
        notices.add(connection, "sign-off held", text, series_id=ct)
