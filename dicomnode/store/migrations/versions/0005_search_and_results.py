"""A series' text for searching and whether it can be forced; each result's own warnings."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Integer, Text, bindparam, column, select, table, true

from dicomnode.store.search import search_text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("series", Column("search_text", Text, nullable=False, server_default=""))
    op.add_column("series", Column("forceable", Boolean, nullable=False, server_default=true()))
    op.add_column("results", Column("messages", JSON))
    op.add_column("results", Column("sign_off_id", Integer))
    _fill_search_text()
    op.drop_index("ix_series_received_at", "series")
    op.drop_index("ix_series_state", "series")
    op.create_index("ix_series_by_time", "series", ["received_at", "id", "search_text"])
    op.create_index("ix_series_by_state", "series", ["state", "received_at", "id"])
    # These codes have several causes, and the reason offered to force only where that works.
    op.execute(
        "UPDATE series SET forceable = false "
        "WHERE code IN ('conflicting-images', 'not-planning-ct') AND reason NOT LIKE '%force%'"
    )
    op.execute(
        "DELETE FROM comparisons "
        "WHERE sign_off_id IN (SELECT id FROM submissions WHERE code = 'implausible-contours')"
    )


def _fill_search_text() -> None:
    names = "id", "patient_id", "description", "search_text"
    series = table("series", column("patient", JSON), *map(column, names))
    connection = op.get_bind()
    texts = []
    for row in connection.execute(select(series)):
        name = (row.patient or {}).get("name", "")
        texts.append({"number": row.id, "text": search_text(row.patient_id, name, row.description)})
    if texts:
        update = series.update().where(series.c.id == bindparam("number"))
        connection.execute(update.values(search_text=bindparam("text")), texts)
