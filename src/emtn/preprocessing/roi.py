"""The region of interest (ROI): one in-plane bounding box for the whole scan."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

# `body` and `lung` are derived from contours; `predicted` encloses the network's lung mask.
RoiMode = Literal["body", "lung", "predicted"]

_LUNG_MARGIN_FRACTION = 0.07  # of the lungs' extent, on each side
_MIN_LUNG_BOX_FRACTION = 0.55  # of the body's size; limits the magnification of an apex or base


@dataclass(frozen=True)
class BoundingBox:
    """Pixel bounds within an axial slice. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        """Row count and column count."""
        return self.bottom - self.top, self.right - self.left

    def crop(self, array: np.ndarray) -> np.ndarray:
        """Return a view of `array`, `[..., row, column]`, restricted to this box."""
        return array[..., self.top : self.bottom, self.left : self.right]


def compute_lung_box(lung_mask: np.ndarray, body_box: BoundingBox) -> BoundingBox:
    """Return the bounding box of the lungs with a margin.

    Args:
        lung_mask: `[row, column]`, nonzero where any slice contains lung.
        body_box: Sets the minimum size, and is returned if `lung_mask` is empty.
    """
    if not lung_mask.any():
        return body_box
    size = _MIN_LUNG_BOX_FRACTION * min(body_box.shape)
    edges = []
    for axis, length in enumerate(lung_mask.shape):
        start, stop = find_extent(lung_mask, axis)
        # The width is at least the height, which preserves the aspect ratio of a single lung.
        size = max((stop - start) * (1 + 2 * _LUNG_MARGIN_FRACTION), size)
        center = (start + stop) / 2
        edges += [max(0, round(center - size / 2)), min(length, round(center + size / 2))]
    return BoundingBox(*edges)


def find_extent(mask: np.ndarray, axis: int) -> tuple[float, float]:
    """Return the start and exclusive stop, along `axis`, of a non-empty 2D `mask`."""
    indices = np.flatnonzero(mask.any(axis=1 - axis))
    return float(indices[0]), float(indices[-1] + 1)
