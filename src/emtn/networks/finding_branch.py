"""The branch that segments a user's findings, beside a frozen model."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO, NESTED_CHANNELS
from emtn.networks.base import normalize_images
from emtn.networks.decoder import MIN_SOFT_TISSUE_INTENSITY, build_patch_head, shuffle_pixels
from emtn.networks.encoder import build_conv_layers

_STRIDE = 4
_WIDTHS = (32, 48, 64)  # at 1/4, 1/8 and 1/16 of the slice's size
_PRIOR_LOGIT = -4.0
_FEATURE_DROPOUT = 0.3


class FindingBranch(nn.Module):
    """A small U-Net on a slice and on the outputs of a model's slice graph.

    Of the model's masks it reads only the tissue channels, so it fits any model.

    Args:
        finding_count: Output channels.
        feature_width: Channels of the slice graph's `features`.
    """

    def __init__(self, finding_count: int, feature_width: int) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        half_resolution_count = 1 + len(NESTED_CHANNELS)
        self.stem = build_conv_layers(_STRIDE**2 + half_resolution_count * _STRIDE**2 // 4, fine)
        self.down_middle = build_conv_layers(fine, middle, middle, stride=2)
        self.down_coarse = build_conv_layers(middle, coarse, stride=2)
        self.project_features = nn.Sequential(
            nn.Dropout2d(_FEATURE_DROPOUT),
            nn.Conv2d(feature_width, coarse, 1, bias=False),
            nn.BatchNorm2d(coarse),
        )
        self.bottom = build_conv_layers(coarse, coarse, middle)
        self.up_middle = build_conv_layers(middle, fine)
        self.up_fine = build_conv_layers(fine, fine)
        self.head = build_patch_head(fine, [_PRIOR_LOGIT] * finding_count, _STRIDE)

    def forward(self, images: Tensor, codes: Tensor, features: Tensor) -> Tensor:
        """Return the findings' logits, `[N, finding, S, S]`.

        Args:
            images: uint8 `[N, S, S]`.
            codes: The model's quantized logits, uint8 `[N, C, S, S]`.
            features: The model's deep features, `[N, F, H, H]`.
        """
        intensities = normalize_images(images)
        soft_tissue = functional.avg_pool2d(intensities, 2).clamp(min=MIN_SOFT_TISSUE_INTENSITY)
        tissues = (codes[:, : len(NESTED_CHANNELS)].float() - LOGIT_ZERO) / (8 * LOGIT_SCALE)
        halved = torch.cat([(soft_tissue - 1) * 3, functional.avg_pool2d(tissues, 2)], dim=1)
        inputs = [
            functional.pixel_unshuffle(intensities * 2 - 1, _STRIDE),
            functional.pixel_unshuffle(halved, _STRIDE // 2),
        ]
        fine = self.stem(torch.cat(inputs, dim=1))
        middle = self.down_middle(fine)
        coarse = self.down_coarse(middle)
        features = functional.interpolate(features, coarse.shape[2:], mode="bilinear")
        coarse = self.bottom(coarse + self.project_features(features))
        middle = self.up_middle(middle + functional.interpolate(coarse, scale_factor=2.0))
        fine = self.up_fine(fine + functional.interpolate(middle, scale_factor=2.0))
        patches = self.head(fine).permute(0, 2, 3, 1)
        return shuffle_pixels(patches.unflatten(3, (-1, _STRIDE, _STRIDE)))
