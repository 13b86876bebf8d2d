"""What becomes of a series when operators, senders and the clock interfere."""

import copy
import time

import pytest

from dicomnode.service.maintenance import Maintenance
from dicomnode.store import notices
from dicomnode.store.queue import Job
from inference.errors import Refusal
from tests.rig.jobs import DirectNode
from tests.rig.signing import masks_of, structure_set
from tests.rig.toy import phantom, toy_ct

BOTH = '[[routes]]\nname = "both"\ncalled = "BOTH"\nsend_to = ["OUT", "SPARE"]'


@pytest.fixture
def node(tmp_path, toy):
    return DirectNode(tmp_path, toy, BOTH)


def states(node, ct):
    entry = node.entry(ct)
    return entry["state"], {one["destination"]: one["state"] for one in entry["results"]}


def test_a_screenshot_in_the_series_is_neither_an_obstacle_nor_referenced(node):
    ct = toy_ct()
    screenshot = copy.deepcopy(ct[0])
    screenshot.SOPInstanceUID, screenshot.ImageType = (
        "1.2.3",
        ["DERIVED", "SECONDARY", "SCREEN SAVE"],
    )
    del screenshot.ImagePositionPatient, screenshot.ImageOrientationPatient
    (frame,) = node.answer([*ct, screenshot]).ReferencedFrameOfReferenceSequence
    images = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0].ContourImageSequence
    assert {one.ReferencedSOPInstanceUID for one in images} == {one.SOPInstanceUID for one in ct}


@pytest.mark.parametrize(
    "change",
    [{"PatientName": "SECRET^NAME^^"}, {"IssuerOfPatientID": "HOSPITAL", "PatientSex": "F"}],
)
def test_the_same_images_exported_again_under_another_spelling_are_one_patient(node, change):
    first = node.answer(ct := toy_ct())
    again = copy.deepcopy(ct)
    for one in again:
        one.update(change)
    assert node.answer(again, "TPS").SOPInstanceUID == first.SOPInstanceUID
    assert node.entry(ct)["state"] == "delivered"
    approved = structure_set(again, masks_of(first, phantom().geometry), node.folder)
    node.send([approved], "TPS")
    assert node.sign_offs()[0]["ct_series"] == node.entry(ct)["id"]


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("PatientName", ("Smith^John", "Jones^Mary")),
        ("IssuerOfPatientID", ("A", "B")),
        ("PatientBirthDate", ("19500101", "19600101")),
    ],
)
def test_slices_of_two_people_are_still_held(node, keyword, values):
    ct = toy_ct(**{keyword: ""})
    for one, value in zip(ct[5:7], values, strict=True):
        setattr(one, keyword, value)
    assert node.send(ct)["code"] == "conflicting-images"


def test_a_series_is_not_delivered_until_each_cancelled_result_is(node):
    node.receive(ct := toy_ct(), called="BOTH")
    node.work(Job.CONTOUR, Job.PUBLISH)
    node.command("jobs", "cancel", 1)
    node.command("jobs", "resend", 1, "--to", "OUT")
    node.work()
    assert states(node, ct) == ("cancelled", {"OUT": "delivered", "SPARE": "cancelled"})
    node.command("jobs", "resend", 1, "--to", "SPARE")
    node.work()
    assert states(node, ct) == ("delivered", {"OUT": "delivered", "SPARE": "delivered"})


def test_cancelling_a_resend_leaves_the_result_delivered(node):
    node.send(ct := toy_ct())
    node.command("jobs", "resend", 1)
    assert states(node, ct) == ("sending", {"OUT": "sending"})
    node.command("jobs", "cancel", 1)
    assert states(node, ct) == ("delivered", {"OUT": "delivered"})


def test_resending_an_old_result_does_not_answer_slices_that_were_cancelled(node):
    ct = toy_ct()
    node.send(ct[:-1])
    node.receive(ct[-1:])
    node.command("jobs", "cancel", 1)
    node.command("jobs", "resend", 1)
    node.work()
    assert states(node, ct) == ("cancelled", {"OUT": "delivered"})


def test_retry_waives_no_check_that_force_had_waived(node):
    ct = toy_ct()
    del ct[9]
    node.send(ct)
    node.command("jobs", "force", 1)
    node.work()
    assert node.entry(ct)["state"] == "delivered"
    node.command("jobs", "retry", 1)
    node.work()
    entry = node.entry(ct)
    assert (entry["state"], entry["code"], entry["forced"]) == ("held", "missing-slices", False)


@pytest.fixture
def set_clock_back(monkeypatch):
    true_time = time.time
    return lambda: monkeypatch.setattr(time, "time", lambda: true_time() - 3600)


def wait_s(node):
    (job,) = node.jobs(Job.PUBLISH)
    return job.delay_until_epoch_ms / 1000 - time.time()


@pytest.mark.parametrize("when", ["in the association", "before contouring", "in the quiet time"])
def test_a_clock_that_is_set_back_does_not_lengthen_the_quiet_time(node, set_clock_back, when):
    node.receive(toy_ct()[:23], ending=None if when == "in the association" else "aborted")
    if when == "in the quiet time":
        node.work(Job.CONTOUR)
    set_clock_back()
    if when == "in the association":
        node.receiver.config = node.config.model_copy(
            update={"node": node.config.node.model_copy(update={"quiet_s": 0.01})}
        )
        for _ in range(2):
            node.receiver.close_idle()
            time.sleep(0.02)
    node.work(Job.CONTOUR)
    Maintenance(node.receiver, node.queue).follow_clock()
    assert 100 < wait_s(node) <= node.config.node.quiet_after_abort_s


def test_a_clock_that_is_set_back_delays_no_notice_and_no_recovery(node, toy, set_clock_back):
    with node.queue.transaction() as connection:
        notices.add(connection, "held", "A notice")
    node.receive(ct := toy_ct(), ending=None)
    set_clock_back()
    node.configure(toy)
    node.receiver.close_orphaned_arrivals(live_listeners=())
    assert node.entry(ct)["state"] == "queued"
    Maintenance(node.receiver, node.queue).follow_clock()
    with node.queue.database.connect() as connection:
        assert [notice.text for notice in notices.due(connection)] == ["A notice"]


def test_forget_tells_two_people_with_one_id_apart_and_warns_of_backups(node):
    born = "19500101", "19600202", "19700303"
    cts = [toy_ct(PatientID="X", PatientBirthDate=day)[:2] for day in born]
    for ct in cts:
        node.send(ct)
    with pytest.raises(Refusal, match=r"Several patients.*--birth-date '19500101' or '19600202'"):
        node.command("patients", "forget", "X", "--yes")
    assert len(list(node.data_dir.glob("received/*"))) == 3
    said = node.command("patients", "forget", "X", "--yes", "--birth-date", "1960-02-02")
    assert "Deleted 1 series" in said and "2 other series" in said and "Backups still" in said
    assert sorted(path.name for path in node.data_dir.glob("received/*")) == ["1", "3"]
    assert "Deleted 2 series" in node.command("patients", "forget", "X", "--yes", "--all")
