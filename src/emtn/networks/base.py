"""The interface that the training loop requires of every network."""

from typing import NamedTuple

from torch import Tensor, nn

from emtn.preprocessing.intensity import WATER_LEVEL


class SliceOutput(NamedTuple):
    """A network's output for `N` slices. A field is None if the network lacks that branch."""

    mask_logits: Tensor | None  # [N, C, S, S], one channel for each of `mask_channels`
    embeddings: Tensor | None  # [N, D]
    rotation_logits: Tensor | None = None  # [N, 4]: counterclockwise quarter turns from upright


class Network(nn.Module):
    """`forward` maps slices `[N, 1, S, S]` (air 0, water 1) to a `SliceOutput`.

    Attributes:
        has_mask_branch: Whether `forward` returns mask logits.
        pooling: Maps bags of embeddings to a `BagOutput`; None without a diagnosis branch.
    """

    has_mask_branch: bool
    pooling: nn.Module | None


def normalize_images(images: Tensor) -> Tensor:
    """Convert uint8 slices to network input.

    Args:
        images: `[N, S, S]`, with air at 0 and water at `WATER_LEVEL`.

    Returns:
        float32 `[N, 1, S, S]`, with air at 0 and water at 1.
    """
    return images.unsqueeze(1).float() / WATER_LEVEL
