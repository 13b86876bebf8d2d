"""Which model contours a scan: the patient's own, or the general one and why."""

from sqlalchemy import Connection

from dicomnode.config import Config
from dicomnode.signoff import rules
from dicomnode.signoff.rules import Scan
from dicomnode.store import sign_offs
from dicomnode.store.spool import Spool
from inference.geometry import Volume
from inference.panel import Panel, Result
from inference.patient.model import PatientModel, fallen_back
from inference.refusal import Refusal


def choose(connection: Connection, config: Config, scan: Scan) -> tuple[str | None, str]:
    """The folder of the patient's model, or why there is none if the planner may expect one."""
    entries = sign_offs.in_force(connection, scan.patient.id)
    window_days = config.adaptation.window_days
    folders = {entry.scan: entry.row.folder for entry in sign_offs.with_models(entries)}
    guide, why = rules.guide_for(scan, list(folders), window_days)
    if guide:
        return folders[guide], ""
    states = {entry.scan: entry.state for entry in entries}
    guide, why_not = rules.guide_for(scan, list(states), window_days)
    return None, f"the patient's model is {states[guide]}" if guide else why or why_not


def segment(config: Config, general: Panel, folder: str | None, why: str, volume: Volume) -> Result:
    """A patient's model is loaded for one scan, so memory does not grow with the patients."""
    if folder:
        path = Spool(config.node.data_dir).patient_model(folder)
        try:
            model = PatientModel(path, general.engines[0].device, general)
        except Refusal:
            why = "the patient's model is damaged"
        else:
            return model.segment(volume)
    found = general.segment(volume)
    return fallen_back(found, why) if why else found
