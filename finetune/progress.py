"""How far training has come: its budget, and its display as bars or as lines in a log."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

import rich.progress

_Item = TypeVar("_Item")
_LINES_PER_STAGE = 20


@dataclass(frozen=True)
class TrainingProgress:
    """The steps and seconds that one network has trained for, and its recent mean loss."""

    step: int
    elapsed_s: float
    loss: float


@dataclass(frozen=True)
class Budget:
    """How long training may last.

    With `steps`, those count and the clock does not, so that a run can be repeated.
    """

    seconds: float
    steps: float | None = None

    def share(self, share: float) -> "Budget":
        """Return that share of this budget."""
        return Budget(self.seconds * share, self.steps and self.steps * share)

    def spent(self, now: TrainingProgress) -> float:
        """Return the share of the budget that is used up."""
        return now.step / self.steps if self.steps else now.elapsed_s / self.seconds


class ProgressDisplay:
    """Shows bars on a terminal, and elsewhere writes a line now and then."""

    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def say(self, text: str) -> None:
        """Print a line above the bars."""
        self._bars.console.out(text, highlight=False)

    def track(self, items: Collection[_Item], description: str) -> Iterable[_Item]:
        """Yield the items, and advance a bar with each."""
        return self._bars.track(items, len(items), description=description)

    def counter(self, description: str, total: int) -> Callable[[int], None]:
        """Add a bar, and return the function that sets how much of `total` is done."""
        task = self._bars.add_task(description, total=total)
        return lambda done: self._bars.update(task, completed=done)

    def stage(self, name: str, budget: Budget) -> Callable[[TrainingProgress], None]:
        """Add a bar for one network, and return the function that updates it."""
        task = self._bars.add_task(name, total=1)
        lines = -1

        def report(now: TrainingProgress) -> None:
            nonlocal lines
            text = f"{name}: step {now.step}, loss {now.loss:.3f}"
            self._bars.update(task, completed=budget.spent(now), description=text)
            due = int(budget.spent(now) * _LINES_PER_STAGE)
            if due > lines and not self._bars.console.is_terminal:
                self.say(f"{text}, {now.elapsed_s:.0f} s, {budget.spent(now):.0%}")
            lines = due

        return report
