"""Which structure sets and CTs are fetched, from an archive that matches IDs loosely."""

from datetime import date

import pytest

from dicomnode.fetch.patient_list import ListedPatient
from dicomnode.fetch.request import Method
from tests.rig.fetching import fetch, statuses, uids_in, uids_of
from tests.rig.node import Node
from tests.rig.query_retrieve import (
    ScriptedArchive,
    approved_case,
    contours_of,
    peer_table,
    plan_of,
    small_ct,
)


@pytest.fixture
def run(tmp_path):
    """Fetch from an archive of these datasets. Gives the outcomes, and the UIDs in the output."""

    def run(datasets, *patients, **options):
        with ScriptedArchive(datasets, None) as archive:
            node = Node(tmp_path, 1, extra=peer_table(archive.port))
            outcomes = fetch(node, tmp_path / "out", *patients, method=Method.GET, **options)
        run.sent = archive.sent
        return outcomes, uids_in(tmp_path / "out")

    return run


def test_each_ct_comes_with_its_latest_approved_structure_set(run):
    first, replan, cone_beam = small_ct("P"), small_ct("P"), small_ct("P")
    old, new = (contours_of(first, ReviewDate=day) for day in ("20240101", "20240202"))
    newest = contours_of(first, "UNAPPROVED", StructureSetDate="20240303")
    by_plan = contours_of(replan, "UNAPPROVED")
    rt = [new, old, newest, by_plan, plan_of(by_plan), plan_of(newest, "UNAPPROVED")]
    (outcome,), uids = run([*first, *replan, *cone_beam, *rt], "P")
    assert uids == uids_of(first, replan, [new, by_plan]) and len(outcome.cases) == 2
    assert not set(uids_of(run.sent)) & set(uids_of(cone_beam))


def test_unapproved_contours_come_only_on_request_and_rejected_or_own_never(run):
    cts = [small_ct(name) for name in "ABC"]
    unapproved = contours_of(cts[0], "UNAPPROVED")
    own = contours_of(cts[2], "UNAPPROVED", Manufacturer="dicomnode")
    held = [*cts[0], *cts[1], *cts[2], unapproved, contours_of(cts[1], "REJECTED"), own]
    outcomes, uids = run(held, *"ABC")
    assert statuses(outcomes) == ["not approved", "not approved", "no structure set"] and not uids
    outcomes, uids = run(held, *"ABC", include_unapproved=True)
    assert uids == uids_of(cts[0], [unapproved]) and "not approved" in outcomes[0].remarks


def test_a_structure_set_that_names_no_series_is_joined_by_frame_of_reference(run):
    ct, other = small_ct("P"), small_ct("P")
    structure_set = contours_of(ct, names_series=False)
    assert run([*other, *ct, structure_set], "P")[1] == uids_of(ct, [structure_set])


def test_a_ct_that_is_absent_incomplete_or_another_patients_is_not_kept(run):
    absent, holed, mixed, moved = (approved_case(name) for name in "ABCD")
    mixed[2].PatientID = "C2"
    for one in moved[:-1]:
        one.FrameOfReferenceUID = "1.2.3"
    outcomes, uids = run([absent[-1], *holed[1:], *mixed, *moved], *"ABCD")
    assert statuses(outcomes) == ["no usable CT"] * 4 and not uids
    causes = "exactly one CT", "lacks 1 of the 4", "another patient", "another frame"
    assert all(cause in one.remarks for cause, one in zip(causes, outcomes, strict=True))


def test_two_people_under_one_id_need_the_list_to_tell_them_apart(run):
    older = approved_case("P", PatientBirthDate="19500201")
    younger = approved_case("P", PatientBirthDate="19700101")
    either = approved_case("P")
    by_name = [*approved_case("N", PatientName="Doe^J"), *approved_case("N", PatientName="Roe^R")]
    held = [*older, *younger, *either, *by_name, *approved_case("q1")]
    nobody = ListedPatient("P", birth_dates=frozenset(["19990101"]))
    outcomes, _ = run(held, "P", "N", nobody, "Q1")
    assert statuses(outcomes) == ["ambiguous", "ambiguous", "not found", "not found"]
    assert "It has q1, whose letter case differs" in outcomes[3].remarks and not run.sent
    assert run(held, ListedPatient("P", birth_dates=frozenset(["19500201"])))[1] == uids_of(older)


def test_a_second_run_follows_the_archive_and_mends_the_folder(run, tmp_path):
    ct = small_ct("P")
    first = contours_of(ct, ReviewDate="20240101")
    run([*ct, first], "P")
    second = contours_of(ct, ReviewDate="20240202")
    assert run([*ct, first, second], "P")[1] == uids_of(ct, [second])
    assert uids_of(run.sent) == uids_of([first, second])
    next(tmp_path.glob("out/*/*/[0-9a-f]*.dcm")).unlink()
    assert run([*ct, second], "P")[1] == uids_of(ct, [second])
    second.ApprovalStatus = "REJECTED"
    assert "has no approval now" in run([*ct, second], "P")[0][0].remarks


def test_dates_choose_among_a_listed_patients_cts(run):
    days = "20231231", "20240101", "20240131", "20240201"
    cases = [approved_case("P", StudyDate=day) for day in days]
    held = [one for case in cases for one in case]
    _, uids = run(held, "P", since=date(2024, 1, 1), until=date(2024, 1, 31))
    assert uids == uids_of(*cases[1:3])
