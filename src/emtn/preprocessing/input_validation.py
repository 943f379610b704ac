"""Checks that a scan shows a chest in a usable window, and that it covers both lungs."""

import cv2
import numpy as np

from emtn.core.errors import InputError, NoLungsError
from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO, LUNG_CHANNEL
from emtn.core.scan import Scan
from emtn.preprocessing.body_segmentation import (
    BodySegmentation,
    segment_body_slice,
)
from emtn.preprocessing.crop_resize import CropResize
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.preprocessing.lung_shape import MAX_EDGE_LUNG_FRACTION, MAX_END_SLICE_FRACTION
from emtn.preprocessing.margins import PADDING_LEVEL
from emtn.preprocessing.slice_transform import SliceTransform

# Lung detection, on the slab with the most lung.
_MIN_LUNG_FRACTION = 0.02  # of the ROI
_MIN_LUNG_MM2 = 1500
_MIN_RELATIVE_CONFIDENCE = 0.6  # of the model's reference lung logit
_CONFIDENCE_SLAB_COUNT = 6

# Chest appearance. Densities are relative: air is 0 and water is 1.
_MAX_AIR_DENSITY, _MIN_TISSUE_DENSITY = 0.2, 0.75
_WALL_KERNELS_PER_SLAB = 28  # the slab's side divided by the side of the wall's dilation kernel
_MIN_WALL_TISSUE_FRACTION = 0.6  # the remainder may be partial volume with the diaphragm
_MAX_INTERMEDIATE_FRACTION = 0.25  # outside the lungs, CT is almost all air or tissue
_MIN_EXTERIOR_AIR_FRACTION = 0.03
_MAX_LUNG_SOLIDITY = 0.88  # the mediastinum occupies part of the convex hull of two lungs

# Lungs that are masked or clipped to the background level.
_MIN_BACKGROUND_FRACTION = 0.25
_MIN_MASKED_BACKGROUND_FRACTION = 0.6
_MIN_MASKED_MEDIAN_LEVEL = 12
_MAX_MASKED_MEDIAN_FRACTION = 0.6  # of the level of the brightest vessels
_MIN_CAVITY_FRACTION = 0.04  # of a thumbnail

# Inverted images.
_BORDER_OFFSET = 2  # pixels from the edge of a thumbnail
_MAX_DARK_CORNER_FRACTION = 0.1
_MIN_INVERTED_CAVITY_FRACTION = 0.08

# Unusable windows.
_MAX_BLACK_LUNG_LEVEL, _MAX_BLACK_LUNG_FRACTION = 2, 0.6
_MAX_TISSUE_SPREAD = 0.24  # relative density; fat and muscle differ by 0.15
_MIN_SATURATED_FAT_LEVEL = 250
_TYPICAL_AIR_LEVEL = 45  # in a lung window of 1500 HU
_MIN_DENSE_LUNG_DENSITY = 0.13

# Partial coverage.
_MAX_PADDING_LEVEL = 1
_LUNG_RIM_KERNEL = np.ones((7, 7), np.uint8)
_MAX_OPEN_RIM_FRACTION = 0.04
_MIN_CONTRALATERAL_WIDTH_FRACTION = 0.5  # of the distance from the midline to the farthest lung

_BLACK_LUNGS_MESSAGE = (
    "the lungs are clipped to black, as in a soft-tissue window, which hides ground-glass opacity"
)
_NO_LUNGS_MESSAGE = "no lungs were found; emtn reads axial chest CT only"
_EXPORT_ADVICE = "export in a lung window, or provide the DICOM files"


def compute_lung_fractions(logits: np.ndarray) -> np.ndarray:
    """Return the lung fraction of each slab of `logits`, uint8 `[slab, channel, S, S]`."""
    lung = logits[:, LUNG_CHANNEL, ::2, ::2] >= LOGIT_ZERO
    return np.array([np.count_nonzero(plane) for plane in lung]) / lung[0].size


def compute_median_lung_logit(logits: np.ndarray) -> float:
    """Return the median positive lung logit of `logits`, uint8 `[slab, channel, S, S]`, or 0."""
    positive = logits[:, LUNG_CHANNEL][logits[:, LUNG_CHANNEL] >= LOGIT_ZERO]
    return (float(np.median(positive)) - LOGIT_ZERO) / LOGIT_SCALE if positive.size else 0.0


def has_confident_lungs(
    transform: SliceTransform,
    logits: np.ndarray,
    lung_fractions: np.ndarray,
    reference_logit: float,
) -> bool:
    """Return whether the network segments enough lung, with about its typical confidence.

    Args:
        transform: The transform that produced the slabs.
        logits: uint8 `[slab, channel, S, S]`.
        lung_fractions: The result of `compute_lung_fractions(logits)`.
        reference_logit: The model's median lung logit on its training data.
    """
    max_fraction = lung_fractions.max()
    indices = np.flatnonzero(lung_fractions >= max_fraction / 2)
    indices = indices[:: -(-len(indices) // _CONFIDENCE_SLAB_COUNT)]
    confidence = max(compute_median_lung_logit(logits[n : n + 1]) for n in indices)
    return bool(
        max_fraction >= _MIN_LUNG_FRACTION
        and max_fraction * transform.crop_resize.size**2 * transform.slab_pixel_mm2 >= _MIN_LUNG_MM2
        and confidence >= _MIN_RELATIVE_CONFIDENCE * reference_logit
    )


def validate_chest(
    scan: Scan, crop_resize: CropResize, slab: np.ndarray, lung: np.ndarray, *, is_confident: bool
) -> None:
    """Check the slab with the most lung, since the network segments any input.

    Args:
        scan: The analyzed scan.
        crop_resize: The transform that produced `slab`.
        slab: uint8 `[S, S]`.
        lung: The slab's predicted lung mask, bool `[S, S]`.
        is_confident: The result of `has_confident_lungs`.

    Raises:
        NoLungsError: If the scan does not show a chest.
        InputError: If it is an 8-bit image stack whose window cannot be measured.
    """
    segmentation = crop_resize.segmentation
    if not scan.in_hu and _is_inverted(segmentation.thumbnails):
        raise NoLungsError(
            f"{scan.name}: the images appear to be negatives, with white air; {_EXPORT_ADVICE}"
        )
    if not (is_confident and _resembles_chest(slab, lung)):
        cause = _describe_hidden_lungs(scan, segmentation)
        raise NoLungsError(f"{scan.name}: {cause or _NO_LUNGS_MESSAGE}")
    if not scan.in_hu and (cause := _describe_window_problem(crop_resize, slab[lung])):
        cause = _describe_hidden_lungs(scan, segmentation) or f"{cause}; {_EXPORT_ADVICE}"
        raise InputError(f"{scan.name}: {cause}")


def is_cut_by_padding(slab: np.ndarray, lung: np.ndarray) -> bool:
    """Return whether the lung borders on the padding around a small field of view.

    Args:
        slab: uint8 `[S, S]`.
        lung: The slab's lung mask, bool `[S, S]`.
    """
    labels = cv2.connectedComponents((slab <= _MAX_PADDING_LEVEL).view(np.uint8))[1]
    is_padding = (labels > 0) & np.isin(labels, labels[np.ix_([0, -1], [0, -1])])
    rim = cv2.dilate(lung.view(np.uint8), _LUNG_RIM_KERNEL) > lung
    return bool(rim.any() and is_padding[rim].mean() > _MAX_OPEN_RIM_FRACTION)


def is_partly_covered(axial_mask: np.ndarray, lung_areas: np.ndarray, midline: float) -> bool:
    """Return whether lung reaches a boundary of the scan, or the scan omits one hemithorax.

    Args:
        axial_mask: `[slice, row, column]`, nonzero on lung.
        lung_areas: The number of lung pixels in each slice.
        midline: The column between the lungs.
    """
    if max(lung_areas[0], lung_areas[-1]) > MAX_END_SLICE_FRACTION * lung_areas.max():
        return True
    lung = axial_mask[lung_areas.argmax()] > 0
    lung_reach = np.abs(np.flatnonzero(lung.any(axis=0)) - midline).max()
    if min(midline, lung.shape[1] - midline) < _MIN_CONTRALATERAL_WIDTH_FRACTION * lung_reach:
        return True
    edges = (lung[0], lung[-1], lung[:, 0], lung[:, -1])
    return any(edge.mean() > MAX_EDGE_LUNG_FRACTION for edge in edges)


def _resembles_chest(slab: np.ndarray, lung: np.ndarray) -> bool:
    densities = cv2.blur(slab, (3, 3)) / WATER_LEVEL
    is_air, is_tissue = densities < _MAX_AIR_DENSITY, densities > _MIN_TISSUE_DENSITY
    kernel = np.ones((len(slab) // _WALL_KERNELS_PER_SLAB,) * 2, np.uint8)
    # Where a small field of view cuts the lungs, padding takes the place of the chest wall.
    padding = cv2.dilate(cv2.erode((slab == 0).view(np.uint8), kernel), kernel, iterations=2)
    wall = cv2.dilate(lung.view(np.uint8), kernel) > (lung | padding)
    if not wall.any() or is_tissue[wall].mean() < _MIN_WALL_TISSUE_FRACTION:
        return False
    if (~is_air & ~is_tissue)[~lung].mean() > _MAX_INTERMEDIATE_FRACTION:
        return False
    # One convex dark region is accepted only within a body that has air around it.
    hull_area = cv2.contourArea(cv2.convexHull(np.argwhere(lung).astype(np.int32)))
    has_exterior = is_air[~lung].mean() > _MIN_EXTERIOR_AIR_FRACTION
    return bool(has_exterior or lung.sum() < _MAX_LUNG_SOLIDITY * hull_area)


def _describe_hidden_lungs(scan: Scan, segmentation: BodySegmentation) -> str | None:
    """Return why a probable chest scan shows no usable lungs, or None if no cause is known."""
    thumbnails = segmentation.thumbnails
    is_background = thumbnails <= thumbnails[:, 0, 0].min() + 1
    foreground = thumbnails[~is_background]
    if is_background.mean() < _MIN_BACKGROUND_FRACTION or not foreground.size:
        return None
    if (
        not scan.in_hu
        and _measure_cavity_fraction(thumbnails, PADDING_LEVEL, is_background)
        > _MIN_CAVITY_FRACTION
    ):
        return f"{_BLACK_LUNGS_MESSAGE}; {_EXPORT_ADVICE}"
    # Without a chest wall, the foreground is dark parenchyma with a few bright vessels.
    max_median = _MAX_MASKED_MEDIAN_FRACTION * np.percentile(foreground, 99.5)
    if (
        is_background.mean() > _MIN_MASKED_BACKGROUND_FRACTION
        and np.median(foreground) > _MIN_MASKED_MEDIAN_LEVEL
        # Noise in the air around a solid object is excluded, as it would lower the median.
        and np.median(foreground[foreground > _MIN_MASKED_MEDIAN_LEVEL]) < max_median
    ):
        return "everything outside the lungs appears to be blanked out; provide the unmasked scan"
    return None


def _is_inverted(thumbnails: np.ndarray) -> bool:
    """Return whether a dark body with large bright cavities lies on a bright background."""
    inverted = thumbnails.max() - thumbnails
    threshold = float(inverted.max()) / 2
    border = [_BORDER_OFFSET, -1 - _BORDER_OFFSET]
    corners, top_row = inverted[:, border][..., border], inverted[:, _BORDER_OFFSET]
    if (corners > threshold).mean() > _MAX_DARK_CORNER_FRACTION or np.median(top_row) > threshold:
        return False
    fraction = _measure_cavity_fraction(inverted, threshold, inverted < threshold)
    return fraction > _MIN_INVERTED_CAVITY_FRACTION


def _measure_cavity_fraction(thumbnails: np.ndarray, threshold: float, mask: np.ndarray) -> float:
    """Return the largest fraction of any thumbnail that is both cavity and within `mask`."""
    cavities = np.array([segment_body_slice(thumbnail, threshold)[2] for thumbnail in thumbnails])
    return float((cavities & mask).mean(axis=(1, 2)).max())


def _describe_window_problem(crop_resize: CropResize, lung_levels: np.ndarray) -> str | None:
    """Return why the gray levels do not determine lung density, or None if they do."""
    if (lung_levels <= _MAX_BLACK_LUNG_LEVEL).mean() > _MAX_BLACK_LUNG_FRACTION:
        return _BLACK_LUNGS_MESSAGE
    window, tissue = crop_resize.window, crop_resize.segmentation.sample_soft_tissue(3)
    fat, muscle = np.percentile(tissue, [10, 75]) if tissue.size else (0, 0)
    if muscle - fat > _MAX_TISSUE_SPREAD * (window.water - window.air):
        return (
            f"the gray levels of fat ({fat:.0f}) and muscle ({muscle:.0f}) are too far apart for a "
            "linear CT window; the images appear to be equalised or enhanced"
        )
    # If all soft tissue is saturated, the window's upper bound is unknown. Standard lung windows
    # start well below air; in any other window, healthy lung can appear dense.
    is_dense = np.percentile(lung_levels, 25) > _MIN_DENSE_LUNG_DENSITY * WATER_LEVEL
    if fat > _MIN_SATURATED_FAT_LEVEL and window.air < _TYPICAL_AIR_LEVEL / (1 if is_dense else 2):
        return (
            "the window is too narrow to determine lung density: soft tissue is saturated, and "
            f"air has the gray level {window.air:.0f}"
        )
    return None
