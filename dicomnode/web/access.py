"""Who may make a request."""

import hmac
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request

from dicomnode.web.sessions import Session
from dicomnode.web.site import site_of

# The page's scripts send it: "refresh" where no person asked.
SCRIPT_HEADER = "X-Script"
_SAFE_METHODS = ("GET", "HEAD")


def cookie_name(request: Request) -> str:
    """Browsers share a host's cookies among its ports, and so among nodes."""
    web = site_of(request).config.web
    return f"{'__Host-' * (request.url.scheme == 'https')}dicomnode-{web and web.port}"


async def refuse_other_sites(request: Request) -> None:
    """This guards the login form too, which has no session and so no token."""
    if request.method in _SAFE_METHODS:
        return
    fetched_from, origin = map(request.headers.get, ("Sec-Fetch-Site", "Origin"))
    if fetched_from:
        foreign = fetched_from not in ("same-origin", "none")
    else:
        foreign = origin is not None and urlsplit(origin).netloc != request.headers.get("Host")
    if foreign:
        raise HTTPException(403, "That form came from another site.")


def find_session(request: Request) -> Session | None:
    request.state.refreshing = request.headers.get(SCRIPT_HEADER) == "refresh"
    token = request.cookies.get(cookie_name(request), "")
    session = site_of(request).sessions.find(token, active=not request.state.refreshing)
    request.state.session = session
    return session


async def anyone(
    request: Request, session: Annotated[Session | None, Depends(find_session)]
) -> Session:
    if session is None:
        raise HTTPException(401, "Log in again.")
    if request.method not in _SAFE_METHODS:
        token = str((await request.form()).get("csrf"))
        if not hmac.compare_digest(token.encode(errors="replace"), session.csrf.encode()):
            raise HTTPException(403, "That form is out of date. Reload the page, and try again.")
    return session


LoggedIn = Annotated[Session, Depends(anyone)]


async def operator(session: LoggedIn) -> None:
    if not session.user.is_operator:
        raise HTTPException(403, "An observer can only take studies.")


async def observer(session: LoggedIn) -> None:
    if session.user.is_operator:
        reason = "You can see the results, so you are not blind. Log in as an observer."
        raise HTTPException(403, reason)
