"""Network construction by name."""

from typing import Literal

from emtn.networks import baselines
from emtn.networks.architecture import Architecture
from emtn.networks.base import Network
from emtn.networks.emtn import EMTN

NetworkName = Literal[
    "emtn", "em-seg", "em-cls", "gated-attention", "resnet18-voting", "unet", "unet++", "timm-unet"
]
_UNET_WIDTHS = {"plain": (64, 128, 256, 512, 1024), "residual": (16, 32, 64, 128, 256)}


def build_network(name: NetworkName, architecture: Architecture, encoder: str = "") -> Network:
    """Build a network with random weights.

    Args:
        name: The network type.
        architecture: Layer sizes. Networks other than EMTN read only its scale and mask channels.
        encoder: The timm model name of a `timm-unet`'s encoder.
    """
    unet_widths = _UNET_WIDTHS[architecture.encoder]
    match name:
        case "emtn" | "em-seg" | "em-cls":
            return EMTN(
                architecture,
                has_mask_branch=name != "em-cls",
                has_diagnosis_branch=name != "em-seg",
            )
        case "gated-attention":
            return baselines.GatedAttention(architecture)
        case "resnet18-voting":
            return baselines.ResNetVoting()
        case "unet":
            return baselines.UNet(unet_widths, len(architecture.mask_channels))
        case "unet++":
            return baselines.NestedUNet(unet_widths, len(architecture.mask_channels))
        case "timm-unet":
            from emtn.networks.timm_models import TimmUNet  # timm takes seconds to import

            return TimmUNet(encoder, architecture.mask_channels)
