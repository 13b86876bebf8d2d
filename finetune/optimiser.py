"""Muon for the convolution kernels, AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor, nn


def _matrix(kernel: Tensor) -> Tensor:
    """A channels-last kernel as the matrix that Muon needs, sharing its memory."""
    return kernel.movedim(1, -1).view(len(kernel), -1)


class Optimiser:
    def __init__(self, network: nn.Module, rate: float) -> None:
        self._network = network
        self._rate = rate
        parameters = list(network.parameters())
        self._kernels = [p for p in parameters if p.ndim == 5 and p[0].numel() > 64]
        others = [p for p in parameters if all(p is not kernel for kernel in self._kernels)]
        self._matrices = [_matrix(kernel.detach()) for kernel in self._kernels]
        self._parts = (
            torch.optim.Muon(self._matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, weight_decay=0.0, fused=True),
        )

    def step(self, share_of_rate: float) -> None:
        nn.utils.clip_grad_norm_(self._network.parameters(), 2.0, error_if_nonfinite=True)
        for kernel, matrix in zip(self._kernels, self._matrices, strict=True):
            if kernel.grad is not None:
                matrix.grad = _matrix(kernel.grad)
        for part, boost in zip(self._parts, (1, 2), strict=True):
            part.param_groups[0]["lr"] = self._rate * share_of_rate * boost
            part.step()
        self._network.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)
