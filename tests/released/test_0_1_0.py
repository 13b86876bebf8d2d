"""All that a user of 0.1.0 has stored opens with today's code. See `make_0_1_0.py`."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread
from typer.testing import CliRunner

from dicomnode import cli
from dicomnode.admin.unnamed_series import name_patients
from dicomnode.store.listing import series_page
from dicomnode.web.users import Users
from finetune.adapt.folders import adaptation_digest_v1
from finetune.train.plan import Overrides
from finetune.train.recipes import Recipe
from finetune.train.resume import designs_digest_v1, run_digest_v1
from inference.anatomy.names import NameMap
from inference.image.mask import Mask
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import NetworkDesign, read_manifest
from inference.model.patient_record import AdaptationMethod
from inference.patient.model import PatientModel
from tests.rig.jobs import DirectNode
from tests.rig.node import Node
from tests.rig.signing import dated


@pytest.fixture
def site(tmp_path):
    """The config, the data folder, a backup of it, models and cases."""
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    config = tmp_path / "node.toml"
    config.write_text(config.read_text().replace("abort_s = 3600", "abort_s = 1"))
    for name in "out", "absent":
        (tmp_path / name).mkdir()
    return tmp_path


def shown_then(site, command):
    return json.loads((site / "shown.json").read_text())[command]


def shown_now(node, command, *options):
    return json.loads(node.command(*command.split(), "--json", *options))


def series_by_description(node):
    return {one["description"]: one for one in shown_now(node, "jobs list")}


def without_times(shown):
    """Times are shown in the machine's zone."""
    return [{k: v for k, v in one.items() if k not in ("received", "at", "month")} for one in shown]


def assert_records_are_shown_as_they_were(node, site):
    for command in "studies results trial", "users list":
        assert shown_now(node, command) == shown_then(site, command)
    monitored = shown_now(node, "monitor", "--days", 36500)
    for table, rows in shown_then(site, "monitor").items():
        for old, new in zip(without_times(rows), without_times(monitored[table]), strict=True):
            if old.get("model", "").startswith("tiny"):
                # As the changelog says, the sign-off with swapped sides no longer counts.
                assert (old["sign_offs"], new["sign_offs"]) == (3, 2)
            else:
                assert old.items() <= new.items()
    assert monitored["organs"][0]["mean_dice"] == 0.934 and monitored["drifts"]
    then, now = shown_then(site, "patients list"), shown_now(node, "patients list")
    for old, new in zip(then[:2], now[:2], strict=True):
        assert old.items() <= new.items()
    assert Users(node.data_dir).authenticate("physicist", "correct horse battery")


def assert_work_goes_on(node, site):
    """Once the jobs that were pending have run."""
    before = series_by_description(node)
    (undelivered,) = before["undelivered"]["results"]
    (sent,) = site.glob("absent/*/*.dcm")
    assert sent.read_bytes() == (site / f"backup/results/{undelivered['uid']}.dcm").read_bytes()
    assert node.states() == ["live", "held", "live"]
    assert node.command("patients", "export", site / "export").startswith("Wrote 2 cases")

    # The fingerprints still match, so nothing is made or sent a second time.
    for name in "cut", "hot":
        node.command("jobs", "retry", before[name]["id"])
    node.send([dcmread(path) for path in (site / "missing-slice").iterdir()])
    after = series_by_description(node)
    assert [after[name]["results"] for name in ("cut", "hot")] == [
        before[name]["results"] for name in ("cut", "hot")
    ]
    assert (before["holed"]["state"], after["holed"]["state"]) == ("held", "delivered")

    head = nifti.read_volume(site / "cases/head/ct.nii.gz")
    organs = node.send(dated(head, "20260301", PatientID="ADAPTED"))["organs"]
    assert organs["Parotid_L"]["model"].endswith(", combined"), "the tuned network is kept"


def test_the_data_folder_is_shown_as_it_was(site):
    node = DirectNode.of_existing(site)
    assert_records_are_shown_as_they_were(node, site)
    then = without_times(shown_then(site, "jobs list"))
    assert without_times(shown_now(node, "jobs list")) == then


def test_its_series_are_found_by_name_even_if_they_were_held(site):
    node = DirectNode.of_existing(site)
    name_patients(node.queue, node.receiver.spool)
    name = dcmread(next((site / "missing-slice").iterdir())).PatientName
    with node.queue.database.connect() as connection:
        found = series_page(connection, None, f"{name.family_name}, {name.given_name}").rows
    assert {"holed", "cut"} <= {row.description for row in found}


def test_a_node_resumes_the_pending_jobs(site):
    config = (site / "node.toml").read_text()
    live = Node(site, 1)
    live.path.write_text(config.replace("11112", str(live.port)))

    def unfinished():
        states = {one["description"]: one["state"] for one in live.status()["series"]}
        return [
            name for name in ("queued", "waiting", "undelivered") if states[name] != "delivered"
        ]

    with live:
        live.until(lambda: not unfinished())
    node = DirectNode.of_existing(site)
    node.work()
    timeline = shown_now(node, f"jobs show {series_by_description(node)['hot']['id']}")["timeline"]
    assert [step["event"] for step in timeline].count("received") == 1, "a file was taken again"
    assert_work_goes_on(node, site)


def test_the_backup_is_restored(site):
    shutil.rmtree(site / "data")
    arguments = ["restore", str(site / "backup"), "--config", str(site / "node.toml")]
    CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    node = DirectNode.of_existing(site)
    assert_records_are_shown_as_they_were(node, site)
    series = series_by_description(node)
    assert {series[name]["code"] for name in ("queued", "waiting")} == {"restored"}
    node.command("jobs", "retry", series["queued"]["id"])
    node.work()
    assert series_by_description(node)["queued"]["state"] == "delivered"
    assert_work_goes_on(node, site)


def test_a_template_is_filled_from_a_stored_sign_off(site):
    (site / "neck.toml").write_text(
        """structures = [
            { name = "Gland", from = "Parotid_L" },
            { name = "Wide gland", from = "Gland", margin_mm = 5 },
        ]"""
    )
    config = site / "node.toml"
    config.write_text(config.read_text().replace("[node]", '[node]\ntemplate = "neck.toml"'))
    head = nifti.read_volume(site / "cases/head/ct.nii.gz")
    result = DirectNode.of_existing(site).answer(dated(head, "20260301", PatientID="ADAPTED"))
    gland, wide = result.StructureSetROISequence
    assert (gland.ROIName, wide.ROIName) == ("Gland", "Wide gland")
    assert gland.ROIGenerationDescription.endswith(", combined"), "the tuned network is kept"


def test_the_models_keep_their_hashes_and_draw(site):
    assert f'"{read_manifest(site / "model").digest}"' in (site / "node.toml").read_text()
    model = PatientModel(site / "patient", Device.CPU)
    assert model.name == "patient d33489ee3c845f08"
    result = model.segment(nifti.read_volume(site / "cases/head/ct.nii.gz"))
    assert result.authors["Parotid_L"].method is AdaptationMethod.COMBINED


def test_the_commissioning_reference_is_run_again(site):
    arguments = ["commission", "--rerun", str(site / "reference"), "--model", str(site / "model")]
    # The changelog says that this keeps the released precision.
    arguments += ["--device", "cpu-float32"]
    shown = CliRunner().invoke(cli.app, arguments, catch_exceptions=False).output
    changes = [line for line in shown.splitlines() if line.startswith("Changed")]
    # The changelog says that the body's outline has changed.
    assert shown.startswith("Stored: dicomnode 0.1.0") and all("Body" in one for one in changes)


def test_an_unfinished_training_run_is_recognised():
    """The values are those that 0.1.0 wrote into `run.txt` and `plan.txt`."""
    run = run_digest_v1(
        ["a1", "b2"],
        recipe=Recipe.PSEUDO_LABEL,
        overrides=Overrides(2.5, 8, None, True),
        names=NameMap({"sc": "SpinalCord"}),
        seed=3,
        curate=True,
        parent_digest="0123456789abcdef",
    )
    assert run == "e009a1dd523c8bee7f4d25491dabb851ff5b8ff9a97ef9b1a6b4aecf762018d3"
    design = NetworkDesign(
        network="unet",
        widths=(16, 32),
        channels=(("Brainstem",), ("Lens_L", "Lens_R")),
        spacing_zyx_mm=(6, 6, 6),
        window_zyx=(64, 48, 80),
    )
    expected = "df4f5e630de9c78cd45ff4dbd29e00039dcba010a3a873f1f7aa90c1ab2fa091"
    assert designs_digest_v1([design]) == expected


def test_an_unfinished_adaptation_is_recognised():
    hu = np.arange(8, dtype=np.int16).reshape(2, 2, 2)
    mask = Mask(np.full(hu.shape, 255, np.uint8), (slice(0, 2),) * 3)
    expected = "6e610a120eacada355e0c3a99b48d3cc4fa6f80de85a957708d297b4f955463a"
    assert adaptation_digest_v1(hu, [mask], Path("/models/general"), 30) == expected
