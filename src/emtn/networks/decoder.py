"""The segmentation branch (paper, section 3.2). Attribute names are stored weight keys."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.core.findings import FINDINGS
from emtn.networks.architecture import Architecture
from emtn.networks.encoder import build_conv_layers
from emtn.networks.lesion_attention import LesionAttention

_TISSUE_PRIOR_LOGITS = {"lung": -1.0, "lesion": -2.5, "consolidation": -1.0}
MIN_SOFT_TISSUE_INTENSITY = 0.8  # -200 HU


def build_mask_head(in_channels: int, channels: Sequence[str], stride: int) -> nn.Conv2d:
    """Build a 1 x 1 convolution that gives `stride` x `stride` logits per channel and position.

    Args:
        in_channels: Width of the last feature map.
        channels: Mask channel names, which select the initial biases.
        stride: Pixels per feature-map position, along each axis.
    """
    prior_logits = _TISSUE_PRIOR_LOGITS | {key: spec.prior_logit for key, spec in FINDINGS.items()}
    return build_patch_head(in_channels, [prior_logits[name] for name in channels], stride)


def build_patch_head(in_channels: int, prior_logits: Sequence[float], stride: int) -> nn.Conv2d:
    """Build the head of `build_mask_head`, given each channel's initial bias in `prior_logits`."""
    head = nn.Conv2d(in_channels, len(prior_logits) * stride**2, 1)
    biases = torch.tensor(prior_logits)
    head.bias = nn.Parameter(biases.repeat_interleave(stride**2))
    # Equal initial weights within a patch prevent checkerboard artifacts.
    shared = head.weight.detach()[:: stride**2].repeat_interleave(stride**2, dim=0)
    head.weight = nn.Parameter(shared)
    return head


def shuffle_pixels(patches: Tensor) -> Tensor:
    """Assemble patches into planes. ONNX Runtime runs this ten times as fast as a pixel shuffle.

    Args:
        patches: `[N, H, W, C, stride, stride]`.

    Returns:
        `[N, C, H * stride, W * stride]`.
    """
    _, height, width, channels, stride, _ = patches.shape
    rows = patches.reshape(-1, width, channels * stride, stride).transpose(1, 2)
    planes = rows.reshape(-1, height, channels, stride * width * stride).transpose(1, 2)
    return planes.reshape(-1, channels, height * stride, width * stride)


def _unshuffle_pixels(planes: Tensor, stride: int) -> Tensor:
    """Map `[N, 1, S, S]` to `[N, stride * stride, S / stride, S / stride]`."""
    size = planes.shape[-1] // stride
    patches = planes.reshape(-1, stride, size, stride).transpose(1, 2)
    return patches.reshape(-1, size, size, stride * stride).permute(0, 3, 1, 2)


class UpBlock(nn.Module):
    """Upsampling, lesion attention over the skip connection, and Conv layers."""

    def __init__(
        self,
        deep_channels: int,
        skip_channels: int,
        widths: tuple[int, ...],
        architecture: Architecture,
    ) -> None:
        super().__init__()
        self.concatenate = architecture.concatenate_skips
        if self.concatenate:
            self.project_deep: nn.Module = nn.Identity()
            self.project_skip: nn.Module = nn.Identity()
            merged_channels = deep_channels + skip_channels
        else:
            self.project_deep = nn.Conv2d(deep_channels, widths[0], 1)
            self.project_skip = nn.Conv2d(skip_channels, widths[0], 1, bias=False)
            deep_channels = skip_channels = merged_channels = widths[0]
        self.attention = LesionAttention(
            deep_channels, skip_channels, merged_channels, architecture.attention_width
        )
        self.convs = build_conv_layers(merged_channels, *widths)

    def forward(self, deep: Tensor, skip: Tensor, detail: Tensor | None = None) -> Tensor:
        """Upsample `deep` to the size of `skip` and merge them. `detail` is added to the skip."""
        deep, skip = self.project_deep(deep), self.project_skip(skip)
        if detail is not None:
            skip = skip + detail
        upsampled = _upsample(deep)
        merged = torch.cat([upsampled, skip], dim=1) if self.concatenate else upsampled + skip
        return self.convs(self.attention(deep, skip, merged))


def _upsample(features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):  # autocast would promote to float32
        return functional.interpolate(features, scale_factor=2.0)


class ShallowDetailEncoder(nn.Module):
    """Gives the decoder the fine edges and the chest wall, which the shared encoder cannot see."""

    def __init__(self, architecture: Architecture, stride: int) -> None:
        super().__init__()
        first_block, *_, last_block = architecture.decoder_widths
        self.wall = nn.Sequential(
            nn.AvgPool2d(2),
            nn.PixelUnshuffle(2 * stride),
            build_conv_layers(4 * stride**2, 32, first_block[0])[:-1],
        )
        self.edges = nn.Sequential(
            nn.PixelUnshuffle(stride), build_conv_layers(stride**2, last_block[0])[:-1]
        )

    def forward(self, images: Tensor) -> list[Tensor | None]:
        """Return the addend of each upsampling block's skip connection, deepest first.

        `images` is `[N, 1, S, S]`, with air at 0 and water at 1.
        """
        soft_tissue = images.clamp(min=MIN_SOFT_TISSUE_INTENSITY) - 1
        return [self.wall(soft_tissue), None, self.edges(images - 0.5)]


class DetailEncoder(nn.Module):
    """A narrow encoder on the full-resolution, unclipped slice. Only the decoder reads it.

    A second input with raised soft-tissue contrast separates effusion, mass and dense
    consolidation from the chest wall.
    """

    def __init__(self, architecture: Architecture, stride: int) -> None:
        super().__init__()
        self.stride = stride
        widths = [block[0] for block in reversed(architecture.decoder_widths)]
        self.blocks = nn.ModuleList([build_conv_layers(stride**2 * 5 // 4, widths[0])])
        for in_channels, width in pairwise(widths):
            self.blocks.append(build_conv_layers(in_channels, width, width, stride=2))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the addend of each upsampling block's skip connection, deepest first.

        `images` is `[N, 1, S, S]`, with air at 0 and water at 1.
        """
        halved = functional.avg_pool2d(images, 2)
        soft_tissue = (halved.clamp(min=MIN_SOFT_TISSUE_INTENSITY) - 1) * 3
        inputs = [
            _unshuffle_pixels(images - 0.5, self.stride),
            _unshuffle_pixels(soft_tissue, self.stride // 2),
        ]
        feature_maps = [torch.cat(inputs, dim=1)]
        for block in self.blocks:
            feature_maps.append(block(feature_maps[-1]))
        return feature_maps[:0:-1]


class Decoder(nn.Module):
    """Maps the encoder's feature maps to mask logits, as patches for `shuffle_pixels`."""

    def __init__(self, architecture: Architecture, stride: int) -> None:
        super().__init__()
        *skip_widths, width = (block[-1] for block in architecture.encoder_widths)
        self.blocks = nn.ModuleList()
        for skip_width, widths in zip(skip_widths[::-1], architecture.decoder_widths, strict=True):
            self.blocks.append(UpBlock(width, skip_width, widths, architecture))
            width = widths[-1]
        detail_classes = {"shallow": ShallowDetailEncoder, "deep": DetailEncoder}
        detail_class = detail_classes.get(architecture.side_path)
        self.side_path = detail_class(architecture, stride) if detail_class else None
        self.head = build_mask_head(width, architecture.mask_channels, stride)
        self.stride = stride

    def forward(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        """Return mask logits as patches, `[N, S / stride, S / stride, C, stride, stride]`.

        Args:
            images: The slices, `[N, 1, S, S]`, for the detail encoder.
            feature_maps: The encoder's outputs, shallowest first.
        """
        *skips, features = feature_maps
        details = self.side_path(images) if self.side_path else [None] * len(skips)
        for block, skip, detail in zip(self.blocks, reversed(skips), details, strict=True):
            features = block(features, skip, detail)
        features, weight = features.permute(0, 2, 3, 1), self.head.weight.flatten(1)
        logits = functional.linear(features.flatten(0, 2), weight, self.head.bias)
        channel_count = len(weight) // self.stride**2
        return logits.reshape(-1, *features.shape[1:3], channel_count, self.stride, self.stride)
