"""Detection of lung that is airless, and therefore missing from the mask.

Airless lung is as dense as the chest wall, the liver and the heart, so the network leaves it out.
It shows as a hemithorax without lung, or as a defect in the shape of the remaining lung.
"""

import numpy as np

from emtn.core.notices import Notice
from emtn.preprocessing.lung_shape import (
    REGIONS,
    LungShape,
    estimate_missing_regions,
    estimate_orientation,
    flip_moments,
)
from emtn.preprocessing.slice_transform import SliceTransform

AIRLESS_LUNG_CODE = "airless_lung"

_MAX_AIRLESS_SIDE_FRACTION = 0.12  # of the volume of both lungs
_MIN_HEMITHORAX_WIDTH_FRACTION = 0.8  # of the aerated lung's width
# Without the apex and the base, one lung may be absent because the diaphragm is higher there.
_MIN_PARTIAL_LUNG_FRACTION = 0.2  # of the body's bounding box, on the slab with the most lung
_MIN_PARTIAL_HEIGHT_MM = 120
_MIN_SLAB_COUNT = 12
_MIN_MISSING_LOG_ODDS = 2
_CONSEQUENCE = (
    "(consolidated, collapsed or compressed by fluid), or has been resected. It is missing from "
    "the lung mask, so the volumes and percentages describe the remaining lung only."
)


def find_airless_lung(transform: SliceTransform, shape: LungShape) -> tuple[Notice, ...]:
    """Return a notice that names an airless lung, or the airless part of one, if there is any.

    Args:
        transform: The final transform, with its midline.
        shape: The lungs in that transform.
    """
    has_sides = transform.grid.has_orientation
    if side := _find_airless_side(transform, shape):
        subject = f"The {side} lung" if has_sides else "One lung"
    elif region := _find_airless_region(shape, has_sides):
        side, level = region
        subject = f"The {level} part of {f'the {side} lung' if has_sides else 'one lung'}"
    else:
        return ()
    return (Notice(AIRLESS_LUNG_CODE, f"{subject} appears to be airless {_CONSEQUENCE}"),)


def _find_airless_side(transform: SliceTransform, shape: LungShape) -> str | None:
    """Return the side whose hemithorax is within the scan but contains almost no lung."""
    box, body, midline = (
        transform.crop_resize.box,
        transform.canvas_body_box,
        transform.canvas_midline,
    )
    profile = shape.masks.sum(axis=(0, 1))
    columns = box.left + (np.arange(len(profile)) + 0.5) * box.shape[1] / len(profile)
    left_fraction = profile[columns > midline].sum() / profile.sum()
    if min(left_fraction, 1 - left_fraction) > _MAX_AIRLESS_SIDE_FRACTION:
        return None
    side = "left" if left_fraction < 0.5 else "right"
    hemithorax_width = body.right - midline if side == "left" else midline - body.left
    if (
        hemithorax_width
        < _MIN_HEMITHORAX_WIDTH_FRACTION * np.abs(columns[profile > 0] - midline).max()
    ):
        return None
    lung_fraction = shape.masks.mean(axis=(1, 2)).max() * np.prod(box.shape) / np.prod(body.shape)
    is_tall = shape.height_mm is not None and shape.height_mm >= _MIN_PARTIAL_HEIGHT_MM
    return side if is_tall or lung_fraction >= _MIN_PARTIAL_LUNG_FRACTION else None


def _find_airless_region(shape: LungShape, has_orientation: bool) -> tuple[str, str] | None:
    if not (shape.is_whole and shape.has_two_lungs and shape.slab_count >= _MIN_SLAB_COUNT):
        return None
    # The shape model expects conventional axes, unlike an image stack or situs inversus.
    moments = shape.moments
    if not has_orientation and estimate_orientation(moments).superior < 0:
        moments = flip_moments(moments, 0)
    is_mirrored = estimate_orientation(moments).left < 0
    log_odds = estimate_missing_regions(flip_moments(moments, 2) if is_mirrored else moments)
    if log_odds.max() < _MIN_MISSING_LOG_ODDS:
        return None
    side, level = REGIONS[int(log_odds.argmax())]
    return {"left": "right", "right": "left"}[side] if is_mirrored else side, level
