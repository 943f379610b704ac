"""The shared encoder (paper, section 3.2)."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from emtn.networks.architecture import Architecture

# -220 HU on the scale from air (0) to water (1): below the top of every common lung window.
MAX_COMMON_INTENSITY = 0.78


def build_conv_layers(*widths: int, stride: int = 1) -> nn.Sequential:
    """Build the paper's Conv layers (3 x 3 convolution, batch normalization, ReLU).

    Args:
        widths: Input channels, followed by the output channels of each layer.
        stride: Stride of the first layer.
    """
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, 1 if layers else stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


def downsample_and_clip(images: Tensor) -> Tensor:
    """Halve the resolution and clip at -220 HU, to hide a source's sharpness and window.

    Args:
        images: `[N, 1, S, S]`, with air at 0 and water at 1.

    Returns:
        `[N, 1, S / 2, S / 2]`, scaled to about zero mean and unit variance.
    """
    return functional.avg_pool2d(images.clamp(max=MAX_COMMON_INTENSITY), 2) * 3 - 1.2


class Encoder(nn.Module):
    """Maps `[N, 1, S, S]` to one feature map per block, each half the size of the previous."""

    blocks: nn.ModuleList
    stride: int  # of the first feature map

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each block's feature map of `images` `[N, C, H, W]`, shallowest first."""
        feature_maps = []
        for block in self.blocks:
            images = block(images)
            feature_maps.append(images)
        return feature_maps


class PlainEncoder(Encoder):
    """The paper's encoder: two Conv layers per block, with 2 x 2 max pooling between blocks."""

    def __init__(self, widths: tuple[tuple[int, ...], ...]) -> None:
        super().__init__()
        self.stride = 1
        self.blocks = nn.ModuleList([build_conv_layers(1, *widths[0])])
        for previous, block in pairwise(widths):
            layers = build_conv_layers(previous[-1], *block)
            self.blocks.append(nn.Sequential(nn.MaxPool2d(2), layers))


class ResidualUnit(nn.Module):
    """ResNet's basic block, with its parameter names so that published weights load."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, *, shortcut_bias: bool = False
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1 or in_channels != out_channels:
            self.downsample.append(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=shortcut_bias)
            )
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        return (residual + self.downsample(features)).relu_()


class ResidualEncoder(Encoder):
    """ResNet-18's stem and units of its first three stages, after `downsample_and_clip`."""

    def __init__(self, widths: tuple[tuple[int, ...], ...]) -> None:
        super().__init__()
        self.stride = 4
        stem_width = widths[0][0]
        stem = nn.Sequential(
            nn.Conv2d(1, stem_width, 7, 2, padding=3, bias=False),
            nn.BatchNorm2d(stem_width),
            nn.ReLU(inplace=True),
        )
        self.blocks = nn.ModuleList([stem])
        for stage, (previous, block) in enumerate(pairwise(widths)):
            units: list[nn.Module] = [
                ResidualUnit(*channels, stride=2 if stage and not index else 1)
                for index, channels in enumerate(pairwise((previous[-1], *block)))
            ]
            self.blocks.append(nn.Sequential(*([] if stage else [nn.MaxPool2d(2)]), *units))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of `images` `[N, 1, S, S]`, after `downsample_and_clip`."""
        return super().forward(downsample_and_clip(images))

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Load ImageNet weights, summing the stem's three color channels into one.

        Args:
            weights: The state dict of timm's ResNet-18.
        """
        state = {"0.0.weight": weights["conv1.weight"].sum(dim=1, keepdim=True)}
        for name in self.blocks.state_dict().keys() - state.keys():
            block, unit, suffix = name.split(".", 2)
            index = int(unit) - (block == "1")  # block 1 starts with the pooling layer
            prefix = "bn1" if block == "0" else f"layer{block}.{index}"
            state[name] = weights[f"{prefix}.{suffix}"]
        self.blocks.load_state_dict(state)


def build_encoder(architecture: Architecture) -> Encoder:
    """Build the shared encoder.

    Args:
        architecture: Gives the encoder's type and widths.
    """
    encoder_class = PlainEncoder if architecture.encoder == "plain" else ResidualEncoder
    return encoder_class(architecture.encoder_widths)
