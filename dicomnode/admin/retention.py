"""Deleting finished series, by age or to keep disk space free. Nothing goes unless asked for."""

import math
import time

import structlog

from dicomnode.config import Config
from dicomnode.rules.lifecycle import SeriesEvent
from dicomnode.store import deletion, notices
from dicomnode.store.candidates import Candidates
from dicomnode.store.queue import JobQueue
from dicomnode.store.spool import Spool

# However full the disk: its sign-off, or the operator who wants to look at it, may be on the way.
MIN_AGE_S = 3600


log = structlog.get_logger()


def expire(config: Config, queue: JobQueue) -> None:
    """Delete what `[retention]` says is to go, oldest first."""
    settings = config.retention
    if settings.days is None and settings.free_gb is None:
        return
    spool = Spool(config.node.data_dir)

    def is_short_of_space() -> bool:
        return spool.free_bytes() < (settings.free_gb or 0) * 1e9

    now = time.time()
    too_old = now - (settings.days or math.inf) * 86400
    before = now - MIN_AGE_S
    if not is_short_of_space():
        before = min(before, too_old)
    with queue.database.connect() as connection:
        expendable = deletion.expendable(connection, before)
    for series_id, received_at in expendable:
        if received_at >= too_old and not is_short_of_space():
            break
        with queue.transaction() as connection:
            if deletion.is_expendable(connection, series_id, before):
                deletion.erase_series(
                    connection, spool, series_id, SeriesEvent.EXPIRED, "retention"
                )
                log.info("expired", series=series_id)
    if expendable:
        with queue.transaction() as connection:
            Candidates(config.node.data_dir).void_unsupported(connection)
    if is_short_of_space():
        text = f"Less than {settings.free_gb:g} GB is free, and retention may delete nothing more."
        with queue.transaction() as connection:
            notices.add_at_most_hourly(connection, "disk-low", text)
