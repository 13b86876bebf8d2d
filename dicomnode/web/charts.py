"""Where the marks of a small chart over time go. The template `chart` draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 40, 328, 10, 128
_MAX_DOTS = 250


class Dot(NamedTuple):
    """One value in a chart, which links to its series."""

    at: float
    value: float
    series_id: int
    hollow: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart in the coordinates of its SVG. `levels` and `days` are the ticks of its two axes."""

    title: str
    dots: list[tuple[float, float, Dot]]
    line: str
    levels: list[tuple[float, str]]
    days: list[tuple[float, str]]
    marks: list[float]


def chart(
    title: str,
    dots: Sequence[Dot],
    smooth: int = 1,
    marks: Sequence[float] = (),
    least: float = 0.1,
) -> Chart:
    """Lay out dots, which come oldest first.

    The line is the running mean of `smooth` dots. `marks` are times at which a line is drawn. The
    axis reaches `least` or more.
    """
    times, values = np.array([dot[:2] for dot in dots]).T
    first, last = (times[0], times[-1]) if np.ptp(times) else (times[0] - 1, times[0] + 1)
    highest = max(values.max() * 1.05, least)
    step = _round_step(highest / 4)
    top = step * math.ceil(highest / step)

    def x(at: float) -> float:
        return round(float(np.interp(at, (first, last), (LEFT + 10, RIGHT - 10))), 1)

    def y(value: float) -> float:
        return round(BOTTOM - float(value) / top * (BOTTOM - TOP), 1)

    means = np.convolve(values, np.ones(smooth) / smooth)[smooth - 1 : len(dots)]
    line = list(zip(times[smooth - 1 :], means, strict=True))
    thinning = math.ceil(len(dots) / _MAX_DOTS)
    return Chart(
        title,
        [(x(dot.at), y(dot.value), dot) for dot in dots[::-thinning]],
        " ".join(f"{x(at)},{y(mean)}" for at, mean in line[::-thinning]),
        [(y(level), f"{level:g}") for level in np.arange(0, top + step / 2, step)],
        [(x(at), date.fromtimestamp(at).isoformat()) for at in sorted({times[0], times[-1]})],
        [x(min(at, last)) for at in marks if at >= first],
    )


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= least)
