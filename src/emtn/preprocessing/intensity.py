"""One uint8 intensity scale for scans in HU and for images with an unknown window.

Level 0 is air and level 255 is +150 HU. That is the upper bound of the usual lung window, and
separates ribs from dense lung.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from emtn.preprocessing.body_segmentation import BodySegmentation, erode_masks, is_tight_crop
from emtn.preprocessing.margins import PADDING_LEVEL

WATER_LEVEL = 222
MUSCLE_HU = 45
MUSCLE_LEVEL = WATER_LEVEL * (1 + MUSCLE_HU / 1000)

_SATURATION_KNEE_LEVEL = 243
_SATURATED_LEVEL = 252
# Interpolation table from the saturated fraction of soft tissue to the HU of its 75th percentile.
_SATURATED_FRACTIONS, _BRIGHT_TISSUE_HU = (0.25, 0.5, 0.85, 0.97), (MUSCLE_HU, 0, -50, -170)
_MIN_UNPADDED_RING_FRACTION = 0.35
_MIN_EXTERIOR_FRACTION = 0.02  # of the thumbnails
_MAX_CLIPPED_AIR_LEVEL = 30

# The contrast of fat with muscle, as a fraction of the contrast of air with muscle. It is 0.05 to
# 0.18 in the cohorts' images; more means that the level taken for air is dense lung.
_TYPICAL_FAT_CONTRAST, _MAX_FAT_CONTRAST = 0.15, 0.195
_MIN_DENSE_LUNG_FRACTION = 0.25  # of the level of muscle; no window puts dense lung lower
_MIN_AIRWAY_CONTRAST = 0.2  # of dense lung with airways, relative to that of muscle with airways
_PADDING_DILATION_KERNEL = np.ones((7, 7), np.uint8)
_AIRWAY_KERNEL = np.ones((2, 2), np.uint8)


@dataclass(frozen=True)
class Window:
    """The stored values of air and water."""

    air: float
    water: float

    def apply(self, plane: np.ndarray) -> np.ndarray:
        """Map `plane`, `[row, column]` of stored values, to uint8 on the network's scale."""
        gain = WATER_LEVEL / max(self.water - self.air, 1)
        if plane.dtype != np.uint8:
            return cv2.addWeighted(plane, gain, plane, 0, -self.air * gain, dtype=cv2.CV_8U)
        table = (np.arange(256) - self.air) * gain
        # Saturated pixels are soft tissue, even if the window's upper bound is below water.
        knee, white = _SATURATION_KNEE_LEVEL, max(table[-1], MUSCLE_LEVEL)
        table[knee:] = np.linspace(table[knee], white, 256 - knee)
        return cv2.LUT(plane, table.clip(0, 255).round().astype(np.uint8))


HU_WINDOW = Window(air=-1000, water=0)


def estimate_window(segmentation: BodySegmentation) -> Window:
    """Estimate the gray levels of air and water in 8-bit images from their `segmentation`."""
    tissue = segmentation.sample_soft_tissue(5)
    if tissue.size == 0:
        return Window(0, 255)
    fat_level, bright_level = np.percentile(tissue, [10, 75]).tolist()
    saturated_fraction = (tissue >= _SATURATED_LEVEL).mean()
    air = _estimate_air_level(segmentation)
    if is_tight_crop(segmentation.tissue) and air > _MIN_DENSE_LUNG_FRACTION * bright_level:
        is_saturated = saturated_fraction > _SATURATED_FRACTIONS[0]
        air = _correct_air_level(
            air, segmentation.thumbnails, None if is_saturated else fat_level, bright_level
        )
    bright_hu = float(np.interp(saturated_fraction, _SATURATED_FRACTIONS, _BRIGHT_TISSUE_HU))
    return Window(air, air + (bright_level - air) * 1000 / (1000 + bright_hu))


def _estimate_air_level(segmentation: BodySegmentation) -> float:
    thumbnails, exterior = segmentation.thumbnails, ~segmentation.body
    ring = thumbnails[erode_masks(exterior, 3) & ~erode_masks(exterior, 13)]
    cavities = thumbnails[segmentation.cavities]
    unpadded = ring[ring > PADDING_LEVEL]
    min_count = max(_MIN_UNPADDED_RING_FRACTION * ring.size, _MIN_EXTERIOR_FRACTION * exterior.size)
    if unpadded.size > min_count:
        # The mode ignores the table and clothes, whose levels are higher and dispersed.
        counts = np.convolve(np.bincount(unpadded, minlength=256), [1, 2, 3, 2, 1], "same")
        # The darkest lung is an upper bound for air.
        return float(min(counts.argmax(), np.percentile(cavities, 2) if cavities.size else 255))
    if cavities.size == 0 or np.percentile(cavities, 0.5) < _MAX_CLIPPED_AIR_LEVEL:
        return 0  # the window's lower bound is air
    # No exterior is visible. Diseased lung may contain no pure air, but the trachea does.
    return float(np.percentile(thumbnails[erode_masks(segmentation.body, 3)], 0.02))


def _correct_air_level(
    air: float, thumbnails: np.ndarray, fat: float | None, muscle: float
) -> float:
    """Return a lower level if `air` is in fact lung, as in a tight crop of diffuse ground glass.

    Args:
        air: The level of the exterior, which in such a crop is lung that reaches the image's edge.
        thumbnails: uint8 `[slice, row, column]`.
        fat: The level of fat, or None if soft tissue is saturated.
        muscle: The level of muscle.
    """
    if fat is not None and muscle - fat <= _MAX_FAT_CONTRAST * (muscle - air):
        return air
    airways = min(_measure_darkest_level(thumbnails), air)
    if fat is None:
        return airways if air - airways > _MIN_AIRWAY_CONTRAST * (muscle - airways) else air
    if muscle - fat <= _MAX_FAT_CONTRAST * (muscle - airways):
        return airways
    # No airway is visible, so the scale is extrapolated from fat and muscle.
    extrapolated = muscle - (muscle - fat) / _TYPICAL_FAT_CONTRAST
    return max(extrapolated, 0) if airways > _MIN_DENSE_LUNG_FRACTION * muscle else airways


def _measure_darkest_level(thumbnails: np.ndarray) -> float:
    """Return the level of the darkest 2 x 2 blocks, apart from black padding at the edges."""
    levels = []
    for thumbnail in thumbnails:
        labels = cv2.connectedComponents((thumbnail <= PADDING_LEVEL).view(np.uint8))[1]
        edge_labels = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
        is_padding = (labels > 0) & np.isin(labels, edge_labels)
        is_valid = cv2.dilate(is_padding.view(np.uint8), _PADDING_DILATION_KERNEL) == 0
        levels.append(cv2.dilate(thumbnail, _AIRWAY_KERNEL)[is_valid])
    valid_levels = np.concatenate(levels)
    return float(np.percentile(valid_levels, 0.02)) if valid_levels.size else 0
