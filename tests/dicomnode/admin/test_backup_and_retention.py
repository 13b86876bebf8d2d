"""Retention, backup and restore."""

import shutil
import time

import pytest
from pydicom import uid

from dicomnode.admin import backup, retention
from dicomnode.admin.forget import forget
from dicomnode.admin.operator import open_queue
from dicomnode.admin.patient_selector import PatientSelector
from dicomnode.admin.patients import list_sign_offs
from dicomnode.admin.status import read_series
from dicomnode.config.load import parse_config
from dicomnode.store.tables import series
from inference.errors import Refusal
from tests.rig.archives import tissue
from tests.rig.cts import slices_of
from tests.rig.node import Node, Tps, free_port
from tests.rig.signing import masks_of, plan_for, structure_set
from tests.rig.toy import phantom, toy_ct

pytestmark = pytest.mark.xdist_group("keeping")

EXTRA = """may_sign_off = true
[[peers]]
ae_title = "LATE"
host = "127.0.0.1"
port = {}
[[routes]]
name = "onward"
called = "ONWARD"
forward_to = "LATE"
"""


@pytest.fixture(scope="module")
def lived(toy, tmp_path_factory):
    """A node that has stopped, with a series of every kind, and a backup made while it ran."""
    folder, late = tmp_path_factory.mktemp("keeping"), Tps()
    cts = {name: toy_ct(PatientID=name) for name in ("old", "new", "signed", "undelivered", "held")}
    cts["unforwarded"] = slices_of(tissue())
    del cts["held"][9]
    cts["waiting"] = toy_ct()
    with Tps() as tps, Node(folder, tps.port, extra=EXTRA.format(late.port), model=toy) as node:
        for name in "old", "new", "signed", "held":
            node.send(cts[name])
        node.send(cts["waiting"], abort=True)
        node.send(cts["undelivered"], "LATE")
        node.send(cts["unforwarded"], called="ONWARD")
        node.reaches(cts["unforwarded"], "refused")
        # No result or patient's model may be written after the backup.
        for name in "old", "new", "signed":
            node.reaches(cts[name], "delivered")
        node.reaches(cts["held"], "held")
        node.reaches(cts["undelivered"], "sending")
        masks = masks_of(tps.results_for(cts["signed"])[0], phantom().geometry)
        unapproved = structure_set(cts["signed"], masks, folder, ApprovalStatus="UNAPPROVED")
        cts["set"], cts["plan"] = [unapproved], [plan_for(unapproved)]
        cts["plan"][0].SOPInstanceUID = uid.generate_uid()
        node.send(cts["set"] + cts["plan"], "TPS")
        node.reaches(cts["plan"], "stored")
        node.until(lambda: "live" in [one["state"] for one in list_sign_offs(node.config, None)])
        assert "files" in node.command("backup", folder / "backup").stdout
    return node, cts, late


@pytest.fixture
def node(lived, tmp_path):
    """A copy of that node, which a test may change."""
    shutil.copytree(lived[0].path.parent, tmp_path, dirs_exist_ok=True)
    copy = Node(tmp_path, free_port())
    copy.path.write_text(lived[0].path.read_text().replace(str(lived[0].port), str(copy.port)))
    return copy


def survivors(node, cts, settings):
    config = parse_config(f"{node.path.read_text()}\n[retention]\n{settings}", node.path)
    retention.expire(config, open_queue(config))
    left = {name for name, ct in cts.items() if node.entry(ct)}
    assert len(list((node.data_dir / "received").iterdir())) == len(left)
    return left


def test_retention_takes_only_what_is_finished_and_unneeded(node, lived):
    cts, day_s = lived[1], 86400
    assert survivors(node, cts, "free_gb = 1e9") == set(cts)
    old = node.entry(cts["old"])
    with open_queue(node.config).transaction() as connection:
        connection.execute(series.update().values(received_at=time.time() - 100 * day_s))
        new = series.update().where(series.c.patient_id == "new")
        connection.execute(new.values(received_at=time.time() - 2 * day_s))
    assert survivors(node, cts, "") == survivors(node, cts, "free_gb = 0.001") == set(cts)
    assert survivors(node, cts, "days = 30") == set(cts) - {"old"}
    assert survivors(node, cts, "free_gb = 1e9") == set(cts) - {"old", "new"}
    assert not (node.data_dir / f"results/{old['results'][0]['uid']}.dcm").exists()
    expired = read_series(node.config, str(old["id"]), True)
    assert (expired["state"], expired["patient_id"]) == ("expired", "")
    assert expired["timeline"][-1]["event"] == "deleted"


def test_a_restored_node_sends_what_was_promised_and_holds_what_may_have_been_answered(node, lived):
    _, cts, late = lived
    before, folder = node.status()["series"], node.path.parent / "backup"
    with pytest.raises(Refusal, match="in use"):
        backup.restore(node.config, folder)
    shutil.rmtree(node.data_dir)
    assert backup.restore(node.config, folder) == len(cts)
    assert [(e["uid"], e["state"]) for e in node.status()["series"]] == [
        (e["uid"], e["state"].replace("waiting", "held")) for e in before
    ]
    assert len(list_sign_offs(node.config, "signed")) == 1
    with late, node:
        node.until(lambda: len(late.stored) == 1 + len(cts["unforwarded"]))
        assert node.entry(cts["waiting"])["code"] == "restored"
        promised = node.entry(cts["undelivered"])["results"][0]["uid"]
    assert late.results_for(cts["undelivered"])[0].SOPInstanceUID == promised
    with pytest.raises(Refusal, match="another node's backup"):
        backup.back_up(node.config, node.path, folder)


def test_a_second_backup_copies_what_is_new_and_forgets_what_the_node_forgot(node, lived):
    folder = node.path.parent / "backup"
    (node.data_dir / "results/1.2.3.dcm").write_text("what a crash left")
    held, new, _ = backup.back_up(node.config, node.path, folder)
    assert new == 0
    forget(node.config, PatientSelector("old"))
    assert backup.back_up(node.config, node.path, folder)[:2] == (
        held - len(lived[1]["old"]) - 1,
        0,
    )
    uid_ = lived[1]["old"][0].SeriesInstanceUID.encode()
    assert not [p for p in folder.rglob("*") if p.is_file() and uid_ in p.read_bytes()]
    assert not (node.data_dir / "results/1.2.3.dcm").exists()


def test_a_damaged_backup_is_refused_by_file(node):
    folder = node.path.parent / "backup"
    shutil.rmtree(node.data_dir)
    path = next(folder.glob("received/2/*"))
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(Refusal, match=f"{path.name} is missing or has changed"):
        backup.restore(node.config, folder)


@pytest.mark.parametrize(("lost", "why"), [("*.sqlite*", "does not know"), ("pairing", "mounted")])
def test_a_data_folder_is_not_used_with_another_database(node, lost, why):
    for path in node.data_dir.glob(lost):
        path.unlink()
    assert why in node.command("serve").stderr
