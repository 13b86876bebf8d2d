"""A network with a fixed window, run over a volume of any size."""

from collections.abc import Callable
from itertools import product

import numpy as np

from inference.geometry import Array, box_between
from inference.resample import AIR_HU

_OVERLAP = 0.2


def predict(network: Callable[[Array], Array], hu: Array, window_zyx: tuple[int, ...]) -> Array:
    """Logits (organ, z, y, x). Where windows overlap, each counts most at its middle."""
    shortfall = np.maximum(np.subtract(window_zyx, hu.shape), 0)
    before = shortfall // 2
    padded = np.pad(hu, np.stack([before, shortfall - before], 1), constant_values=AIR_HU)
    inner = box_between(before, before + hu.shape)
    if padded.shape == tuple(window_zyx):
        return network(padded)[:, *inner]
    z, y, x = (np.hanning(size + 2)[1:-1].astype(np.float32) for size in window_zyx)
    weight = z[:, None, None] * y[:, None] * x
    total_weight = np.zeros_like(padded)
    total = np.zeros(0, np.float32)
    for start in product(*map(_starts, padded.shape, window_zyx)):
        box = box_between(start, np.add(start, window_zyx))
        logits = network(np.ascontiguousarray(padded[box]))
        if not total.size:
            total = np.zeros((len(logits), *padded.shape), np.float32)
        total[:, *box] += logits * weight
        total_weight[box] += weight
    return total[:, *inner] / total_weight[inner]


def _starts(size: int, window: int) -> list[int]:
    count = int(np.ceil((size - window) / (window * (1 - _OVERLAP)))) + 1
    return [round(start) for start in np.linspace(0, size - window, count)]
