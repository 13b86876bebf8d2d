"""Is a node running on this data folder, and how is its worker?"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from inference.refusal import Code, Refusal

NODE = "node"
SIDECAR = "sidecar"
_NOTE = "node.json"


@dataclass(frozen=True)
class WorkerInfo:
    pid: int
    device: str
    why_not_gpu: str
    model: str


@contextmanager
def occupy(data_dir: Path, role: str = NODE) -> Iterator[None]:
    """The system drops the lock however the process ends, so it is never stale."""
    try:
        lock = FileLock(data_dir / f"{role}.lock").acquire(timeout=2)
    except Timeout as error:
        reason = f"Another {role} is using {data_dir}. Stop it, or set another data_dir."
        raise Refusal(Code.INVALID_CONFIG, reason) from error
    with lock:
        yield


def announce(data_dir: Path, worker: WorkerInfo | None) -> None:
    if worker is None:
        (data_dir / _NOTE).unlink(missing_ok=True)
    else:
        partial = data_dir / f"{_NOTE}.partial"
        partial.write_text(json.dumps(asdict(worker)))
        partial.replace(data_dir / _NOTE)


def is_running(data_dir: Path, role: str = NODE) -> bool:
    if not (path := data_dir / f"{role}.lock").exists():
        return False
    try:
        # The wait tells another `status`, which lets go at once, from a node.
        with FileLock(path).acquire(timeout=0.02, poll_interval=0.005):
            return False
    except Timeout:
        return True


def ready_worker(data_dir: Path) -> WorkerInfo | None:
    try:
        return WorkerInfo(**json.loads((data_dir / _NOTE).read_text()))
    except FileNotFoundError:
        return None
