"""Detection of padding that is denser than air.

Such padding encloses the air around the patient, which body segmentation would count as lung.
"""

from collections.abc import Callable

import numpy as np

from emtn.core.geometry import ImageGeometry

AIR_HU = -1024
_MAX_AIR_HU = -950
_MAX_NOISY_AIR_HU = -900
_MIN_TISSUE_HU = -200
_MAX_WINDOW_TOP_HU = 500
_MIN_TISSUE_FRACTION = 0.12  # of the pixels inside the padding
_MIN_MARGIN_AIR_FRACTION = 0.5
_MARGIN_KERNEL_SHAPE = (7, 7)
_CORNER_SIZE_PIXELS = 6
_MAX_NOISE_HU = 25
_NOISE_TOLERANCE_SIGMAS = 5
_SAMPLED_SLICE_COUNT = 7

_PaddingDetector = Callable[[np.ndarray], np.ndarray]  # maps a slice in HU to its padding mask


def keep_border_components(mask: np.ndarray) -> np.ndarray:
    """Return the 4-connected components of `mask` `[row, column]` that touch the image border."""
    import cv2

    count, labels = cv2.connectedComponents(mask.astype(np.uint8), connectivity=4)
    touches_border = np.zeros(count, bool)
    touches_border[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = True
    touches_border[0] = False
    return touches_border[np.asarray(labels, np.int32)]


def replace_padding_with_air(hu: np.ndarray, geometry: ImageGeometry) -> np.ndarray | None:
    """Remove undeclared padding, such as the zeros that resampling adds around a scan.

    Args:
        hu: int16 voxels `[k, j, i]` in HU.
        geometry: The geometry of `hu`.

    Returns:
        A copy of `hu` with the padding set to `AIR_HU`, or None if there is no such padding.
    """
    axial = geometry.to_axial(hu)
    indices = np.unique(np.linspace(0, len(axial) - 1, _SAMPLED_SLICE_COUNT).astype(int))
    ends = (slice(_CORNER_SIZE_PIXELS), slice(-_CORNER_SIZE_PIXELS, None))
    corners = np.stack([axial[indices, rows, columns] for rows in ends for columns in ends])
    corners = corners.reshape(4 * len(indices), -1)
    dense_corners = corners[corners.min(axis=1) > _MAX_AIR_HU]
    if not len(dense_corners):
        return None
    slices = axial[indices]
    detect = _fit_constant_padding(dense_corners, slices) or _fit_noisy_padding(corners, slices)
    if detect is None:
        return None
    result = hu.copy()
    for plane in geometry.to_axial(result):
        plane[detect(plane)] = AIR_HU
    return result


def _fit_constant_padding(corners: np.ndarray, slices: np.ndarray) -> _PaddingDetector | None:
    constant_values = corners[corners.min(axis=1) == corners.max(axis=1), 0]
    if not constant_values.size:
        return None
    value = np.sort(constant_values)[len(constant_values) // 2]
    if value == slices.max() and value < _MAX_WINDOW_TOP_HU:  # tissue, clipped to a lung window
        return None

    def detect_padding(plane: np.ndarray) -> np.ndarray:
        return keep_border_components(plane == value)

    interior = np.concatenate([plane[~detect_padding(plane)] for plane in slices])
    # In a scan masked to the lungs there is no other tissue, and the fill is the chest wall.
    return detect_padding if interior.size and _contains_body(interior) else None


def _fit_noisy_padding(corners: np.ndarray, slices: np.ndarray) -> _PaddingDetector | None:
    """Unlike tissue in the corners of a cropped scan, padding is adjacent to external air."""
    import cv2

    mean_hu, noise_hu = corners.mean(), corners.std()
    if noise_hu > _MAX_NOISE_HU:
        return None
    # Require the value on every slice, so that the mask does not extend into an adjacent shoulder.
    is_near_mean = np.abs(slices - mean_hu) <= _NOISE_TOLERANCE_SIGMAS * noise_hu + 1
    padding = keep_border_components(is_near_mean.all(axis=0))
    dilated = cv2.dilate(padding.view(np.uint8), np.ones(_MARGIN_KERNEL_SHAPE, np.uint8))
    margin = slices[:, dilated > padding]
    if not margin.size or (margin < _MAX_NOISY_AIR_HU).mean() < _MIN_MARGIN_AIR_FRACTION:
        return None
    return (lambda plane: padding) if _contains_body(slices[:, ~padding]) else None


def _contains_body(hu: np.ndarray) -> bool:
    return bool((hu > _MIN_TISSUE_HU).mean() > _MIN_TISSUE_FRACTION)
