"""`dicomnode-finetune serve`: keeps each patient's model up to date with the sign-offs."""

import hashlib
import os
import signal
import time
from pathlib import Path

import structlog
from sqlalchemy import exists, select

from dicomnode.config import Config, read_config
from dicomnode.dicom.header import read_header
from dicomnode.dicom.pixels import read_volume
from dicomnode.dicom.stack import build_stack
from dicomnode.jobs import runner
from dicomnode.jobs.queue import EVERY_PATIENT, Job, Queue
from dicomnode.logs import start_logging
from dicomnode.rtstruct import signed
from dicomnode.rtstruct.read import read_structure_set
from dicomnode.signoff import rules
from dicomnode.store import database, presence, sign_offs
from dicomnode.store.sign_offs import Entry
from dicomnode.store.spool import Spool
from dicomnode.store.tables import State, series
from finetune.adapt.adapting import Adapter
from inference.engine import Engine
from inference.manifest import read_manifest
from inference.names import read_names
from inference.refusal import Code, Refusal

MOST_ATTEMPTS = 5

log = structlog.get_logger()


def serve(config_path: Path) -> None:
    """Runs until SIGTERM or SIGINT, which must have been blocked before any thread started."""
    config = read_config(config_path)
    start_logging()
    os.umask(0o077)
    read_names(config.adaptation.names)
    queue = Queue(database.open_existing(config.node.data_dir))
    with presence.occupy(config.node.data_dir, presence.SIDECAR):
        runner.launch(queue.database, "sidecar", {Job.ADAPT: Sidecar(config_path, queue).adapt})
        log.info("sidecar-ready")
        signal.sigwait({signal.SIGTERM, signal.SIGINT})
        runner.leave(0)


class Sidecar:
    def __init__(self, config_path: Path, queue: Queue) -> None:
        self._config_path, self._queue = config_path, queue

    def adapt(self, number: int) -> None:
        """`number` is any sign-off of the patient."""
        # Read afresh, so that the sidecar follows a node that restarted with another model.
        config = read_config(self._config_path)
        with self._queue.database.connect() as connection:
            if number == EVERY_PATIENT:
                patients = sign_offs.recent_patients(connection, config.adaptation.window_days)
            else:
                patients = [row.patient_id] if (row := sign_offs.get(connection, number)) else []
        for patient_id in patients:
            while due := self._next_due(config, patient_id):
                self._make(config, *due)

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
            if entry.row.attempts >= MOST_ATTEMPTS:
                raise Refusal(
                    Code.WORKER_FAILED, f"The sidecar stopped {MOST_ATTEMPTS} times on it."
                )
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
                sign_offs.note(connection, number, outcome, "sidecar", reason.split(":")[0])
            else:
                folder = None
        spool.drop_patient_models(number, keep=folder)
        log.info(outcome, sign_off=number, seconds=round(time.monotonic() - started))

    def _learn(self, config: Config, entry: Entry, output: Path, earlier: Path | None) -> str:
        if output.exists():
            return "Passed the gate"
        spool, settings = Spool(config.node.data_dir), config.adaptation
        headers = [read_header(path) for path in spool.instances(entry.scan.series_id)]
        if not headers:
            raise Refusal(Code.INVALID_INPUT, "Its CT is gone.")
        # The node has accepted this CT, or an operator has.
        volume = read_volume(build_stack(headers, force=True))
        rois = read_structure_set(spool.folder(entry.row.series_id) / entry.row.file).rois
        here = [roi for roi in rois if roi.frame_of_reference_uid in ("", entry.scan.frame_uid)]
        names = read_names(settings.names)
        chosen = signed.select(here, volume.geometry, names, settings.carry_targets)
        general = config.node.model[0]
        engine = Engine(general, config.node.device)
        adapter = Adapter(
            general, engine, settings.method, settings.steps, lambda _: self._give_way()
        )
        before, after = adapter.adapt(volume, chosen, output, earlier)
        return f"Passed the gate: Dice {after:.2f} on altered scans, general model {before:.2f}"

    def _give_way(self) -> None:
        """Low priority frees the CPU for a waiting CT, but only a pause frees the GPU."""
        busy = select(exists().where(series.c.state == State.CONTOURING))
        data_dir = Path(str(self._queue.database.url.database)).parent
        while True:
            with self._queue.database.connect() as connection:
                if not (connection.scalar(busy) and presence.is_running(data_dir)):
                    return
            time.sleep(0.2)
