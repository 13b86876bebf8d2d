"""In Chromium, against a real node."""

import csv
import io
import json
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.dicomnode.web.visitors import (
    CYAN,
    ORANGE,
    PASSWORD,
    WHITE,
    YELLOW,
    command,
    find,
    log_in,
    search,
)
from tests.rig.archives import mask_case
from tests.rig.cts import slices_of, stored_as
from tests.rig.signing import ball, masks_of, structure_set
from tests.rig.toy import PLACES_MM, phantom, toy_ct

pytestmark = pytest.mark.xdist_group("web")

SCRIPT = "<script>alert('secret')</script>"


def test_an_operator_follows_a_ct_from_arrival_to_delivery_and_scrolls_its_contours(
    node, tps, page
):
    page.goto("/")
    log_in(page, "pat", "not the password")
    expect(page.get_by_role("alert")).to_have_text("Wrong name or password.")
    log_in(page, "pat")
    volume = phantom()
    # Too faint for the model, and on the patient's left.
    volume.hu[:, 18:22, 27:32] = 300
    ct = slices_of(stored_as(volume, "FFP"), PatientName=SCRIPT, PatientID="=1+1")
    for one in ct:
        one.update({"PatientPosition": "FFP", "SeriesDescription": SCRIPT})
    row = page.get_by_role("row").filter(has_text="=1+1")
    tps.answers.append(busy := threading.Event())
    node.send(ct)
    expect(row).to_contain_text("sending")
    busy.set()
    expect(row).to_contain_text("delivered")
    expect(row).to_contain_text(f"{SCRIPT} CT {SCRIPT}")
    row.get_by_role("link", name="Series").click()
    expect(page.locator("h1")).to_contain_text(SCRIPT)
    expect(page.locator(".timeline")).to_contain_text("TPS")

    axial, coronal = page.locator(".pane.axial"), page.locator(".pane.coronal")
    page.get_by_role("button", name="AI left gland").click()
    for pane, sides in (axial, "RLAP"), (coronal, "RLSI"):
        expect(pane.locator(".place")).to_have_text(re.compile(r"= -?[0-2]\.\d mm"))
        expect(pane.locator(".side")).to_have_text(list(sides))
        assert (
            pane.locator(".left").bounding_box()["x"] < pane.locator(".right").bounding_box()["x"]
        )
        assert find(pane, CYAN)["x"] < 0.4 < 0.6 < find(pane, ORANGE)["x"]
    axial.get_by_role("slider").fill("16")
    expect(axial.locator(".place")).to_have_text("z = 2.0 mm")
    widest = find(axial, ORANGE)["count"]
    axial.hover()
    for z_mm in 6, 10:
        page.mouse.wheel(0, -100)
        expect(axial.locator(".place")).to_have_text(f"z = {z_mm}.0 mm")
    assert 0 < find(axial, ORANGE)["count"] < widest
    page.get_by_role("checkbox", name="AI left gland").uncheck()
    node.until(lambda: not find(axial, ORANGE)["count"])
    assert find(axial, CYAN)["count"]
    axial.get_by_role("slider").fill("1")
    expect(axial).to_have_attribute("data-index", "1")
    assert find(axial, WHITE)["x"] > 0.6
    page.get_by_role("button", name="Bone", exact=True).click()
    node.until(lambda: not find(axial, WHITE)["count"])

    page.get_by_role("button", name="Resend").click()
    node.until(lambda: len(tps.results_for(ct)) == 2)
    expect(page.locator(".timeline")).to_contain_text("resent web user pat")
    page.get_by_role("link", name="Queue").click()
    for words, count in ("SECRET alert", 1), ("secret %", 0):
        search(page, words)
        expect(row).to_have_count(count)


def test_a_held_series_is_retried_and_forced_and_a_removed_user_is_shown_out(node, tps, page):
    command(node, "users", "add", "tim", typed=f"{PASSWORD}\n")
    assert re.search("tim +operator", command(node, "users", "list"))
    ct = toy_ct(PatientID="SECRET-HOLE", PatientBirthDate="19510304")
    node.send(ct[:2] + ct[3:])
    number = node.reaches(ct, "held")["id"]
    page.goto("/login")
    log_in(page, "tim")
    page.get_by_role("link", name="1 held").click()
    page.get_by_role("link", name=f"Series {number}").click()
    expect(page.locator("#summary")).to_contain_text("missing-slices")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".timeline")).to_contain_text("retried")
    force = page.locator("form", has_text="Force")
    expect(force).to_have_attribute("data-confirm", re.compile("Secret, Name .* born 1951-03-04"))
    force.get_by_role("button").click()
    expect(page.locator("h1")).to_contain_text("delivered")
    expect(page.get_by_label("Warnings")).to_contain_text("No slice at z = -54 mm")
    expect(page.get_by_role("checkbox", name="Brainstem")).to_be_visible()
    assert "FORCED" in tps.results_for(ct)[0].StructureSetLabel
    command(node, "users", "remove", "tim")
    page.wait_for_url("/login?*")


def test_a_sign_off_is_compared_and_shown_until_it_is_withdrawn(node, tps, page, client, tmp_path):
    ct, grid = toy_ct(PatientID="SECRET-SIGNED", PatientName=SCRIPT), phantom().geometry
    node.send(ct)
    number = node.reaches(ct, "delivered")["id"]
    masks = masks_of(tps.results_for(ct)[0], grid)
    masks["Brainstem"] = ball(PLACES_MM["Brainstem"], 22, grid)
    node.send([structure_set(ct, masks, tmp_path)], "TPS")
    table = node.until(
        lambda: client("pat").get("/monitoring.csv").content.decode("utf-8-sig").strip()
    )
    outcomes = {row["organ"]: row["outcome"] for row in csv.DictReader(io.StringIO(table))}
    assert outcomes == dict.fromkeys(PLACES_MM, "accepted") | {"Brainstem": "edited"}
    assert "secret" not in table.lower()
    organs = json.loads(command(node, "monitor", "--json"))["organs"]
    assert [row["edited"] for row in organs] == [0, 1, 0, 0, 1]

    page.goto("/login")
    log_in(page, "pat")
    page.get_by_role("link", name="Monitoring").click()
    expect(page.locator("#by-organ tr", has_text="Brainstem")).to_contain_text("100.0%")
    page.get_by_role("link", name="Patients").click()
    page.get_by_role("link", name="SECRET-SIGNED").click()
    expect(page.locator("h1")).to_have_text(SCRIPT)
    volume_ml = masks["Brainstem"].volume_ml(grid)
    expect(page.locator("figure", has_text="Brainstem")).to_contain_text(f"{volume_ml:.1f} cm³")
    seen = page.locator("[name=sign_off]").input_value()
    others = client("pat").form | {"sign_off": int(seen) + 1}
    assert client("pat").post(f"/patients/{number}/withdraw", data=others).status_code == 409
    page.get_by_role("button", name="Withdraw").click()
    expect(page.get_by_role("status")).to_have_text(f"Sign-off {seen} is withdrawn.")
    node.until(lambda: "No sign-off" in client("pat").get("/monitoring").text)
    page.get_by_role("button", name="Log out").click()
    page.wait_for_url("/login")
    page.go_back()
    expect(page.get_by_label("Password")).to_be_visible()


def test_an_observer_takes_a_blinded_study_through_to_its_results(node, page, client, tmp_path):
    grid = phantom().geometry
    # The larger contour is the manual one, so the test can tell them apart by eye.
    for folder, radius_mm in ("cases", 26), ("robot", 12):
        mask_case(
            tmp_path / folder / "SECRET-1", {"Brainstem": ball(0, radius_mm, grid)}, grid=grid
        )
    folders = tmp_path / "cases", f"robot={tmp_path / 'robot'}"
    made = command(node, "studies", "create", "spring", *folders)
    assert made == "Study spring has 5 questions. Patients: 1.\n"
    command(node, "users", "add", "otto", "--observer", "=1+1", typed=PASSWORD)
    page.goto("/login")
    log_in(page, "otto")
    page.get_by_role("link", name="Begin").click()
    replies, views = [], set()
    for number in range(1, 6):
        expect(page.get_by_text(f"Question {number} of 5")).to_be_visible()
        buttons = page.locator(".answers button")
        expect(buttons.first).to_be_enabled()
        address = page.locator(".viewer").get_attribute("data-scene")
        replies += [client("otto").get(url) for url in (page.url, address, f"{address}/axial/9")]
        scene = replies[-2].json()
        views.add(json.dumps([scene["planes"], scene["focus_mm"], scene["structures"][0]]))
        sizes = [find(pane, YELLOW)["width"] for pane in page.locator(".pane").all()]
        button = buttons.first if sizes[0] > 0.3 else buttons.last
        if len(sizes) == 2:
            button = buttons.nth(sizes.index(max(sizes)))
        with page.expect_navigation():
            button.click()
        if number == 1:
            # The second of two clicks lands on the next question, whose picture is up by then.
            expect(page.locator(".pane").last).to_have_attribute("data-index", re.compile(r"\d"))
            page.evaluate(
                "setTimeout(() => document.querySelector('.answers button').click(), 500)"
            )
        assert client("otto").post(address, data=client("otto").form | {"choice": "1"}).is_redirect
    expect(page.get_by_role("status")).to_contain_text("Thank you")
    assert len(views) == 1
    for reply in replies:
        told = f"{reply.raise_for_status().url} {reply.headers} {reply.content}"
        assert not re.search("manual|robot|SECRET", told)

    page.get_by_role("button", name="Log out").click()
    log_in(page, "pat")
    page.get_by_role("link", name="Studies").click()
    page.get_by_role("link", name="spring").click()
    expect(page.locator("#preference")).to_contain_text("manual preferred to robot 1 of 1 100.0%")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert {row["role"] for row in rows} == {"All roles", "'=1+1"}
    assert {(row["method"], row["outcome"]) for row in rows if row["count"] == "1"} == {
        *(("manual", outcome) for outcome in ("taken for human", "accept", "preferred")),
        ("robot", "major edit"),
    }
    command(node, "studies", "results", "spring", "--csv", tmp_path / "spring.csv")
    assert (tmp_path / "spring.csv").read_bytes() == download.value.path().read_bytes()

    command(node, "users", "remove", "otto")
    added = command(node, "users", "add", "otto", "--observer", "nurse", typed=PASSWORD)
    assert "keeps an earlier otto's answers" in added
    assert "0 of 5 answered" in client("otto", anew=True).get("/review").text
    page.reload()
    expect(page.get_by_role("row", name="otto (former 1)")).to_contain_text("5 of 5")
    command(node, "patients", "forget", "SECRET-1", "--yes")
    assert not list(node.data_dir.glob("studies/spring/patients/*"))
    command(node, "studies", "remove", "spring", "--yes")
    assert command(node, "studies", "list") == "None.\n"
