"""Monitoring after a change of the tolerance, on simulated figures: in Chromium."""

import time

import pytest
from playwright.sync_api import expect

from dicomnode.store import database, tables
from tests.dicomnode.web.visitors import check_fits

pytestmark = pytest.mark.xdist_group("web")


@pytest.fixture
def _figures(node):
    """Of a sign-off each under version 0.1.0, with 1 mm and with 2 mm."""
    rows = []
    for number, more in enumerate([{}, {"tolerance_mm": 1}, {"tolerance_mm": 2}]):
        figures = {"outcome": "edited", "edited_percent": 30 - 10 * number} | more
        row = {"sign_off_id": -number, "series_id": 0, "at": time.time() + number}
        rows.append(row | {"model": f"net {'0' * 16}", "organ": "Lips", "figures": figures})
    engine = database.open_database(node.config.node)
    with engine.begin() as connection:
        connection.execute(tables.comparisons.insert(), rows)
    yield
    with engine.begin() as connection:
        connection.execute(tables.comparisons.delete().filter_by(series_id=0))


@pytest.mark.usefixtures("_figures")
def test_figures_are_shown_under_the_tolerance_that_they_were_measured_with(tablet):
    tablet.goto("/monitoring")
    heading, lips = tablet.locator("#period p"), tablet.get_by_role("row", name="Lips")
    expect(heading).to_contain_text("more than 2 mm")
    expect(lips).to_contain_text("10.0%")
    check_fits(tablet)
    for tolerance, edited in ("1 mm", "20.0%"), ("an unrecorded tolerance", "30.0%"):
        with tablet.expect_navigation():
            tablet.get_by_label("Tolerance").select_option(tolerance)
        expect(heading).to_contain_text(f"more than {tolerance}")
        expect(lips).to_contain_text(edited)
