"""A patient through a replan and its mistakes: in Chromium, on pages that are left open."""

from datetime import date, timedelta

import pytest
from playwright.sync_api import expect

from inference.errors import Refusal
from tests.dicomnode.web.visitors import check_fits, command
from tests.rig.signing import ball, dated, structure_set
from tests.rig.toy import PLACES_MM, RADIUS_MM, phantom

pytestmark = pytest.mark.xdist_group("web")

ORGANS = {name: ball(at, RADIUS_MM, phantom().geometry) for name, at in PLACES_MM.items()}
SWAPPED = ORGANS | {"Parotid_L": ORGANS["Parotid_R"], "Parotid_R": ORGANS["Parotid_L"]}


def scan(patient_id, days_ago, volume=None, **tags):
    day = f"{date.today() - timedelta(days_ago):%Y%m%d}"
    return dated(volume or phantom(), day, PatientID=patient_id, **tags)


def contoured(node, ct):
    node.send(ct)
    return node.reaches(ct, "delivered")["id"]


def test_the_page_says_what_serves_and_any_sign_off_can_be_withdrawn_and_restored(
    node, tablet, tmp_path
):
    first, replan = scan("SECRET-REPLAN", 20), scan("SECRET-REPLAN", 2)
    tablet.goto(f"/patients/{contoured(node, first)}")
    model, sign_offs = tablet.locator("#model"), tablet.locator("#sign-offs tbody tr")
    states = sign_offs.locator(".badge")
    expect(model).to_contain_text("general model: the patient has no sign-off in force")
    node.send([structure_set(first, ORGANS, tmp_path)], "TPS")
    expect(states).to_have_text(["live"])
    one = int(sign_offs.locator("td").first.inner_text())
    number = contoured(node, replan)
    drawn_by = f"The patient's own model, from sign-off {one}"
    expect(tablet.get_by_role("row", name=f"Series {number}")).to_contain_text(drawn_by)

    # The mistake is neither the last one of the latest scan, nor the one that serves.
    node.send([structure_set(replan, SWAPPED, tmp_path)], "TPS")
    node.send([structure_set(first, ORGANS, tmp_path)], "TPS")
    two, three = one + 1, one + 2
    expect(states).to_have_text([f"followed by sign-off {two}", "held", "replaced"])
    expect(model).to_contain_text(f"general model: sign-off {two} is held")
    check_fits(tablet)
    tablet.get_by_label(f"Withdraw sign-off {three}").tap()
    expect(states).to_have_text(["withdrawn", "held", f"followed by sign-off {two}"])
    assert command(node, "patients", "withdraw", two) == f"Withdrew sign-off {two}.\n"
    expect(model).to_contain_text(f"the patient's own model, from sign-off {one}")
    tablet.get_by_label(f"Restore sign-off {three}").tap()
    expect(states).to_have_text(["live", "withdrawn", "replaced"])
    with pytest.raises(Refusal, match="is not withdrawn"):
        command(node, "patients", "restore", three)

    tablet.goto(f"/series/{number}")
    expect(tablet.locator("#drawing")).to_contain_text(f"{drawn_by}, which has since been replaced")
    expect(tablet.locator("#structures")).to_contain_text("Patient's model: registration")
    expect(tablet.locator(".timeline")).to_contain_text("the patient's own model (hash")
    expect(tablet.get_by_role("button", name="Retry")).to_be_visible()

    stranger = phantom()
    # A plate in place of the topmost ball, which stands for the skull.
    stranger.hu[19:28, 9:19, 15:25] = 20
    stranger.hu[19:28, 12:15, 14:26] = 700
    other = contoured(node, scan("SECRET-REPLAN", 1, stranger))
    tablet.goto(f"/patients/{other}")
    expect(tablet.locator("#person")).to_contain_text(f"The skull in series {other} does not match")
    charted = [tablet.locator(f"#volumes a[href='/series/{n}']").count() for n in (number, other)]
    assert charted == [len(ORGANS), 0]
    for address in "/monitoring", "/patients":
        tablet.goto(address)
        check_fits(tablet)
    command(node, "patients", "withdraw", three)
    expect(tablet.locator("tbody .badge").first).to_have_text("withdrawn")


def test_an_old_model_and_that_of_another_person_with_the_id_do_not_serve(node, tablet, tmp_path):
    ann = scan("SECRET-TWICE", 91, PatientName="Ann", PatientBirthDate="19500101")
    bob = scan("SECRET-TWICE", 0, PatientName="Bob", PatientBirthDate="19600101")
    tablet.goto(f"/patients/{contoured(node, ann)}")
    node.send([structure_set(ann, ORGANS, tmp_path)], "TPS")
    contoured(node, bob)
    expect(tablet.locator("#sign-offs .badge")).to_have_text("past its 90 days")
    last_day = date.today() - timedelta(1)
    expect(tablet.locator("#model")).to_contain_text(f"serves only scans dated up to {last_day}")
    tablet.get_by_role("link", name="Bob").tap()
    expect(tablet.locator("h1")).to_have_text("Bob")
    expect(tablet.locator("#model")).to_contain_text("the patient has no sign-off in force")
    expect(tablet.locator("#list tbody tr")).to_have_count(1)
    expect(tablet.locator("#sign-offs")).to_be_empty()

    node.send(either := scan("SECRET-TWICE", 0)[:3])
    tablet.goto(f"/patients/{node.reaches(either, 'refused')['id']}")
    expect(tablet.locator("#person")).to_contain_text("They may be of different people")
    expect(tablet.locator("#volumes")).to_be_empty()
    command(node, "patients", "forget", "SECRET-TWICE", "--all", "--yes")
    expect(tablet.locator("h1")).to_have_text("Not Found")
