"""The explainable multi-instance multi-task network (paper, section 3)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.networks.architecture import Architecture
from emtn.networks.base import Network, SliceOutput
from emtn.networks.decoder import Decoder, shuffle_pixels
from emtn.networks.embedding import GridEmbedding, RegionEmbedding, compute_region_probabilities
from emtn.networks.encoder import build_encoder
from emtn.networks.pooling import TransformerPooling

ROTATION_COUNT = 4


class SliceFeatures(NamedTuple):
    """EMTN's intermediate outputs. The first and last are None without a mask branch."""

    logit_patches: Tensor | None  # the input of `shuffle_pixels`
    features: Tensor  # [N, C, H, W]: the layer that Grad-CAM++ explains
    regions: Tensor | None  # [N, 2, H, W]: lung and lesion probabilities


class EMTN(Network):
    """EMTN with both branches; EM-Seg with only the mask branch; EM-Cls with only the other."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        has_mask_branch: bool = True,
        has_diagnosis_branch: bool = True,
    ) -> None:
        super().__init__()
        self.has_mask_branch, self.pooled_blocks = has_mask_branch, architecture.pooled_blocks
        widths = [block[-1] for block in architecture.encoder_widths[-self.pooled_blocks :]]
        self.encoder = build_encoder(architecture)
        self.decoder = Decoder(architecture, self.encoder.stride) if has_mask_branch else None
        self.upright = nn.Linear(widths[-1], ROTATION_COUNT) if architecture.finds_upright else None
        self.embedding = self.pooling = None
        if has_diagnosis_branch:
            is_guided = architecture.lesion_guided and has_mask_branch
            embedding_class = RegionEmbedding if is_guided else GridEmbedding
            self.embedding = embedding_class(sum(widths), architecture.embedding_width)
            self.pooling = TransformerPooling(
                architecture.embedding_width, architecture.heads, with_prior=is_guided
            )

    def forward(self, images: Tensor) -> SliceOutput:
        """Run every branch on `images` `[N, 1, S, S]`."""
        patches, features, regions = self.extract_features(images)
        return SliceOutput(
            None if patches is None else shuffle_pixels(patches),
            self.embedding(features, regions) if self.embedding else None,
            self.classify_rotation(features),
        )

    def classify_rotation(self, features: Tensor) -> Tensor | None:
        """Return logits `[N, 4]` of quarter turns, or None without a rotation classifier.

        Args:
            features: `[N, C, H, W]`, from `extract_features`.
        """
        if self.upright is None:
            return None
        return self.upright(features[:, -self.upright.in_features :].mean(dim=(2, 3)))

    def extract_features(self, images: Tensor) -> SliceFeatures:
        """Run the encoder and the decoder.

        Args:
            images: `[N, 1, S, S]`, with air at 0 and water at 1.
        """
        feature_maps = self.encoder(images)
        first, *deeper = feature_maps[-self.pooled_blocks :]
        upsampled = [
            functional.interpolate(deep, scale_factor=2.0**depth, mode="bilinear")
            for depth, deep in enumerate(deeper, 1)
        ]
        features = torch.cat([first, *upsampled], dim=1)
        if self.decoder is None:
            return SliceFeatures(None, features, None)
        patches = self.decoder(images, feature_maps)
        stride = patches.shape[-1]
        centers = patches.flatten(3)[..., stride // 2 * (stride + 1) :: stride**2]
        regions = compute_region_probabilities(centers.permute(0, 3, 1, 2), features.shape[-1])
        return SliceFeatures(patches, features, regions)
