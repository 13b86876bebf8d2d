"""Logging in and out."""

import re
from typing import Annotated

import structlog
from fastapi import APIRouter, Form, Query, Request, Response

from dicomnode.web.access import LoggedIn, cookie_name
from dicomnode.web.sessions import THROTTLE_S
from dicomnode.web.site import CurrentSite, redirect, render
from dicomnode.web.users import User

router = APIRouter()
log = structlog.get_logger()

# The pages to which a login may lead. A search is not among them, as it ends with its session.
_PAGES = re.compile(
    r"/((series|patients|monitoring|studies|review)[\w/.-]*)?(\?(?!.*search=)[\w=&%+.-]*)?",
    re.ASCII,
)


@router.get("/login")
def form(request: Request, site: CurrentSite) -> Response:
    """Show the login form. It posts to its own address, which may name the page to go on to."""
    no_users = "Nobody can log in yet. On the node, run: dicomnode users add NAME"
    return render(request, "login.html", fault="" if site.users.all() else no_users)


@router.post("/login")
def log_in(
    request: Request,
    site: CurrentSite,
    name: Annotated[str, Form()] = "",
    password: Annotated[str, Form()] = "",
    asked_for: Annotated[str, Query(alias="next")] = "",
) -> Response:
    """Check a name and password, and start a session."""
    name, address = name.strip().lower()[:64], request.client.host if request.client else ""
    if not site.throttle.try_login(address, name):
        log.warning("login-throttled", address=address)
        fault = f"Too many failed tries. Wait {THROTTLE_S // 60} minutes."
        return render(request, "login.html", 429, fault=fault)
    with site.hashing:
        user = site.users.authenticate(name, password)
    if user is None:
        # What was typed for a name may have been a password.
        site.record("login failed", f"web user {name if site.users.get(name) else '?'}", address)
        return render(request, "login.html", 403, fault="Wrong name or password.")
    site.throttle.forget_failures(address, name)
    site.sessions.end(request.cookies.get(cookie_name(request), ""))
    session = site.sessions.start(user)
    site.record("logged in", session.actor, address)
    response = redirect(first_page(user, asked_for))
    _set_cookie(request, response, session.token)
    return response


@router.post("/logout")
def log_out(request: Request, site: CurrentSite, session: LoggedIn) -> Response:
    """End the session."""
    site.sessions.end(session.token)
    site.record("logged out", session.actor)
    response = redirect("/login")
    _set_cookie(request, response, "")
    return response


@router.get("/session", status_code=204)
def still_open(_session: LoggedIn) -> None:
    """Answer an open page that asks whether its session lasts. It leaves once that has ended."""


def first_page(user: User, asked_for: str) -> str:
    """Return the page that was asked for, if it is one of this site's and of the user's kind."""
    if _PAGES.fullmatch(asked_for) and asked_for.startswith("/review") != user.sees_patients:
        return asked_for
    return "/" if user.sees_patients else "/review"


def _set_cookie(request: Request, response: Response, token: str) -> None:
    secure, max_age = request.url.scheme == "https", None if token else 0
    response.set_cookie(
        cookie_name(request), token, max_age, secure=secure, httponly=True, samesite="strict"
    )
