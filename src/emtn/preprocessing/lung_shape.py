"""Orientation and completeness of the lungs, from the Legendre moments of their mask.

The moments are taken over the mask's bounding box, so they need no voxel spacing. They encode the
apices and the diaphragm, the spine, and the impressions of the heart and the aorta.
`benchmarks/lung_shape.py` fits the weights.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from emtn.core.findings import ParentRegion, select_findings
from emtn.core.logits import LOGIT_ZERO, LUNG_CHANNEL

MAX_END_SLICE_FRACTION = 0.15  # of the largest lung cross-section, for the lungs to be whole
MAX_EDGE_LUNG_FRACTION = 0.1  # of one edge of the slice, likewise
WEIGHTS_FILE = Path(__file__).parents[1] / "models" / "lung_shape.npz"
MOMENT_DEGREES = (4, 4, 6)  # along slices, rows and columns
REGIONS = (("right", "upper"), ("right", "lower"), ("left", "upper"), ("left", "lower"))
_MIN_VALLEY_DEPTH_FRACTION = 0.4  # of the lower adjacent peak of the column profile
_MIN_VALLEY_PROMINENCE = 0.04  # of the profile's maximum
_VALLEY_FLOOR_FRACTION = 0.8  # of the valley's depth
_MASK_SIZE = 64
_MIN_SLAB_COUNT, _MIN_PARTIAL_HEIGHT_MM = 6, 100
_MIN_PROFILE_FRACTION = 0.01  # of a profile's maximum; stray voxels do not extend the box


class OrientationEvidence(NamedTuple):
    """Log-odds that an axis of the axial view has its conventional direction."""

    superior: float  # slices increase toward the head; independent of the other axes
    posterior: float  # rows increase toward the back; independent of the other axes
    left: float  # columns increase toward the patient's left, given the other two axes
    right_lung: float  # for a single lung: its medial surface faces increasing columns


@dataclass(frozen=True, eq=False, kw_only=True)
class LungShape:
    """The lungs at low resolution, as the network received them."""

    masks: np.ndarray  # bool [slab, row, column], over the ROI
    moments: np.ndarray
    slab_count: int  # of those with lung
    height_mm: float | None
    is_whole: bool  # the scan extends beyond the apex and the base, and the lungs' sides
    has_two_lungs: bool

    @property
    def shows_orientation(self) -> bool:
        """Whether the lungs are covered well enough for the regressions, fitted on 3D shapes."""
        is_tall = self.height_mm is not None and self.height_mm >= _MIN_PARTIAL_HEIGHT_MM
        return self.slab_count >= _MIN_SLAB_COUNT and (self.is_whole or is_tall)

    @classmethod
    def from_masks(cls, masks: np.ndarray, positions_mm: np.ndarray | None) -> LungShape:
        """Describe non-empty `masks`, whose slabs are at `positions_mm` if those are known."""
        areas = masks.sum(axis=(1, 2))
        indices = np.flatnonzero(areas)
        widest = masks[areas.argmax()]
        edge_fraction = max(
            widest[[0, -1]].mean(axis=1).max(), widest[:, [0, -1]].mean(axis=0).max()
        )
        return cls(
            masks=masks,
            moments=compute_moments(masks, positions_mm),
            slab_count=len(indices),
            height_mm=None if positions_mm is None else float(np.ptp(positions_mm[indices])),
            is_whole=bool(
                areas[[0, -1]].max() <= MAX_END_SLICE_FRACTION * areas.max()
                and edge_fraction <= MAX_EDGE_LUNG_FRACTION
            ),
            has_two_lungs=find_mediastinum_column(masks) is not None,
        )


def describe_lung_shape(
    logits: np.ndarray, channels: tuple[str, ...], positions_mm: np.ndarray | None
) -> LungShape | None:
    """Return the shape of the aerated thorax, or None if there is no lung.

    Findings outside the lung that rule out `normal` count as lung: they report the defect already.

    Args:
        logits: uint8 `[slab, channel, S, S]`.
        channels: The names of the channels of `logits`.
        positions_mm: The slabs' positions, if they are known.
    """
    stride = max(logits.shape[-1] // _MASK_SIZE, 1)
    masks = logits[:, LUNG_CHANNEL, ::stride, ::stride] >= LOGIT_ZERO
    if not masks.any():
        return None
    for spec in select_findings(channels):
        if spec.parent is ParentRegion.OUTSIDE_LUNG and spec.excludes_normal:
            masks |= logits[:, channels.index(spec.key), ::stride, ::stride] >= LOGIT_ZERO
    return LungShape.from_masks(masks, positions_mm)


def compute_moments(lungs: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
    """Return the Legendre moments of a mask, normalized by its volume, `[5, 5, 7]`.

    Args:
        lungs: A non-empty bool mask `[slice, row, column]`.
        positions: The slices' ascending positions in any unit, or None if they are uniform.
    """
    moments = lungs.astype(np.float32)
    profiles = [moments.sum(axis=axes) for axes in ((1, 2), (0, 2), (0, 1))]
    for axis, (profile, degree) in enumerate(zip(profiles, MOMENT_DEGREES, strict=True)):
        coordinates = np.arange(len(profile), dtype=float)
        if axis == 0 and positions is not None:
            coordinates = positions
        widths = np.gradient(coordinates) if len(coordinates) > 1 else np.ones(1)
        first, last = np.flatnonzero(profile >= _MIN_PROFILE_FRACTION * profile.max())[[0, -1]]
        start, stop = coordinates[first] - widths[first] / 2, coordinates[last] + widths[last] / 2
        normalized = 2 * (coordinates - start) / (stop - start) - 1
        basis = legvander(normalized, degree) * (widths * (np.abs(normalized) < 1))[:, None]
        moments = np.einsum("i...,ij->...j", moments, basis.astype(np.float32), optimize=True)
    return moments / moments[0, 0, 0]


def find_mediastinum_column(lungs: np.ndarray) -> float | None:
    """Return the column between two lungs in `lungs`, bool `[slab, row, column]`; None for one."""
    profile = lungs.sum(axis=(0, 1))
    peaks = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    depths = peaks - profile
    deepest = int(depths.argmax())
    min_depth = max(
        _MIN_VALLEY_DEPTH_FRACTION * peaks[deepest], _MIN_VALLEY_PROMINENCE * profile.max()
    )
    if depths[deepest] <= min_depth:
        return None
    return float(np.flatnonzero(depths > _VALLEY_FLOOR_FRACTION * depths[deepest]).mean() + 0.5)


def flip_moments(moments: np.ndarray, axis: int) -> np.ndarray:
    """Return the moments of the mask flipped along `axis`: odd degrees change their sign."""
    return moments * (-1) ** np.indices(moments.shape[-3:])[axis]


def estimate_orientation(moments: np.ndarray) -> OrientationEvidence:
    """Apply the four logistic regressions to the result of `compute_moments`."""
    return OrientationEvidence(*(_load_weights()["orientation"] @ moments.ravel()).tolist())


def estimate_missing_regions(moments: np.ndarray) -> np.ndarray:
    """Return the log-odds `[4]` that a lobe-sized part of each of `REGIONS` is missing.

    Args:
        moments: Of two upright lungs that the scan covers from apex to base.
    """
    weights = _load_weights()
    hidden = (moments.ravel() @ weights["hidden"] + weights["hidden_bias"]).clip(0)
    return hidden @ weights["output"] + weights["output_bias"]


@cache
def _load_weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS_FILE) as archive:
        return dict(archive)
