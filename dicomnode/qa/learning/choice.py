"""Whether a new candidate is due, and which sign-offs it is trained and scored on."""

import hashlib
import time
from collections.abc import Sequence
from datetime import date

from dicomnode.config import Config
from dicomnode.jobs.signed_rois import general_models_for
from dicomnode.store import series, submissions
from dicomnode.store.candidates import Candidate, CandidateState
from dicomnode.store.database import Connection
from dicomnode.store.spool import Spool
from dicomnode.store.submissions import SubmissionRow
from inference.model.manifest import STARTER_MODEL, read_manifest

# On each side, and for each organ. With fewer, neither a lesson nor a test can be trusted.
FEWEST_PATIENTS = 5
# The latest count, so that the work is bounded and an outdated protocol fades.
MAX_TRAINING_SIGN_OFFS = 200
MAX_SCORING_SIGN_OFFS = 60
_HELD_OUT_ONE_IN = 3


def is_held_out(patient_id: str) -> bool:
    """Return whether a patient is among the third on whom no candidate is ever trained.

    This depends on the ID alone, so it holds through a restore, and for a patient who is
    forgotten and comes back.
    """
    plain_id = patient_id.strip().casefold().lstrip("0")
    return int.from_bytes(hashlib.sha256(plain_id.encode()).digest()) % _HELD_OUT_ONE_IN == 0


def plan_candidate(
    connection: Connection, written: Config, config: Config, earlier: Sequence[Candidate]
) -> Candidate | None:
    """Return the next candidate, or None until enough patients have been signed off.

    `written` is the config without the accepted model, and `config` is the one with it.
    """
    counted = [one.newest for one in earlier if one.state is not CandidateState.VOID]
    live = [row for row in submissions.all_current(connection) if row.is_live]
    new = [row for row in live if row.id > max(counted, default=0)]
    if _count_patients(new) < config.learning.new_patients:
        return None

    spool = Spool(config.node.data_dir)
    trained_until = _trained_until(written)
    training: list[SubmissionRow] = []
    scoring: list[SubmissionRow] = []
    for row in reversed(live):
        if row.ct_id is None or row.patient_id is None:
            continue
        side, limit = training, MAX_TRAINING_SIGN_OFFS
        if is_held_out(row.patient_id):
            if trained_until and _first_scanned(connection, row.patient_id) <= trained_until:
                continue
            side, limit = scoring, MAX_SCORING_SIGN_OFFS
        if len(side) < limit:
            models = general_models_for(config, connection, spool, row.ct_id)
            if models.folders[0] == config.node.model[0]:
                side.append(row)
    if min(_count_patients(training), _count_patients(scoring)) < FEWEST_PATIENTS:
        return None
    return Candidate(
        number=1 + max((one.number for one in earlier), default=0),
        started_at=time.time(),
        serving=read_manifest(config.node.model[0]).digest,
        training=tuple(sorted(row.id for row in training)),
        scoring=tuple(sorted(row.id for row in scoring)),
        newest=live[-1].id,
    )


def _count_patients(rows: Sequence[SubmissionRow]) -> int:
    return len({row.patient_id for row in rows})


def _trained_until(written: Config) -> str:
    """Return the last day, as DICOM writes it, on which the config's model may have seen a scan.

    A model does not say whom it was trained on. Only the starter is known to have seen nobody here.
    """
    base = read_manifest(written.node.model[0])
    if base.digest == read_manifest(STARTER_MODEL).digest:
        return ""
    return f"{base.training.finished:%Y%m%d}"


def _first_scanned(connection: Connection, patient_id: str) -> str:
    """Return the day of a patient's earliest CT. One without a date may be of any age."""
    days = []
    for row in series.of_patient(connection, patient_id):
        if row.scan:
            days += [row.scan.scanned[:8], f"{date.fromtimestamp(row.received_at):%Y%m%d}"]
    return min(days, default="")
