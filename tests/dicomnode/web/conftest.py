"""One real node with its web page, and one Chromium, for all of these tests."""

import re
from contextlib import contextmanager

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from dicomnode.web.users import Users
from tests.dicomnode.web.visitors import PASSWORD, TABLET, USERS
from tests.rig.node import HOST, PATIENCE_S, Node, Tps, free_port
from tests.rig.toy import toy_model

EXTRA = """may_sign_off = true
rois.Parotid_L.name = "AI left gland"
[web]
port = {port}
"""


@pytest.fixture(scope="package")
def tps():
    with Tps() as tps:
        yield tps


@pytest.fixture(scope="package")
def node(tps, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("web"), free_port()
    toy_model(folder / "toy")
    with Node(folder, tps.port, extra=EXTRA.format(port=port), model="toy", quiet_s=0.1) as node:
        node.address = f"http://{HOST}:{port}"
        for name, role in USERS.items():
            Users(node.data_dir).save(name, PASSWORD, role)
        node.until(lambda: "web-ready" in node.log())
        yield node
    assert not re.search("secret|web-error", node.log(), re.IGNORECASE)


@pytest.fixture(scope="package")
def client(node):
    """Gives each user's HTTP client, logged in once. Nobody's for None."""
    clients = {}

    def of(name, anew=False):
        if anew:
            clients.pop(name).close()
        if name not in clients:
            options = {"timeout": PATIENCE_S, "trust_env": False}
            clients[name] = own = httpx2.Client(base_url=node.address, **options)
            if name:
                form = {"name": name, "password": PASSWORD}
                front = own.post("/login", data=form, follow_redirects=True)
                own.form = {"csrf": re.search('name="csrf" value="(.+?)"', front.text)[1]}
        return clients[name]

    yield of
    for own in clients.values():
        own.close()


@pytest.fixture(scope="package")
def browser(tool):
    """While it is open, Playwright keeps an event loop running in this thread."""
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=tool("chromium"), args=["--disable-gpu"])


@contextmanager
def _watched_page(browser, node, **options):
    """Fails on a script's error, a breach of the content policy, or a request to elsewhere."""
    page, faults = browser.new_page(base_url=node.address, **options), []
    page.set_default_timeout(PATIENCE_S * 1000)
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on("request", lambda one: one.url.startswith(node.address) or faults.append(one.url))
    page.on("request", lambda one: "secret" in one.url.lower() and faults.append(one.url))
    page.on("dialog", lambda box: box.accept() if box.type == "confirm" else faults.append(box))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(browser, node):
    with _watched_page(browser, node) as page:
        yield page


@pytest.fixture
def tablet(browser, node, client):
    """A touch screen at which the operator is logged in."""
    with _watched_page(browser, node, **TABLET) as page:
        cookies = client("pat").cookies.items()
        page.context.add_cookies([{"name": n, "value": v, "url": node.address} for n, v in cookies])
        yield page
