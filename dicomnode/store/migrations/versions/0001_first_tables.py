"""The first tables."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "series",
        Column("id", Integer, primary_key=True),
        Column("uid", Text, nullable=False, unique=True),
        Column("modality", Text, nullable=False),
        Column("description", Text, nullable=False),
        Column("patient_id", Text, nullable=False),
        Column("sender", Text, nullable=False),
        Column("received_at", Double, nullable=False, index=True),
        Column("instances", Integer, nullable=False),
        Column("state", Text, nullable=False, index=True),
        Column("code", Text),
        Column("reason", Text),
        Column("revision", Integer, nullable=False),
        Column("job_pending", Boolean, nullable=False),
        Column("forced", Boolean, nullable=False),
        Column("crashes", Integer, nullable=False),
        Column("started_at", Double),
        Column("model", Text),
        Column("findings", JSON, nullable=False),
        Column("timings", JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "arrivals",
        Column("id", Integer, primary_key=True),
        Column("series_id", Integer, ForeignKey("series.id"), nullable=False, index=True),
        Column("sender", Text, nullable=False, index=True),
        Column("opened_at", Double, nullable=False),
        Column("closed_at", Double),
        Column("ending", Text),
        Column("instances", Integer, nullable=False),
        Column("continued", Boolean, nullable=False),
        Column("answered", Boolean, nullable=False),
    )
    op.create_table(
        "images",
        Column("uid", Text, primary_key=True),
        Column("series_id", Integer, ForeignKey("series.id"), nullable=False),
        Column("checksum", Text, nullable=False),
    )
    op.create_table(
        "results",
        Column("id", Integer, primary_key=True),
        Column("series_id", Integer, ForeignKey("series.id"), nullable=False, index=True),
        Column("destination", Text, nullable=False),
        Column("fingerprint", Text, nullable=False),
        Column("uid", Text, nullable=False),
        Column("label", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("problem", Text),
        Column("delivered_at", Double),
        sqlite_autoincrement=True,
    )
