"""The SQLite database, which the node's tables share with the job queue."""

import sqlite3
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, event

from inference.refusal import Code, Refusal

FILE_NAME = "dicomnode.sqlite"


def open_database(data_dir: Path) -> Engine:
    """A transaction takes the write lock at its first change, so each opens with one."""
    engine = create_engine(
        URL.create("sqlite", database=str(data_dir / FILE_NAME)),
        connect_args={"timeout": 30, "isolation_level": "IMMEDIATE"},
        max_overflow=-1,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        for setting in (
            "journal_mode=WAL",
            "synchronous=FULL",
            "foreign_keys=ON",
            "secure_delete=ON",
        ):
            connection.execute(f"PRAGMA {setting}")

    return engine


def open_existing(data_dir: Path) -> Engine:
    if not (data_dir / FILE_NAME).exists():
        reason = f"No node has run on {data_dir}. Start `dicomnode serve` first."
        raise Refusal(Code.INVALID_CONFIG, reason)
    return open_database(data_dir)


def migrate(engine: Engine) -> None:
    from alembic import command, config, util

    settings = config.Config()
    settings.set_main_option("script_location", "dicomnode.store:migrations")
    with engine.begin() as connection:
        # Python's sqlite3 would commit each CREATE alone, and a crash leave half a schema.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        settings.attributes["connection"] = connection
        try:
            command.upgrade(settings, "head")
        except util.CommandError as error:
            reason = f"A newer dicomnode wrote {engine.url.database} ({error}). Upgrade this one."
            raise Refusal(Code.INVALID_CONFIG, reason) from error
