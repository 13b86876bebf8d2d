"""The users of the tests' node, at its page and its command line."""

import os

from typer.testing import CliRunner

from dicomnode.cli import app

PASSWORD = "a password for tests"
# Each one's role, if an observer.
USERS = {"pat": None, "olga": "=1+1"}


def log_in(page, name, password=PASSWORD):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()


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
