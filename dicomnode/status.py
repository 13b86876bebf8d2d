"""`status`: what the node is doing, read from its data folder. Keep the imports light."""

from datetime import datetime
from enum import IntEnum
from typing import Any

from sqlalchemy import Connection, func, select

from dicomnode.config import Config
from dicomnode.console import printable
from dicomnode.store import database, presence, results
from dicomnode.store.ledger import SeriesRow
from dicomnode.store.tables import State, series
from inference.refusal import Code

_QUEUE = (
    *(State.RECEIVING, State.QUEUED, State.CONTOURING, State.WAITING, State.SENDING),
    *(State.HELD, State.FAILED),
)

Report = dict[str, Any]


class Health(IntEnum):
    """The exit code, as Nagios and its heirs read it."""

    UP = 0
    DEGRADED = 1
    DOWN = 2


def read_status(config: Config, limit: int, show_patients: bool) -> Report:
    node = config.node
    up = presence.is_running(node.data_dir)
    worker = presence.ready_worker(node.data_dir) if up else None
    queue, recent, undelivered = dict.fromkeys(_QUEUE, 0), [], False
    if (node.data_dir / database.FILE_NAME).exists():
        with database.open_database(node.data_dir).connect() as connection:
            if connection.dialect.has_table(connection, series.name):
                counts = select(series.c.state, func.count()).where(series.c.state.in_(_QUEUE))
                queue |= {row[0]: row[1] for row in connection.execute(counts.group_by("state"))}
                recent = [_entry(connection, r, show_patients) for r in _rows(connection, limit)]
                stuck = (series.c.state == State.SENDING) & (series.c.code == Code.UNDELIVERED)
                undelivered = bool(connection.scalar(select(func.count()).where(stuck)))
    health = Health.DOWN if not up else Health.DEGRADED if undelivered or not worker else Health.UP
    return {
        "health": health.name.lower(),
        "up": up,
        "ae_title": node.ae_title,
        "address": f"{node.host}:{node.port}",
        "device": worker and worker.device,
        "why_not_gpu": worker and worker.why_not_gpu,
        "model": worker and worker.model,
        "worker_pid": worker and worker.pid,
        "sidecar": presence.is_running(node.data_dir, presence.SIDECAR),
        "queue": queue,
        "series": recent,
    }


def _rows(connection: Connection, limit: int) -> list[SeriesRow]:
    """The latest series, and older ones that are not finished, newest first."""
    latest = select(series).order_by(series.c.received_at.desc()).limit(limit)
    queries = latest, latest.where(series.c.state.in_(_QUEUE))
    rows = {row.id: row for query in queries for row in connection.execute(query)}
    return list(rows.values())


def _entry(connection: Connection, row: SeriesRow, show_patients: bool) -> Report:
    sent = results.published(connection, row.id)
    timings = dict(row.timings)
    if row.state == State.DELIVERED:
        total_s = max(result.delivered_at or 0 for result in sent) - row.received_at
        timings |= {"last_slice_to_delivery_s": round(total_s, 2)} if total_s > 0 else {}
    plain = "id", "uid", "modality", "description", "sender", "instances", "state", "code", "reason"
    shown = (*plain, "forced", "model", "findings", "organs", *["patient_id"] * show_patients)
    told = "destination", "uid", "label", "state", "attempts", "problem"
    return {key: getattr(row, key) for key in shown} | {
        "received": datetime.fromtimestamp(row.received_at).astimezone().isoformat("T", "seconds"),
        "timings": timings,
        "results": [{key: getattr(result, key) for key in told} for result in sent],
    }


def describe(report: Report) -> str:
    lines = [f"{report['ae_title']} on {report['address']} is {report['health']}"]
    if report["model"]:
        why = f" ({report['why_not_gpu']})" if report["why_not_gpu"] else ""
        lines += [f"Device: {report['device']}{why}", f"Model: {report['model']}"]
    elif report["up"]:
        lines.append("The worker is starting. If that lasts, see the log.")
    lines.append(f"Sidecar: {'up' if report['sidecar'] else 'not running'}")
    waiting = [f"{count} {state}" for state, count in report["queue"].items() if count]
    lines.append(f"Queue: {', '.join(waiting) or 'empty'}")
    if report["series"]:
        lines += ["", f"{'Series':>6}  {'Received':16}  {'State':10}  {'From':16}  Files  What"]
    for entry in report["series"]:
        what = " ".join(filter(None, map(entry.get, ("modality", "patient_id", "description"))))
        lines.append(
            f"{entry['id']:6}  {entry['received'][:16].replace('T', ' ')}  {entry['state']:10}  "
            f"{entry['sender']:16}  {entry['instances']:5}  {what}"
        )
        lines += [f"{'':8}{note}" for note in _notes(entry) if note]
    return "\n".join(map(printable, lines))


def _notes(entry: Report) -> list[str]:
    seconds = [f"{name[:-2].replace('_', ' ')} {s:.1f} s" for name, s in entry["timings"].items()]
    return [
        ": ".join(filter(None, (entry["code"], entry["reason"]))),
        "; ".join(entry["findings"]),
        *(
            f"{o}: {own['remark']} ({own['model']})"
            for o, own in entry["organs"].items()
            if own["remark"]
        ),
        "; ".join(f'"{r["label"]}" to {r["destination"]}: {r["state"]}' for r in entry["results"]),
        ", ".join(seconds),
    ]
