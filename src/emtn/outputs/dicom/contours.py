"""Conversion of a binary mask to polygons that rasterize back to the same pixels.

Rasterizers differ: they test pixel centers or round vertices, and add or subtract nested polygons.
These polygons give the same pixels with each method. Every vertex is the midpoint of a pixel edge,
moved slightly inward, and each hole is joined to its outer ring by a zero-width channel (the DICOM
keyhole technique).
"""

import cv2
import numpy as np

# Coordinates are integers in hundredths of a pixel, so that vertices compare exactly.
_UNITS_PER_PIXEL = 100
_EDGE_OFFSET = 49  # from a pixel center to just inside its edge
_CHANNEL_OFFSET = 20  # keeps a keyhole channel off the pixel centers


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Trace one closed polygon for each connected component of a mask.

    Args:
        mask: Boolean array `[row, column]`.

    Returns:
        Float arrays `[vertex, (column, row)]`, in pixels.
    """
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return []
    mask = mask[top : top + height, left : left + width]
    upsampled = mask.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    borders, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    rings = [_compute_edge_midpoints(border[:, 0]) for border in borders]
    parents = hierarchy[0, :, 3]
    # Holes are joined top down, so that any ring above a hole is already in the outer ring.
    for hole in sorted(np.flatnonzero(parents >= 0), key=lambda index: rings[index][:, 1].min()):
        rings[parents[hole]] = _join_hole(rings[parents[hole]], rings[hole], mask)
    return [
        _remove_collinear_vertices(rings[index]) / _UNITS_PER_PIXEL + (left, top)
        for index in np.flatnonzero(parents < 0)
    ]


def _compute_edge_midpoints(border: np.ndarray) -> np.ndarray:
    """Convert a 2x upsampled border: a step within one pixel runs along that pixel's edge."""
    successors = np.roll(border, -1, axis=0)
    is_along_edge = (border // 2 == successors // 2).all(axis=1)
    start, end = border[is_along_edge], successors[is_along_edge]
    return start // 2 * _UNITS_PER_PIXEL + (start % 2 + end % 2 - 1) * _EDGE_OFFSET


def _join_hole(outer: np.ndarray, hole: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Insert `hole` into `outer` by a vertical channel from the hole's topmost vertex."""
    hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
    column, row = hole[0] // _UNITS_PER_PIXEL
    top_row = np.flatnonzero(~mask[:row, column]).max(initial=-1) + 1
    junction = (hole[0, 0], top_row * _UNITS_PER_PIXEL - _EDGE_OFFSET)
    (index,) = np.flatnonzero((outer == junction).all(axis=1))
    outer[index, 0] = hole[0, 0] = hole[0, 0] + _CHANNEL_OFFSET
    return np.concatenate([outer[: index + 1], hole, hole[:1], outer[index:]])


def _remove_collinear_vertices(ring: np.ndarray) -> np.ndarray:
    edges = np.diff(ring, axis=0, append=ring[:1])
    return ring[(edges != np.roll(edges, 1, axis=0)).any(axis=1)]
