"""Pages of series and of patients, quick however many there are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, func, or_, select

from dicomnode.store.tables import series, submissions

PAGE = 50
_MOST_WORDS = 6


@dataclass(frozen=True)
class Page:
    """`older` is the `before` of the next page, if there is one."""

    rows: Sequence[Row[Any]]
    older: int | None


def series_page(connection: Connection, state: str | None, search: str, before: int | None) -> Page:
    query = select(series).where(*map(_mentions, search.replace("^", " ").split()[:_MOST_WORDS]))
    query = query.where(series.c.state == state) if state else query
    return _page(connection, query, series.c.id, before)


def sign_offs_page(connection: Connection, before: int | None) -> Page:
    """Each with its patient, as the CT names them; `own_id` is a series of theirs."""
    own_id = func.coalesce(submissions.c.ct_id, submissions.c.series_id)
    query = select(submissions, series.c.patient, series.c.scanned, own_id.label("own_id"))
    query = query.join(series, series.c.id == own_id).where(submissions.c.standing.is_not(None))
    return _page(connection, query, submissions.c.id, before)


def _page(
    connection: Connection, query: Select[Any], number: ColumnElement[int], before: int | None
) -> Page:
    """Newest first. Paging by number, and not by offset, keeps the last page as quick."""
    query = query.where(number < before) if before else query
    rows = connection.execute(query.order_by(number.desc()).limit(PAGE + 1)).all()
    return Page(rows[:PAGE], rows[PAGE - 1].id if len(rows) > PAGE else None)


def _mentions(word: str) -> ColumnElement[bool]:
    # SQLite folds the case of ASCII letters only.
    spellings = {word} if word.isascii() else {word, word.lower(), word.upper()}
    texts = series.c.patient_id, series.c.description, series.c.patient["name"].as_string()
    found = [text.icontains(one, autoescape=True) for text in texts for one in spellings]
    return or_(series.c.uid == word, *found)
