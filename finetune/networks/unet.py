"""The default network: a residual U-Net that does little work at full resolution."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from finetune.networks.layers import rare_head

# Centre and half width in HU: soft tissue, and everything from air to dense bone.
_WINDOWS_HU = ((30.0, 180.0), (400.0, 1400.0))


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    # Batch norm folds into the convolution when served; instance norm would not.
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False),
        nn.BatchNorm3d(outputs),
        nn.ReLU(inplace=True),
    )


class _Down(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.halve = _convolution(inputs, outputs, stride=2)
        self.refine = nn.Sequential(*(_convolution(outputs, outputs) for _ in range(depth)))

    def forward(self, features: Tensor) -> Tensor:
        features = self.halve(features)
        return features + self.refine(features)


def _decoder(widths: Sequence[int]) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Return the layers that double the resolution, and those that follow each skip."""
    levels = list(pairwise(widths))
    up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2, bias=False) for a, b in levels)
    return up, nn.ModuleList(_convolution(fine, fine) for fine, _ in levels)


def _decode(ups: nn.ModuleList, merges: nn.ModuleList, skips: Sequence[Tensor]) -> Tensor:
    *finer, features = skips
    for up, merge in zip(ups[::-1], merges[::-1], strict=True):
        features = merge(up(features) + finer.pop())
    return features


class Branch(nn.Module):
    """A further decoder on a U-Net's encoder. Its layers have the names of the U-Net's own."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.up, self.merge = _decoder(widths)

    def forward(self, skips: Sequence[Tensor]) -> Tensor:
        """Return the features at full resolution."""
        return _decode(self.up, self.merge, skips)


class UNet(nn.Module):
    """A U-Net with a separate logit for each organ, so that organs may overlap.

    The output layer reads the features of its own decoder, and then those of any `branches`.
    """

    def __init__(self, widths: Sequence[int], organs: int, branches: int = 0) -> None:
        super().__init__()
        self.stem = _convolution(len(_WINDOWS_HU), widths[0])
        self.down = nn.ModuleList(
            _Down(fine, coarse, depth=2 if level in (1, 2) else 1)
            for level, (fine, coarse) in enumerate(pairwise(widths))
        )
        self.up, self.merge = _decoder(widths)
        self.branches = nn.ModuleList(Branch(widths) for _ in range(branches))
        self.head = rare_head(widths[0] * (1 + branches), organs)

    def forward(self, hu: Tensor) -> Tensor:
        """Return one logit per channel for each voxel."""
        skips = self.encode(hu, channels_last=self.training)
        features = _decode(self.up, self.merge, skips)
        if self.branches:
            features = torch.cat([features, *(branch(skips) for branch in self.branches)], 1)
        return self.head(features)

    def encode(self, hu: Tensor, *, channels_last: bool) -> list[Tensor]:
        """Return the encoder's features at each level, from the finest down."""
        windows = [((hu - centre) / width).clamp(-1, 1) for centre, width in _WINDOWS_HU]
        features = torch.cat(windows, 1)
        if channels_last:
            features = features.contiguous(memory_format=torch.channels_last_3d)
        skips = [self.stem(features)]
        for down in self.down:
            skips.append(down(skips[-1]))
        return skips
