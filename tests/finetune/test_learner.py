"""Learning from sign-offs, in a simulated department."""

import json
import shutil
import threading

import pytest
from typer.testing import CliRunner

from dicomnode.admin import backup
from dicomnode.admin.site_backup import restore_site
from dicomnode.config import read_config, read_written_config
from dicomnode.qa.learning.cases import SignedCaseReader
from dicomnode.qa.learning.choice import plan_candidate
from dicomnode.store import audit, comparisons
from dicomnode.store.candidates import Candidates
from finetune import cli, learner
from finetune.learner import Learner
from finetune.sidecar import Sidecar
from finetune.train import loop
from inference.errors import Refusal
from inference.image.mask import dice
from inference.model.device import Device
from inference.model.manifest import read_manifest
from inference.pipeline.model import Model
from tests.finetune import department
from tests.finetune.department import PAROTIDS, PROTOCOL_MM, balls, patients, scan, treat
from tests.rig.jobs import DirectNode
from tests.rig.signing import dated, structure_set

pytestmark = pytest.mark.xdist_group("department")

TEMPLATE = """
also_send = "all"
[[structures]]
name = "Glande G"
from = "Parotid_L"
[[structures]]
name = "Brainstem_PRV"
from = "Brainstem"
margin_mm = 5
"""
EXTRA = """
[[routes]]
name = "all"
template = "template.toml"
[learning]
enabled = true
new_patients = 12
steps = 60
"""
TRAINED, HELD_OUT = patients(False, 7), patients(True, 8)


class Stopped(BaseException):
    """Stands for a kill."""


@pytest.fixture(scope="module", autouse=True)
def _small_patches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.train.teach._PATCH_ZYX", department.PATCH_ZYX)
        yield


@pytest.fixture(scope="module")
def signed(tmp_path_factory, unet_model):
    """A node with five patients to train on, and the seven that Wilcoxon's test may need."""
    folder = tmp_path_factory.mktemp("signed")
    shutil.copytree(unet_model, folder / "base")
    (folder / "template.toml").write_text(TEMPLATE)
    node = DirectNode(folder, "base", EXTRA)
    for patient in TRAINED[:5] + HELD_OUT[:7]:
        assert planned(node) is None
        treat(node, patient, PROTOCOL_MM)
    assert node.states() == ["live"] * 12
    return node


@pytest.fixture(scope="module")
def offered(signed, tmp_path_factory):
    """The same node, once a candidate has been trained, through a restart, and is offered."""
    node = copy_of(signed, tmp_path_factory.mktemp("offered"))
    steps = []
    with pytest.MonkeyPatch.context() as patch:
        step = loop.Optimiser.step
        patch.setattr(loop.Optimiser, "step", lambda *a: steps.append(1) or step(*a))
        with pytest.raises(Stopped):
            learn(node, lambda: len(steps) == 30 and stop())
        assert states(node) == ["training"]
        learn(node)
    assert 60 <= len(steps) < 70
    return node


def copy_of(node, folder):
    node.queue.database.dispose()
    return DirectNode.of_existing(shutil.copytree(node.folder, folder / "node"))


def stop():
    raise Stopped


def learn(node, pause=lambda: None):
    Learner(node.path, node.queue, pause).run()


def planned(node):
    earlier = Candidates(node.data_dir).read_all()
    with node.queue.database.connect() as connection:
        return plan_candidate(connection, read_written_config(node.path), node.config, earlier)


def command(node, *arguments):
    arguments = ["learning", *map(str, arguments), "--config", str(node.path)]
    return CliRunner().invoke(cli.app, arguments, catch_exceptions=False).output


def states(node):
    return [row["state"] for row in json.loads(command(node, "list", "--json"))]


def edited_percent(node, sign_off):
    with node.queue.database.connect() as connection:
        rows = comparisons.of_sign_off(connection, sign_off)
    return {row.organ: row.figures["edited_percent"] for row in rows}


def same_contours(first, second):
    return {name for name in first if dice(first[name], second[name]) == 1}


def test_a_candidate_wins_and_once_it_is_accepted_the_edits_fall(offered, tmp_path):
    node = copy_of(offered, tmp_path)
    (notice,) = node.notices()
    report = node.data_dir / "learning/candidate-1/report.html"
    assert notice.kind == "candidate offered"
    assert "candidate-1/report.html" in notice.text and "Parotid" in notice.text
    assert not any(patient in notice.text for patient in TRAINED + HELD_OUT)
    assert "learning accept 1" in report.read_text() and "Patients seen" in report.read_text()
    rows = json.loads(command(node, "show", 1, "--json"))
    # The brainstem was signed unedited, and the margin around it is derived.
    assert [(row["organ"], row["better"], row["patients"]) for row in rows] == [
        ("Bone_Mandible", True, 7),
        ("Parotid", True, 7),
    ]
    assert not list(node.data_dir.glob("learning-work/*/"))

    before = treat(node, TRAINED[5], PROTOCOL_MM)
    command(node, "accept", 1)
    node.start()
    after = treat(node, TRAINED[6], PROTOCOL_MM, seed=int(TRAINED[5][1:]))
    for name in PROTOCOL_MM:
        assert edited_percent(node, 14)[name] < edited_percent(node, 13)[name] - 25
    assert same_contours(before, after) == {"Body", "Brainstem", "Brainstem_PRV"}
    result = node.answer(dated(scan(99), "20270301", PatientID="NEW"))
    assert "UNCOM" not in result.StructureSetLabel
    manifest = read_manifest(node.config.node.model[0])
    assert (manifest.name, manifest.training.patients_seen) == ("learned-1", 1 + 5)
    assert manifest.digest in report.read_text()
    assert states(node) == ["accepted"]


def test_some_organs_are_accepted_and_that_is_undone(offered, tmp_path):
    node = copy_of(offered, tmp_path)
    base = node.config.node.model

    def drawn():
        return Model(read_config(node.path).node.model[0], Device.CPU).segment(scan(99)).masks

    before = drawn()
    with pytest.raises(Refusal, match="offers Bone_Mandible, Parotid, and not Brainstem"):
        command(node, "accept", 1, "--organ", "Brainstem")
    command(node, "accept", 1, "--organ", "left parotid")
    assert before.keys() - same_contours(before, drawn()) == set(PAROTIDS)
    assert dice(drawn()["Parotid_R"], balls(PROTOCOL_MM)["Parotid_R"]) > 0.85
    with pytest.raises(Refusal, match="undo its acceptance first"):
        command(node, "accept", 1)

    command(node, "undo")
    assert read_config(node.path).node.model == base and states(node) == ["offered"]
    with pytest.raises(Refusal, match="No candidate is accepted"):
        command(node, "undo")
    with node.queue.database.connect() as connection:
        events = [row.event for row in audit.latest(connection, 3)]
    assert events == ["candidate offered", "candidate accepted", "acceptance undone"]


def test_an_accepted_model_is_as_commissioned_as_its_base_and_goes_with_it(offered, tmp_path, toy):
    node = copy_of(offered, tmp_path)
    text, digest = node.path.read_text(), read_manifest(node.folder / "base").digest
    node.path.write_text(text.replace(digest, "0" * 16))
    assert "UNCOM" in command(node, "accept", 1)
    node.start()
    assert "UNCOM" in node.answer(dated(scan(99), "20270301")).StructureSetLabel
    node.configure(toy, EXTRA)
    assert [str(folder) for folder in node.config.node.model] == [toy]
    assert states(node) == ["outdated"]


def test_a_patients_own_model_serves_and_is_tuned_on_the_accepted_model(offered, tmp_path):
    node = copy_of(offered, tmp_path)
    command(node, "accept", 1)
    node.path.write_text(node.path.read_text() + "[adaptation]\nsteps = 2\n")
    node.start()
    node.actions["check"](1)
    Sidecar(node.path, node.config, node.queue).adapt(1)
    row = node.sign_offs()[0]
    assert row["state"] == "live" and row["fine_tuning"] in ("done", "not used"), row
    (record,) = node.data_dir.glob("patients/1-*/patient.json")
    assert read_manifest(node.config.node.model[0]).digest in record.read_text()


def test_a_backup_restores_the_accepted_model_and_its_base(offered, tmp_path):
    node = copy_of(offered, tmp_path)
    command(node, "accept", 1)
    node.start()
    digest = read_manifest(node.config.node.model[0]).digest
    backup.back_up(node.config, node.path, tmp_path / "backup")
    path = tmp_path / "new/node.toml"
    list(restore_site(tmp_path / "backup", path))
    backup.restore(read_config(path), tmp_path / "backup")
    restored = DirectNode.of_existing(path.parent)
    assert digest in restored.models.of(restored.config.default_models).digests
    assert states(restored) == ["accepted"] and planned(restored) is None
    command(restored, "undo")
    assert read_manifest(read_config(path).node.model[0]).name == "base"


def test_forgetting_deletes_the_offer_and_the_report_but_an_accepted_model_stays(offered, tmp_path):
    node = copy_of(offered, tmp_path)
    candidates = Candidates(node.data_dir)
    command(node, "accept", 1)
    node.command("patients", "forget", TRAINED[0], "--yes")
    assert not candidates.model(1).exists() and candidates.report(1).exists()
    node.command("patients", "forget", HELD_OUT[0], "--yes")
    assert not candidates.report(1).exists()
    assert read_manifest(read_config(node.path).node.model[0]).name == "learned-1"
    command(node, "undo")
    with pytest.raises(Refusal, match="not on offer"):
        command(node, "accept", 1)


def test_an_offer_that_rests_on_a_withdrawn_sign_off_cannot_be_accepted(offered, tmp_path):
    node = copy_of(offered, tmp_path)
    node.command("patients", "roll-back", TRAINED[0])
    with pytest.raises(Refusal, match="withdrawn"):
        command(node, "accept", 1)


def test_a_patient_who_is_forgotten_in_mid_training_is_in_no_later_one(signed, tmp_path):
    node = copy_of(signed, tmp_path)
    treat(node, TRAINED[5], PROTOCOL_MM)

    def forget_once_there_is_a_checkpoint():
        if list(node.data_dir.glob("learning-work/1/taught/training/*.pt")):
            node.command("patients", "forget", TRAINED[0], "--yes")

    learn(node, forget_once_there_is_a_checkpoint)
    assert states(node) == ["void"] and not node.notices()
    assert not list(node.data_dir.glob("learning-work/*/"))
    assert planned(node).training == (2, 3, 4, 5, 13)


def test_a_candidate_that_is_worse_is_not_offered(signed, tmp_path, offered, monkeypatch):
    """Other clinicians have since signed the held-out patients with the opposite corrections."""
    node = copy_of(signed, tmp_path)
    opposite_mm = {"Parotid_L": 11, "Parotid_R": 11, "Bone_Mandible": 17}
    for patient in HELD_OUT[:7]:
        node.command("patients", "roll-back", patient)
        treat(node, patient, opposite_mm, seed=100 + int(patient[1:]))
    # It would train on the same cases as the one that won.
    monkeypatch.setattr(
        learner._Attempt, "_train", lambda *_: Candidates(offered.data_dir).model(1)
    )
    learn(node)
    rows = json.loads(command(node, "show", 1, "--json"))
    assert len(rows) == 2 and all(row["candidate_dice"] < row["serving_dice"] for row in rows)
    assert states(node) == ["not offered"] and planned(node) is None
    assert "candidate offered" not in [notice.kind for notice in node.notices()]
    with pytest.raises(Refusal, match="not on offer"):
        command(node, "accept", 1)


def test_held_withdrawn_and_possibly_seen_patients_are_left_out(signed, tmp_path):
    node = copy_of(signed, tmp_path)
    ct = dated(scan(50), "20270201", PatientID=TRAINED[5])
    left, right = balls(dict.fromkeys(PAROTIDS, 14)).values()
    swapped = structure_set(ct, {"Parotid_L": right, "Parotid_R": left}, tmp_path)
    node.send([*ct, swapped], "TPS")
    treat(node, TRAINED[6], PROTOCOL_MM)
    node.command("patients", "roll-back", TRAINED[6])
    # The base model was trained on 1 January, perhaps on this scan.
    treat(node, HELD_OUT[7], PROTOCOL_MM, day="20261231")
    assert node.states()[12:] == ["held", "withdrawn", "live"]
    candidate = planned(node)
    assert (candidate.training, candidate.scoring) == ((1, 2, 3, 4, 5), tuple(range(6, 13)))


def test_a_scan_that_is_trained_on_under_another_id_is_not_scored_on(signed, tmp_path):
    node = copy_of(signed, tmp_path)
    treat(node, TRAINED[5], PROTOCOL_MM, seed=int(HELD_OUT[0][1:]))
    scored = node.data_dir / "learning-work/1/cases/scoring"
    with pytest.raises(Stopped):
        learn(node, lambda: scored.exists() and stop())
    assert {path.name for path in scored.iterdir()} == {f"sign-off-{n}" for n in range(7, 13)}


def test_the_nodes_own_contours_are_no_evidence_even_if_it_never_sent_them(signed, tmp_path):
    node = copy_of(signed, tmp_path)
    serving = Model(node.folder / "base", Device.CPU)
    ct = dated(scan(50), "20270201", PatientID=TRAINED[5])
    masks = serving.segment(scan(50)).masks | balls({"Parotid_R": 19})
    node.send([*ct, structure_set(ct, masks, tmp_path)], "TPS", "SIGNOFF")
    reader = SignedCaseReader(node.config, node.queue.database, serving)
    sent, unsent = reader.read_all([1, 13], lambda: None)
    assert (sent.edited.keys(), sent.unedited.keys()) == (PROTOCOL_MM.keys(), {"Brainstem"})
    assert unsent.edited.keys() == {"Parotid_R"} and len(unsent.unedited) == 3


def test_a_candidate_that_keeps_breaking_off_fails_with_a_notice(signed, tmp_path, monkeypatch):
    node = copy_of(signed, tmp_path)
    monkeypatch.setattr(learner._Attempt, "train_and_offer", lambda _: 1 / 0)
    for _ in range(learner.MAX_ATTEMPTS + 2):
        learn(node)
    assert states(node) == ["failed"]
    assert [notice.kind for notice in node.notices()] == ["candidate failed"]


def test_training_does_not_take_the_disk_space_that_the_node_keeps_free(signed, tmp_path):
    node = copy_of(signed, tmp_path)
    node.path.write_text(node.path.read_text() + "[retention]\nfree_gb = 1e6\n")
    learn(node)
    assert states(node) == ["failed"] and "GB free" in node.notices()[0].text


def test_nothing_is_learned_unless_it_is_switched_on(signed, tmp_path):
    node = copy_of(signed, tmp_path)
    node.path.write_text(node.path.read_text().replace("enabled = true", ""))
    learn(node, stop)
    assert states(node) == []


def test_learning_pauses_while_a_patients_network_is_tuned(signed, tmp_path, monkeypatch):
    node = copy_of(signed, tmp_path)
    sidecar = Sidecar(node.path, node.config, node.queue)
    tuning = threading.Thread(target=sidecar.adapt, args=[1])
    events = []

    def train_and_offer(attempt):
        tuning.start()
        tuning.join(0.3)
        events.append("learning")
        attempt.pause()
        events.append("learning again")

    monkeypatch.setattr(learner._Attempt, "train_and_offer", train_and_offer)
    monkeypatch.setattr(Sidecar, "_attempt", lambda *_: events.append("tuning"))
    sidecar.learn()
    assert events == ["learning", "tuning", "learning again"]
