"""Adding a branch to a finished U-Net, which changes some organs and leaves the others as they are.

A *branch* is a copy of the decoder, which is trained while the encoder stays frozen. The output
layer reads every decoder, but each organ's weights are zero on all except the one that draws it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from finetune.networks import build
from finetune.networks.layers import rare_head
from finetune.networks.unet import Branch, UNet
from finetune.train.export import export, load_network
from inference.model.manifest import (
    Channels,
    Manifest,
    NetworkDesign,
    Stage,
    copy_graphs,
    read_manifest,
    write_manifest,
)

Channel = tuple[str] | tuple[str, str]


class _Output(NamedTuple):
    """One channel of the output layer: its weights on one decoder's features, and its bias."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class TrainedBranch:
    """A branch, and the output of each channel that it has learned."""

    branch: nn.Module
    outputs: Mapping[Channel, _Output]
    steps: int


class BranchInTraining(nn.Module):
    """A new branch on a frozen encoder. It returns the logits of `channels` alone.

    It starts from the network's own decoder, and never from an earlier branch, so nothing that an
    earlier branch has learned of its patients is handed on.
    """

    def __init__(
        self, folder: Path, stage: Stage, channels: Channels, device: torch.device
    ) -> None:
        super().__init__()
        frozen = _load(folder, stage).eval().requires_grad_(False)
        self._channels = channels
        self.branch = Branch(stage.design.widths)
        self.branch.up.load_state_dict(frozen.up.state_dict())
        self.branch.merge.load_state_dict(frozen.merge.state_dict())
        self.head = rare_head(stage.design.widths[0], len(channels))
        known = _outputs_by_decoder(frozen, stage.design)[0]
        for channel, output in zip(channels, _outputs(self.head), strict=True):
            if channel in known:
                output.weight.copy_(known[channel].weight)
                output.bias.copy_(known[channel].bias)
        frozen.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        # As a function, it is neither trained nor put into checkpoints.
        self._encode = frozen.encode

    def forward(self, hu: Tensor) -> Tensor:
        """Return one logit per channel for each voxel."""
        return self.head(self.branch(self._encode(hu, channels_last=True)))

    def finished(self, steps: int) -> TrainedBranch:
        """Return what has been learned."""
        self.cpu()
        outputs = dict(zip(self._channels, _outputs(self.head), strict=True))
        return TrainedBranch(self.branch, outputs, steps)


def can_take_branches(manifest: Manifest) -> bool:
    """Return whether every network that draws the model's organs is a single U-Net."""
    for stage in manifest.segmenter, *manifest.refiners:
        if not isinstance(stage, Stage) or stage.design.network != "unet" or len(stage.graphs) > 1:
            return False
    return True


def drawing_stages(manifest: Manifest) -> list[Stage]:
    """Return the segmenter and the refiners of a model that can take branches."""
    stages = manifest.segmenter, *manifest.refiners
    return [stage for stage in stages if isinstance(stage, Stage)]


def write_with_branches(
    parent: Path,
    branches: Sequence[TrainedBranch | None],
    described: Manifest,
    organs: Collection[str],
    output: Path,
) -> Manifest:
    """Write the model `parent` into `output`, with `organs` left to new branches.

    `branches` has an entry for each of `drawing_stages`. The name, the training record, and the
    size and edge rule of each of `organs` are taken from `described`.
    """
    old = read_manifest(parent)
    output.mkdir(parents=True, exist_ok=True)
    _copy(parent, old.locator, output)
    stages = []
    for stage, trained in zip(drawing_stages(old), branches, strict=True):
        outputs = {}
        if trained:
            outputs = {names: own for names, own in trained.outputs.items() if names[0] in organs}
        if trained and outputs:
            design, network = _attach(_load(parent, stage), stage.design, trained.branch, outputs)
            graph = export(network, design.window_zyx, output / stage.graphs[0].file)
            stages.append(Stage(design=design, graphs=(graph,), steps=stage.steps + trained.steps))
        else:
            stages.append(_copy(parent, stage, output))

    typical = {organ.name: organ for organ in old.organs}
    typical |= {organ.name: organ for organ in described.organs if organ.name in organs}
    edges = {name: rule for name, rule in old.edges.items() if name not in organs}
    edges |= {name: rule for name, rule in described.edges.items() if name in organs}
    manifest = Manifest(
        name=described.name,
        organs=tuple(typical[name] for name in sorted(typical)),
        locator=old.locator,
        segmenter=stages[0],
        refiners=tuple(stages[1:]),
        edges=edges,
        training=described.training,
        never_scored=tuple(name for name in old.never_scored if name not in organs),
    )
    write_manifest(output, manifest)
    return manifest


def take_organs(parent: Path, taught: Path, organs: Collection[str], output: Path) -> Manifest:
    """Write `parent` with some organs as `taught`, which was taught from it, draws them."""
    described = read_manifest(taught)
    branches = _new_branches(parent, taught)
    if not taught_organs(branches).issubset(organs):
        return write_with_branches(parent, branches, described, organs, output)
    output.mkdir(parents=True, exist_ok=True)
    for stage in described.locator, *drawing_stages(described):
        _copy(taught, stage, output)
    write_manifest(output, described)
    return described


def organs_taught(parent: Path, taught: Path) -> set[str]:
    """Return the organs that the model `taught` draws otherwise than its parent."""
    return taught_organs(_new_branches(parent, taught))


def taught_organs(branches: Sequence[TrainedBranch | None]) -> set[str]:
    """Return the organs of every channel that some branches have learned."""
    organs: set[str] = set()
    for trained in filter(None, branches):
        organs.update(*trained.outputs)
    return organs


def _new_branches(parent: Path, taught: Path) -> list[TrainedBranch | None]:
    """Read the branch that each of a taught model's networks has gained, if it has."""
    old_stages, stages = (drawing_stages(read_manifest(folder)) for folder in (parent, taught))
    branches: list[TrainedBranch | None] = []
    for old, stage in zip(old_stages, stages, strict=True):
        if stage.graphs == old.graphs:
            branches.append(None)
            continue
        network = _load(taught, stage)
        outputs = _outputs_by_decoder(network, stage.design)[-1]
        branches.append(TrainedBranch(network.branches[-1], outputs, stage.steps - old.steps))
    return branches


def _attach(
    old: UNet, design: NetworkDesign, branch: nn.Module, outputs: Mapping[Channel, _Output]
) -> tuple[NetworkDesign, nn.Module]:
    """Return a network with one more branch, and without any that no longer draws an organ."""
    own, *of_branches = (
        {channel: output for channel, output in drawn.items() if channel not in outputs}
        for drawn in _outputs_by_decoder(old, design)
    )
    branches = [*compress(old.branches, of_branches), branch]
    outputs_by_decoder = [own, *filter(None, of_branches), outputs]

    channels = tuple(dict.fromkeys([*design.channels, *outputs]))
    weight = torch.zeros(len(channels), len(outputs_by_decoder), design.widths[0], 1, 1, 1)
    bias = torch.zeros(len(channels))
    for decoder, its_outputs in enumerate(outputs_by_decoder):
        for channel, output in its_outputs.items():
            row = channels.index(channel)
            weight[row, decoder], bias[row] = output
    state = {"head.weight": weight.flatten(1, 2), "head.bias": bias}
    state |= nn.ModuleList(branches).state_dict(prefix="branches.")
    for part in "stem", "down", "up", "merge":
        state |= old.get_submodule(part).state_dict(prefix=f"{part}.")
    design = design.model_copy(update={"channels": channels, "branches": len(branches)})
    network = build(design)
    network.load_state_dict(state)
    return design, network


def _outputs(head: nn.Conv3d) -> list[_Output]:
    """Return each channel of an output layer. They share its memory."""
    return list(map(_Output, head.weight.detach(), head.get_parameter("bias").detach()))


def _outputs_by_decoder(network: UNet, design: NetworkDesign) -> list[dict[Channel, _Output]]:
    """Return the channels that the network's own decoder draws, and then those of each branch."""
    by_decoder: list[dict[Channel, _Output]] = [{} for _ in range(1 + design.branches)]
    for channel, output in zip(design.channels, _outputs(network.head), strict=True):
        for decoder, weight in enumerate(output.weight.split(design.widths[0])):
            if weight.any():
                by_decoder[decoder][channel] = _Output(weight, output.bias)
    return by_decoder


def _load(folder: Path, stage: Stage) -> UNet:
    network = load_network(folder, stage)
    if not isinstance(network, UNet):
        raise TypeError(f"A {stage.design.network} takes no branch.")
    return network


def _copy(folder: Path, stage: Stage, output: Path) -> Stage:
    copy_graphs(stage.graphs, folder, output)
    return stage
