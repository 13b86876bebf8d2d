"""The node's tables. A change here needs a migration. Times are seconds since the epoch."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    false,
    true,
)

from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.rules.lifecycle import DeliveryState, SeriesState
from dicomnode.rules.routing import ResultKind
from dicomnode.rules.sign_off import SignOffStatus, TuningState
from dicomnode.store.columns import (
    ApprovalRecordColumn,
    AuthorsColumn,
    EnumColumn,
    MessagesColumn,
    OrgansColumn,
    PatientColumn,
)
from inference.errors import Code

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
    # As its first instance states it, until the series has been read as a CT.
    Column("patient", PatientColumn),
    # These two are set once it has been.
    Column("frame_uid", Text),
    Column("scanned", Text),
    Column("sender", Text, nullable=False),
    Column("received_at", Double, nullable=False),
    Column("instances", Integer, nullable=False, default=0),
    # Only `series.transition` changes these five.
    Column("state", EnumColumn(SeriesState), nullable=False),
    Column("code", EnumColumn(Code)),
    Column("reason", Text),
    # False if it was stopped by a fault that no operator can overrule.
    Column("forceable", Boolean, nullable=False, server_default=true()),
    # Rises whenever work in progress becomes void.
    Column("revision", Integer, nullable=False, default=0),
    Column("job_pending", Boolean, nullable=False, default=False),
    Column("forced", Boolean, nullable=False, default=False),
    Column("crashes", Integer, nullable=False, default=0),
    Column("started_at", Double),
    Column("messages", MessagesColumn, nullable=False, default=[]),
    Column("organs", OrgansColumn, nullable=False, default={}),
    Column("timings", JSON, nullable=False, default={}),
    Column("worker", Text),
    Column("route", Text),
    # The sign-off that was chosen to serve it.
    Column("sign_off_id", Integer),
    # Its routes ask for no contours, so it cannot be signed off.
    Column("pass_through", Boolean, nullable=False, server_default=false()),
    # See `store.search`. It is in the index, so that a search need not read the rows.
    Column("search_text", Text, nullable=False, server_default=""),
    Index("ix_series_by_time", "received_at", "id", "search_text"),
    Index("ix_series_by_state", "state", "received_at", "id"),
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
    Column("ending", EnumColumn(ArrivalEnd)),
    Column("instances", Integer, nullable=False, default=0),
    # It added to a series that its sender had seemed to finish.
    Column("continued", Boolean, nullable=False, default=False),
    Column("for_sign_off", Boolean, nullable=False, default=False),
    # A result for it has gone out.
    Column("answered", Boolean, nullable=False, default=False),
    Column("called", Text, nullable=False, server_default=""),
    Column("listener", Text, nullable=False, server_default="listener"),
)

other_patients = Table(
    "other_patients",
    metadata,
    # Whose instances a series holds besides its own patient's, as after a corrected ID.
    Column("series_id", Integer, ForeignKey("series.id"), primary_key=True),
    Column("patient_id", Text, primary_key=True),
    Column("issuer", Text, primary_key=True),
)

images = Table(
    "images",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("series_id", ForeignKey("series.id"), nullable=False, index=True),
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
    Column("uid", Text, nullable=False, index=True),
    Column("label", Text, nullable=False),
    Column("state", EnumColumn(DeliveryState), nullable=False, index=True),
    Column("attempts", Integer, nullable=False, default=0),
    Column("problem", Text),
    Column("delivered_at", Double),
    Column("kind", EnumColumn(ResultKind), nullable=False, server_default="rtstruct"),
    # Who drew each organ, or failed to.
    Column("authors", AuthorsColumn, nullable=False, server_default="{}"),
    # False once it is cancelled and the series' routes no longer name its destination.
    Column("wanted", Boolean, nullable=False, server_default=true()),
    # Its findings and notes, and the sign-off that was chosen to serve it. 0.1.0 kept neither.
    Column("messages", MessagesColumn),
    Column("sign_off_id", Integer),
    sqlite_autoincrement=True,
)

forwarded = Table(
    "forwarded",
    metadata,
    Column("result_id", Integer, ForeignKey("results.id"), primary_key=True),
    Column("file", Text, primary_key=True),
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
    # Set once the review job has read it.
    Column("patient_id", Text, index=True),
    Column("approval_record", ApprovalRecordColumn),
    # Set if it is, or was, a sign-off.
    Column("status", EnumColumn(SignOffStatus)),
    Column("basis", Text),
    Column("ct_id", Integer),
    Column("rolled_back", Boolean, nullable=False, default=False),
    # What the check made of it. With a hash and no folder, it is held.
    Column("inputs_hash", Text),
    Column("folder", Text),
    Column("parent_id", Integer),
    Column("code", EnumColumn(Code)),
    Column("reason", Text),
    Column("attempts", Integer, nullable=False, default=0),
    # What the sidecar has added. `tuning_settings` is set once it has finished.
    Column("tuning", EnumColumn(TuningState)),
    Column("tuning_percent", Integer, nullable=False, server_default="0"),
    Column("tuning_settings", Text),
    Column("tuning_attempts", Integer, nullable=False, server_default="0"),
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
    Column("series_id", Integer, index=True),
)

notices = Table(
    "notices",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("series_id", Integer),
    Column("revision", Integer),
    # Of the next attempt to tell anyone. Empty once there is none to make.
    Column("due_at", Double, index=True),
    Column("attempts", Integer, nullable=False, default=0),
    Column("emailed", Boolean, nullable=False, default=False),
    Column("posted", Boolean, nullable=False, default=False),
    # The recipients that the mail server has accepted so far.
    Column("mailed_to", JSON, nullable=False, server_default="[]"),
)

leases = Table(
    "leases",
    metadata,
    Column("title", Text, primary_key=True),
    Column("until", Double, nullable=False),
    Column("facts", JSON, nullable=False),
)

pairing = Table("pairing", metadata, Column("token", Text, primary_key=True))

comparisons = Table(
    "comparisons",
    metadata,
    # One organ of a sign-off, compared with what the node had sent. It names no patient.
    Column("id", Integer, primary_key=True),
    Column("sign_off_id", Integer, nullable=False, index=True),
    Column("series_id", Integer, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("model", Text, nullable=False),
    Column("organ", Text, nullable=False),
    Column("figures", JSON, nullable=False),
)

drift_alarms = Table(
    "drift_alarms",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    # Empty for the mean of all organs.
    Column("organ", Text),
    Column("adapted", Boolean, nullable=False),
    Column("upward", Boolean, nullable=False),
    Column("sign_offs", Integer, nullable=False),
    Column("before_percent", Double, nullable=False),
    Column("after_percent", Double, nullable=False),
)

seen_files = Table(
    "seen_files",
    metadata,
    Column("folder", Text, primary_key=True),
    # A hash of path, size and time.
    Column("key", Text, primary_key=True),
)
