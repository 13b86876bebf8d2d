"""The training loop: scheduled by the clock, and resumable."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from finetune.augment import Shape
from finetune.loss import partial_label_loss
from finetune.optimiser import Optimiser
from finetune.patches import PatchSampler

CHECKPOINT_EVERY_S = 60.0


@dataclass(frozen=True)
class Phase:
    """Training up to the share `until` of the budget.

    A last phase on large patches with `fixed_norm` makes training see what serving sees: little
    padding, and batch norm that no longer depends on the batch.
    """

    until: float
    patch_zyx: Shape
    batch: int
    fixed_norm: bool = False


@dataclass(frozen=True)
class Progress:
    step: int
    elapsed_s: float
    loss: float


class _Batches(IterableDataset[list[Tensor]]):
    def __init__(self, sampler: PatchSampler, phase: Phase, seed: int, step: int) -> None:
        self._sampler, self._phase, self._seed, self._step = sampler, phase, seed, step

    def __iter__(self) -> Iterator[list[Tensor]]:
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        for step in count(self._step + first, stride):
            rng = np.random.default_rng([self._seed, step])
            shape, batch = self._phase.patch_zyx, self._phase.batch
            patches = [self._sampler.draw(rng, shape) for _ in range(batch)]
            yield [torch.stack(parts) for parts in zip(*patches, strict=True)]


def fit(
    network: nn.Module,
    sampler: PatchSampler,
    phases: tuple[Phase, ...],
    *,
    budget_s: float,
    rate: float,
    seed: int,
    device: torch.device,
    checkpoint: Path,
    report: Callable[[Progress], None],
) -> Progress:
    """Train until `budget_s` is spent, counting the time that `checkpoint` already holds."""
    network.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimiser = Optimiser(network, rate)
    now = _restore(checkpoint, network, optimiser)
    report(now)
    started, saved_s = time.monotonic() - now.elapsed_s, now.elapsed_s
    # A GPU outruns one core's augmentation; on the CPU, workers would only take its cores.
    workers = torch.get_num_threads() - 1 if device.type == "cuda" else 0
    for phase in phases:
        network.train()
        for module in network.modules():
            if phase.fixed_norm and isinstance(module, nn.BatchNorm3d):
                module.eval()
        batches = _Batches(sampler, phase, seed, now.step)
        for batch in DataLoader(batches, batch_size=None, num_workers=workers):
            if now.elapsed_s >= phase.until * budget_s:
                break
            hu, target, known = (part.to(device) for part in batch)
            with torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device)):
                logits = network(hu)
            logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
            loss = partial_label_loss(logits, target, known)
            loss.backward()
            optimiser.step(min((now.step + 1) / 50, 1, (1 - now.elapsed_s / budget_s) / 0.8))
            mean_loss = now.loss + (loss.item() - now.loss) / min(now.step + 1, 100)
            now = Progress(now.step + 1, time.monotonic() - started, mean_loss)
            if now.elapsed_s - saved_s > min(CHECKPOINT_EVERY_S, budget_s / 10):
                _save(checkpoint, network, optimiser, now)
                saved_s = now.elapsed_s
            report(now)
    _save(checkpoint, network, optimiser, now)
    return now


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _save(path: Path, network: nn.Module, optimiser: Optimiser, progress: Progress) -> None:
    state = {
        "network": network.state_dict(),
        "optimiser": optimiser.state_dict(),
        "progress": vars(progress),
    }
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def _restore(path: Path, network: nn.Module, optimiser: Optimiser) -> Progress:
    if not path.exists():
        return Progress(0, 0.0, 0.0)
    state = torch.load(path, map_location="cpu", weights_only=True)
    network.load_state_dict(state["network"])
    optimiser.load_state_dict(state["optimiser"])
    return Progress(**state["progress"])
