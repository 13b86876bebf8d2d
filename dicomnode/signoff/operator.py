"""The operator and sign-offs: give one, list or export them, roll one back, forget a patient."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydicom import uid
from sqlalchemy import ColumnElement, Connection, Row, select

from dicomnode.completeness import Ending
from dicomnode.config import Config
from dicomnode.dicom.folder import files_below, is_dicom
from dicomnode.dicom.header import read_header
from dicomnode.dicom.suitability import CT_CLASSES
from dicomnode.intake import Intake
from dicomnode.operate import queue_of, this_user
from dicomnode.rtstruct.read import read_structure_set
from dicomnode.signoff.rules import Standing
from dicomnode.store import audit, database, erasing, sign_offs, tables
from dicomnode.store.arrivals import Origin
from dicomnode.store.spool import Spool
from dicomnode.store.tables import State, series, submissions
from dicomnode.study.folder import leave_studies
from inference.refusal import Code, Refusal

_FORGOTTEN = "patient forgotten"


def sign_off(config: Config, path: Path) -> int:
    """`path` is a structure set, or a folder with one and its CT. Returns the files taken."""
    headers = [
        read_header(p) for p in ([path] if path.is_file() else files_below(path)) if is_dicom(p)
    ]
    sets = [header for header in headers if header.sop_class_uid == uid.RTStructureSetStorage]
    if len(sets) != 1:
        raise Refusal(Code.INVALID_INPUT, f"{path} holds {len(sets)} structure sets. Give one.")
    found = read_structure_set(sets[0].path)
    if found.approval == "REJECTED" or not found.patient.id:
        raise Refusal(Code.INVALID_INPUT, f"{sets[0].path} is REJECTED, or has no patient ID.")
    frames = found.frame_of_reference_uids
    ct = [
        h for h in headers if h.sop_class_uid in CT_CLASSES and h.frame_of_reference_uid in frames
    ]
    intake = Intake(config, queue_of(config))
    origin = Origin(this_user(), may_sign_off=True, for_sign_off=True)
    try:
        for header in (*ct, *sets):
            intake.receive_file(origin, origin, header.path)
    finally:
        intake.end(origin, Ending.RELEASED)
    return len(ct) + 1


def list_sign_offs(config: Config, patient_id: str | None) -> list[dict[str, Any]]:
    query = select(submissions, series.c.scanned).outerjoin(
        series, series.c.id == submissions.c.ct_id
    )
    query = query.where(submissions.c.standing.is_not(None)).order_by(submissions.c.id)
    if patient_id:
        query = query.where(submissions.c.patient_id == patient_id)
    with database.open_existing(config.node).connect() as connection:
        return [
            {
                "sign_off": row.id,
                "patient_id": row.patient_id,
                "ct_series": row.ct_id,
                "scan_date": (row.scanned or "")[:8],
                "basis": row.basis,
                "sender": row.sender,
                "state": sign_offs.state_of(row),
                "reason": row.reason,
            }
            for row in connection.execute(query)
        ]


def list_audit(config: Config) -> list[dict[str, Any]]:
    about = tables.audit.c.sign_off_id.is_not(None) | (tables.audit.c.event == _FORGOTTEN)
    with database.open_existing(config.node).connect() as connection:
        return audit.entries(connection, about)


def export(config: Config, output: Path) -> int:
    """Copy each CT's current sign-off, with that CT, for training. Returns how many."""
    if output.exists() and any(output.iterdir()):
        raise Refusal(Code.INVALID_INPUT, f"{output} is in use. Choose an empty folder.")
    with queue_of(config).database.connect() as connection:
        current = select(submissions).where(submissions.c.standing == Standing.CURRENT)
        rows = [r for r in connection.execute(current) if not sign_offs.is_implausible(r)]
    spool = Spool(config.node.data_dir)
    for row in rows:
        case = shutil.copytree(spool.folder(row.ct_id), output / f"sign-off-{row.id}")
        shutil.copy(spool.folder(row.series_id) / row.file, case / "rtstruct.dcm")
    return len(rows)


def roll_back(
    config: Config, patient_id: str, issuer: str | None, actor: str, expected: int | None = None
) -> int:
    """Withdraw the patient's latest sign-off, unless another is `expected`. Returns its number."""
    queue = queue_of(config)
    with queue.transaction() as connection:
        own = set(
            connection.scalars(select(series.c.id).where(_of(connection, patient_id, issuer)))
        )
        left = [
            (one, row)
            for one, row in sign_offs.decided(connection, patient_id)
            if one.standing is not Standing.WITHDRAWN and row.series_id in own
        ]
        if not left:
            raise Refusal(Code.INVALID_INPUT, "That patient has no sign-off in force.")
        latest, row = left[-1]
        if expected not in (None, row.id):
            reason = f"Sign-off {expected} is no longer the latest in force. Look again."
            raise Refusal(Code.INVALID_INPUT, reason)
        # The same structure set may have come by more than one way.
        for other, _ in left:
            if (other.statement.uid, other.statement.dated) == (
                latest.statement.uid,
                latest.statement.dated,
            ):
                sign_offs.change(connection, other.statement.id, rolled_back=True)
        queue.settle(connection, patient_id, actor)
    return int(row.id)


def forget(config: Config, patient_id: str, issuer: str | None) -> int:
    """Delete the patient's scans, results, models and part in studies. Counts the series."""
    queue, spool = queue_of(config), Spool(config.node.data_dir)
    with queue.transaction() as connection:
        audit.note(connection, _FORGOTTEN, this_user())
        if not _holdings(connection, patient_id) and leave_studies(
            config.node.data_dir, patient_id
        ):
            return 0
        rows = connection.execute(select(series).where(_of(connection, patient_id, issuer))).all()
        if any(row.state in (State.RECEIVING, State.CONTOURING) for row in rows):
            raise Refusal(Code.INVALID_INPUT, "The node is busy with that patient. Try again soon.")
        leave_studies(config.node.data_dir, patient_id)
        for row in rows:
            erasing.erase(connection, spool, row.id, State.FORGOTTEN, this_user())
        erasing.drop_stray_results(connection, spool)
    if not config.node.shared:
        with queue.database.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    return len(rows)


def _of(connection: Connection, patient_id: str, issuer: str | None) -> ColumnElement[bool]:
    held = _holdings(connection, patient_id)
    issuers = {row.issuer for row in held}
    if not patient_id or not issuers or issuer not in (None, *issuers):
        raise Refusal(Code.INVALID_INPUT, "The node holds nothing of that patient.")
    if issuer is None and len(issuers - {""}) > 1:
        listed = " or ".join(map(repr, sorted(issuers)))
        raise Refusal(Code.INVALID_INPUT, f"Several patients have that ID. Give --issuer {listed}.")
    return series.c.id.in_([row.id for row in held if issuer in (None, row.issuer)])


def _holdings(connection: Connection, patient_id: str) -> Sequence[Row[Any, Any]]:
    """Each series that has an instance under this ID, and that instance's issuer."""
    others = tables.other_patients
    own = select(series.c.id, series.c.issuer).where(series.c.patient_id == patient_id)
    mixed = select(others.c.series_id, others.c.issuer).where(others.c.patient_id == patient_id)
    return connection.execute(own.union(mixed)).all()
