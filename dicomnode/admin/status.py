"""What the node is doing, read from its data folder.

`status` must answer quickly, so import nothing here that loads NumPy, pydicom or DBOS.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from dicomnode.config import Config, NodeSettings, Role
from dicomnode.rules.lifecycle import STOPPED, UNDER_WAY, SeriesState
from dicomnode.store import audit, database, heartbeat, leases, process_lock, results, series
from dicomnode.store.database import Connection, Database
from dicomnode.store.heartbeat import NodeHeartbeat, WorkerInfo
from dicomnode.store.results import ResultRow
from dicomnode.store.series import SeriesRow
from inference.errors import Code, Refusal

# In the order in which `status` shows them.
_QUEUE_STATES = [
    state for state in SeriesState if state in UNDER_WAY | STOPPED | {SeriesState.RECEIVING}
]

# What `status --json` and `jobs --json` print. Programs read it, so its keys must stay.
StatusReport = dict[str, Any]


class Health(IntEnum):
    """The node's health. The value is the exit code, as Nagios and its heirs read it."""

    UP = 0
    DEGRADED = 1
    DOWN = 2


@dataclass
class _Records:
    """What the database says of the node's health."""

    are_readable: bool = False
    queue: dict[SeriesState, int] = field(default_factory=lambda: dict.fromkeys(_QUEUE_STATES, 0))
    hosts: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def read_status(config: Config, limit: int, show_patients: bool) -> StatusReport:
    """Return the node's health, its latest series, and older ones that are not finished."""
    engine = database.open_database(config.node)
    report = read_health(config, engine)
    report["series"] = []
    if report["has_records"]:
        with engine.connect() as connection:
            for row in _rows_to_show(connection, limit):
                report["series"].append(_describe_series(connection, row, show_patients))
    engine.dispose()
    return report


def read_health(config: Config, engine: Database) -> StatusReport:
    """Return the node's health. `problems` says why a node that is up is degraded."""
    node = config.node
    is_up = process_lock.is_running(node)
    beat = heartbeat.read(node) if is_up else None
    records = _read_records(node, engine)
    worker = _find_worker(node, beat, records.hosts)
    free_bytes = shutil.disk_usage(node.data_dir).free if node.data_dir.exists() else None

    problems = records.problems
    if worker is None:
        problems.append("No worker is ready. If that lasts, see the log")
    elif beat is None:
        problems.append("The node is starting")
    if worker and worker.problem:
        problems.append(worker.problem)
    if beat:
        problems += beat.problems
    if free_bytes is not None and free_bytes < config.limits.reserve_mb * 1e6:
        problems.append("The disk is full, so nothing is stored")

    if not is_up:
        health = Health.DOWN
        problems = []
    elif problems:
        health = Health.DEGRADED
    else:
        health = Health.UP
    has_remote_sidecar = any(title.startswith(process_lock.SIDECAR) for title in records.hosts)
    return {
        "health": health.name.lower(),
        "problems": problems,
        "up": is_up,
        "ae_title": node.ae_title,
        "address": f"{node.host}:{node.port}",
        "device": worker and worker.device,
        "why_not_gpu": worker and worker.why_not_gpu,
        "model": worker and worker.model,
        "worker_pid": beat and beat.worker and beat.worker.pid,
        "sidecar": has_remote_sidecar or process_lock.is_running(node, process_lock.SIDECAR),
        "hosts": list(records.hosts),
        "free_bytes": free_bytes,
        "has_records": records.are_readable,
        "queue": records.queue,
    }


def list_series(
    config: Config, states: Sequence[str], limit: int, patients: bool
) -> list[StatusReport]:
    """Return the latest series, newest first; only those in the typed `states`, if any."""
    wanted = {state.strip().lower() for state in states}
    unknown = wanted.difference(SeriesState)
    if unknown:
        reason = f"There is no state {min(unknown)}. The states are {', '.join(SeriesState)}."
        raise Refusal(Code.INVALID_INPUT, reason)
    with database.open_existing(config.node).connect() as connection:
        rows = series.latest(connection, limit, list(map(SeriesState, wanted)))
        return [_describe_series(connection, row, patients) for row in rows]


def read_series(config: Config, name: str, show_patients: bool) -> StatusReport:
    """Return one series, named by its number or UID, with all that has happened to it."""
    engine = database.open_existing(config.node)
    try:
        with engine.connect() as connection:
            row = series.get_by_name(connection, name)
            timeline = [event.as_shown() for event in audit.of_series(connection, row.id)]
            return _describe_series(connection, row, show_patients) | {"timeline": timeline}
    finally:
        engine.dispose()


def _read_records(node: NodeSettings, engine: Database) -> _Records:
    records = _Records()
    try:
        if database.exists(node) and database.is_migrated(engine):
            with engine.connect() as connection:
                records.queue = series.count_by_state(connection, _QUEUE_STATES)
                if node.shared:
                    records.hosts = leases.live(connection)
                for destination in results.count_undelivered(connection):
                    records.problems.append(f"{destination} does not take what is sent")
            records.are_readable = True
    except database.UNAVAILABLE as error:
        records.problems.append(f"The database cannot be reached: {database.describe_error(error)}")
    return records


def _find_worker(
    node: NodeSettings, beat: NodeHeartbeat | None, hosts: dict[str, dict[str, Any]]
) -> WorkerInfo | None:
    """Return this host's worker or, if it is not meant to have one, another host's."""
    if Role.WORKER in node.roles:
        return beat.worker if beat else None
    for title, facts in hosts.items():
        if title.startswith(Role.WORKER):
            return WorkerInfo(**facts)
    return None


def _rows_to_show(connection: Connection, limit: int) -> list[SeriesRow]:
    found = [
        *series.latest(connection, limit),
        *series.latest(connection, limit, _QUEUE_STATES),
        *series.latest_undelivered(connection, limit),
    ]
    by_id = {row.id: row for row in found}
    return sorted(by_id.values(), key=lambda row: -row.received_at)


def _describe_series(connection: Connection, row: SeriesRow, show_patients: bool) -> StatusReport:
    sent = results.published_of_series(connection, row.id)
    timings = dict(row.timings)
    if row.state is SeriesState.DELIVERED:
        total_s = max((result.delivered_at or 0 for result in sent), default=0) - row.received_at
        if total_s > 0:
            timings["last_slice_to_delivery_s"] = round(total_s, 2)
    organs = {}
    for name, organ in row.organs.items():
        organs[name] = {
            "model": str(organ.author),
            "remark": organ.remark,
            "volume_ml": organ.volume_ml,
        }
    report = {
        "id": row.id,
        "uid": row.uid,
        "modality": row.modality,
        "description": row.description,
        "sender": row.sender,
        "instances": row.instances,
        "state": row.state,
        "code": row.code,
        "reason": row.reason,
        "route": row.route,
        "forced": row.forced,
        "model": " + ".join(row.models) or None,
        "findings": [str(message) for message in row.messages],
        "organs": organs,
        "received": audit.format_time(row.received_at),
        "timings": timings,
        "results": [_describe_result(result) for result in sent],
    }
    if show_patients:
        report["patient_id"] = row.patient_id
    return report


def _describe_result(result: ResultRow) -> StatusReport:
    return {
        "destination": result.destination,
        "kind": result.kind,
        "uid": result.uid,
        "label": result.label,
        "state": result.state,
        "attempts": result.attempts,
        "problem": result.problem,
    }
