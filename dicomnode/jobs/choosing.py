"""Which model contours a scan: the patient's own, or the general one and why."""

from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection

from dicomnode.config import Config
from dicomnode.signoff import rules
from dicomnode.signoff.rules import Scan
from dicomnode.store import sign_offs
from dicomnode.store.spool import Spool
from inference.device import Device
from inference.geometry import Volume
from inference.panel import Panel, Result
from inference.patient.model import PatientModel, fallen_back
from inference.refusal import Refusal

# The folder of the patient's model, or else why there is none if the planner may expect one.
Choice = Path | str


def choose(connection: Connection, config: Config, scan: Scan) -> Choice:
    entries = sign_offs.in_force(connection, scan.patient.id)
    window_days = config.adaptation.window_days
    folders = {entry.scan: entry.row.folder for entry in sign_offs.with_models(entries)}
    guide, why = rules.guide_for(scan, list(folders), window_days)
    if guide:
        return Spool(config.node.data_dir).patient_model(folders[guide])
    states = {entry.scan: entry.state for entry in entries}
    guide, why_not = rules.guide_for(scan, list(states), window_days)
    return f"the patient's model is {states[guide]}" if guide else why or why_not


def segment(general: Panel, choice: Choice, volume: Volume) -> Result:
    """A patient's model is loaded for one scan, so memory does not grow with the patients."""
    if isinstance(choice, Path):
        # A GPU with no room left for it leaves it to the CPU.
        device = Device.CPU if general.engines[0].device is Device.CPU else Device.AUTO
        model = None
        with suppress(Refusal):
            model = PatientModel(choice, device, general)
        if model:
            return model.segment(volume)
        choice = "the patient's model is damaged"
    found = general.segment(volume)
    return fallen_back(found, choice) if choice else found
