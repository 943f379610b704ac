"""A 3D U-Net that predicts the five lobes from a binary lung mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.inference.lobes import INPUT_SHAPE

_CHANNEL_COUNTS = (16, 32, 48, 56)
_REFERENCE_EXTENT_MM = (280.0, 210.0, 290.0)


def _build_conv_block(
    input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    convolution = nn.Conv3d(
        input_channels, output_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm3d(output_channels), nn.ReLU(inplace=True))


class LobeNetwork(nn.Module):
    """The lobe shape model. Lobe borders are smooth, so logits are at half resolution."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse, bottleneck = _CHANNEL_COUNTS
        self.stem = _build_conv_block(8, fine)
        self.position_embedding = nn.Linear(6, middle)
        self.down_middle = _build_conv_block(fine, middle, 2, 2)
        self.encode_middle = _build_conv_block(middle, middle)
        self.encode_coarse = nn.Sequential(
            _build_conv_block(middle, coarse, 2, 2), _build_conv_block(coarse, coarse)
        )
        self.encode_bottleneck = nn.Sequential(
            _build_conv_block(coarse, bottleneck, 2, 2), _build_conv_block(bottleneck, bottleneck)
        )
        self.context = nn.Linear(bottleneck, bottleneck)
        self.decode_bottleneck = nn.Sequential(
            _build_conv_block(bottleneck, bottleneck), _build_conv_block(bottleneck, coarse, 1)
        )
        self.decode_coarse = nn.Sequential(
            _build_conv_block(coarse, coarse), _build_conv_block(coarse, middle, 1)
        )
        self.decode_middle = nn.Sequential(
            _build_conv_block(middle, middle), _build_conv_block(middle, middle)
        )
        self.lobe_head = nn.Conv3d(middle, 5, 1)
        self.detail_head = nn.Conv3d(fine, 5, 1)
        self.shape_head = nn.Linear(2 * bottleneck, 3)
        axes = [torch.linspace(-1, 1, size // 4) for size in INPUT_SHAPE]
        coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[None]
        self.coordinates: Tensor
        self.register_buffer("coordinates", coordinates, persistent=False)

    def forward(self, lungs: Tensor, extent_mm: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the lobes and the `ShapeClass`.

        Args:
            lungs: `[N, D, H, W]` fraction of each voxel that is lung.
            extent_mm: `[N, 3]` size of the bounding box.

        Returns:
            Lobe logits `[N, 5, D/2, H/2, W/2]` and shape class logits `[N, 3]`.
        """
        depth, height, width = (size // 2 for size in INPUT_SHAPE)
        blocks = lungs.view(-1, depth, 2, height, 2, width, 2).permute(0, 1, 3, 5, 2, 4, 6)
        fine = self.stem(blocks.reshape(-1, depth, height, width, 8).permute(0, 4, 1, 2, 3))

        log_extent = 4 * (extent_mm / extent_mm.new_tensor(_REFERENCE_EXTENT_MM)).log()
        embedding = self.position_embedding(functional.pad(self.coordinates, (0, 3)))
        embedding = (
            embedding
            + functional.linear(log_extent, self.position_embedding.weight[:, 3:])[
                :, None, None, None
            ]
        )
        middle = self.encode_middle(self.down_middle(fine) + embedding.permute(0, 4, 1, 2, 3))
        coarse = self.encode_coarse(middle)
        bottleneck = self.encode_bottleneck(coarse)
        mean, maximum = bottleneck.mean((2, 3, 4)), bottleneck.amax((2, 3, 4))

        bottleneck = self.decode_bottleneck(bottleneck + self.context(mean)[..., None, None, None])
        coarse = self.decode_coarse(coarse + _upsample(bottleneck))
        middle = self.decode_middle(middle + _upsample(coarse))
        lobes = _upsample(self.lobe_head(middle)) + self.detail_head(fine)
        return lobes, self.shape_head(torch.cat([mean, maximum], 1))


def _upsample(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0, mode="trilinear")
