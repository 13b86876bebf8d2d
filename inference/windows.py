"""A network with a fixed window, run over a volume of any size."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product, repeat

import numpy as np

from inference.geometry import Array, box_between
from inference.resample import AIR_HU

Predictor = Callable[[Array], Array]


def mean_of(networks: Sequence[Predictor]) -> Predictor:
    if len(networks) == 1:
        return networks[0]
    return lambda hu: reduce(np.add, (network(hu) for network in networks)) / len(networks)


def hann(window: tuple[int, ...]) -> Array:
    z, y, x = (np.hanning(size + 2)[1:-1].astype(np.float32) for size in window)
    return z[:, None, None] * y[:, None] * x


def predict(
    network: Predictor,
    values: Array,
    window: tuple[int, ...],
    overlap: float,
    weighting: Callable[[tuple[int, ...]], Array] = hann,
    fill: float = AIR_HU,
) -> Array:
    """Logits (channel, z, y, x). Where windows overlap, each counts most at its middle."""
    shortfall = np.maximum(np.subtract(window, values.shape), 0)
    before = shortfall // 2
    padded = np.pad(values, np.stack([before, shortfall - before], 1), constant_values=fill)
    inner = box_between(before, before + values.shape)
    if padded.shape == tuple(window):
        return network(np.ascontiguousarray(padded))[:, *inner]
    weight = weighting(window)
    total_weight = np.zeros_like(padded)
    total = np.zeros(0, np.float32)
    for start in product(*map(_starts, padded.shape, window, repeat(overlap))):
        box = box_between(start, np.add(start, window))
        logits = network(np.ascontiguousarray(padded[box]))
        if not total.size:
            total = np.zeros((len(logits), *padded.shape), np.float32)
        total[:, *box] += logits * weight
        total_weight[box] += weight
    total /= total_weight
    return total[:, *inner]


def _starts(size: int, window: int, overlap: float) -> list[int]:
    count = int(np.ceil((size - window) / max(window * (1 - overlap), 1))) + 1
    return [round(start) for start in np.linspace(0, size - window, count)]
