"""One line of the speed table, and how its times are taken."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

REPEATS = 3


@dataclass(frozen=True)
class Row:
    """`ours_s` is None for what this machine cannot measure."""

    work: str
    ours_s: float | None
    peers_s: dict[str, float] = field(default_factory=dict)
    note: str = ""

    def __str__(self) -> str:
        if self.ours_s is None:
            return f"| {self.work} | not measured | {self.note} |"
        beside = [f"{name} {_s(s)} ({s / self.ours_s:.1f}×)" for name, s in self.peers_s.items()]
        remarks = "; ".join(filter(None, [*beside, self.note]))
        return f"| {self.work} | {_s(self.ours_s)} | {remarks} |"


def seconds(action: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return median(times)


def _s(time_s: float) -> str:
    return f"{time_s:.2f} s" if time_s >= 0.1 else f"{time_s * 1000:.0f} ms"
