"""The front page: the node's health, its queue, and every series."""

from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Form, HTTPException, Query, Request, Response

from dicomnode.admin.status import read_health
from dicomnode.rules.lifecycle import SeriesState
from dicomnode.store import series
from dicomnode.store.listing import series_page
from dicomnode.web.access import LoggedIn
from dicomnode.web.site import MAX_ROW_ID, CurrentSite, redirect, render

router = APIRouter()

# These have left the queue, but whoever sent them may still be waiting.
_UNANSWERED = (SeriesState.REFUSED, SeriesState.CANCELLED)
Before = Annotated[int | None, Query(ge=1, le=MAX_ROW_ID)]


@router.get("/")
def front(
    request: Request,
    site: CurrentSite,
    session: LoggedIn,
    state: SeriesState | None = None,
    search: str = "",
    before: Before = None,
    at: Annotated[float, Query(allow_inf_nan=False)] = 0,
) -> Response:
    """Show the node's health and a page of series."""
    if search and search not in session.searches:
        raise HTTPException(404, "That search ended with its session. Search again.")
    words = session.searches.get(search, "")
    with site.database.connect() as connection:
        page = series_page(connection, state, words, before, at)
        unanswered = series.count_by_state(connection, _UNANSWERED)
    status = read_health(site.config, site.database)
    filters = {"state": state, "search": search}
    return render(
        request,
        "queue.html",
        status=status,
        counts=status["queue"] | unanswered,
        page=page,
        state=state,
        words=words,
        before=before,
        filters=urlencode({key: value for key, value in filters.items() if value}),
    )


@router.post("/search")
def search_for(session: LoggedIn, words: Annotated[str, Form(max_length=200)] = "") -> Response:
    """Start a search. Its words stay in the session, and out of the URL."""
    words = " ".join("".join(c if c.isprintable() else " " for c in words).split())
    if not words:
        return redirect("/")
    return redirect(f"/?search={session.remember(words)}")
