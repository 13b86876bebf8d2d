"""Progress as bars on a terminal, and as a line now and then in a log file."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import rich.progress

from finetune.loop import Budget, Progress

Item = TypeVar("Item")
_LINES_PER_STAGE = 20


class Display:
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def say(self, text: str) -> None:
        self._bars.console.out(text, highlight=False)

    def track(self, items: Collection[Item], description: str) -> Iterable[Item]:
        return self._bars.track(items, len(items), description=description)

    def stage(self, name: str, budget: Budget) -> Callable[[Progress], None]:
        task = self._bars.add_task(name, total=1)
        lines = -1

        def report(now: Progress) -> None:
            nonlocal lines
            text = f"{name}: step {now.step}, loss {now.loss:.3f}"
            self._bars.update(task, completed=budget.spent(now), description=text)
            due = int(budget.spent(now) * _LINES_PER_STAGE)
            if due > lines and not self._bars.console.is_terminal:
                self.say(f"{text}, {now.elapsed_s:.0f} s, {budget.spent(now):.0%}")
            lines = due

        return report
