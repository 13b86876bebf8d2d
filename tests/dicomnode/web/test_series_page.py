"""A series with two results, and its viewer: in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.dicomnode.web.visitors import CYAN, ORANGE, check_fits, command, find, log_in
from tests.rig.toy import toy_ct

pytestmark = pytest.mark.xdist_group("web")


@pytest.fixture(scope="module")
def revised(node, tps):
    """The address of a series that was forced without two of the brainstem's slices."""
    ct = toy_ct(PatientID="SECRET-REVISED")
    node.send(ct[:22] + ct[24:])
    number = node.reaches(ct, "held")["id"]
    command(node, "force", number)
    node.reaches(ct, "delivered")
    node.send(ct[22:24])
    node.until(lambda: len(tps.results_for(ct)) == 2)
    node.reaches(ct, "delivered")
    return f"/series/{number}"


def test_a_link_leads_through_the_login_and_each_result_has_its_own_figures(page, revised):
    page.goto(revised)
    log_in(page, "pat")
    expect(page).to_have_url(revised)
    menu, axial = page.get_by_label("Structure set"), page.locator(".pane.axial")
    drawing, table = page.locator("#drawing"), page.locator("#structures")
    brainstem_ml = table.get_by_role("row", name="Brainstem").locator(".number")
    expect(brainstem_ml).to_have_text("10.2")
    expect(drawing).to_contain_text("REV2 It replaces an earlier result")
    expect(axial).to_have_attribute("data-index", re.compile(r"\d"))
    latest = menu.input_value()
    page.get_by_role("button", name="Bone", exact=True).click()
    page.get_by_role("checkbox", name="Parotid_R").uncheck()
    axial.get_by_role("slider").fill("14")
    expect(axial).to_have_attribute("data-index", "14")

    def check_view():
        expect(axial).to_have_attribute("data-index", "14")
        expect(page.get_by_label("Width")).to_have_value("1800")
        assert find(axial, ORANGE)["count"] and not find(axial, CYAN)["count"]

    with page.expect_navigation():
        menu.select_option(index=1)
    expect(page.get_by_label("Warnings")).to_contain_text("No slice at z = 26, 30 mm")
    expect(drawing).to_contain_text("FORCED An operator had the series contoured as it was")
    expect(drawing).to_contain_text("This is an earlier result")
    assert 0 < float(brainstem_ml.inner_text()) < 10
    check_view()
    page.go_back()
    expect(brainstem_ml).to_have_text("10.2")
    expect(menu).to_have_value(latest)
    expect(drawing).not_to_contain_text("No slice")
    check_view()


def test_fingers_scroll_zoom_and_switch_groups_of_structures(node, tablet, revised):
    tablet.goto(revised)
    axial, touch = tablet.locator(".pane.axial"), tablet.context.new_cdp_session(tablet)
    expect(axial).to_have_attribute("data-index", re.compile(r"\d"))
    expect(tablet.locator("#structures")).to_contain_text("Brainstem")
    check_fits(tablet)
    first, width = int(axial.get_attribute("data-index")), find(axial, ORANGE)["width"]

    def move_fingers(start, end):
        box = axial.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind, fingers in ("touchStart", start), ("touchMove", end), ("touchEnd", []):
            points = [{"x": x + dx, "y": y + dy} for dx, dy in fingers]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    move_fingers([(-60, 0), (60, 0)], [(-90, 0), (90, 0)])
    node.until(lambda: find(axial, ORANGE)["width"] == pytest.approx(1.5 * width, rel=0.05))
    move_fingers([(0, 30)], [(0, -32)])
    expect(axial).to_have_attribute("data-index", str(first + 5))
    tablet.get_by_label("Previous axial slice").tap()
    expect(axial).to_have_attribute("data-index", str(first + 4))
    tablet.get_by_role("button", name="Reset").tap()
    expect(axial).to_have_attribute("data-index", str(first))
    assert find(axial, ORANGE)["width"] == width

    def shown():
        return bool(find(axial, ORANGE)["count"]), bool(find(axial, CYAN)["count"])

    everything = tablet.get_by_role("checkbox", name="All structures")
    everything.uncheck()
    node.until(lambda: shown() == (False, False))
    tablet.get_by_role("checkbox", name="Glands").check()
    node.until(lambda: shown() == (True, True))
    expect(tablet.get_by_role("checkbox", name="Brainstem")).not_to_be_checked()
    expect(everything).to_be_checked(indeterminate=True)
