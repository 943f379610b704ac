"""Instance embedding: a slice's feature map as one vector (paper, equation 4)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_GRID_SIZE = 2
_PRIOR_AREA_FRACTION = 0.0005  # a slice with this much lesion has twice a negative slice's prior
_AREA_SMOOTHING = 0.002  # fraction of the slice; shrinks the mean of a smaller region toward 0


class GridEmbedding(nn.Module):
    """The paper's max pooling and flattening, on a 2 x 2 grid to bound the projection's size."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels * _GRID_SIZE**2, width)

    def forward(self, features: Tensor, regions: Tensor | None) -> Tensor:
        """Map `features` `[N, C, H, W]` to `[N, D]`. `regions` is unused."""
        # Reductions replace pooling layers, whose gradient (for saliency) ONNX lacks.
        pooled = _split_blocks(features, 2).amax(dim=(3, 5))
        grid = _split_blocks(pooled, pooled.shape[-1] // _GRID_SIZE).mean(dim=(3, 5))
        return self.project(grid.flatten(1))


def _split_blocks(features: Tensor, block_size: int) -> Tensor:
    return features.unflatten(3, (-1, block_size)).unflatten(2, (-1, block_size))


class RegionEmbedding(nn.Module):
    """Mean features under the predicted lung and under its lesions, with both areas.

    Masked pooling excludes the body contour and the table from the diagnosis. The last output
    value, the log of the lesion area, is the slice's prior weight in the attention pooling.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.2)
        self.project = nn.Linear(2 * channels, width)
        self.project_areas = nn.Linear(2, width, bias=False)

    def forward(self, features: Tensor, regions: Tensor) -> Tensor:
        """Map `features` `[N, C, H, W]` and `regions` `[N, 2, H, W]` to `[N, D + 1]`."""
        weights = regions.flatten(2)
        areas = weights.mean(dim=2, keepdim=True) + _AREA_SMOOTHING
        means = (weights / (areas * weights.shape[2])) @ features.flatten(2).mT
        log_areas = torch.log(areas.flatten(1) / _AREA_SMOOTHING) / 4
        embedding = self.project(self.dropout(means.flatten(1))) + self.project_areas(log_areas)
        prior = torch.log1p(weights[:, 1:].mean(dim=2) / _PRIOR_AREA_FRACTION)
        return torch.cat([embedding.float(), prior.float()], dim=1)


def compute_region_probabilities(logits: Tensor, size: int) -> Tensor:
    """Return lung and lesion probabilities, detached so that the diagnosis cannot alter the mask.

    Args:
        logits: Mask logits, `[N, C, H, W]`.
        size: Side of the feature map to pool.

    Returns:
        `[N, 2, size, size]`.
    """
    step = max(1, logits.shape[-1] // size // 4)
    sampled = logits.detach()[:, :2, step // 2 :: step, step // 2 :: step]
    lung, lesion = sampled.sigmoid().unbind(1)
    regions = torch.stack([lung, lung * lesion], dim=1)
    return functional.avg_pool2d(regions, regions.shape[-1] // size)
