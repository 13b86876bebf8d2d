import dataclasses

import pytest

from dicomnode.dicom.patient import Patient
from dicomnode.rules.lifecycle import SeriesEvent
from dicomnode.store import series, tables
from dicomnode.store.audit import AuditRow
from dicomnode.store.columns import OrganSummary
from dicomnode.store.database import migrate, open_sqlite
from dicomnode.store.notices import NoticeRow
from dicomnode.store.results import ResultRow
from dicomnode.store.series import SeriesRow
from dicomnode.store.submissions import SubmissionRow
from inference.anatomy.findings import Finding, Problem
from inference.errors import Code
from inference.model.author import Author
from inference.model.patient_record import AdaptationMethod


@pytest.fixture
def connection(tmp_path):
    migrate(database := open_sqlite(tmp_path / "db"))
    with database.begin() as connection:
        yield connection


@pytest.fixture
def row(connection):
    names = dict.fromkeys(("uid", "modality", "description", "sender"), "x")
    return series.create(connection, **names, patient=Patient("x", "", "", "", ""), received_at=0)


def test_an_event_that_the_state_forbids_changes_nothing(connection, row):
    with pytest.raises(series.IllegalTransition, match="receiving, which forbids CONTOURED"):
        series.transition(connection, row.id, SeriesEvent.CONTOURED, crashes=1)
    assert series.get(connection, row.id) == row


def test_only_an_event_that_voids_work_makes_a_job_give_up(connection, row):
    series.transition(connection, row.id, SeriesEvent.ARRIVAL_ENDED)
    begun = series.transition(connection, row.id, SeriesEvent.CONTOURING_BEGAN)
    held = series.transition(connection, row.id, SeriesEvent.HELD, Code.MISSING_SLICES, "Why.")
    assert held.code is Code.MISSING_SLICES and not series.has_moved_on(connection, begun)
    queued = series.transition(connection, row.id, SeriesEvent.REQUEUED)
    assert (queued.code, queued.reason) == (None, None) and series.has_moved_on(connection, begun)


def test_findings_and_authors_come_back_as_records(connection, row):
    messages = [Finding("Larynx", Problem.METAL, "4% of it"), "A note"]
    organs = {
        "Larynx": OrganSummary(Author("patient 01", AdaptationMethod.COMBINED), 20.5, "remark")
    }
    series.update(connection, row.id, messages=messages, organs=organs)
    stored = series.get(connection, row.id)
    assert (stored.messages, stored.organs) == (messages, organs)
    assert [finding.detail for finding in stored.findings] == ["4% of it"]


@pytest.mark.parametrize(
    ("row_type", "table"),
    [
        (SeriesRow, tables.series),
        (ResultRow, tables.results),
        (SubmissionRow, tables.submissions),
        (NoticeRow, tables.notices),
        (AuditRow, tables.audit),
    ],
)
def test_each_row_type_has_its_tables_columns(row_type, table):
    assert {field.name for field in dataclasses.fields(row_type)} == set(table.c.keys())
