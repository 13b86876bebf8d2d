"""Over real sockets, without a browser."""

import multiprocessing
import re
import ssl

import httpx2
import pytest
import trustme

from dicomnode.admin.preflight import check_before_serving
from dicomnode.config.sections import WebSettings
from dicomnode.web import server
from dicomnode.web.pages import monitoring, observing, patients, queue, series, studies
from dicomnode.web.pages.login import first_page
from dicomnode.web.users import Users
from inference.errors import Refusal
from tests.dicomnode.web.visitors import PASSWORD, command
from tests.rig.node import HOST, eventually, free_port
from tests.rig.toy import toy_ct

pytestmark = pytest.mark.xdist_group("web")


def requests_to(*pages):
    routes = [route for page in pages for route in page.router.routes]
    return [(min(route.methods), re.sub("{.+?}", "1", route.path)) for route in routes]


OPERATORS = requests_to(monitoring, patients, queue, series, studies)


def test_nothing_is_shown_without_a_login_and_no_patient_or_result_to_an_observer(client):
    for method, path in OPERATORS + requests_to(observing):
        assert client(None).request(method, path).headers["Location"].split("?")[0] == "/login"
    for name, requests in ("olga", OPERATORS), ("pat", requests_to(observing)):
        for method, path in requests:
            reply = client(name).request(method, path, data=client(name).form)
            assert (reply.status_code, "observer" in reply.text) == (403, True)
    assert client(None).get("/docs").status_code == 404


def test_a_login_leads_on_only_to_this_sites_pages_for_that_user(node):
    operator, observer = map(Users(node.data_dir).get, ("pat", "olga"))
    for address in "/series/3?show=result-2", "/?state=held", "/monitoring?tolerance=1.5+mm":
        assert (first_page(operator, address), first_page(observer, address)) == (
            address,
            "/review",
        )
    for address in "//elsewhere.invalid", "/\\x", "x:y", "/?search=1f", "/logout", "/review", "/\n":
        assert first_page(operator, address) == "/"


def test_a_read_only_user_sees_all_that_an_operator_does_and_changes_nothing(node, client):
    command(node, "users", "add", "rita", "--read-only", typed="another long password")
    command(node, "users", "password", "rita", typed=PASSWORD)
    assert "read-only" in command(node, "users", "list")
    node.send(ct := toy_ct(PatientID="SECRET-SEEN"))
    page, rita = f"/series/{node.reaches(ct, 'delivered')['id']}", client("rita")
    assert "Resend" in client("pat").get(page).text
    shown = rita.get(page).text
    assert "SECRET-SEEN" in shown and "Resend" not in shown and "Monitoring" in shown
    assert rita.get(re.search('data-scene="(.+?)"', shown)[1]).status_code == 200
    assert rita.post("/search", data=rita.form).is_redirect
    changing = [path for method, path in OPERATORS if method == "POST" and path != "/search"]
    for path in f"{page}/resend", *changing:
        reply = rita.post(path, data=rita.form)
        assert (reply.status_code, "Ask an operator" in reply.text) == (403, True)
    assert rita.get("/review").status_code == 403
    command(node, "users", "remove", "rita")


def test_a_form_needs_its_token_and_this_site(client):
    pat = client("pat")
    assert pat.post("/search", data=pat.form).is_redirect
    for form in {}, {"csrf": "é"}, client("olga").form:
        assert pat.post("/search", data=form).status_code == 403
    for headers in {"Sec-Fetch-Site": "same-site"}, {"Origin": "http://elsewhere.invalid"}:
        assert pat.post("/search", data=pat.form, headers=headers).status_code == 403
        assert "another site" in client(None).post("/login", headers=headers).text


def test_every_reply_forbids_caching_and_foreign_scripts_and_bad_input_is_named(node, client):
    node.send(ct := toy_ct(PatientID="SECRET-GONE"))
    number, pat = node.reaches(ct, "delivered")["id"], client("pat")
    scene = re.search('data-scene="(.+?)"', pat.get(f"/series/{number}").text)[1]
    statuses = {
        f"{scene}/axial/3": 200,
        f"{scene}/axial/9999": 409,
        f"{scene}/oblique/3": 400,
        f"{scene}0/axial/3": 409,
        f"/series/{10**30}": 400,
        "/series/9999": 404,
        "/?state=lost": 400,
        "/?search=old": 404,
        "/studies/%2E%2E": 409,
        "/static/style.css": 200,
    }
    replies = [pat.get(path) for path in statuses]
    replies += [pat.post("/login", data={"name": "x" * 20_000})]
    assert [reply.status_code for reply in replies] == [*statuses.values(), 413]
    for reply in replies:
        assert reply.headers["Cache-Control"] == "no-store"
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
    command(node, "patients", "forget", "SECRET-GONE", "--yes")
    assert pat.get(f"{scene}/axial/3").status_code == 409
    assert "SECRET" not in pat.get(f"/series/{number}").raise_for_status().text
    assert pat.get(f"/patients/{number}").status_code == 404
    found = pat.post("/search", data=pat.form | {"words": "secret-gone"}, follow_redirects=True)
    assert "No series." in found.text


def test_guessing_is_throttled(client):
    claims = [{"X-Forwarded-For": f"127.0.0.{number}"} for number in range(2, 8)]
    tries = [client(None).post("/login", data={"name": "secret"}, headers=one) for one in claims]
    assert [reply.status_code for reply in tries] == [403] * 5 + [429]


def test_with_a_certificate_the_page_is_https_and_its_cookie_too(node, tmp_path):
    authority, pem, trust = trustme.CA(), tmp_path / "web.pem", ssl.create_default_context()
    authority.configure_trust(trust)
    web = WebSettings.model_construct(port=free_port(), certificate=pem, key=pem)
    config = node.config.model_copy(update={"web": web})
    with pytest.raises(Refusal, match="Give PEM files"):
        check_before_serving(config)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    process = multiprocessing.get_context("spawn").Process(target=server.run, args=[config])

    def log_in():
        assert process.is_alive()
        form, options = {"name": "pat", "password": PASSWORD}, {"trust_env": False, "timeout": 60}
        try:
            return httpx2.post(
                f"https://{HOST}:{web.port}/login", data=form, verify=trust, **options
            )
        except httpx2.ConnectError:
            return None

    process.start()
    try:
        cookie = eventually(log_in).headers["Set-Cookie"]
    finally:
        process.terminate()
        process.join()
    assert all(word in cookie for word in ("__Host-", "Secure", "HttpOnly", "SameSite=strict"))
