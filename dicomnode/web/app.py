"""The pages put together, with what holds for every reply."""

from http import HTTPStatus
from urllib.parse import urlencode

import structlog
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dicomnode.logs import error_fields
from dicomnode.store import database
from dicomnode.web import access
from dicomnode.web.pages import login, monitoring, observing, patients, queue, series, studies
from dicomnode.web.site import Site, render
from inference.errors import Refusal

MAX_BODY_BYTES = 16_384
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

log = structlog.get_logger()


def create_app(site: Site) -> ASGIApp:
    """Return the web application.

    Who may see what is settled here, for whole routers, so that no page can forget to ask.
    """
    app = FastAPI(
        openapi_url=None,
        # FastAPI would otherwise export requests to wherever the environment says.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        max_body_size=MAX_BODY_BYTES,
        dependencies=[Depends(access.refuse_other_sites)],
    )
    app.state.site = site
    app.mount("/static", StaticFiles(packages=[("dicomnode.web", "static")]))
    app.include_router(login.router)
    app.include_router(observing.router, dependencies=[Depends(access.require_observer)])
    for page in queue, series, patients, monitoring, studies:
        app.include_router(page.router, dependencies=[Depends(access.require_operator)])
    for kind in HTTPException, RequestValidationError, Refusal, *database.UNAVAILABLE, Exception:
        app.add_exception_handler(kind, _error_response)
    return _with_headers(app)


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def add_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await app(scope, receive, add_headers)

    return wrapped


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, reason = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, reason = 400, "The address or the form is not one that this page made."
    elif isinstance(error, Refusal):
        status, reason = 409, error.reason
    elif isinstance(error, database.UNAVAILABLE):
        status, reason = 503, "The database does not answer. Try again soon."
    else:
        log.error("web-error", **error_fields(error))
        status, reason = 500, "Something went wrong. The node's log says what."
    if access.SCRIPT_HEADER in request.headers:
        return PlainTextResponse(reason, status)
    if status == HTTPStatus.UNAUTHORIZED:
        return RedirectResponse(_login_address(request), HTTPStatus.SEE_OTHER)
    return render(request, "error.html", status, title=HTTPStatus(status).phrase, reason=reason)


def _login_address(request: Request) -> str:
    """Return the login page's address, with the page to go on to. A form is not posted again."""
    asked_for = f"{request.url.path}?{request.url.query}".removesuffix("?")
    if request.method != "GET" or asked_for == "/":
        return "/login"
    return f"/login?{urlencode({'next': asked_for})}"
