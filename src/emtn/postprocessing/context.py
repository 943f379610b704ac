"""The data that post-processing steps modify, and operations on its components.

Components are found at half resolution, for speed. Such arrays are called *coarse*.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emtn.core.components import Component
from emtn.core.findings import FINDINGS, ParentRegion
from emtn.core.logits import LESION_CHANNEL, LOGIT_ZERO, LUNG_CHANNEL

_ASSUMED_LUNG_HEIGHT_MM = 250
_MAX_CONTIGUOUS_SPACING_MM = 15.5  # above it, adjacent slabs are treated as independent


@dataclass(eq=False, repr=False, kw_only=True)
class PostprocessingContext:
    """One scan's mask logits, which the steps modify in place."""

    logits: np.ndarray  # uint8 [slab, channel, S, S]
    channels: tuple[str, ...]
    pixel_mm2: float
    positions_mm: np.ndarray | None  # of each slab; None if the slice spacing is unknown

    @cached_property
    def estimated_positions_mm(self) -> np.ndarray:
        """`positions_mm`; if unknown, the slabs with lung are assumed to span an adult's lungs."""
        if self.positions_mm is not None:
            return self.positions_mm
        has_lung = self.logits[:, LUNG_CHANNEL].max(axis=(1, 2)) >= LOGIT_ZERO
        return np.arange(len(self.logits)) * _ASSUMED_LUNG_HEIGHT_MM / max(int(has_lung.sum()), 1)

    @property
    def spacing_mm(self) -> float:
        """The median distance between slabs; infinite for a single slab."""
        positions = self.estimated_positions_mm
        return float(np.median(np.diff(positions))) if len(positions) > 1 else np.inf

    @property
    def is_contiguous(self) -> bool:
        """Whether adjacent slabs are close enough to show the same structures."""
        safety_factor = 2 if self.positions_mm is None else 1
        return self.spacing_mm <= _MAX_CONTIGUOUS_SPACING_MM / safety_factor

    @property
    def coarse_pixel_mm2(self) -> float:
        return 4 * self.pixel_mm2

    @property
    def lung_logits(self) -> np.ndarray:
        return self.logits[:, LUNG_CHANNEL]

    @property
    def lesion_logits(self) -> np.ndarray:
        return self.logits[:, LESION_CHANNEL]

    def get_finding_logits(self, finding: str) -> np.ndarray:
        """Return a view `[slab, S, S]` of the channel named `finding`."""
        return self.logits[:, self.channels.index(finding)]

    def compute_lung_mask(self) -> np.ndarray:
        """Return the coarse lung mask."""
        return threshold_coarse(self.lung_logits)

    def compute_lesion_mask(self) -> np.ndarray:
        """Return the coarse mask of the lesions within the lung."""
        return self.compute_lung_mask() & threshold_coarse(self.lesion_logits)

    def compute_finding_mask(self, finding: str) -> np.ndarray:
        """Return the coarse mask of `finding` within its parent region."""
        mask = threshold_coarse(self.get_finding_logits(finding))
        if finding not in FINDINGS:  # a user's finding may lie anywhere
            return mask
        is_lesion = FINDINGS[finding].parent is ParentRegion.LESION
        parent = self.compute_lesion_mask() if is_lesion else ~self.compute_lung_mask()
        return parent & mask


def threshold_coarse(logits: np.ndarray) -> np.ndarray:
    """Return the coarse bool mask of the positive `logits`, uint8 `[slab, S, S]`."""
    return logits[:, ::2, ::2] >= LOGIT_ZERO


def sample_component(logits: np.ndarray, component: Component) -> np.ndarray:
    """Return the values of `logits`, `[slab, S, S]`, at the voxels of a coarse `component`."""
    return logits[:, ::2, ::2][component.box][component.mask]


def fill_component(logits: np.ndarray, component: Component, value: int = 0) -> None:
    """Set `logits` to `value` on the 3 x 3 pixels around each coarse voxel of `component`.

    `logits` is `[slab, S, S]`, at twice the in-plane resolution of `component`.
    """
    slabs, rows, columns = (
        indices + span.start
        for indices, span in zip(np.nonzero(component.mask), component.box, strict=True)
    )
    offsets = np.arange(-1, 2)
    rows = (2 * rows[:, None, None] + offsets[:, None]).clip(0)
    columns = (2 * columns[:, None, None] + offsets).clip(0)
    logits[slabs[:, None, None], rows, columns] = value


def clear_empty_slabs(logits: np.ndarray, coarse_mask: np.ndarray) -> None:
    """Zero `logits` on slabs where `coarse_mask` is empty: subsampling hides isolated pixels."""
    logits[~coarse_mask.any(axis=(1, 2))] = 0
