"""The networks that the paper compares with (section 5.1). Attribute names are stored keys."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.networks.architecture import Architecture
from emtn.networks.base import Network, SliceOutput
from emtn.networks.emtn import EMTN
from emtn.networks.encoder import ResidualUnit, downsample_and_clip
from emtn.networks.pooling import BagOutput, compute_masked_softmax

_RESNET_WIDTHS = (64, 64, 128, 256, 512)
_VOTE_WEIGHT = 10  # of a slice's top class, relative to its probabilities


class GatedAttentionPooling(nn.Module):
    """Gated attention (Ilse, Tomczak and Welling, ICML 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.content, self.gate = nn.Linear(width, width), nn.Linear(width, width)
        self.score = nn.Linear(width, 1)
        self.classify = nn.Linear(width, len(DIAGNOSIS_CLASSES))

    def forward(self, embeddings: Tensor, mask: Tensor | None = None) -> BagOutput:
        """Classify bags of `embeddings` `[B, L, D]`. `mask` `[B, L]` is False on padding."""
        scores = self.score(self.content(embeddings).tanh() * self.gate(embeddings).sigmoid())
        attention = compute_masked_softmax(scores[..., 0], mask)
        return BagOutput(self.classify((attention[..., None] * embeddings).sum(dim=1)), attention)


class GatedAttention(EMTN):
    """Gated attention on EM-Cls's encoder, so that a comparison isolates the pooling."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, has_mask_branch=False)
        self.pooling = GatedAttentionPooling(architecture.embedding_width)


class Voting(nn.Module):
    """Majority vote over slices; the mean probability breaks ties."""

    def forward(self, slice_logits: Tensor, mask: Tensor | None = None) -> BagOutput:
        """Average the votes of `slice_logits` `[B, L, 3]`. `mask` `[B, L]` is False on padding."""
        votes = slice_logits.softmax(dim=-1)
        if not self.training:
            top_class = nn.functional.one_hot(votes.argmax(dim=-1), len(DIAGNOSIS_CLASSES))
            votes = votes + _VOTE_WEIGHT * top_class
        weights = compute_masked_softmax(torch.zeros_like(votes[..., 0]), mask)
        return BagOutput(((weights[..., None] * votes).sum(dim=1) + 1e-6).log(), weights)


def _build_sequence(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class ResNetVoting(Network):
    """ResNet-18 on each slice, followed by `Voting`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_mask_branch, self.pooling = False, Voting()
        stages = {
            f"layer{stage}": nn.Sequential(
                ResidualUnit(in_channels, width, min(stage, 2), shortcut_bias=True),
                ResidualUnit(width, width, 1),
            )
            for stage, (in_channels, width) in enumerate(pairwise(_RESNET_WIDTHS), 1)
        }
        self.resnet = _build_sequence(
            conv1=nn.Conv2d(1, _RESNET_WIDTHS[0], 7, 2, padding=3, bias=False),
            bn1=nn.BatchNorm2d(_RESNET_WIDTHS[0]),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, padding=1),
            **stages,
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(_RESNET_WIDTHS[-1], len(DIAGNOSIS_CLASSES)),
        )

    def forward(self, images: Tensor) -> SliceOutput:
        """Return the class logits of `images` `[N, 1, S, S]`, in the field `embeddings`."""
        return SliceOutput(None, self.resnet(downsample_and_clip(images)))


def _build_double_conv(in_channels: int, width: int) -> nn.Sequential:
    first, second = (
        _build_sequence(
            conv=nn.Conv2d(channels, width, 3, padding=1),
            adn=_build_sequence(N=nn.BatchNorm2d(width), A=nn.ReLU(inplace=True)),
        )
        for channels in (in_channels, width)
    )
    return _build_sequence(conv_0=first, conv_1=second)


def _build_down_block(in_channels: int, width: int) -> nn.Sequential:
    return _build_sequence(pool=nn.MaxPool2d(2), convs=_build_double_conv(in_channels, width))


class _UpBlock(nn.Module):
    """Transposed convolution, concatenation with `skip_count` skip maps, and two Conv layers."""

    def __init__(self, widths: tuple[int, ...], level: int, skip_count: int = 1) -> None:
        super().__init__()
        deep_width, width = widths[level + 1], widths[level]
        upsampled_width = deep_width // 2 if level else deep_width
        self.upsample = _build_sequence(
            deconv=nn.ConvTranspose2d(deep_width, upsampled_width, 2, stride=2)
        )
        self.convs = _build_double_conv(skip_count * width + upsampled_width, width)

    def forward(self, deep: Tensor, *skips: Tensor) -> Tensor:
        return self.convs(torch.cat([*skips, self.upsample(deep)], dim=1))


class UNet(Network):
    """U-Net (Ronneberger et al., MICCAI 2015), with batch normalization."""

    def __init__(self, widths: tuple[int, ...], channel_count: int) -> None:
        super().__init__()
        self.has_mask_branch, self.pooling, self.depth = True, None, len(widths) - 1
        self.unet = nn.ModuleDict({"conv_0": _build_double_conv(1, widths[0])})
        for level, channels in enumerate(pairwise(widths), 1):
            self.unet[f"down_{level}"] = _build_down_block(*channels)
        for level in range(self.depth, 0, -1):
            self.unet[f"upcat_{level}"] = _UpBlock(widths, level - 1)
        self.unet["final_conv"] = nn.Conv2d(widths[0], channel_count, 1)

    def forward(self, images: Tensor) -> SliceOutput:
        """Return the mask logits `[N, C, S, S]` of `images` `[N, 1, S, S]`, without embeddings."""
        skips = [self.unet["conv_0"](images)]
        for level in range(1, self.depth + 1):
            skips.append(self.unet[f"down_{level}"](skips[-1]))
        features = skips.pop()
        for level in range(self.depth, 0, -1):
            features = self.unet[f"upcat_{level}"](features, skips.pop())
        return SliceOutput(self.unet["final_conv"](features), None)


class NestedUNet(Network):
    """U-Net++ (Zhou et al., DLMIA 2018), without deep supervision: only the last head is read."""

    def __init__(self, widths: tuple[int, ...], channel_count: int) -> None:
        super().__init__()
        self.has_mask_branch, self.pooling, self.depth = True, None, len(widths) - 1
        self.unet = nn.ModuleDict({"conv_0_0": _build_double_conv(1, widths[0])})
        for level, channels in enumerate(pairwise(widths), 1):
            self.unet[f"conv_{level}_0"] = _build_down_block(*channels)
        for column in range(1, self.depth + 1):
            for level in range(self.depth + 1 - column):
                self.unet[f"upcat_{level}_{column}"] = _UpBlock(widths, level, column)
        for column in range(1, self.depth + 1):
            self.unet[f"final_conv_0_{column}"] = nn.Conv2d(widths[0], channel_count, 1)

    def forward(self, images: Tensor) -> SliceOutput:
        """Return the mask logits `[N, C, S, S]` of `images` `[N, 1, S, S]`, from the last head."""
        rows = [[self.unet["conv_0_0"](images)]]  # feature maps by level, then by column
        for level in range(1, self.depth + 1):
            rows.append([self.unet[f"conv_{level}_0"](rows[-1][0])])
        for column in range(1, self.depth + 1):
            for level in range(self.depth + 1 - column):
                block = self.unet[f"upcat_{level}_{column}"]
                rows[level].append(block(rows[level + 1][column - 1], *rows[level]))
        return SliceOutput(self.unet[f"final_conv_0_{self.depth}"](rows[0][-1]), None)
