"""The queue, and the series that stop in it: in Chromium, at a tablet's size."""

import psutil
import pytest
from playwright.sync_api import expect

from tests.dicomnode.web.visitors import check_fits, search
from tests.rig.toy import toy_ct

pytestmark = pytest.mark.xdist_group("web")


def test_a_held_ct_is_found_by_name_and_rises_when_its_missing_slice_comes(node, tablet):
    tablet.goto("/")
    search(tablet, "nunez-secret, JOSE")
    expect(tablet.get_by_text("No series.")).to_be_visible()
    who = {"PatientName": "Núñez-Secret^José", "PatientBirthDate": "19510304"}
    ct = toy_ct(SpecificCharacterSet="ISO_IR 192", PatientID="SECRET-GAP", **who)
    node.send(ct[:2] + ct[3:])
    first_row = tablet.locator("tbody tr").first
    expect(first_row).to_contain_text("Núñez-Secret, José born 1951-03-04")
    expect(first_row).to_contain_text("held")

    long_words = {
        "PatientName": "Secret" * 10,
        "PatientID": "9" * 64,
        "SeriesDescription": "X" * 64,
    }
    node.send(few := toy_ct(**long_words)[:3])
    node.reaches(few, "refused")
    tablet.goto("/")
    expect(first_row).to_contain_text("refused")
    check_fits(tablet)
    node.send(ct[2:3])
    expect(first_row).to_contain_text("SECRET-GAP")
    tablet.get_by_role("link", name="1 refused").click()
    expect(tablet.locator("tbody tr")).to_have_count(1)
    expect(first_row).to_contain_text("Secret" * 10)


def test_force_is_offered_only_where_it_can_work(node, client):
    mixed = toy_ct(PatientID="SECRET-ONE")
    mixed[5].PatientID = "SECRET-TWO"
    sagittal = toy_ct(ImageOrientationPatient=[0, 1, 0, 0, 0, -1])[:8]
    pages = []
    for ct, state in (mixed[:8], "held"), (sagittal, "refused"):
        node.send(ct)
        address = f"/series/{node.reaches(ct, state)['id']}"
        pages.append(client("pat").get(address).text)
        assert ">Retry<" in pages[-1] and ">Force<" not in pages[-1]
        assert client("pat").post(f"{address}/force", data=client("pat").form).status_code == 409
        client("pat").post(f"{address}/cancel", data=client("pat").form)
    assert "another patient ID: <bdi>SECRET-TWO" in pages[0]
    form = client("pat").form | {"words": "SECRET-TWO"}
    assert "SECRET-ONE" in client("pat").post("/search", data=form, follow_redirects=True).text


def test_a_frozen_web_process_gets_a_banner_and_no_green_badge(node, tablet):
    tablet.goto("/")
    health = tablet.locator("h1 .badge")
    colour = health.evaluate("badge => getComputedStyle(badge).color")
    (web,) = [
        child
        for child in psutil.Process(node.process.pid).children()
        if any(one.laddr.port == node.config.web.port for one in child.net_connections())
    ]
    web.suspend()
    try:
        expect(tablet.get_by_role("alert")).to_contain_text("The node does not answer")
        expect(health).not_to_have_css("color", colour)
    finally:
        web.resume()
    expect(tablet.get_by_role("alert")).to_be_hidden()
