"""Lung localization: a network pass over a few slices that sets the ROI and the orientation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from emtn.core.geometry import ImageGeometry
from emtn.core.logits import LOGIT_ZERO, LUNG_CHANNEL, get_thoracic_channels
from emtn.core.scan import Scan
from emtn.preprocessing.body_segmentation import segment_body
from emtn.preprocessing.crop_resize import CropResize
from emtn.preprocessing.orientation import estimate_quarter_turns
from emtn.preprocessing.roi import RoiMode, compute_lung_box
from emtn.preprocessing.roll import estimate_roll
from emtn.preprocessing.slice_transform import SliceTransform

_SAMPLED_SLICE_COUNT = 8
_MIN_CAVITY_FRACTION = 0.05  # of the largest cavity area, for a slice to be sampled
_MIN_COMPONENT_FRACTION = 0.05  # of the largest lung component, to be enclosed by the ROI
_MAX_MAGNIFICATION = 3  # by area; above it the localization is repeated within the ROI


@dataclass(frozen=True, kw_only=True)
class LocalizationNetwork:
    """What localization requires of a model."""

    # Maps uint8 `[N, S, S]` to logits `[N, channel, S, S]` and rotation log-probabilities `[N, 4]`.
    predict: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    channels: tuple[str, ...]
    image_size: int
    roi_mode: RoiMode
    slab_mm: float


def localize_lungs(scan: Scan, network: LocalizationNetwork, *, may_rotate: bool) -> SliceTransform:
    """Choose the ROI and the in-plane rotation with which the network receives `scan`.

    Args:
        scan: The scan to analyze.
        network: The model's localization pass and input settings.
        may_rotate: Whether to rotate a chest that is not upright in the scan's axial view.
    """
    transform, indices = _create_body_transform(scan, network)
    if network.roi_mode != "predicted":
        return transform
    logits, rotation_scores = network.predict(transform.extract_slabs(scan, indices))
    if may_rotate:
        geometry = _undo_roll(scan, transform, network)
        if geometry is None and (turns := estimate_quarter_turns(logits, rotation_scores)):
            geometry = scan.grid.with_rotation(-turns)
        if geometry is not None:
            return localize_lungs(replace(scan, grid=geometry), network, may_rotate=False)
    transform = fit_roi_to_lungs(transform, logits, network.channels)
    min_area = np.prod(transform.canvas_body_box.shape) / _MAX_MAGNIFICATION
    if np.prod(transform.crop_resize.box.shape) < min_area:
        logits = network.predict(transform.extract_slabs(scan, indices))[0]
        transform = fit_roi_to_lungs(transform, logits, network.channels)
    return replace(transform, slab_mm=network.slab_mm)


def fit_roi_to_lungs(
    transform: SliceTransform, logits: np.ndarray, channels: tuple[str, ...]
) -> SliceTransform:
    """Return `transform` with an ROI that encloses the lungs and the pleural findings.

    Args:
        transform: The transform that produced the slabs.
        logits: uint8 `[slab, channel, S, S]`.
        channels: The names of the channels of `logits`.
    """
    footprint = (logits.max(axis=0)[get_thoracic_channels(channels)] >= LOGIT_ZERO).any(axis=0)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(footprint.view(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA]
    areas[0] = 0  # background
    lungs = (areas > _MIN_COMPONENT_FRACTION * areas.max())[labels].view(np.uint8)
    box = compute_lung_box(transform.resize_to_canvas(lungs), transform.canvas_body_box)
    return replace(transform, crop_resize=replace(transform.crop_resize, box=box))


def is_cut_by_roi(transform: SliceTransform, logits: np.ndarray) -> bool:
    """Return whether lung in `logits` touches an ROI edge that is not an edge of the canvas.

    Args:
        transform: Defines the ROI and the canvas.
        logits: Quantized logits of the ROI, `[slab, channel, S, S]`.
    """
    box, (row_count, column_count) = transform.crop_resize.box, transform.canvas_shape
    lung = logits[:, LUNG_CHANNEL]
    edges = (lung[:, 0], lung[:, -1], lung[:, :, 0], lung[:, :, -1])
    is_interior = (box.top > 0, box.bottom < row_count, box.left > 0, box.right < column_count)
    return any(
        interior and edge.max() >= LOGIT_ZERO
        for edge, interior in zip(edges, is_interior, strict=True)
    )


def _undo_roll(
    scan: Scan, transform: SliceTransform, network: LocalizationNetwork
) -> ImageGeometry | None:
    """Return the upright geometry of a rolled chest, or None if the network confirms no roll."""
    segmentation = transform.crop_resize.segmentation
    body = segmentation.body[segmentation.is_chest]
    image = (segmentation.thumbnails[segmentation.is_chest] * body).mean(axis=0)
    height, width = scan.grid.axial_spacing[1:] * segmentation.field.shape
    if not (degrees := estimate_roll(image, body.mean(axis=0), width / height)):
        return None
    rolled = replace(scan, grid=replace(scan.grid, roll_degrees=degrees))
    transform, indices = _create_body_transform(rolled, network)
    turns = estimate_quarter_turns(*network.predict(transform.extract_slabs(rolled, indices)))
    return None if turns is None else rolled.grid.with_rotation(-turns)


def _create_body_transform(
    scan: Scan, network: LocalizationNetwork
) -> tuple[SliceTransform, np.ndarray]:
    """Return the contour-based transform, and indices of slices that probably span the lungs."""
    segmentation = segment_body(scan)
    crop_resize = CropResize.from_scan(
        scan, segmentation, size=network.image_size, region=network.roi_mode
    )
    areas = segmentation.cavity_areas
    aerated = np.flatnonzero(areas >= _MIN_CAVITY_FRACTION * areas.max())
    bin_edges = np.linspace(aerated[0], aerated[-1], _SAMPLED_SLICE_COUNT + 1)
    bin_centers = np.unique(((bin_edges[1:] + bin_edges[:-1]) / 2).round().astype(int))
    box = crop_resize.box
    transform = SliceTransform(scan.grid, crop_resize, box, (box.left + box.right) / 2)
    return transform, segmentation.slice_indices[bin_centers]
