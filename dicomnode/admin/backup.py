"""A copy of a running node, and the way back. Either end may be SQLite or PostgreSQL.

The tables are copied first, as of one moment. Each file that they name was on disk by then and
never changes, so the files can follow at leisure. The job queue is rebuilt from the tables.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from sqlalchemy import Column, Connection, Engine, MetaData, Table, Text, func, select

from dicomnode.admin.operator import current_user, open_queue
from dicomnode.admin.site_backup import back_up_site
from dicomnode.config import Config
from dicomnode.config.accepted import LEARNING_FOLDER
from dicomnode.jobs import deliver
from dicomnode.rules.lifecycle import ERASED, TRANSITIONS, SeriesEvent, SeriesState
from dicomnode.store import (
    arrivals,
    audit,
    comparisons,
    database,
    notices,
    pairing,
    process_lock,
    results,
    series,
    submissions,
    tables,
)
from dicomnode.store.queue import EVERY_PATIENT, Job, JobQueue, prepare_database
from dicomnode.store.spool import Spool, copy_durably
from inference.durable import sync
from inference.errors import Code, Refusal

FILE_NAME = "backup.sqlite"
_FOLDERS = ("received", "results", "patients", "web", "studies", LEARNING_FOLDER)
_TABLES_LEFT_OUT = (tables.leases, tables.pairing)
_LOCK = "backup.lock"
_MAY_BE_ANSWERED = (
    "It was unfinished at the backup, and may have been answered since. "
    "Retry it if the TPS has no contours, or else cancel it."
)

# In the backup's database, so that one rename makes tables and list of files current together.
_files = Table(
    "backup_files",
    MetaData(),
    Column("path", Text, primary_key=True),
    # A `_FileFacts` as a JSON list.
    Column("facts", Text, nullable=False),
)


class _FileFacts(NamedTuple):
    size: int
    mtime_ns: int
    digest: str


_Listing = dict[str, _FileFacts]


class BackupCounts(NamedTuple):
    """How many of the data folder's files a backup holds, the new among them, and the site's."""

    held: int
    new: int
    site: int


def back_up(config: Config, config_path: Path, folder: Path) -> BackupCounts:
    """Back up into an empty folder, or over an earlier backup."""
    queue = open_queue(config)
    if folder.resolve().is_relative_to(config.node.data_dir.resolve()):
        raise Refusal(Code.INVALID_INPUT, f"{folder} is inside the data folder. Use another disk.")
    if folder.exists() and any(folder.iterdir()) and not (folder / _LOCK).exists():
        raise Refusal(Code.INVALID_INPUT, f"{folder} holds something other than a backup.")
    folder.mkdir(parents=True, exist_ok=True)
    with _scratch_folder(config) as work, FileLock(folder / _LOCK):
        earlier = {}
        if (folder / FILE_NAME).exists():
            earlier = _read_listing(_open_copy(folder, work / "old"))
        copy = database.open_sqlite(work / FILE_NAME)
        database.migrate(copy)
        with database.write_transaction(copy) as target, _snapshot(queue.database) as source:
            _check_same_node(folder, source)
            _copy_tables(source, target)
        with database.write_transaction(copy) as target:
            listing = _copy_files(target, config.node.data_dir, folder, earlier)
            _files.create(target)
            for path, facts in listing.items():
                target.execute(_files.insert(), {"path": path, "facts": json.dumps(facts)})
        copy.dispose()
        copy_durably(work / FILE_NAME, folder / FILE_NAME)
        _delete_unlisted(folder, listing)
        # Last, so that a model which cannot be read does not cost the patients' data its backup.
        site_files = back_up_site(config_path, folder)
    with queue.transaction() as connection:
        audit.record(connection, "backed up", current_user(), f"{len(listing)} files")
    return BackupCounts(len(listing), len(listing.items() - earlier.items()), site_files)


def restore(config: Config, folder: Path) -> int:
    """Fill a data folder and a database that hold no series, and return the number restored."""
    node = config.node
    if not (folder / FILE_NAME).exists():
        raise Refusal(Code.INVALID_INPUT, f"{folder} holds no finished backup.")
    node.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    process_lock.check_user(node)
    with process_lock.hold(node), _scratch_folder(config) as work:
        copy = _open_copy(folder, work / FILE_NAME)
        listing = _read_listing(copy)
        engine = database.open_database(node)
        prepare_database(engine)
        with engine.connect() as connection:
            has_series = _count_series(connection) > 0
        # Files of a restore that broke off may be there. Any others are another node's.
        if has_series or _files_in(node.data_dir, "received") - listing.keys():
            reason = f"{node.data_dir}, or its database, is in use. Restore into an empty one."
            raise Refusal(Code.INVALID_INPUT, reason)
        spool = Spool(node.data_dir)
        spool.prepare()
        for path, facts in listing.items():
            if _copy_file(folder / path, node.data_dir / path) != facts.digest:
                raise Refusal(Code.DAMAGED_FILE, f"{folder / path} is missing or has changed.")
        queue = JobQueue(engine)
        with queue.transaction() as target, copy.connect() as source:
            _copy_tables(source, target)
            pairing.check(target, spool)
            _hold_unfinished_series(target, spool)
            _rebuild_queue(queue, target, spool)
            audit.record(target, "restored", current_user(), f"{len(listing)} files")
            return _count_series(target)


@contextmanager
def _scratch_folder(config: Config) -> Iterator[Path]:
    """Give a temporary folder, and delete any that a crash has left with a copy of the tables."""
    with process_lock.hold(config.node, "backup"):
        prefix = f".{config.node.title('backup')}+"
        for stale in config.node.data_dir.glob(f"{prefix}*"):
            shutil.rmtree(stale)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=config.node.data_dir) as work:
            yield Path(work)


def _open_copy(folder: Path, copy: Path) -> Engine:
    """Open a migrated copy of a backup's database. The backup itself is never written to."""
    shutil.copyfile(folder / FILE_NAME, copy)
    engine = database.open_sqlite(copy)
    database.migrate(engine)
    return engine


def _read_listing(backup: Engine) -> _Listing:
    listing = {}
    with backup.connect() as connection:
        for row in connection.execute(select(_files)):
            parts = Path(row.path).parts
            if parts[0] not in _FOLDERS or ".." in parts:
                reason = f"The backup lists {row.path}, which is no file of a node."
                raise Refusal(Code.DAMAGED_FILE, reason)
            listing[row.path] = _FileFacts(*json.loads(row.facts))
    return listing


def _snapshot(engine: Engine) -> closing[Connection]:
    """Return a connection that sees every table as of one moment."""
    connection = engine.connect()
    if engine.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN")
    else:
        connection.execution_options(isolation_level="REPEATABLE READ")
    return closing(connection)


def _count_series(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(tables.series)) or 0


def _check_same_node(folder: Path, source: Connection) -> None:
    """A new, empty node's nightly backup must not wipe out the one that is yet to be restored."""
    token = source.scalar(select(tables.pairing.c.token)) or ""
    marker = folder / pairing.FILE_NAME
    if marker.exists() and marker.read_text() != token:
        raise Refusal(Code.INVALID_INPUT, f"{folder} holds another node's backup. Use a new one.")
    marker.write_text(token)


def _copy_tables(source: Connection, target: Connection) -> None:
    copied = [table for table in tables.metadata.sorted_tables if table not in _TABLES_LEFT_OUT]
    for table in reversed(copied):
        target.execute(table.delete())
    for table in copied:
        for rows in source.execute(select(table)).mappings().partitions(5000):
            target.execute(table.insert(), [dict(row) for row in rows])
        if target.dialect.name == "postgresql" and "id" in table.c:
            sequence = func.pg_get_serial_sequence(table.name, "id")
            target.execute(select(func.setval(sequence, func.max(table.c.id))))


def _copy_files(
    copied_tables: Connection, data_dir: Path, folder: Path, earlier: _Listing
) -> _Listing:
    """Copy the files that the tables name, unless the earlier backup has them unchanged."""
    listing = {}
    for path in _files_to_back_up(copied_tables, data_dir):
        # It may have been deleted since.
        with suppress(FileNotFoundError):
            status = (data_dir / path).stat()
            known = earlier.get(path)
            if (
                known
                and known[:2] == (status.st_size, status.st_mtime_ns)
                and (folder / path).exists()
            ):
                listing[path] = known
                continue
            digest = _copy_file(data_dir / path, folder / path)
            if digest:
                listing[path] = _FileFacts(status.st_size, status.st_mtime_ns, digest)
    return listing


def _files_to_back_up(connection: Connection, data_dir: Path) -> Iterator[str]:
    kept = select(tables.series.c.id).where(tables.series.c.state.not_in(ERASED))
    names_on_record = {
        "received": set(map(str, connection.scalars(kept))),
        "results": {f"{uid}.dcm" for uid in connection.scalars(select(tables.results.c.uid))},
        "patients": set(connection.scalars(select(tables.submissions.c.folder))),
    }
    for top in _FOLDERS:
        for path in sorted(_files_in(data_dir, top)):
            if top not in names_on_record or Path(path).parts[1] in names_on_record[top]:
                yield path


def _copy_file(source: Path, target: Path) -> str | None:
    """Copy a file, making its folders. Return its digest, or None if there is no such file."""
    if not source.is_file():
        return None
    for parent in reversed(target.parents):
        if not parent.exists():
            parent.mkdir(0o700)
            sync(parent.parent)
    return copy_durably(source, target)


def _files_in(root: Path, top: str) -> set[str]:
    return {str(path.relative_to(root)) for path in (root / top).rglob("*") if path.is_file()}


def _delete_unlisted(folder: Path, listing: _Listing) -> None:
    """What the node has forgotten, the backup forgets too."""
    for top in _FOLDERS:
        for path in _files_in(folder, top) - listing.keys():
            (folder / path).unlink()


def _hold_unfinished_series(connection: Connection, spool: Spool) -> None:
    """The old node may have answered these after the backup, so an operator must decide."""
    connection.execute(tables.series.update().values(job_pending=False))
    arrivals.abort_all_open(connection)
    for row in series.latest(connection, None, TRANSITIONS[SeriesEvent.RESTORED].sources):
        series.transition(
            connection,
            row.id,
            SeriesEvent.RESTORED,
            Code.RESTORED,
            _MAY_BE_ANSWERED,
            instances=spool.count(row.id),
        )
        notices.add(connection, SeriesState.HELD, _MAY_BE_ANSWERED, series_id=row.id)


def _rebuild_queue(queue: JobQueue, connection: Connection, spool: Spool) -> None:
    for result in results.all_sending(connection):
        deliver.enqueue_send(queue, connection, result)
    for row in submissions.read_rows(connection):
        if row.status and not comparisons.of_sign_off(connection, row.id):
            queue.add(connection, Job.COMPARE, row.id)
        if row.approval_record is None:
            queue.add(connection, Job.REVIEW, row.id)
        elif row.folder and not spool.patient_model(row.folder).exists():
            submissions.update(connection, row.id, folder=None, inputs_hash=None)
    queue.add(connection, Job.CHECK, EVERY_PATIENT)
