"""The record of sign-offs, of their models, and of every change to them."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Row, select

from dicomnode.dicom.patient import Patient
from dicomnode.signoff import rules
from dicomnode.signoff.rules import Scan, SignOff, Standing, Statement
from dicomnode.store import audit
from dicomnode.store.tables import series, submissions
from inference.refusal import Code

Submission = Row[Any]


@dataclass(frozen=True)
class Entry:
    """A sign-off's row, which says what the sidecar has made of it, and its CT."""

    row: Submission
    scan: Scan

    @property
    def state(self) -> str:
        return state_of(self.row)


def state_of(row: Submission) -> str:
    if row.standing != Standing.CURRENT:
        return str(row.standing)
    return "live" if row.folder else "held" if row.recipe else "waiting for the sidecar"


def is_implausible(row: Submission) -> bool:
    return (row.reason or "").startswith(Code.IMPLAUSIBLE_CONTOURS)


def submit(
    connection: Connection, series_id: int, file: str, sender: str, direct: bool
) -> int | None:
    """None for a repeat. Exported again, one that was rolled back stays so, unless it is direct."""
    same = {"series_id": series_id, "file": file, "direct": direct, "sender": sender}
    earlier = connection.scalars(select(submissions.c.rolled_back).filter_by(**same)).all()
    if earlier and not (direct and all(earlier)):
        return None
    row = submissions.insert().values(**same, received_at=time.time())
    return int(connection.execute(row.returning(submissions.c.id)).scalar_one())


def get(connection: Connection, number: int) -> Submission | None:
    return connection.execute(select(submissions).where(submissions.c.id == number)).one_or_none()


def change(connection: Connection, number: int, **values: Any) -> bool:
    update = submissions.update().where(submissions.c.id == number).values(values)
    return bool(connection.execute(update).rowcount)


def record_statement(connection: Connection, statement: Statement) -> None:
    change(connection, statement.id, patient_id=statement.patient.id, facts=asdict(statement))


def scan_of(row: Row[Any]) -> Scan:
    """For a row of `series` whose CT has been read."""
    return Scan(row.id, row.uid, row.frame_uid, Patient(**row.patient), row.scanned)


def decided(connection: Connection, patient_id: str) -> list[tuple[SignOff, Submission]]:
    """Oldest first."""
    own = select(submissions).where(submissions.c.patient_id == patient_id)
    rows = {row.id: row for row in connection.execute(own)}
    if not rows:
        return []
    statements = [
        Statement(
            **row.facts
            | {"patient": Patient(**row.facts["patient"]), "rolled_back": row.rolled_back}
        )
        for row in rows.values()
    ]
    cts = select(series).where(series.c.patient_id == patient_id, series.c.frame_uid.is_not(None))
    sign_offs = rules.decide(statements, [scan_of(row) for row in connection.execute(cts)])
    return [(sign_off, rows[sign_off.statement.id]) for sign_off in sign_offs]


def in_force(connection: Connection, patient_id: str) -> list[Entry]:
    """Those that have their CT and are not withdrawn, oldest first."""
    return [
        Entry(row, sign_off.scan)
        for sign_off, row in decided(connection, patient_id)
        if sign_off.scan and sign_off.standing is not Standing.WITHDRAWN
    ]


def with_models(entries: list[Entry]) -> list[Entry]:
    """A model that learned from a sign-off since withdrawn does not serve."""
    usable: dict[int, Entry] = {}
    for entry in entries:
        if entry.row.folder and entry.row.parent_id in (None, *usable):
            usable[entry.row.id] = entry
    return list(usable.values())


def settle(connection: Connection, patient_id: str, actor: str) -> list[int]:
    """Bring every standing up to date. Returns the sign-offs whose standing changed."""
    now = {sign_off.statement.id: sign_off for sign_off, _ in decided(connection, patient_id)}
    changed = []
    own = select(submissions).where(submissions.c.patient_id == patient_id)
    for row in connection.execute(own).all():
        sign_off = now.get(row.id)
        # One that rested on a plan ends when that plan is no longer approved.
        standing = sign_off.standing if sign_off else row.standing and Standing.WITHDRAWN
        if standing != row.standing:
            values = {"basis": sign_off.basis} if sign_off else {}
            ct_id = sign_off.scan.series_id if sign_off and sign_off.scan else row.ct_id
            change(connection, row.id, standing=standing, ct_id=ct_id, **values)
            about = {"sign_off_id": row.id, "series_id": ct_id}
            audit.note(connection, standing, actor, values.get("basis", ""), **about)
            changed.append(row.id)
    return changed


def recent_patients(connection: Connection, days: int) -> list[str]:
    """Those signed off within so many days. No older model will meet a scan that it may serve."""
    recent = submissions.c.received_at > time.time() - (days + 1) * 86400
    query = select(submissions.c.patient_id).where(recent, submissions.c.standing.is_not(None))
    return list(connection.scalars(query.distinct()))
