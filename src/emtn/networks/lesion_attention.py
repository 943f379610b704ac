"""The lesion attention module (paper, section 3.2)."""

from math import gcd

from torch import Tensor, nn
from torch.nn import functional

_SIMILARITY_GRID_SIZE = 8


class LesionAttention(nn.Module):
    """Reweights merged feature maps by the similarity of the decoder and skip features.

    The paper gives no equations. Here the similarity is computed between channels, so the cost
    is linear in the number of pixels; see docs/method.md.
    """

    def __init__(
        self, deep_channels: int, skip_channels: int, merged_channels: int, width: int
    ) -> None:
        super().__init__()
        self.query = nn.Linear(deep_channels, width)
        self.key = nn.Linear(skip_channels, width)
        self.reduce = nn.Linear(merged_channels, width, bias=False)
        self.restore = nn.Linear(width, merged_channels, bias=False)
        nn.init.zeros_(self.restore.weight)  # the module is initially the identity

    def forward(self, deep: Tensor, skip: Tensor, merged: Tensor) -> Tensor:
        """Return the enhanced `merged`.

        Args:
            deep: `[N, C1, H / 2, W / 2]`, before upsampling, which the pooling would undo.
            skip: `[N, C2, H, W]`.
            merged: `[N, C, H, W]`.
        """
        grid_size = gcd(deep.shape[-1], _SIMILARITY_GRID_SIZE)
        query = self.query(_pool_tokens(deep, grid_size))  # [N, tokens, width]
        key = self.key(_pool_tokens(skip, grid_size))
        similarity = (query.mT @ key / query.shape[1] ** 0.5).softmax(dim=-1)
        # Multiplying the three matrices first needs one pass over the pixels instead of three.
        mixing = self.restore.weight @ similarity @ self.reduce.weight  # [N, C, C]
        pixels = merged.permute(0, 2, 3, 1)
        enhanced = pixels.flatten(1, 2) @ mixing.mT
        return merged + enhanced.reshape(pixels.shape).permute(0, 3, 1, 2)


def _pool_tokens(features: Tensor, grid_size: int) -> Tensor:
    return functional.avg_pool2d(features, features.shape[-1] // grid_size).flatten(2).mT
