"""The midline: the image column that separates the lungs."""

import numpy as np

from emtn.core.logits import LOGIT_ZERO, LUNG_CHANNEL
from emtn.preprocessing.body_segmentation import BodySegmentation
from emtn.preprocessing.lung_shape import (
    compute_moments,
    estimate_orientation,
    find_mediastinum_column,
)
from emtn.preprocessing.roi import BoundingBox

_MAX_SAMPLED_SLABS = 24
_MIN_SIDE_LOG_ODDS = 2


def find_midline(logits: np.ndarray, box: BoundingBox, segmentation: BodySegmentation) -> float:
    """Return the slice column between the lungs, or on the medial side of a single lung.

    Args:
        logits: uint8 `[slab, channel, S, S]`.
        box: The ROI that the slabs cover.
        segmentation: The scan's body segmentation.
    """
    lungs = sample_lung_masks(logits)
    if not lungs.any():
        return (box.left + box.right) / 2
    scale = box.shape[1] / lungs.shape[2]
    if (column := find_mediastinum_column(lungs)) is not None:
        return box.left + column * scale
    edges = box.left + (np.flatnonzero(lungs.any(axis=(0, 1)))[[0, -1]] + (-1, 2)) * scale
    log_odds = estimate_orientation(compute_moments(lungs)).right_lung
    if abs(log_odds) >= _MIN_SIDE_LOG_ODDS:
        return float(edges[int(log_odds > 0)])
    # The body's anteroposterior depth is largest at the midline and decreases laterally.
    body, field = segmentation.body, segmentation.field
    rows = np.arange(body.shape[1])[:, None]
    depths = (body * rows).max(axis=1) + (body * rows[::-1]).max(axis=1)
    columns = np.linspace(field.left, field.right, depths.shape[1])
    return float(edges[np.interp(edges, columns, depths.mean(axis=0)).argmax()])


def sample_lung_masks(logits: np.ndarray) -> np.ndarray:
    """Return half-resolution lung masks of up to 24 slabs of `logits`, `[slab, channel, S, S]`."""
    stride = -(-len(logits) // _MAX_SAMPLED_SLABS)
    return logits[::stride, LUNG_CHANNEL, ::2, ::2] >= LOGIT_ZERO
