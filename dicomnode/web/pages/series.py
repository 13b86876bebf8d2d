"""One series: what became of it, its contours over the CT, and what an operator can do."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from dicomnode.admin import series_actions
from dicomnode.admin.patients import describe_reason
from dicomnode.admin.status import read_series
from dicomnode.rules.lifecycle import RECEIVED, STOPPED, UNDER_WAY, SeriesState
from dicomnode.store import series, submissions
from dicomnode.store.database import Connection
from dicomnode.store.results import ResultRow
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from dicomnode.web.access import LoggedIn
from dicomnode.web.scene import Plane, Scene
from dicomnode.web.site import CurrentSite, RowId, redirect, render, render_part
from dicomnode.web.structure_sets import (
    Heading,
    read_heading,
    read_scene,
    structure_sets_of,
)
from dicomnode.web.wording import describe_authors
from inference.anatomy.findings import Finding
from inference.anatomy.names import NameMap, read_name_map
from inference.errors import Refusal

router = APIRouter(prefix="/series/{number}")


class _Action(NamedTuple):
    """A button: what it does, the states in which it is offered, and the question asked first."""

    run: series_actions.SeriesAction
    states: Collection[SeriesState]
    question: str = ""


_ACTIONS = {
    "retry": _Action(
        series_actions.retry,
        STOPPED | {SeriesState.REFUSED, SeriesState.CANCELLED, SeriesState.SENDING},
    ),
    "resend": _Action(
        series_actions.resend, {SeriesState.DELIVERED}, "Send the latest result again?"
    ),
    "force": _Action(
        series_actions.force,
        STOPPED | {SeriesState.REFUSED, SeriesState.WAITING},
        "Contour the series as it is, and send the result labelled FORCED?",
    ),
    "cancel": _Action(series_actions.cancel, UNDER_WAY | STOPPED, "Stop work on it?"),
}


def series_row(site: CurrentSite, number: RowId) -> SeriesRow:
    """Return the series that the URL names."""
    with site.database.connect() as connection:
        row = series.find(connection, number)
    if row is None:
        raise HTTPException(404, f"There is no series {number}.")
    return row


RequestedSeries = Annotated[SeriesRow, Depends(series_row)]


@router.get("")
def page(
    request: Request, site: CurrentSite, session: LoggedIn, row: RequestedSeries, show: str = ""
) -> Response:
    """Show one series. `show` is the key of the structure set for the viewer."""
    spool = Spool(site.data_dir)
    with site.database.connect() as connection:
        choices = structure_sets_of(connection, spool, row)
        other_ids = series.other_patient_ids(connection, row)
        held_here = [
            one for one in submissions.of_series(connection, row.id) if one.status or one.code
        ]
        latest = next(iter(choices.values()))
        shown = choices.get(show, latest)
        actions = _offered_actions(connection, row, latest.result)
        drawn_by = describe_authors(connection, shown.result) if shown.result else ""
    if not request.state.refreshing:
        site.record("viewed", session.actor, series_id=row.id)
    heading = read_heading(spool, shown.result) if shown.result else Heading("", "")
    entry = read_series(site.config, str(row.id), False)
    return render(
        request,
        "series.html",
        row=row,
        entry=entry,
        actions=actions,
        other_ids=other_ids,
        submissions=held_here,
        choices=choices if row.modality == "CT" and row.state in RECEIVED else {},
        shown=shown,
        has_results=latest.result is not None,
        label=heading.label,
        drawn_by=drawn_by,
        warnings=_warnings(shown.result, heading, row.messages if shown is latest else ()),
        reason_of=describe_reason,
    )


def _offered_actions(
    connection: Connection, row: SeriesRow, latest: ResultRow | None
) -> dict[str, str]:
    """Return the question of each button that can do something now."""
    actions = {}
    for name, action in _ACTIONS.items():
        if row.state in action.states:
            actions[name] = action.question
    if not series_actions.can_force(row):
        actions.pop("force", None)
    is_delivered = row.state is SeriesState.DELIVERED
    if is_delivered and latest and submissions.find_outdated(connection, latest.sign_off_id):
        actions["retry"] = "Its sign-off has changed. Contour it again, and send any new result?"
    return actions


def _warnings(
    result: ResultRow | None, heading: Heading, of_last_run: Sequence[Finding | str]
) -> list[str]:
    """Return the warnings of the result in the viewer.

    The latest also gets those `of_last_run`, which may have found more and made no new result.
    """
    messages = [*((result and result.messages) or ()), *of_last_run]
    # Of a result of version 0.1.0, only the file still tells.
    if result and result.messages is None and not messages:
        messages = [heading.description]
    return list(dict.fromkeys(str(message) for message in messages if message))


@router.post("/{action}")
def act(site: CurrentSite, session: LoggedIn, row: RequestedSeries, action: str) -> Response:
    """Do what an operator's button says."""
    if action not in _ACTIONS:
        raise HTTPException(404)
    _ACTIONS[action].run(site.queue, site.config, str(row.id), session.actor)
    session.notice = f"The node has been told to {action} series {row.id}."
    return redirect(f"/series/{row.id}")


def _scene(site: CurrentSite, row: RequestedSeries, revision: int, key: str) -> Scene:
    spool = Spool(site.data_dir)
    with site.database.connect() as connection:
        choice = structure_sets_of(connection, spool, row).get(key)
    # Further slices move the grid, and erasing raises the revision too.
    if choice is None or revision != row.revision:
        raise HTTPException(409, "The series has changed. Reload the page.")
    return site.scenes.get(
        (row.id, revision, key), lambda: read_scene(spool, row.id, choice, _site_names(site))
    )


def _site_names(site: CurrentSite) -> NameMap:
    """Read the name map. It only groups the list here, so a mistake in it must hide no contour."""
    try:
        return read_name_map(site.config.adaptation.names)
    except Refusal:
        return NameMap()


@router.get("/scenes/{revision}/{key}")
def describe(scene: Annotated[Scene, Depends(_scene)]) -> dict[str, Any]:
    """Give the viewer the planes and structures of a scene."""
    return scene.describe()


@router.get("/scenes/{revision}/{key}/table")
def table(scene: Annotated[Scene, Depends(_scene)]) -> Response:
    """Give the page the table of a scene's structures, which takes as long to make as the scene."""
    return render_part("structures.html", summaries=scene.summaries)


@router.get("/scenes/{revision}/{key}/{plane}/{index}")
def cut(scene: Annotated[Scene, Depends(_scene)], plane: Plane, index: int) -> Response:
    """Give the viewer one slice of a scene."""
    return Response(scene.cut(plane, index), media_type="application/octet-stream")
