"""The table of submissions: structure sets and plans from senders that may sign off.

A submission that counts as a sign-off gets a status, and its number is the sign-off's.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypedDict, Unpack

from sqlalchemy import ColumnElement, Connection, select

from dicomnode.config.sections import AdaptationSettings
from dicomnode.rules.sign_off import ApprovalRecord, SignOffStatus, TuningState
from dicomnode.store import tables
from inference.errors import Code
from inference.model.patient_record import AdaptationMethod

_submissions = tables.submissions


@dataclass(frozen=True)
class SubmissionRow:
    """A submission, and what has been made of it. `tables.submissions` explains the columns."""

    id: int
    series_id: int
    file: str
    sender: str
    direct: bool
    received_at: float
    patient_id: str | None
    approval_record: ApprovalRecord | None
    status: SignOffStatus | None
    basis: str | None
    ct_id: int | None
    rolled_back: bool
    inputs_hash: str | None
    folder: str | None
    parent_id: int | None
    code: Code | None
    reason: str | None
    attempts: int
    tuning: TuningState | None
    tuning_percent: int
    tuning_settings: str | None
    tuning_attempts: int

    @property
    def is_live(self) -> bool:
        """Whether it is its CT's current sign-off, and has a model."""
        return self.status is SignOffStatus.CURRENT and bool(self.folder)

    @property
    def is_implausible(self) -> bool:
        """Whether the check found that its contours cannot have been meant."""
        return self.code is Code.IMPLAUSIBLE_CONTOURS

    def needs_tuning(self, settings: AdaptationSettings) -> bool:
        """Return whether the sidecar has yet to fine-tune a network on it, with these settings."""
        if not self.is_live or settings.method is AdaptationMethod.REGISTRATION:
            return False
        return self.tuning_settings != settings.tuning_settings


class SubmissionChanges(TypedDict, total=False):
    """The columns that change after a submission has been received."""

    patient_id: str
    approval_record: ApprovalRecord
    status: SignOffStatus | None
    basis: str
    ct_id: int
    rolled_back: bool
    inputs_hash: str | None
    folder: str | None
    parent_id: int | None
    code: Code | None
    reason: str | None
    attempts: int
    tuning: TuningState | None
    tuning_percent: int
    tuning_settings: str | None
    tuning_attempts: int


def add(connection: Connection, series_id: int, file: str, sender: str, direct: bool) -> int | None:
    """Record a submission and return its number, or None if it repeats an earlier one.

    One that was rolled back stays so when it is exported again, unless it is sent for sign-off.
    """
    identity = {"series_id": series_id, "file": file, "direct": direct, "sender": sender}
    rolled_back = connection.scalars(select(_submissions.c.rolled_back).filter_by(**identity)).all()
    if rolled_back and not (direct and all(rolled_back)):
        return None
    insert = _submissions.insert().values(**identity, received_at=time.time())
    return connection.execute(insert.returning(_submissions.c.id)).scalar_one()


def find(connection: Connection, number: int) -> SubmissionRow | None:
    """Return a submission, or None if it has been deleted with its series."""
    return next(iter(read_rows(connection, _submissions.c.id == number)), None)


def find_outdated(connection: Connection, number: int | None) -> SubmissionRow | None:
    """Return a sign-off if it has been withdrawn or replaced."""
    has_ended = _submissions.c.status.in_((SignOffStatus.WITHDRAWN, SignOffStatus.REPLACED))
    return next(iter(read_rows(connection, _submissions.c.id == number, has_ended)), None)


def find_all(connection: Connection, numbers: Collection[int]) -> list[SubmissionRow]:
    """Return those of some submissions that have not been deleted."""
    return read_rows(connection, _submissions.c.id.in_(numbers))


def update(connection: Connection, number: int, **changes: Unpack[SubmissionChanges]) -> None:
    """Change a submission's columns."""
    connection.execute(_submissions.update().where(_submissions.c.id == number).values(**changes))


def of_patient(connection: Connection, patient_id: str) -> list[SubmissionRow]:
    """Return the submissions under a patient ID that have been read, oldest first."""
    return read_rows(connection, _submissions.c.patient_id == patient_id)


def of_series(connection: Connection, series_id: int) -> list[SubmissionRow]:
    """Return the submissions among a series' own instances, oldest first."""
    return read_rows(connection, _submissions.c.series_id == series_id)


def all_current(connection: Connection) -> list[SubmissionRow]:
    """Return the current sign-off of every CT that has one, oldest first."""
    return read_rows(connection, _submissions.c.status == SignOffStatus.CURRENT)


def recent_sign_offs(connection: Connection, days: int) -> list[int]:
    """Return the numbers of the current sign-offs of the last so many days, newest first."""
    query = select(_submissions.c.id).where(
        _submissions.c.received_at > time.time() - (days + 1) * 86400,
        _submissions.c.status == SignOffStatus.CURRENT,
    )
    return list(connection.scalars(query.order_by(_submissions.c.id.desc())))


def unread(connection: Connection, patient_id: str) -> list[int]:
    """Return the numbers of the submissions under a patient ID that are yet to be reviewed."""
    query = (
        select(_submissions.c.id)
        .join(tables.series)
        .where(tables.series.c.patient_id == patient_id)
        .where(_submissions.c.patient_id.is_(None), _submissions.c.reason.is_(None))
    )
    return list(connection.scalars(query))


def read_rows(connection: Connection, *conditions: ColumnElement[bool]) -> list[SubmissionRow]:
    """Return the submissions that meet the conditions, oldest first."""
    query = select(_submissions).where(*conditions).order_by(_submissions.c.id)
    return [SubmissionRow(**row) for row in connection.execute(query).mappings()]
