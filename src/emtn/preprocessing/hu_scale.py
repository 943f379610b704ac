"""Detection and correction of values that are not on the Hounsfield scale, as in cone-beam CT."""

from dataclasses import replace

import cv2
import numpy as np

from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.preprocessing.body_segmentation import (
    THUMBNAIL_SIZE,
    erode_masks,
    is_tight_crop,
    segment_body_slice,
)
from emtn.preprocessing.intensity import MUSCLE_HU

_SAMPLED_SLICE_COUNT = 5
_TISSUE_THRESHOLD_HU = -350
_CALIBRATED_AIR_HU = (-1070, -930)
_MAX_AIR_HU = -650  # a denser background is not air
_PLATEAU_HALF_WIDTH_HU = 30
_MIN_PLATEAU_FRACTION = 0.4  # of the ring around the body
_MIN_RING_PIXELS = 200  # per slice
_MAX_CAVITY_UNDERSHOOT_HU = 60  # of the darkest cavities below the exterior air
_MIN_LUNG_OFFSET_HU = 15  # of the median cavity above the exterior air
_AIRWAY_PERCENTILE = 0.05  # of the body's pixels
_CAVITY_TOLERANCE_HU = 20
_MIN_PADDING_OFFSET_HU = 120  # below the darkest cavities
_MIN_CALIBRATED_FRACTION = 0.05  # of the exterior
_OUTPUT_WINDOW_HU = (-1350, 150)


def correct_hu_scale(scan: Scan) -> Scan:
    """Return `scan`, or a gray-level copy with a notice if its air is not at -1000 HU.

    The copy is rescaled linearly by air and soft tissue. That suffices for segmentation, but not
    for densitometry, so it is marked as not being in HU.
    """
    if not scan.in_hu or (levels := _measure_miscalibration(scan.axial)) is None:
        return scan
    air, muscle = levels
    low, high = _OUTPUT_WINDOW_HU
    gain = (1000 + MUSCLE_HU) / (muscle - air) * 255 / (high - low)
    offset = (-1000 - low) * 255 / (high - low) - air * gain
    voxels = np.empty(scan.voxels.shape, np.uint8)
    for output, plane in zip(voxels, scan.voxels, strict=True):
        output[...] = cv2.addWeighted(plane, gain, plane, 0, offset, dtype=cv2.CV_8U)
    message = (
        f"The values are not calibrated Hounsfield units: air is at {air:.0f} and soft tissue at "
        f"{muscle:.0f}. They were rescaled for the analysis, and no densities are reported."
    )
    return replace(scan, voxels=voxels, in_hu=False).with_notices(
        Notice("miscalibrated_values", message)
    )


def _measure_miscalibration(axial: np.ndarray) -> tuple[float, float] | None:
    """Return the values of air and muscle if both exterior and cavities show an offset."""
    indices = np.linspace(0, len(axial) - 1, _SAMPLED_SLICE_COUNT + 2)[1:-1].round().astype(int)
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    planes = (np.ascontiguousarray(axial[index]) for index in indices)
    images = np.stack([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes])
    masks = (segment_body_slice(image, _TISSUE_THRESHOLD_HU) for image in images)
    tissue, body, cavities = map(np.stack, zip(*masks, strict=True))
    ring = images[erode_masks(~body, 3) & ~erode_masks(~body, 13)]
    soft_tissue, interior = images[erode_masks(tissue, 5)], images[cavities]
    if not (soft_tissue.size and interior.size):
        return None
    darkest = np.percentile(images[erode_masks(body, 3)], _AIRWAY_PERCENTILE)
    # Padding outside the field of view is darker than anything in the body.
    ring = ring[ring >= darkest - _MIN_PADDING_OFFSET_HU]
    if ring.size < _MIN_RING_PIXELS * len(images):
        return None
    air = float(np.percentile(ring, 30))  # the table and clothes are denser
    low, high = _CALIBRATED_AIR_HU
    is_too_low = air < low and darkest < low + _CAVITY_TOLERANCE_HU
    is_too_high = (
        high < air < _MAX_AIR_HU
        and darkest > max(air - _MAX_CAVITY_UNDERSHOOT_HU, high - _CAVITY_TOLERANCE_HU)
        and not _has_calibrated_air(images[~body])
    )
    # In a tight crop the exterior may be lung that reaches the image's edge.
    is_air = (
        (np.abs(ring - air) <= _PLATEAU_HALF_WIDTH_HU).mean() >= _MIN_PLATEAU_FRACTION
        and np.median(interior) - air >= _MIN_LUNG_OFFSET_HU
        and not is_tight_crop(tissue)
    )
    if is_air and (is_too_high or is_too_low):
        return air, float(np.percentile(soft_tissue, 75))
    return None


def _has_calibrated_air(exterior: np.ndarray) -> bool:
    """Return whether `exterior` has values near -1000 HU that vary, unlike constant padding."""
    low, high = _CALIBRATED_AIR_HU
    values = exterior[(exterior >= low) & (exterior <= high)]
    varying_count = np.count_nonzero(values != np.median(values)) if values.size else 0
    return bool(varying_count > _MIN_CALIBRATED_FRACTION * exterior.size)
