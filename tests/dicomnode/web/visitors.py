"""The users of the tests' node, at its page and its command line."""

import os

from typer.testing import CliRunner

from dicomnode.cli import app

PASSWORD = "a password for tests"
# Each one's role, if an observer.
USERS = {"pat": None, "olga": "=1+1"}
TABLET = {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True}
ORANGE, CYAN, YELLOW, WHITE = (255, 140, 0), (0, 230, 220), (255, 225, 0), (255, 255, 255)
# Of the pixels in one colour: their count, mean place from 0 (left) to 1, and width in heights.
FIND = """(canvas, colour) => {
    const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const columns = new Set();
    let count = 0, sum = 0;
    for (let i = 0; i < data.length; i += 4)
        if (data[i] == colour[0] && data[i + 1] == colour[1] && data[i + 2] == colour[2])
            count++, sum += (i / 4) % width, columns.add((i / 4) % width);
    return {count, x: sum / count / width, width: columns.size / canvas.height};
}"""


def find(pane, colour):
    return pane.locator("canvas").evaluate(FIND, list(colour))


def check_fits(page):
    """Nothing may lie beyond the right edge, or be reached only by scrolling sideways."""
    too_wide = """parts => parts.filter(part => part.scrollWidth > part.clientWidth + 1)
        .map(part => part.innerText.slice(0, 80))"""
    assert not page.locator("html, .card, .wide").evaluate_all(too_wide)
    assert page.evaluate("innerWidth") == page.viewport_size["width"]


def log_in(page, name, password=PASSWORD):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()


def search(page, words):
    page.get_by_label("Search").fill(words)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def command(node, *arguments, typed=None):
    """Its output. In this process, which has done the slow imports."""
    usual = os.umask(0o022)
    try:
        words = [*map(str, arguments), "--config", str(node.path)]
        done = CliRunner().invoke(app, words, typed, catch_exceptions=False)
    finally:
        os.umask(usual)
    assert done.exit_code == 0, done.output
    return done.stdout
