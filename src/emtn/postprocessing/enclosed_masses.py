"""Steps that restore large masses. On one slab these resemble the diaphragm dome or the stomach.

The network therefore leaves them out of the lung, but unlike those they have lung below them.
"""

import cv2
import numpy as np

from emtn.core.components import Component, find_components
from emtn.core.logits import NESTED_CHANNELS
from emtn.postprocessing.context import PostprocessingContext, fill_component

_MAX_MASS_ASPECT_RATIO = 1.5  # length along z over width
_MAX_NON_LUNG_FRACTION = 0.2  # of a mass's footprint, on the slabs that bound it
_MAX_MASS_LENGTH_MM = 100  # along z
_BORDER_WIDTH = 2  # coarse pixels


def fill_enclosed_finding(context: PostprocessingContext, *, finding: str) -> None:
    """Fill each hole in the lung of `context` that `finding` caps, with lung above and below it."""
    if not context.is_contiguous:
        return
    lung = context.compute_lung_mask()
    spacing_pixels = context.spacing_mm / context.coarse_pixel_mm2**0.5
    for cap in find_components(context.compute_finding_mask(finding)):
        for hole in _find_capped_holes(cap, lung, spacing_pixels):
            _fill_hole(context, hole, finding)
            lung[hole.box] |= hole.mask


def fill_round_holes(
    context: PostprocessingContext, *, finding: str, min_diameter_mm: float, min_lung_border: float
) -> None:
    """Label as `finding` each round hole that has lung above it, below it and around it.

    Args:
        context: Modified in place. Nothing is filled unless it is contiguous.
        finding: The channel of masses.
        min_diameter_mm: Of a disc that fits in the hole. Hilar vessels are narrower.
        min_lung_border: The fraction of its in-plane border that must be lung. The heart and the
            aortic arch have lung on one side only.
    """
    if not context.is_contiguous:
        return
    lung = context.compute_lung_mask()
    gaps = _find_axial_gaps(lung, int(_MAX_MASS_LENGTH_MM / context.spacing_mm))
    disc = _create_disc(round(min_diameter_mm / context.coarse_pixel_mm2**0.5 / 2))
    border_kernel = _create_disc(_BORDER_WIDTH)
    cores = np.stack(
        [cv2.morphologyEx(plane, cv2.MORPH_OPEN, disc) for plane in gaps.view(np.uint8)]
    )
    for core in find_components(cores.view(bool)):
        span, *area = core.box
        mask = np.zeros_like(cores[span])
        mask[:, *area] = core.mask
        dilated = np.stack([cv2.dilate(plane, border_kernel) for plane in mask])
        if lung[span][dilated > mask].mean() >= min_lung_border:
            hole = gaps[span] & dilated.view(bool)
            box = span, *(slice(0, size) for size in hole.shape[1:])
            _fill_hole(context, Component(box, hole, int(hole.sum())), finding)


def _fill_hole(context: PostprocessingContext, hole: Component, finding: str) -> None:
    for channel in (*NESTED_CHANNELS, finding):
        fill_component(context.get_finding_logits(channel), hole, 255)


def _create_disc(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)


def _find_axial_gaps(lung: np.ndarray, max_slab_count: int) -> np.ndarray:
    """Return the runs along z, of up to `max_slab_count` slabs, that separate two lung voxels."""
    padded = np.pad(lung.reshape(len(lung), -1).view(np.uint8), [(max_slab_count,) * 2, (0, 0)])
    kernel = np.ones((max_slab_count | 1, 1), np.uint8)
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, kernel)[max_slab_count:-max_slab_count]
    return closed.reshape(lung.shape) > lung


def _find_capped_holes(cap: Component, lung: np.ndarray, spacing_pixels: float) -> list[Component]:
    """Return the non-lung components that overlap `cap` in plane and have lung at both ends."""
    span, *area = cap.box
    footprint = cap.mask.any(axis=0)
    max_distance = 2 + int(_MAX_MASS_ASPECT_RATIO * np.sqrt(footprint.sum()) / spacing_pixels)
    widest = span.start + int(cap.mask.sum(axis=(1, 2)).argmax())
    non_lung_areas = (footprint & ~lung[:, *area]).sum(axis=(1, 2))
    bounds = np.flatnonzero(non_lung_areas < _MAX_NON_LUNG_FRACTION * footprint.sum())
    bounds = bounds[np.abs(bounds - widest) <= max_distance]
    below, above = bounds[bounds < widest], bounds[bounds > widest]
    # A cap adjoins lung on one side and the hole on the other.
    if not (below.size and above.size and 1 in (widest - below[-1], above[0] - widest)):
        return []
    interior = slice(below[-1] + 1, above[0])
    cylinder = np.zeros_like(lung)
    cylinder[interior, *area] = footprint
    # The in-plane extent is bounded by the height, so that the fill does not enter the hilum.
    distances = cv2.distanceTransform((~cylinder[widest]).view(np.uint8), cv2.DIST_L2, 3)
    is_near = distances < (above[0] - below[-1] - 1) * spacing_pixels / 3
    enclosed = np.zeros_like(lung)
    enclosed[interior] = is_near & lung[below[-1]] & lung[above[0]] & ~lung[interior]
    return [hole for hole in find_components(enclosed) if cylinder[hole.box][hole.mask].any()]
