"""One alert for each drift. The audit trail remembers it, and the watch begins afresh."""

from typing import Any

from sqlalchemy import Connection, select

from dicomnode.jobs.queue import Queue
from dicomnode.monitoring.drift import Drift, find_drift
from dicomnode.monitoring.records import read_comparisons, streams
from dicomnode.monitoring.settings import Monitoring
from dicomnode.store import audit, tables

EVENT = "drift"


def watch(connection: Connection, queue: Queue, settings: Monitoring) -> None:
    since = {alarm["stream"]: alarm["at"] for alarm in alarms(connection)}
    sentences = []
    for name, points in streams(read_comparisons(connection)).items():
        values = [point.edited_percent for point in points if point.at > since.get(name, 0)]
        if drift := find_drift(values, settings.drift_threshold):
            sentences.append(_sentence(name, drift))
            audit.note(connection, EVENT, "monitoring", sentences[-1])
    if sentences and settings.alerts:
        queue.alert(connection, EVENT, " ".join([*sentences, "See `dicomnode monitor`."]))


def alarms(connection: Connection) -> list[dict[str, Any]]:
    """Oldest first."""
    trail = tables.audit.c
    query = select(trail.at, trail.detail).where(trail.event == EVENT).order_by(trail.id)
    return [
        {"at": at, "stream": detail.partition(": ")[0], "text": detail}
        for at, detail in connection.execute(query)
    ]


def _sentence(stream: str, drift: Drift) -> str:
    return (
        f"{stream}: edited {'more' if drift.upward else 'less'} over the last {drift.count} "
        f"sign-offs, a median of {drift.after:.1f}% of the surface against {drift.before:.1f}% "
        "before."
    )
