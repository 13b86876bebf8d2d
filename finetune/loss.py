"""Dice plus cross-entropy over what is known."""

from torch import Tensor
from torch.nn import functional

_VOXELS = (0, 2, 3, 4)


def partial_label_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Unknown voxels get no gradient. All three are (batch, organ, z, y, x)."""
    weight = known.float()
    entropy = functional.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    probability = logits.sigmoid() * weight
    drawn = (target * weight).sum(_VOXELS)
    overlap = (probability * target).sum(_VOXELS)
    dice = 2 * overlap / (probability.sum(_VOXELS) + drawn + 1)
    # Dice of an organ that the batch lacks only pushes it down, and a rare one never recovers.
    present = drawn > 4
    voxels = target[:, 0].numel()
    return 2 * entropy / voxels + ((1 - dice) * present).sum() / present.sum().clamp(min=1)
