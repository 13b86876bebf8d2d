"""The node's tables. A change here needs a migration. Times are seconds since the epoch."""

from enum import StrEnum

from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, MetaData, Table, Text


class State(StrEnum):
    """Of a series."""

    RECEIVING = "receiving"
    QUEUED = "queued"
    CONTOURING = "contouring"
    WAITING = "waiting"
    SENDING = "sending"
    DELIVERED = "delivered"
    HELD = "held"
    REFUSED = "refused"
    FAILED = "failed"
    STORED = "stored"
    FORGOTTEN = "forgotten"


class Delivery(StrEnum):
    """Of a result. A draft may still be discarded; any other may have reached its destination."""

    DRAFT = "draft"
    SENDING = "sending"
    DELIVERED = "delivered"
    SUPERSEDED = "superseded"


metadata = MetaData()

series = Table(
    "series",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("uid", Text, nullable=False, unique=True),
    Column("modality", Text, nullable=False),
    Column("description", Text, nullable=False),
    Column("patient_id", Text, nullable=False, index=True),
    Column("issuer", Text, nullable=False, default=""),
    # These three are set once the series has been read as a CT.
    Column("patient", JSON(none_as_null=True)),
    Column("frame_uid", Text),
    Column("scanned", Text),
    Column("sender", Text, nullable=False),
    Column("received_at", Double, nullable=False, index=True),
    Column("instances", Integer, nullable=False, default=0),
    Column("state", Text, nullable=False, index=True),
    Column("code", Text),
    Column("reason", Text),
    # Rises whenever work in progress becomes void.
    Column("revision", Integer, nullable=False, default=0),
    Column("job_pending", Boolean, nullable=False, default=False),
    Column("forced", Boolean, nullable=False, default=False),
    Column("crashes", Integer, nullable=False, default=0),
    Column("started_at", Double),
    Column("model", Text),
    Column("findings", JSON, nullable=False, default=[]),
    Column("organs", JSON, nullable=False, default={}),
    Column("timings", JSON, nullable=False, default={}),
    # The number names the series' folder, so it must never be used twice.
    sqlite_autoincrement=True,
)

arrivals = Table(
    "arrivals",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("series_id", ForeignKey("series.id"), nullable=False, index=True),
    Column("sender", Text, nullable=False, index=True),
    Column("opened_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("ending", Text),
    Column("instances", Integer, nullable=False, default=0),
    # It added to a series that its sender had seemed to finish.
    Column("continued", Boolean, nullable=False, default=False),
    Column("for_sign_off", Boolean, nullable=False, default=False),
    # A result for it has gone out.
    Column("answered", Boolean, nullable=False, default=False),
)

images = Table(
    "images",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("series_id", ForeignKey("series.id"), nullable=False),
    Column("checksum", Text, nullable=False),
)

results = Table(
    "results",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("series_id", ForeignKey("series.id"), nullable=False, index=True),
    Column("destination", Text, nullable=False),
    # Of the slices, the model and the destination's styles.
    Column("fingerprint", Text, nullable=False),
    Column("uid", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("attempts", Integer, nullable=False, default=0),
    Column("problem", Text),
    Column("delivered_at", Double),
    sqlite_autoincrement=True,
)

submissions = Table(
    "submissions",
    metadata,
    # A structure set or plan from a source that may sign off.
    Column("id", Integer, primary_key=True),
    Column("series_id", Integer, ForeignKey("series.id"), nullable=False, index=True),
    Column("file", Text, nullable=False),
    Column("sender", Text, nullable=False),
    Column("direct", Boolean, nullable=False),
    Column("received_at", Double, nullable=False),
    # What it says.
    Column("patient_id", Text, index=True),
    Column("facts", JSON),
    # Set if it is, or was, a sign-off.
    Column("standing", Text),
    Column("basis", Text),
    Column("ct_id", Integer),
    Column("rolled_back", Boolean, nullable=False, default=False),
    # What the sidecar made of it. With a recipe and no folder, it is held.
    Column("recipe", Text),
    Column("folder", Text),
    Column("parent_id", Integer),
    Column("reason", Text),
    Column("attempts", Integer, nullable=False, default=0),
    sqlite_autoincrement=True,
)

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("sign_off_id", Integer),
    Column("event", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("detail", Text, nullable=False),
)

seen_files = Table(
    "seen_files",
    metadata,
    Column("folder", Text, primary_key=True),
    # A hash of path, size and time.
    Column("key", Text, primary_key=True),
)
