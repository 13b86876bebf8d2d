"""The compare job on a data folder laid out by hand. All edits here are simulated."""

import time
from dataclasses import asdict

import numpy as np
import pytest
from sqlalchemy import select

from dicomnode.config import read_config
from dicomnode.dicom.export import ResultExporter
from dicomnode.dicom.rtstruct.style import RoiStyle
from dicomnode.qa.monitoring import summary
from dicomnode.qa.monitoring.alerts import check_for_drift
from dicomnode.qa.monitoring.compare import compare
from dicomnode.qa.monitoring.trends import trends
from dicomnode.store import comparisons, database, submissions, tables
from dicomnode.store.comparisons import ComparisonRow
from dicomnode.store.queue import JobQueue, prepare_database
from dicomnode.store.spool import Spool
from inference.anatomy.findings import Finding, Problem
from inference.model.author import Author
from inference.model.patient_record import AdaptationMethod
from tests.rig.archives import LEFT, ORGANS, RIGHT, STEM, block, ct_series, result_of, structure_set

CONFIG = """
node.data_dir = "."
adaptation.names = "names.toml"
peers = [{ae_title = "TPS", host = "127.0.0.1", port = 104, rois.Pituitary.name = "AI 7"}]
"""
GENERAL = Author("net 1")
# Twice as long as STEM.
LONG_STEM = block((1, 11), (12, 17), (14, 18))


class Site:
    def __init__(self, folder):
        (folder / "names.toml").write_text('Parotid_R = ["PAR D"]')
        (folder / "node.toml").write_text(CONFIG)
        self.config, self.spool = read_config(folder / "node.toml"), Spool(folder)
        self.spool.prepare()
        prepare_database(engine := database.open_database(self.config.node))
        self.queue = JobQueue(engine)
        self.stack = ct_series(self.spool.folder(1))
        for path in list(self.spool.folder(1).iterdir()):
            path.with_suffix(".dcm").hardlink_to(path)
        ct = {"uid": "1", "modality": "CT", "description": "", "patient_id": "P1", "sender": "TPS"}
        ct |= {"frame_uid": self.stack.header.frame_of_reference_uid, "state": "delivered"}
        self.add(tables.series, **ct, received_at=0, messages=[Finding("Larynx", Problem.MISSING)])
        self.add(tables.series, **ct | {"uid": "2", "modality": "RTSTRUCT"}, received_at=0)

    def add(self, table, **values):
        with self.queue.transaction() as connection:
            return connection.execute(table.insert().values(values)).inserted_primary_key[0]

    def send(self, masks, styles=(), author=GENERAL, to="TPS", delivered_at=1):
        found = result_of(self.stack.geometry, masks, author)
        styles = {organ: RoiStyle(name=name) for organ, name in dict(styles).items()}
        uid, file = ResultExporter(self.stack, found).structure_set(styles=styles)
        self.spool.add_result(uid, file)
        result = {"series_id": 1, "fingerprint": "", "label": "Auto", "state": "delivered"}
        result["authors"] = found.authors
        self.add(tables.results, **result, uid=uid, destination=to, delivered_at=delivered_at)

    def sign(self, masks, received_at=None):
        file = structure_set(self.spool.folder(2) / f"{time.time_ns()}.dcm", self.stack, masks).name
        row = {"series_id": 2, "file": file, "sender": "TPS", "direct": True, "patient_id": "P1"}
        row |= {"status": "current", "ct_id": 1, "received_at": received_at or time.time()}
        row["inputs_hash"] = "checked"
        return self.add(tables.submissions, **row)

    def stand(self, number, status):
        with self.queue.transaction() as connection:
            submissions.update(connection, number, status=status)

    def compared(self, number):
        compare(self.config, self.queue, number)
        with self.queue.database.connect() as connection:
            return comparisons.since(connection, 0)

    def read(self, column):
        with self.queue.database.connect() as connection:
            return connection.scalars(select(column)).all()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_organs_are_matched_under_any_name_and_each_gets_its_outcome(site):
    names = {"Brainstem": "AI stem", "Parotid_L": "formerly so", "Pituitary": "AI 7"}
    site.send(ORGANS | {"Pituitary": STEM, "Lips": LEFT, "Body": STEM}, names)
    site.send({"Brainstem": LEFT}, to="PACS")
    site.send({"Brainstem": LEFT}, delivered_at=None)
    signed = {"AI stem": STEM, "Brain stem": LONG_STEM, "formerly so": LEFT, "PAR D": RIGHT}
    rows = site.compared(site.sign(signed | {"AI 7": STEM, "Larynx": LEFT, "Eye_L": LEFT}))
    figures = {row.organ: row.figures for row in rows}
    assert {organ: own["outcome"] for organ, own in figures.items()} == {
        **dict.fromkeys(("Parotid_L", "Parotid_R", "Pituitary"), "accepted"),
        **{"Brainstem": "edited", "Larynx": "missed", "Lips": "removed"},
    }
    assert figures["Brainstem"]["dice"] == pytest.approx(2 / 3, abs=0.001)
    assert figures["Larynx"]["edited_percent"] == 100
    total = summary.by_organ(rows)[-1]
    assert (total["model"], total["sign_offs"], total["removed"]) == ("net 1", 1, 1)
    assert total["mean_dice"] == pytest.approx((3 + 2 / 3) / 5, abs=0.001)


def test_only_the_current_sign_off_counts_however_often_the_job_runs(site):
    site.send({"Brainstem": STEM})
    first = site.sign({"Brainstem": STEM})
    assert site.compared(first) == site.compared(first) != []
    site.stand(first, "replaced")
    second = site.sign({"Brainstem": LONG_STEM})
    for number in second, first:
        assert [row.sign_off_id for row in site.compared(number)] == [second]
    site.stand(second, "withdrawn")
    assert site.compared(second) == []
    site.stand(first, "current")
    assert [row.figures["outcome"] for row in site.compared(first)] == ["accepted"]


def test_nothing_names_a_patient_or_their_model(site):
    site.send(
        {"Brainstem": STEM, "Mr Secret's flap": LEFT},
        author=Author("patient 0123", AdaptationMethod.COMBINED),
    )
    rows = site.compared(site.sign({"Brainstem": STEM, "Mr Secret's flap": LEFT}))
    assert [(row.organ, row.model) for row in rows] == [("Brainstem", "adapted")]


def test_a_later_result_or_a_damaged_file_gives_no_figures_and_no_error(site):
    site.send(ORGANS, delivered_at=time.time())
    assert site.compared(site.sign(ORGANS, time.time() - 60)) == site.compared(99) == []
    number = site.sign(ORGANS)
    for path in site.spool.folder(2).iterdir():
        path.write_bytes(path.read_bytes()[:-300])
    assert site.compared(number) == []
    assert site.read(tables.audit.c.event) == ["not compared"]


def edited_by(percent, tolerance_mm=2):
    return {"outcome": "edited", "edited_percent": percent, "tolerance_mm": tolerance_mm}


def test_of_two_spellings_of_an_organ_the_edited_one_counts(site):
    site.send({"Brainstem": STEM, "Parotid_L": LEFT})
    signed = {"Brainstem": STEM, "Brain Stem": LONG_STEM, "Lt Parotid": STEM, "Parotid Left": LEFT}
    outcomes = {row.organ: row.figures["outcome"] for row in site.compared(site.sign(signed))}
    assert outcomes == {"Brainstem": "edited", "Parotid_L": "edited"}


def test_an_adapted_scan_has_no_general_mean():
    drawn = [(1, "net", "Lips", 10), (1, "net", "Larynx", 20)]
    drawn += [(2, "net", "Lips", 90), (2, "adapted", "Larynx", 2)]
    rows = [
        ComparisonRow(number, number, number, model, organ, edited_by(percent))
        for number, model, organ, percent in drawn
    ]
    points = {
        str(trend): [point.edited_percent for point in own]
        for trend, own in trends(rows, 2).items()
    }
    assert (points["All organs"], points["All organs, adapted"]) == ([15], [2])
    assert points["Lips"] == [10, 90]
    for table in summary.by_month(rows), summary.by_organ(rows):
        totals = [row for row in table if row.get("organ", "All organs") == "All organs"]
        assert [row["mean_edited_percent"] for row in totals] == [2, 15]


def test_a_new_tolerance_is_no_drift_and_gets_rows_of_its_own(site):
    rows = []
    for number in range(100):
        figures = edited_by(30 + number % 7, 1) if number < 60 else edited_by(number % 7)
        rows.append(asdict(ComparisonRow(number, 1, number + 1, "m", "Lips", figures)))
    with site.queue.transaction() as connection:
        connection.execute(tables.comparisons.insert(), rows)
    table = summary.by_month(site.compared(site.sign(ORGANS)))
    assert [(row["tolerance_mm"], row["sign_offs"]) for row in table] == [(1, 60), (2, 40)]
    assert not site.read(tables.drift_alarms.c.id)


def test_a_drift_that_spreads_over_organs_sends_one_alert(site):
    chance = np.random.default_rng(0)
    for number in range(130):
        shifts = {"Larynx": 30, "Lips": 4, "Brainstem": 0} if number >= 60 else {}
        rows = [
            {"sign_off_id": number, "series_id": 1, "at": time.time(), "model": "m", "organ": organ}
            | {"figures": edited_by(percent + shifts.get(organ, 0))}
            for organ, percent in zip(
                ("Larynx", "Lips", "Brainstem"), chance.gamma(4, 2, 3), strict=True
            )
        ]
        with site.queue.transaction() as connection:
            connection.execute(tables.comparisons.insert(), rows)
        check_for_drift(site.queue, site.config.monitoring)
    with site.queue.database.connect() as connection:
        assert [alarm.organ for alarm in comparisons.alarms(connection)] == [None, "Larynx", "Lips"]
    (text,) = site.read(tables.notices.c.text)
    assert "edited more" in text
