"""Cropping, resizing and windowing of axial slices to the network's square input."""

from dataclasses import dataclass

import cv2
import numpy as np

from emtn.core.scan import Scan
from emtn.preprocessing.body_segmentation import THUMBNAIL_SIZE, BodySegmentation
from emtn.preprocessing.intensity import HU_WINDOW, Window, estimate_window
from emtn.preprocessing.roi import BoundingBox, RoiMode, find_extent
from emtn.preprocessing.roll import PlaneRotation

_BODY_MARGIN_FRACTION = 0.02  # of the box's size
_MIN_CHEST_WALL_FRACTION = 0.06  # of the body's size; thinner than any real chest wall
_MIN_BODY_FRACTION = 0.02  # of a thumbnail


@dataclass(frozen=True, eq=False)
class CropResize:
    """Crops a slice to `box`, resizes it to `size` x `size` pixels and applies `window`.

    With a `rotation`, the slice is first rotated upright, and `box` refers to that canvas.
    """

    box: BoundingBox
    window: Window
    size: int
    segmentation: BodySegmentation
    rotation: PlaneRotation | None = None

    @classmethod
    def from_scan(
        cls, scan: Scan, segmentation: BodySegmentation, *, size: int, region: RoiMode
    ) -> CropResize:
        """Derive the box and the window from contours.

        Args:
            scan: The scan to transform.
            segmentation: The result of `segment_body(scan)`.
            size: Side of the output in pixels.
            region: The ROI mode. `predicted` gives the body's box, which localization refines.
        """
        window = HU_WINDOW if scan.in_hu else estimate_window(segmentation)
        box = _compute_contour_box(segmentation, region)
        return cls(box, window, size, segmentation, PlaneRotation.from_geometry(scan.grid))

    def average_slices(self, planes: np.ndarray) -> np.ndarray:
        """Return the mean of `planes`, `[slice, row, column]`, as uint8 `[size, size]`."""
        # Linear interpolation is several times faster, and skips no pixel up to a factor of two.
        method = cv2.INTER_AREA if max(self.box.shape) > 2 * self.size else cv2.INTER_LINEAR
        if self.rotation:
            planes = np.stack([self.rotation.to_canvas(plane) for plane in planes])
        mean, *others = (self._resize_plane(plane, method) for plane in planes)
        for count, other in enumerate(others, 2):
            mean = cv2.addWeighted(mean, 1 - 1 / count, other, 1 / count, 0)
        return self.window.apply(mean)

    def transform_images(self, planes: np.ndarray) -> np.ndarray:
        """Transform intensity `planes` `[slice, row, column]` to uint8 `[slice, size, size]`."""
        return np.stack([self.average_slices(plane[None]) for plane in planes])

    def transform_labels(self, planes: np.ndarray) -> np.ndarray:
        """Map label `planes` `[slice, row, column]` to `[slice, size, size]` (nearest neighbor)."""
        assert self.rotation is None, "labels are transformed only for scans as they were read"
        return np.stack([self._resize_plane(plane, cv2.INTER_NEAREST_EXACT) for plane in planes])

    def _resize_plane(self, plane: np.ndarray, method: int) -> np.ndarray:
        return cv2.resize(self.box.crop(plane), (self.size, self.size), interpolation=method)


def _compute_contour_box(segmentation: BodySegmentation, mode: RoiMode) -> BoundingBox:
    field = segmentation.field
    cavities = segmentation.cavities.max(axis=0)
    body = segmentation.body[segmentation.is_chest].any(axis=0) | cavities
    if body.mean() < _MIN_BODY_FRACTION:
        return field
    edges = []
    for axis, (offset, length) in enumerate(zip((field.top, field.left), field.shape, strict=True)):
        start, stop = find_extent(body, axis)
        size = stop - start
        if mode == "lung" and cavities.any():
            # Inner contours miss consolidation at the chest wall, which is as dense as the wall.
            # The box therefore extends at least to the inner surface of the thinnest wall.
            cavity_start, cavity_stop = find_extent(cavities, axis)
            start = min(cavity_start, start + _MIN_CHEST_WALL_FRACTION * size)
            stop = max(cavity_stop, stop - _MIN_CHEST_WALL_FRACTION * size)
        margin, scale = _BODY_MARGIN_FRACTION * size, length / THUMBNAIL_SIZE
        edges += [
            offset + max(0, round((start - margin) * scale)),
            offset + min(length, round((stop + margin) * scale)),
        ]
    return BoundingBox(*edges)
