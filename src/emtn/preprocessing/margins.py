"""Margins around the CT image in a figure or in a viewer's screenshot.

A white margin would be segmented as body, and a dark one would be measured as air.
"""

from dataclasses import astuple

import cv2
import numpy as np

from emtn.preprocessing.roi import BoundingBox

MIN_SLICE_SIZE = 32  # pixels
PADDING_LEVEL = 8  # highest gray level that counts as black, allowing for JPEG ringing

_MARGIN_LEVEL_FRACTION = 0.6  # of the brightest level; a white margin is above it on every slice
_MIN_DARK_LINE_FRACTION = 0.3  # of a row or column of the scan; a caption covers less
_MIN_DARK_EDGE_FRACTION = 0.6  # of the rows just inside a white margin

_MARGIN_TOLERANCE = 2  # gray levels
_MIN_FRAME_FRACTION = 0.08  # of the image's outermost pixels, for a level to be a margin's
_MARGIN_KERNEL = np.ones((7, 7), np.uint8)
_MIN_DARK_RIM_FRACTION = 0.4  # of the viewport's rim; the rim of a body is bright
_MAX_AIR_DEVIATION = 10  # gray levels; a margin this close to air is treated as air
_MIN_BODY_FRACTION = 0.1  # of the viewport; masked lungs on black contain less bright tissue
_MIN_VIEWPORT_FILL = 0.7  # of its bounding box; a circular field of view fills 0.79
_MIN_MARGIN_FRACTION = 0.05  # of the image
_MIN_BLACK_MARGIN_FRACTION = 0.5  # a smaller black margin is ordinary padding


def find_image_field(images: np.ndarray) -> tuple[BoundingBox, np.ndarray | None]:
    """Locate the CT image within `images`, uint8 `[slice, row, column]`.

    Returns:
        Its bounding box and, if there is a dark margin, that margin's mask, bool `[row, column]`.
    """
    low, high = images.min(axis=0), images.max(axis=0)
    bright_level = _MARGIN_LEVEL_FRACTION * high.max()
    frame = np.concatenate([high[0], high[-1], high[:, 0], high[:, -1]])
    is_frequent = np.bincount(frame) >= _MIN_FRAME_FRACTION * frame.size
    levels = [level for level in np.flatnonzero(is_frequent).tolist() if level < bright_level]
    # Noise-free air at the edge resembles a margin, so the darkest level is also tried alone.
    for count in sorted({len(levels), 1} if levels else (), reverse=True):
        if (viewport := _find_viewport(low, high, levels[:count], bright_level)) is not None:
            left, top, width, height = cv2.boundingRect(viewport)
            is_black = levels[count - 1] <= PADDING_LEVEL
            min_fraction = _MIN_BLACK_MARGIN_FRACTION if is_black else _MIN_MARGIN_FRACTION
            if (
                min(width, height) >= MIN_SLICE_SIZE
                and width * height <= (1 - min_fraction) * viewport.size
                and np.count_nonzero(viewport) >= _MIN_VIEWPORT_FILL * width * height
            ):
                return BoundingBox(top, top + height, left, left + width), viewport == 0
    return _find_white_margin(images), None


def _find_viewport(
    low: np.ndarray, high: np.ndarray, levels: list[int], bright_level: float
) -> np.ndarray | None:
    """Return the uint8 mask of the largest region that a margin of `levels` encloses.

    `low` and `high` are each pixel's range over the slices. The result is None unless the region
    contains a body and is lined with air, which a body in noise-free air is not.
    """
    is_margin = np.zeros(low.shape, np.uint8)
    for level in levels:
        is_level = (low >= level - _MARGIN_TOLERANCE) & (high <= level + _MARGIN_TOLERANCE)
        is_margin[cv2.morphologyEx(is_level.view(np.uint8), cv2.MORPH_OPEN, _MARGIN_KERNEL) > 0] = 1
    # Opening detaches text and the borders between panels.
    content = cv2.morphologyEx(1 - is_margin, cv2.MORPH_OPEN, _MARGIN_KERNEL, iterations=2)
    contours, _ = cv2.findContours(content, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    largest = max(contours, key=cv2.contourArea)
    viewport = cv2.drawContours(np.zeros_like(content), [largest], -1, 1, cv2.FILLED)
    if (low[viewport > 0] >= bright_level).mean() < _MIN_BODY_FRACTION:
        return None
    interior = cv2.erode(viewport, _MARGIN_KERNEL, iterations=2)
    rim = high[interior > cv2.erode(interior, _MARGIN_KERNEL)]
    air = rim[rim < bright_level]
    if not air.size or air.size < _MIN_DARK_RIM_FRACTION * rim.size:
        return None
    is_air_level = [abs(np.median(air) - level) <= _MAX_AIR_DEVIATION for level in levels]
    return None if all(is_air_level) else viewport


def _find_white_margin(images: np.ndarray) -> BoundingBox:
    """Return the box inside a white margin of `images`, uint8 `[slice, row, column]`, if any."""
    minimum = images.min(axis=0)
    full_box = BoundingBox(0, minimum.shape[0], 0, minimum.shape[1])
    is_dark = minimum < _MARGIN_LEVEL_FRACTION * minimum.max()
    rows, columns = (
        np.flatnonzero(is_dark.mean(axis=axis) > _MIN_DARK_LINE_FRACTION) for axis in (1, 0)
    )
    if min(len(rows), len(columns)) < MIN_SLICE_SIZE:
        return full_box
    # A margin contains the image's corners and borders on the air around the body. A saturated
    # chest wall does neither.
    is_white_corner = ~is_dark[np.ix_([0, -1], [0, -1])]
    has_margin = (*is_white_corner.all(axis=1), *is_white_corner.all(axis=0))
    dark_edges = (rows[0], rows[-1] + 1, columns[0], columns[-1] + 1)
    box = BoundingBox(*np.where(has_margin, dark_edges, astuple(full_box)).tolist())
    interior = box.crop(is_dark)
    borders_on_air = (
        interior[np.ix_([2, -3], [2, -3])].all()
        and interior[[2, -3]].mean() > _MIN_DARK_EDGE_FRACTION
    )
    return box if borders_on_air else full_box
