"""Detection of maximum and minimum intensity projections (MIP, MinIP) from voxel statistics."""

import cv2
import numpy as np

from emtn.core.errors import InputError
from emtn.core.scan import Scan

_SAMPLE_COUNT, _MIN_SLICE_COUNT = 7, 9
_SAMPLE_SIZE = 128  # pixels per side, approximately
_MIN_EXTREMUM_FRACTION = 0.004  # of the voxels; below it the scan has too little noise to test
_MAX_EXTREMUM_RATIO = 0.15

# The skewness of the noise in soft tissue was -0.08 to 0.03 in reconstructed slices.
_MIN_MIP_SKEWNESS, _MAX_MINIP_SKEWNESS = 0.07, -0.12
_STANDARD_ERROR_COUNT = 2  # by which a skewness must exceed its limit
_MIN_PROJECTION_SPACING_MM = 3  # thinner slabs that do not overlap are not used as projections
_MUSCLE_HU_RANGE, _MAX_LOCAL_RANGE_HU = (0, 300), 35
_MIN_NOISE_HU, _MAX_NOISE_DEVIATIONS = 1, 4
_MIN_NOISE_SAMPLES = 2000
_UNIFORMITY_KERNEL = np.ones((7, 7), np.uint8)


def reject_intensity_projection(scan: Scan) -> None:
    """Reject a MIP or MinIP that no header identifies.

    Along z, noise produces as many local maxima as minima. If slabs overlap by half or more, each
    maximum occurs in two of them, so a MIP has no strict maxima and a MinIP no strict minima.
    Without overlap, the in-plane noise identifies a projection: the maximum of several slices has
    a positive skewness, and their minimum a negative one.

    Raises:
        InputError: If `scan` is an intensity projection.
    """
    if sign := _classify_by_extrema(scan.axial) or _classify_by_skewness(scan):
        name, abbreviation = ("maximum", "MIP") if sign > 0 else ("minimum", "MinIP")
        raise InputError(
            f"{scan.name}: the voxel statistics indicate a {name} intensity projection "
            f"({abbreviation}), which distorts lung density; provide the original slices"
        )


def _classify_by_extrema(axial: np.ndarray) -> int:
    """Return 1 for an overlapping MIP, -1 for an overlapping MinIP, and otherwise 0."""
    if len(axial) < _MIN_SLICE_COUNT:
        return 0
    maxima, minima = _measure_extremum_fractions(axial)
    rarer, commoner = sorted((maxima, minima))
    if commoner > _MIN_EXTREMUM_FRACTION and rarer < _MAX_EXTREMUM_RATIO * commoner:
        return 1 if maxima < minima else -1
    return 0


def _classify_by_skewness(scan: Scan) -> int:
    """Return 1 for a MIP, -1 for a MinIP, and otherwise 0."""
    geometry, axial = scan.grid, scan.axial
    is_known = geometry.has_spacing and not geometry.has_default_spacing
    if not scan.in_hu or (is_known and geometry.axial_spacing[0] < _MIN_PROJECTION_SPACING_MM):
        return 0
    indices = np.unique((np.linspace(0.2, 0.8, _SAMPLE_COUNT) * len(axial)).astype(int))
    noise = np.concatenate([_sample_noise(axial[index]) for index in indices])
    if noise.size < _MIN_NOISE_SAMPLES or (deviation := noise.std()) < _MIN_NOISE_HU:
        return 0
    noise = noise[np.abs(noise) < _MAX_NOISE_DEVIATIONS * deviation]
    noise -= noise.mean()
    skewness = np.mean(np.square(noise) * noise) / noise.std() ** 3
    margin = _STANDARD_ERROR_COUNT * np.sqrt(6 / noise.size)
    return int(skewness > _MIN_MIP_SKEWNESS + margin) - int(skewness < _MAX_MINIP_SKEWNESS - margin)


def _sample_noise(plane: np.ndarray) -> np.ndarray:
    """Return the high-pass values of `plane`, in HU, where it is uniform soft tissue."""
    plane = np.ascontiguousarray(plane)
    smoothed = cv2.blur(plane, (5, 5))
    low, high = cv2.erode(smoothed, _UNIFORMITY_KERNEL), cv2.dilate(smoothed, _UNIFORMITY_KERNEL)
    is_uniform = (low > _MUSCLE_HU_RANGE[0]) & (high < _MUSCLE_HU_RANGE[1])
    is_uniform &= high - low < _MAX_LOCAL_RANGE_HU
    values = plane[is_uniform]
    if values.size and (values == plane.max()).any():  # clipping skews the noise too
        return np.zeros(0, np.float32)
    return values - cv2.boxFilter(plane, cv2.CV_32F, (3, 3))[is_uniform]


def _measure_extremum_fractions(axial: np.ndarray) -> np.ndarray:
    """Return the fractions of voxels that are strict local maxima, and minima, along z."""
    fractions, stride = [], max(1, axial.shape[1] // _SAMPLE_SIZE)
    for start in np.linspace(0, len(axial) - 3, _SAMPLE_COUNT).astype(int):
        planes = np.ascontiguousarray(axial[start : start + 3, ::stride, ::stride])
        is_unclipped = ((planes > planes.min()) & (planes < planes.max())).all(axis=0)
        previous, current, following = planes
        is_maximum = current > np.maximum(previous, following)
        is_minimum = current < np.minimum(previous, following)
        fractions.append([(is_maximum & is_unclipped).mean(), (is_minimum & is_unclipped).mean()])
    return np.median(fractions, axis=0)
