"""Routes, several hosts, notices, a wider audit trail, and comparisons with sign-offs."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("series", Column("worker", Text))
    op.add_column("series", Column("route", Text))
    op.add_column("arrivals", Column("called", Text, nullable=False, server_default=""))
    op.add_column("arrivals", Column("listener", Text, nullable=False, server_default="listener"))
    op.add_column("results", Column("kind", Text, nullable=False, server_default="rtstruct"))
    op.create_index("ix_results_state", "results", ["state"])
    op.create_index("ix_results_uid", "results", ["uid"])
    op.create_index("ix_images_series_id", "images", ["series_id"])
    op.add_column("audit", Column("series_id", Integer))
    op.create_index("ix_audit_series_id", "audit", ["series_id"])
    op.create_table(
        "forwarded",
        Column("result_id", Integer, ForeignKey("results.id"), primary_key=True),
        Column("file", Text, primary_key=True),
    )
    op.create_table(
        "other_patients",
        Column("series_id", Integer, ForeignKey("series.id"), primary_key=True),
        Column("patient_id", Text, primary_key=True),
        Column("issuer", Text, primary_key=True),
    )
    op.create_table(
        "notices",
        Column("id", Integer, primary_key=True),
        Column("at", Double, nullable=False),
        Column("kind", Text, nullable=False),
        Column("text", Text, nullable=False),
        Column("series_id", Integer),
        Column("revision", Integer),
        Column("due_at", Double, index=True),
        Column("attempts", Integer, nullable=False),
        Column("emailed", Boolean, nullable=False),
        Column("posted", Boolean, nullable=False),
    )
    op.create_table(
        "leases",
        Column("title", Text, primary_key=True),
        Column("until", Double, nullable=False),
        Column("facts", JSON, nullable=False),
    )
    op.create_table("pairing", Column("token", Text, primary_key=True))
    op.create_table(
        "comparisons",
        Column("id", Integer, primary_key=True),
        Column("sign_off_id", Integer, nullable=False, index=True),
        Column("series_id", Integer, nullable=False),
        Column("at", Double, nullable=False, index=True),
        Column("model", Text, nullable=False),
        Column("organ", Text, nullable=False),
        Column("figures", JSON, nullable=False),
    )
