import hashlib
import io

import pytest

from dicomnode.intake.fetched import StoreRequest
from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.store import arrivals
from dicomnode.store.fetch_inbox import FetchInbox
from tests.rig.jobs import DirectNode
from tests.rig.toy import toy_ct


@pytest.fixture
def node(tmp_path, toy):
    return DirectNode(tmp_path, toy)


def store(node, association, one):
    one.save_as(file := io.BytesIO(), enforce_file_format=True)
    origin, request = (
        arrivals.Origin("CT", called="DICOMNODE"),
        StoreRequest(one.SOPInstanceUID, False),
    )
    with node.receiver.receiving(association, origin, request) as upload:
        upload.write(file.getvalue())


def send_one_by_one(node, slices, ending=ArrivalEnd.RELEASED):
    for one in slices:
        store(node, association := object(), one)
        node.receiver.end(association, ending)


def endings(node):
    with node.queue.database.connect() as connection:
        return [one.ending for one in arrivals.unanswered(connection, 1).arrivals]


def test_associations_of_one_slice_share_an_arrival_and_still_count_as_a_split(node):
    send_one_by_one(node, ct := toy_ct())
    node.receiver.close_orphaned_arrivals(())
    assert node.entry(ct)["state"] == "receiving"
    node.receiver.close_lingering()
    assert endings(node) == [ArrivalEnd.RELEASED] * 2
    assert (node.entry(ct)["state"], node.entry(ct)["instances"]) == ("queued", len(ct))
    with node.queue.database.connect() as connection:
        assert arrivals.has_split_lately(connection, "CT")


def test_an_abort_or_a_crash_between_two_slices_is_not_hidden(node):
    ct = toy_ct()
    send_one_by_one(node, ct[:3])
    send_one_by_one(node, ct[3:4], ArrivalEnd.ABORTED)
    send_one_by_one(node, ct[4:7])
    node.start()
    node.receiver.close_orphaned_arrivals(())
    assert endings(node) == [ArrivalEnd.RELEASED, ArrivalEnd.ABORTED, ArrivalEnd.ABORTED]
    assert node.entry(ct)["instances"] == 7


@pytest.mark.parametrize("parts", [1, 5])
def test_a_file_has_the_hash_of_all_its_parts_whenever_they_were_hashed(node, parts):
    file, content = node.receiver.spool.new_file(), [bytes([n]) * 400_000 for n in range(parts)]
    for part in content:
        file.write(part)
    assert file.digest == hashlib.sha256(b"".join(content)).hexdigest()[:32]
    file.close()


def test_a_fetch_takes_no_slice_of_a_series_that_is_already_arriving(node):
    inbox = FetchInbox(node.data_dir)
    inbox.prepare()
    for one in toy_ct()[:2]:
        store(node, "association", one)
        inbox.expect(one.SeriesInstanceUID, claim=True)
    assert node.receiver.spool.count(1) == 2
