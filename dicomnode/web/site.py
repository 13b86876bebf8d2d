"""What the pages share."""

import threading
from datetime import date, datetime
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, Path, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from dicomnode.config import Config
from dicomnode.store import audit, database
from dicomnode.store.queue import JobQueue
from dicomnode.text import as_csv
from dicomnode.web import wording
from dicomnode.web.scene import SceneCache
from dicomnode.web.sessions import Sessions, Throttle
from dicomnode.web.users import Users

SCENES_BYTES = 400 * 2**20
# PostgreSQL's integers end here.
MAX_ROW_ID = 2**31 - 1


class Site:
    """The web process's state: its database, users, sessions and cache of scenes."""

    def __init__(self, config: Config) -> None:
        self.config, self.data_dir = config, config.node.data_dir
        self.database = database.open_database(config.node)
        self.queue = JobQueue(self.database)
        self.users = Users(self.data_dir)
        self.sessions, self.throttle = Sessions(self.users), Throttle()
        self.scenes = SceneCache(SCENES_BYTES)
        # Each hash of a password takes tens of megabytes.
        self.hashing = threading.Semaphore(2)

    def record(
        self, event: str, actor: str, detail: str = "", series_id: int | None = None
    ) -> None:
        """Add an event to the audit trail."""
        with self.queue.transaction() as connection:
            audit.record(connection, event, actor, detail, series_id=series_id)


def site_of(request: Request) -> Site:
    """Return the site that a request came to."""
    return request.app.state.site


CurrentSite = Annotated[Site, Depends(site_of)]
RowId = Annotated[int, Path(ge=0, le=MAX_ROW_ID)]


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    """Fill a template, adding what every page shows."""
    session, notice = getattr(request.state, "session", None), ""
    if session and not request.state.refreshing:
        notice, session.notice = session.notice, ""
    node = site_of(request).config.node.ae_title
    shared = {"session": session, "notice": notice, "node": node, "path": request.url.path}
    return HTMLResponse(_templates.get_template(template).render(shared | values), status)


def render_part(template: str, **values: Any) -> Response:
    """Fill the template of a part that a page's script fetches."""
    return HTMLResponse(_templates.get_template(template).render(values))


def redirect(path: str) -> Response:
    """Send the browser on to another page, after a form."""
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


def csv_file(name: str, rows: list[dict[str, Any]]) -> Response:
    """Return rows as a file to download."""
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(as_csv(rows), headers=headers, media_type="text/csv")


def _format_time(at: float | str) -> str:
    moment = datetime.fromisoformat(at) if isinstance(at, str) else datetime.fromtimestamp(at)
    return f"{moment:%Y-%m-%d %H:%M:%S}"


def _format_date(dicom_date: str | None) -> str:
    try:
        return date.fromisoformat((dicom_date or "")[:8]).isoformat()
    except ValueError:
        return ""


def _format_volume(volume_ml: float) -> str:
    """A cochlea has under 0.1 cm³."""
    return f"{volume_ml:.2f}" if volume_ml < 1 else f"{volume_ml:.1f}"


_templates = Environment(
    loader=PackageLoader("dicomnode.web"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=lambda value: "" if value is None else value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "moment": _format_time,
    "day": _format_date,
    "volume": _format_volume,
    "describe_author": wording.describe_author,
    "explain_labels": wording.explain_labels,
    "spell_out_models": wording.spell_out_models,
}
