"""Archives that break off, answer early or do not name the C-MOVE, and nodes that come and go."""

import socket
import time
from contextlib import closing
from datetime import date
from itertools import pairwise

import pytest

from dicomnode.fetch import output as output_module
from dicomnode.fetch.request import Method
from dicomnode.network.dimse import FETCH_MESSAGE_ID
from dicomnode.network.listener import Listener
from dicomnode.network.query_retrieve import FIND, GET, MOVE
from dicomnode.store import heartbeat, process_lock
from dicomnode.store.fetch_inbox import FetchInbox
from inference.errors import Refusal
from tests.rig.fetching import fetch, statuses, uids_in, uids_of
from tests.rig.jobs import DirectNode
from tests.rig.node import HOST, Node, eventually
from tests.rig.query_retrieve import (
    ScriptedArchive,
    approved_case,
    contours_of,
    peer_table,
    plan_of,
    small_ct,
)


@pytest.fixture
def case():
    return approved_case("P")


@pytest.fixture
def archive(case):
    with ScriptedArchive(case, None) as archive:
        yield archive


@pytest.fixture
def node(tmp_path, archive):
    node = Node(tmp_path, 1, extra=peer_table(archive.port))
    archive.node_port = node.port
    return node


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def at_third_slice(archive, case, action, times=1):
    turns = iter(range(times))

    def before_sending(dataset, association):
        if dataset is case[2] and next(turns, None) is not None:
            action(association)

    archive.before_sending = before_sending


@pytest.mark.parametrize("method", [Method.MOVE, Method.GET])
def test_a_dropped_association_is_opened_again(archive, node, case, out, method):
    at_third_slice(archive, case, lambda association: association.dul.socket.close())
    assert statuses(fetch(node, out, "P", method=method)) == ["fetched"]
    assert uids_in(out) == uids_of(case) and len(archive.sent) > len(case)


def test_a_patient_who_always_fails_keeps_no_other_back(archive, node, case, out):
    archive.datasets += (other := approved_case("Q"))
    at_third_slice(archive, case, lambda association: association.abort(), times=9)
    assert statuses(fetch(node, out, "P", "Q")) == ["failed", "fetched"]
    assert uids_in(out) == uids_of(other)


def test_an_archive_that_goes_away_ends_the_run_with_a_report(archive, node, case, out):
    at_third_slice(archive, case, lambda _: archive.go_away())
    with pytest.raises(Refusal, match=r"cannot be reached.*again"):
        fetch(node, out, "P")
    assert "P,failed" in (out / "fetch-report.csv").read_text() and not uids_in(out)


def test_an_archive_may_answer_before_it_sends(archive, node, case, out):
    archive.answers_first = True
    fetch(node, out, "P", method=Method.MOVE)
    assert uids_in(out) == uids_of(case)


def test_a_limit_on_answers_loses_no_day(archive, node, out):
    archive.most_answers = 2
    for day in "123":
        archive.datasets += approved_case(f"D{day}", StudyDate=f"2020010{day}")
    outcomes = fetch(node, out, since=date(2020, 1, 1), until=date(2020, 1, 7), method=Method.GET)
    assert statuses(outcomes) == ["fetched"] * 3


@pytest.mark.parametrize("method", [Method.MOVE, Method.GET])
def test_the_rate_is_kept_from_slice_to_slice(archive, node, case, out, method):
    times = []
    archive.before_sending = lambda *_: times.append(time.monotonic())
    fetch(node, out, "P", method=method, bytes_per_s=10_000)
    # A slice has over 800 bytes.
    assert min(later - earlier for earlier, later in pairwise(times[1:])) > 0.08


def test_only_what_the_archive_offers_is_used(tmp_path, case, out):
    with ScriptedArchive(case, None, services=(FIND, GET)) as archive:
        node = Node(tmp_path, 1, extra=peer_table(archive.port))
        assert statuses(fetch(node, out, "P")) == ["fetched"] and not node.data_dir.exists()
    with ScriptedArchive(case, None, services=(MOVE,)) as archive:
        node = Node(tmp_path, 1, extra=peer_table(archive.port))
        with pytest.raises(Refusal, match="does not offer Study Root C-FIND"):
            fetch(node, out, "P")


def test_the_node_is_left_its_room_and_its_hot_folders(archive, node, out, monkeypatch):
    monkeypatch.setattr(output_module, "DISK_MARGIN_BYTES", 1e15)
    with pytest.raises(Refusal, match="must stay free"):
        fetch(node, out, "P")
    with node.path.open("a") as config:
        config.write('[[hot_folders]]\npath = "out"\nsend_to = "TPS"')
    with pytest.raises(Refusal, match="in the hot folder"):
        fetch(node, out / "below", "P")


def test_without_a_node_a_clinical_scan_is_refused_and_the_port_is_given_up(
    archive, node, case, out
):
    answers = []

    def port_is_free():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, node.port)) != 0

    def send_and_start_node(_):
        answers.extend(archive.push(small_ct("CLINICAL")[:1]))
        with process_lock.hold(node.config.node):
            answers.append(eventually(port_is_free))

    node.path.write_text(node.path.read_text().replace("quiet_s", "network_timeout_s"))
    at_third_slice(archive, case, send_and_start_node)
    with pytest.raises(Refusal, match="stopped listening"):
        fetch(node, out, "P", method=Method.MOVE)
    assert answers == [0xA700, True]


@pytest.fixture
def listening(archive, node):
    """The node's own listener, receiver and database, in this process and without a worker."""
    direct = DirectNode.of_existing(node.path.parent)
    direct.receiver.spool.prepare()
    settings = direct.config.node
    with process_lock.hold(settings), closing(Listener(direct.receiver)) as listener:
        listener.apply_config(direct.config)
        heartbeat.write(settings, heartbeat.NodeHeartbeat(0, None))
        yield direct


def test_an_archive_that_names_no_c_move_is_told_apart_by_series(
    archive, node, listening, case, out
):
    with pytest.raises(Refusal, match="Restart the node"):
        fetch(node, out, "P", method=Method.MOVE)
    FetchInbox(node.data_dir).prepare()
    replan = small_ct("P", StudyInstanceUID=case[0].StudyInstanceUID)
    at_third_slice(archive, case, lambda _: archive.push(replan))
    fetch(node, out, "P", method=Method.MOVE)
    assert uids_in(out) == uids_of(case)
    assert [one["uid"] for one in node.status()["series"]] == [replan[0].SeriesInstanceUID]
    assert "fetch begun" in listening.command("audit")
    # Once it is fetched, the same series can be sent for contouring.
    archive.push(case[:-1])
    assert len(node.status()["series"]) == 2


def test_what_comes_after_a_killed_fetch_is_refused_and_is_no_work(archive, node, listening, case):
    inbox, claimed = FetchInbox(node.data_dir), small_ct("Q")
    inbox.prepare()
    inbox.expect(claimed[0].SeriesInstanceUID, claim=True)
    assert set(archive.push(claimed)) == {0xA700}
    assert set(archive.push(case, originator_aet="DICOMNODE", originator_id=FETCH_MESSAGE_ID)) == {
        0xA700
    }
    assert not node.status()["series"] and not listening.jobs() and not listening.notices()
    # Somebody else's C-MOVE to the node asks for contours, even under the node's title.
    for title, message_id in ("TPS", FETCH_MESSAGE_ID), ("DICOMNODE", 1):
        archive.push(small_ct("R"), originator_aet=title, originator_id=message_id)
    assert len(node.status()["series"]) == 2


def test_a_plan_that_cannot_be_sent_costs_no_approved_case(archive, node, case, out):
    draft = contours_of(case[:-1], "UNAPPROVED")
    archive.datasets += [draft, plan := plan_of(draft)]
    plan.SOPClassUID = "1.2.246.352.70.1.70"
    (outcome,) = fetch(node, out, "P")
    assert outcome.status == "failed" and "A plan" in outcome.remarks
    assert uids_in(out) == uids_of(case)


def test_a_silent_c_move_is_awaited_while_its_images_arrive(archive, node, case, out):
    node.path.write_text(node.path.read_text().replace("quiet_s = 2", "network_timeout_s = 1.5"))
    archive.reports_progress = False
    archive.before_sending = lambda one, _: time.sleep(0.5 if one.Modality == "CT" else 0)
    fetch(node, out, "P", method=Method.MOVE)
    assert uids_in(out) == uids_of(case) == uids_of(archive.sent)
