"""The networks. Each takes Hounsfield units, and serves one logit per channel."""

from torch import nn

from finetune.networks.densenet import DenseNet
from finetune.networks.plain import PlainUNet
from finetune.networks.residual import ResidualUNet
from finetune.networks.unet import UNet
from inference.model.manifest import NetworkDesign

_WITH_RANGE = {"densenet": DenseNet, "residual-unet": ResidualUNet, "plain-unet": PlainUNet}


def build(design: NetworkDesign) -> nn.Module:
    """Return an untrained network of that design."""
    if design.range_hu is None:
        return UNet(design.widths, len(design.channels), design.branches)
    return _WITH_RANGE[design.network](design.widths, len(design.channels), design.range_hu)
