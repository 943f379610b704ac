"""Calibration features that describe the extent, distribution and density of the lesions.

They depend on the mask alone, so they are less specific to a scanner than texture is.
"""

import cv2
import numpy as np

from emtn.core.findings import ParentRegion
from emtn.core.logits import LESION_CHANNEL, LOGIT_ZERO, NESTED_CHANNELS, get_finding_channels
from emtn.inference.calibration import (
    CONSTANT,
    ETIOLOGY,
    EXTENT,
    EXTENT_OFFSET_PERCENT,
    PRESENCE,
    CalibrationFeatures,
)

PATTERN_FEATURE_NAMES = ("bilateral", "peripheral", "dorsal", "consolidation")
FEATURE_NAMES = {CONSTANT, PRESENCE, ETIOLOGY, EXTENT, *PATTERN_FEATURE_NAMES}
_COARSE_SIZE = 64
_PERIPHERY_KERNEL = np.ones((9, 9), np.uint8)


def compute_coarse_masks(logits: np.ndarray, channels: tuple[str, ...]) -> np.ndarray:
    """Return the lung, its lesions outside any finding, and their consolidation.

    Args:
        logits: uint8 `[slab, channel, S, S]`, after post-processing.
        channels: The names of the channels of `logits`.

    Returns:
        Boolean `[3, slab, 64, 64]`, in the order of `NESTED_CHANNELS`.
    """
    stride = logits.shape[-1] // _COARSE_SIZE
    masks = (logits[..., ::stride, ::stride] >= LOGIT_ZERO).swapaxes(0, 1)
    masks[LESION_CHANNEL] &= ~masks[get_finding_channels(channels, ParentRegion.LESION)].any(axis=0)
    return np.logical_and.accumulate(masks[: len(NESTED_CHANNELS)])


def compute_extent(masks: np.ndarray) -> float:
    """Return the feature `EXTENT` of `masks`, which come from `compute_coarse_masks`."""
    lung, lesion, _ = masks
    return float(np.log(100 * lesion.sum() / max(lung.sum(), 1) + EXTENT_OFFSET_PERCENT))


def compute_pattern_features(masks: np.ndarray, midline_fraction: float) -> CalibrationFeatures:
    """Return the pattern features, which only the calibrations of models before 0.3.0 weigh.

    They tend to 0 as the lesion percentage falls below `EXTENT_OFFSET_PERCENT`.

    Args:
        masks: From `compute_coarse_masks`.
        midline_fraction: The midline's column as a fraction of the slab's width.
    """
    lung, lesion, consolidation = masks
    lung_count, lesion_count = max(int(lung.sum()), 1), int(lesion.sum())
    denominator = lesion_count + EXTENT_OFFSET_PERCENT / 100 * lung_count
    midline = max(round(midline_fraction * lesion.shape[-1]), 0)
    left_count = np.count_nonzero(lesion[..., midline:])
    peripheral_excess = sum(
        _compute_peripheral_excess(lung[index], lesion[index])
        for index in np.flatnonzero(lesion.any(axis=(1, 2)))
    )
    rows = np.linspace(-1, 1, lung.shape[1])
    dorsal_moment = lesion.sum(axis=(0, 2)) @ (rows - lung.sum(axis=(0, 2)) @ rows / lung_count)
    return {
        "bilateral": float(np.sqrt(4 * left_count * (lesion_count - left_count)) / denominator),
        "peripheral": float(peripheral_excess / denominator),
        "dorsal": float(dorsal_moment / denominator),
        "consolidation": int(consolidation.sum()) / denominator,
    }


def _compute_peripheral_excess(lung: np.ndarray, lesion: np.ndarray) -> float:
    """Return the count of subpleural lesion pixels minus its expectation for a uniform lesion."""
    contours = cv2.findContours(lung.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    hull = cv2.convexHull(np.concatenate(contours))
    thorax = cv2.fillConvexPoly(np.zeros(lung.shape, np.uint8), hull, 1)
    is_peripheral = cv2.erode(thorax, _PERIPHERY_KERNEL, borderValue=0) == 0
    return float(is_peripheral[lesion].sum() - is_peripheral[lung].mean() * lesion.sum())
