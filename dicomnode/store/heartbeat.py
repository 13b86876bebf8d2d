"""The files through which commands and the running node on this host tell each other things."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from dicomnode.config import NodeSettings
from dicomnode.store.process_lock import NODE
from inference.durable import write_durably


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker reports once its models have loaded."""

    pid: int
    device: str
    why_not_gpu: str
    model: str
    gpu_is_unused: bool = False

    @property
    def problem(self) -> str:
        """What the operator must be told of this worker; usually nothing."""
        if not self.gpu_is_unused:
            return ""
        return (
            f"An NVIDIA GPU is installed, but contouring runs on the CPU: {self.why_not_gpu}. "
            'Run `dicomnode check`, or set device = "cpu"'
        )


@dataclass(frozen=True)
class NodeHeartbeat:
    """What a node that has finished starting says of itself. `reloads` counts every try."""

    pid: int
    worker: WorkerInfo | None
    problems: Sequence[str] = ()
    reloads: int = 0
    reload_problem: str = ""


def write(node: NodeSettings, heartbeat: NodeHeartbeat) -> None:
    """Publish the node's state."""
    write_durably(_heartbeat_path(node), json.dumps(asdict(heartbeat)).encode())


def clear(node: NodeSettings) -> None:
    """Withdraw the node's state, as it starts or stops."""
    _heartbeat_path(node).unlink(missing_ok=True)


def read(node: NodeSettings) -> NodeHeartbeat | None:
    """Return the state that the node last published, if any."""
    try:
        stored = json.loads(_heartbeat_path(node).read_text())
    except FileNotFoundError:
        return None
    if stored["worker"]:
        stored["worker"] = WorkerInfo(**stored["worker"])
    return NodeHeartbeat(**stored)


def leave_reload_actor(node: NodeSettings, actor: str) -> None:
    """Leave a name for the node's audit trail. Root may do so, and the node can still read it."""
    path = _reload_actor_path(node)
    path.unlink(missing_ok=True)
    with path.open("x") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(actor)


def take_reload_actor(node: NodeSettings) -> str | None:
    """Return the name left by `dicomnode reload`, or None if the signal came another way."""
    try:
        actor = _reload_actor_path(node).read_text()
    except FileNotFoundError:
        return None
    _reload_actor_path(node).unlink()
    return actor


def _heartbeat_path(node: NodeSettings) -> Path:
    return node.data_dir / f"{node.title(NODE)}.json"


def _reload_actor_path(node: NodeSettings) -> Path:
    return node.data_dir / f"{node.title(NODE)}.reload"
