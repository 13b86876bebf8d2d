"""From a sign-off to the replan, by the node's own jobs and the starter model. No sidecar runs.

Each replan is the demo's head again, cut or painted over where a test needs a change.
"""

import json
import shutil
import zlib

import numpy as np
import pytest
from pydicom import uid

from dicomnode.store import submissions
from dicomnode.store.queue import Job
from inference.errors import Refusal
from inference.image.geometry import Volume
from inference.image.mask import Mask, dice
from inference.io import nifti
from inference.model.manifest import STARTER_MODEL
from inference.patient import prior, registration
from inference.pipeline.model_set import ModelSet
from tests.rig.jobs import DirectNode
from tests.rig.signing import ball, dated, masks_of, structure_set, with_margin

ROUTES = """
[[routes]]
name = "renamed"
called = "RENAMED"
rois.Parotid_L = { name = "Gland 1" }

[[routes]]
name = "parotids"
called = "PAROTIDS"
organs = ["Parotid_L", "Parotid_R"]

[[routes]]
name = "archive"
called = "ARCHIVE"
contour = false
forward_to = "SPARE"
"""


pytestmark = pytest.mark.xdist_group("replans")
# Shared with the replans of templated results.
ANSWERS = {}


def remembering(function, scans_of):
    """The same scans come up again and again, and the answer depends on nothing else."""
    answers = ANSWERS.setdefault(function.__name__, {})

    def remembered(*arguments):
        key = tuple(zlib.crc32(scan.hu.tobytes()) for scan in scans_of(*arguments))
        if key not in answers:
            answers[key] = function(*arguments)
        return answers[key]

    return remembered


@pytest.fixture(scope="module", autouse=True)
def _each_scan_once(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dicomnode.jobs.loaded_models.Model", lambda *_: engine)
        segment = remembering(engine.segment_prepared, lambda prepared: [prepared.volume])
        patch.setattr(engine, "segment_prepared", segment)
        for module, name in (prior, "fit_skull"), (registration, "register"):
            patch.setattr(module, name, remembering(getattr(module, name), lambda *own: own[:2]))
        yield


@pytest.fixture
def node(tmp_path):
    return DirectNode(tmp_path, STARTER_MODEL, ROUTES)


@pytest.fixture
def first(head):
    return dated(head, "20260101")


@pytest.fixture
def replan(head):
    return dated(head, "20260201")


@pytest.fixture
def organs(head_found):
    return {name: head_found.masks[name] for name in ("Parotid_L", "Parotid_R", "Brainstem")}


@pytest.fixture
def flap(head, organs):
    return ball(
        organs["Parotid_L"].centre_mm(head.geometry) + np.array([-20, -25, -45]), 12, head.geometry
    )


def approved(node, ct, masks, empty=()):
    """As a TPS writes it that keeps no codes and gives no types."""
    rtstruct = structure_set(ct, masks, node.folder)
    for roi, drawn, observation in zip(
        rtstruct.StructureSetROISequence,
        rtstruct.ROIContourSequence,
        rtstruct.RTROIObservationsSequence,
        strict=True,
    ):
        observation.pop("RTROIIdentificationCodeSequence", None)
        observation.RTROIInterpretedType = ""
        if roi.ROIName in empty:
            del drawn.ContourSequence
    return rtstruct


def sign_off(node, ct, masks, empty=()):
    node.send([*ct, approved(node, ct, masks, empty)], "TPS", "SIGNOFF")


def rois(rtstruct):
    names = [roi.ROIName for roi in rtstruct.StructureSetROISequence]
    assert len(set(names)) == len(names)
    return dict(zip(names, rtstruct.StructureSetROISequence, strict=True))


def cut(volume, slices):
    box = (slices, *volume.geometry.whole[1:])
    return Volume(volume.hu[box], volume.geometry.cropped(box))


def test_sides_that_are_swapped_under_any_name_are_held_and_replace_the_sign_off_before(
    node, first, replan, organs
):
    left, right = organs["Parotid_L"], organs["Parotid_R"]
    sign_off(node, first, organs)
    for names in ("Parotid_L1", "Parotid_R1"), ("Parotis links", "Parotis rechts"):
        node.send([approved(node, first, dict(zip(names, (right, left), strict=True)))], "TPS")
        latest = node.sign_offs()[-1]
        assert (
            latest["state"] == "held" and f"{names[0]} lies on the wrong side" in latest["reason"]
        )
    result = node.answer(replan)
    assert result.StructureSetLabel == "General CHECK"
    assert "sign-off 3 is held" in result.StructureSetDescription
    assert [notice.kind for notice in node.notices()] == ["sign-off held"] * 2


def monitored(node):
    return json.loads(node.command("monitor", "--json"))["organs"]


def test_monitoring_leaves_out_a_held_sign_off_and_blames_the_model_that_missed_an_organ(
    node, first, replan, organs, monkeypatch
):
    node.answer(first)
    node.receive([approved(node, first, organs | {"Parotid_L": organs["Parotid_R"]})], "TPS")
    node.work(Job.REVIEW, Job.COMPARE)
    node.work()
    assert node.states() == ["held"] and not monitored(node)

    node.send([approved(node, first, organs)], "TPS")
    with monkeypatch.context() as patch:
        patch.setattr("inference.patient.model.misplaced_by_side", lambda *_: ["Parotid_L"])
        assert "Parotid_L" not in rois(node.answer(replan))
    node.send([approved(node, replan, organs)], "TPS")
    missed = [(row["organ"], row["model"]) for row in monitored(node) if row["missed"]]
    assert missed == [("Parotid_L", "adapted"), ("All organs", "adapted")]


def test_the_nodes_own_name_for_an_organ_comes_back_as_that_organ(
    node, head, first, replan, organs
):
    assert "Gland 1" in rois(node.answer(first, called="RENAMED"))
    edited = with_margin(organs["Parotid_L"], head.geometry)
    node.send([approved(node, first, {"Gland 1": edited})], "TPS")
    result = node.answer(replan, called="RENAMED")
    assert result.StructureSetLabel == "Adapted" and "Parotid_L" not in rois(result)
    assert dice(masks_of(result, head.geometry)["Gland 1"], edited) > 0.95
    assert [row["edited"] for row in monitored(node) if row["organ"] == "Parotid_L"] == [1]


def test_anatomy_is_carried_and_the_result_lists_what_is_not(
    node, first, replan, head_found, organs, flap
):
    anatomy = {"Laringe": head_found.masks["Larynx"], "Zunge": flap, "Pharyngeal wall": flap}
    others = dict.fromkeys(("Tumor", "Boost", "Node L", "Cord+5mm"), flap)
    sign_off(node, first, organs | anatomy | others, empty=["Parotid_R"])
    result = node.answer(replan)
    assert rois(result).keys() == {*head_found.masks, *anatomy} - {"Larynx", "Parotid_R"}
    assert result.StructureSetLabel == "Adapted"
    for listed in (
        "Not carried (targets): Tumor, Boost, Node L",
        "Not carried (planning aids): Cord+5mm",
        "Not carried (empty in the sign-off): Parotid_R",
    ):
        assert listed in result.StructureSetDescription

    few = node.answer(replan, called="PAROTIDS")
    assert rois(few).keys() == {"Parotid_L"}
    listed = "not among the route's organs: Brainstem, Laringe, Zunge, Pharyngeal wall"
    assert listed in few.StructureSetDescription


def test_what_a_later_sign_off_empties_or_deletes_stays_away(
    node, head, first, replan, organs, flap
):
    sign_off(node, first, organs | {"Flap": flap})
    assert "Flap" in rois(node.answer(replan))
    later = {name: organs[name] for name in ("Parotid_L", "Brainstem")}
    node.send([approved(node, replan, later, empty=["Brainstem"])], "TPS")
    result = node.answer(dated(head, "20260301"))
    assert not {"Flap", "Parotid_R", "Brainstem"} & rois(result).keys()
    assert "deleted in a later sign-off): Parotid_R, Flap" in result.StructureSetDescription
    # Nobody has their brainstem removed.
    assert result.StructureSetLabel == "Adapted CHECK"


@pytest.mark.parametrize("jobs_first", [(), (Job.CONTOUR,)], ids=["before", "in the quiet time"])
def test_contours_that_have_been_corrected_never_go_out(
    node, head, first, replan, organs, jobs_first
):
    sign_off(node, first, organs)
    node.receive(replan, ending="aborted")
    if jobs_first:
        node.work(*jobs_first)
        assert node.entry(replan)["state"] == "waiting"
    corrected = with_margin(organs["Parotid_L"], head.geometry)
    node.receive([approved(node, first, organs | {"Parotid_L": corrected})], "TPS")
    node.work(Job.CONTOUR)
    node.work()
    (result,) = node.results(replan)
    assert dice(masks_of(result, head.geometry)["Parotid_L"], corrected) > 0.95


def test_a_series_sent_again_gets_a_new_result_only_if_another_model_draws_it(
    node, first, replan, organs
):
    before = node.answer(replan)
    sign_off(node, first, organs)
    after = node.answer(replan)
    assert (before.StructureSetLabel, after.StructureSetLabel) == ("Auto", "Adapted REV2")
    assert node.answer(replan).SOPInstanceUID == after.SOPInstanceUID


def test_an_organ_that_is_gone_from_the_new_scan_is_flagged(node, head, first, head_found, organs):
    larynx = head_found.masks["Larynx"]
    sign_off(node, first, organs | {"Larynx": larynx})
    hu = head.hu.copy()
    hu[
        with_margin(with_margin(larynx, head.geometry), head.geometry).within(head.geometry.whole)
    ] = 40
    hu[organs["Parotid_L"].within(head.geometry.whole)] = -100
    result = node.answer(ct := dated(Volume(hu, head.geometry), "20260201"))
    differing = [one.split()[0] for one in node.entry(ct)["findings"] if "scan differs" in one]
    assert sorted(differing) == ["Larynx", "Parotid_L"]
    assert result.StructureSetLabel == "Adapted CHECK"


def test_what_the_signed_off_scan_did_not_reach_is_completed(node, head, replan, head_found):
    cord, stem = head_found.masks["SpinalCord"], head_found.masks["Brainstem"]
    slices = slice(cord.box[0].start + 17, head.hu.shape[0])
    part = cut(head, slices)
    whole = {"SpinalCord": cord, "Brainstem": stem, "Vessel": cord}
    masks = {
        name: Mask.of(mask.within(head.geometry.whole)[slices]) for name, mask in whole.items()
    }
    sign_off(node, dated(part, "20260101"), masks)
    result = node.answer(replan)
    assert dice(masks_of(result, head.geometry)["SpinalCord"], cord) > 0.93
    assert "completed by starter" in rois(result)["SpinalCord"].ROIDescription
    assert "beyond the signed-off scan: SpinalCord." in result.StructureSetDescription
    # The general model does not know this one.
    assert "cut off" in rois(result)["Vessel"].ROIDescription
    assert result.StructureSetLabel == "Adapted CUT"


def test_another_skull_raises_an_alarm_and_a_missing_one_does_not(
    node, head, first, organs, shared_data
):
    sign_off(node, first, organs)
    neck = cut(head, slice(0, organs["Brainstem"].box[0].start + 2))
    result = node.answer(dated(neck, "20260201"))
    assert "too little of the skull" in result.StructureSetDescription
    assert "another person" not in result.StructureSetDescription and not node.notices()

    stranger = nifti.read_volume(min(shared_data.glob("openkbp/validation/*/ct.nii.gz")))
    result = node.answer(dated(stranger, "20260202"))
    assert result.StructureSetLabel.startswith("General") and "CHECK" in result.StructureSetLabel
    assert "another person" in result.StructureSetDescription
    assert [notice.kind for notice in node.notices()] == ["other-anatomy"]


@pytest.mark.parametrize("what", ["CT", "structure set"])
def test_a_route_that_does_not_contour_signs_nothing_off(node, first, organs, what):
    node.receive([approved(node, first, organs)], "TPS", "DICOMNODE" if what == "CT" else "ARCHIVE")
    node.send(first, "TPS", "ARCHIVE" if what == "CT" else "SIGNOFF")
    assert not node.sign_offs() and not list(node.data_dir.glob("patients/*"))


def test_a_passing_fault_delays_a_sign_off_and_never_holds_it(node, first, organs, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(ModelSet, "segment", out_of_memory)
        sign_off(node, first, organs)
        for _ in range(6):
            job = node.jobs(Job.CHECK)[-1]
            node.actions[Job.CHECK](*job.input["args"])
    (shown,) = node.sign_offs()
    assert shown["state"] == "being checked" and "MemoryError" in shown["reason"]
    node.work(delayed=[Job.CHECK])
    assert node.states() == ["live"]


def test_a_mistake_in_the_name_map_holds_nothing(node, first, organs):
    (names := node.folder / "names.toml").write_text('Parotid_L = ["PAR"]')
    node.configure(STARTER_MODEL, '[adaptation]\nnames = "names.toml"')
    names.write_text("Parotid_L = [PAR]")
    node.receive([*first, approved(node, first, organs)], "TPS", "SIGNOFF")
    node.work(Job.CONTOUR, Job.CHECK)
    assert node.states() == ["live"]
    assert [notice.kind for notice in node.notices()] == ["invalid-config"]


def test_a_damaged_or_outdated_model_is_made_again_before_it_serves(node, head, first, organs):
    sign_off(node, first, organs)
    (folder,) = node.data_dir.glob("patients/*")
    shutil.copy(
        folder / "segmentations/Parotid_R.nii.gz", folder / "segmentations/Parotid_L.nii.gz"
    )
    assert node.answer(dated(head, "20260201")).StructureSetLabel == "Adapted"

    folder.rename(old := folder.with_name("1-as-released"))
    with node.queue.transaction() as connection:
        submissions.update(connection, 1, inputs_hash="as-released", folder=old.name)
    assert node.answer(dated(head, "20260202")).StructureSetLabel == "Adapted"
    assert not old.exists()


def test_two_people_under_one_id_are_rolled_back_apart(node, head, organs):
    for born in "19500101", "19600101":
        ct = dated(head, "20260101", PatientBirthDate=born, SeriesInstanceUID=uid.generate_uid())
        node.receive([*ct, approved(node, ct, organs)], "TPS", "SIGNOFF")
    node.work(Job.CONTOUR, Job.REVIEW)
    with pytest.raises(Refusal, match="Several patients have that ID"):
        node.command("patients", "roll-back", "SECRET-ID")
    node.command("patients", "roll-back", "SECRET-ID", "--birth-date", "19500101")
    assert node.states() == ["withdrawn", "being checked"]


def test_a_sign_off_that_lacks_its_ct_is_told_of(node, first, replan, organs):
    node.send([approved(node, first, organs)], "TPS")
    result = node.answer(replan)
    assert result.StructureSetLabel == "General"
    assert "sign-off 1 is waiting for its CT" in result.StructureSetDescription
