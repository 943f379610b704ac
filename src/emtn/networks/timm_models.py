"""The teacher, built on a timm encoder. Weights come from local files: nothing is downloaded."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.core.errors import InputError
from emtn.networks.base import Network, SliceOutput
from emtn.networks.decoder import build_mask_head
from emtn.networks.encoder import build_conv_layers

_DECODER_WIDTHS = {16: 192, 8: 128, 4: 64, 2: 32}  # by stride
IMAGENET_MEAN, IMAGENET_STD = 0.45, 0.225
_MAX_INTENSITY = 1.15  # +150 HU


class TimmUNet(Network):
    """A U-Net with any timm encoder, on the full-resolution, unclipped slice."""

    def __init__(self, encoder_name: str, channels: Sequence[str]) -> None:
        super().__init__()
        if not timm.is_model(encoder_name):
            raise InputError(f"Expected the name of a timm model, got {encoder_name!r}.")
        self.has_mask_branch, self.pooling, self.encoder_name = True, None, encoder_name
        self.encoder: Any = self._create_encoder()
        info = self.encoder.feature_info
        self.strides = list(info.reduction())
        encoder_widths = dict(zip(self.strides, info.channels(), strict=True))
        self.detail = build_conv_layers(4, _DECODER_WIDTHS[2])
        self.projections, self.skip_projections = nn.ModuleList(), nn.ModuleDict()
        self.blocks = nn.ModuleList()
        in_channels = encoder_widths[2 * max(_DECODER_WIDTHS)]
        for stride, width in _DECODER_WIDTHS.items():
            self.projections.append(_build_projection(in_channels, width))
            if stride in encoder_widths:
                skip_projection = _build_projection(encoder_widths[stride], width)
                self.skip_projections[str(stride)] = skip_projection
            self.blocks.append(build_conv_layers(width, width, width))
            in_channels = width
        self.head = build_mask_head(in_channels, channels, 2)

    def _create_encoder(self, **options: Any) -> Any:
        return timm.create_model(
            self.encoder_name, features_only=True, in_chans=1, drop_path_rate=0.1, **options
        )

    def load_pretrained(self, path: str) -> None:
        """Load the encoder's weights, summing the stem's color channels into one.

        Args:
            path: A safetensors file of the timm model.
        """
        pretrained = self._create_encoder(pretrained=True, pretrained_cfg_overlay={"file": path})
        self.encoder.load_state_dict(pretrained.state_dict())

    def forward(self, images: Tensor) -> SliceOutput:
        """Return the mask logits `[N, C, S, S]` of `images` `[N, 1, S, S]`, without embeddings."""
        images = (images / _MAX_INTENSITY - IMAGENET_MEAN) / IMAGENET_STD
        skips = dict(zip(self.strides, self.encoder(images), strict=True))
        features = skips[2 * max(_DECODER_WIDTHS)]
        stages = zip(_DECODER_WIDTHS, self.projections, self.blocks, strict=True)
        for stride, projection, block in stages:
            features = projection(features)
            with torch.autocast(images.device.type, enabled=False):
                features = functional.interpolate(features, scale_factor=2.0)
            if stride in skips:
                features = features + self.skip_projections[str(stride)](skips[stride])
            if stride == 2:
                features = features + self.detail(functional.pixel_unshuffle(images, 2))
            features = block(features)
        return SliceOutput(functional.pixel_shuffle(self.head(features), 2), None)


def _build_projection(in_channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, width, 1, bias=False), nn.BatchNorm2d(width))
