"""Body and air cavity segmentation by Otsu's threshold and contours (paper, section 4.1)."""

from dataclasses import dataclass
from itertools import compress

import cv2
import numpy as np

from emtn.core.errors import InputError
from emtn.core.scan import Scan
from emtn.preprocessing.margins import MIN_SLICE_SIZE, PADDING_LEVEL, find_image_field
from emtn.preprocessing.roi import BoundingBox
from emtn.preprocessing.roll import PlaneRotation

THUMBNAIL_SIZE = 128

_SAMPLED_SLICE_COUNT = 32
_THUMBNAIL_HU_RANGE = (-1000, 20)
_THUMBNAIL_HU_PER_LEVEL = 4
_OPENING_KERNEL = np.ones((3, 3), np.uint8)
_MAX_THRESHOLD_FRACTION = 0.75  # of the 90th percentile of the gray levels
_MIN_BODY_PART_FRACTION = 0.25  # of the largest part's area
_MIN_CHEST_CAVITY_FRACTION = 0.3  # of the largest cavity area
_MIN_CROPPED_EDGE_FRACTION = 0.3
_MIN_CAVITY_FRACTION = 0.002  # of the image; smaller holes are airways and bowel gas


@dataclass(frozen=True, eq=False)
class BodySegmentation:
    """Thumbnails of slices sampled along the scan. Each array is `[slice, row, column]`."""

    slice_indices: np.ndarray  # axial index of each thumbnail
    field: BoundingBox  # the part of each slice that was resized: all but a margin
    thumbnails: np.ndarray  # uint8
    tissue: np.ndarray  # the largest bright objects
    body: np.ndarray  # the interior of their outer contours
    cavities: np.ndarray  # the interior of their inner contours

    @property
    def cavity_areas(self) -> np.ndarray:
        """The number of cavity pixels in each thumbnail."""
        return self.cavities.sum(axis=(1, 2))

    @property
    def is_chest(self) -> np.ndarray:
        """Whether each thumbnail has large cavities, unlike the shoulders and the pelvis."""
        return self.cavity_areas >= _MIN_CHEST_CAVITY_FRACTION * self.cavity_areas.max()

    def sample_soft_tissue(self, erosion_size: int) -> np.ndarray:
        """Return the gray levels of the tissue after erosion by a square of `erosion_size`."""
        return self.thumbnails[erode_masks(self.tissue, erosion_size)]


def segment_body(scan: Scan) -> BodySegmentation:
    """Segment the body and its air cavities on up to 32 thumbnails of `scan`.

    If its geometry has a roll, the thumbnails and `field` refer to the upright canvas.

    Raises:
        InputError: If the axial slices are smaller than 32 pixels on a side.
    """
    axial = scan.axial
    row_count, column_count = axial.shape[1:]
    if min(row_count, column_count) < MIN_SLICE_SIZE:
        raise InputError(
            f"{scan.name}: the axial slices have {column_count} x {row_count} pixels, too few "
            f"(minimum {MIN_SLICE_SIZE}); coronal and sagittal slices are not supported"
        )
    indices = np.unique(np.linspace(0, len(axial) - 1, _SAMPLED_SLICE_COUNT).round().astype(int))
    field = BoundingBox(0, row_count, 0, column_count)
    planes = [axial[index] for index in indices]
    if not scan.in_hu:
        field, is_margin = find_image_field(axial[indices[::4]])
        if is_margin is not None:
            planes = [plane * ~is_margin for plane in planes]
    if rotation := PlaneRotation.from_geometry(scan.grid):
        if not scan.in_hu:
            is_field = np.zeros((row_count, column_count), bool)
            field.crop(is_field)[...] = True
            planes = [plane * is_field for plane in planes]
        planes = [rotation.to_canvas(plane) for plane in planes]
        field = BoundingBox(0, rotation.canvas_shape[0], 0, rotation.canvas_shape[1])
    thumbnails = np.stack([_create_thumbnail(field.crop(plane), scan.in_hu) for plane in planes])
    threshold = _compute_tissue_threshold(thumbnails)
    masks = (segment_body_slice(thumbnail, threshold) for thumbnail in thumbnails)
    tissue, body, cavities = map(np.stack, zip(*masks, strict=True))
    return BodySegmentation(indices, field, thumbnails, tissue, body, cavities)


def segment_body_slice(
    image: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Segment one slice.

    Args:
        image: `[row, column]`.
        threshold: Pixels above this value are tissue.

    Returns:
        The bool masks of the tissue, the body and its cavities, each shaped like `image`.
    """
    # Opening removes the table, cables and burned-in text.
    bright: np.ndarray = cv2.morphologyEx(
        (image > threshold).astype(np.uint8), cv2.MORPH_OPEN, _OPENING_KERNEL
    )
    contours, _ = cv2.findContours(bright, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    body = np.zeros_like(bright)
    if contours:
        # A small field of view can split the chest wall, so every large part is kept.
        areas = np.array([cv2.contourArea(contour) for contour in contours])
        parts = list(compress(contours, areas >= _MIN_BODY_PART_FRACTION * areas.max()))
        cv2.drawContours(body, parts, -1, 1, cv2.FILLED)
    holes, _ = cv2.findContours(body & ~bright, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    min_area = _MIN_CAVITY_FRACTION * image.size
    large_holes = [hole for hole in holes if cv2.contourArea(hole) > min_area]
    cavities = cv2.drawContours(np.zeros_like(bright), large_holes, -1, 1, cv2.FILLED)
    return (body & bright) > 0, body > 0, cavities > 0


def is_tight_crop(tissue: np.ndarray) -> bool:
    """Return whether `tissue`, bool `[slice, row, column]`, covers much of the images' edges."""
    edges = (tissue[:, [1, -2]], tissue[:, :, [1, -2]])
    return bool(np.mean([edge.mean() for edge in edges]) > _MIN_CROPPED_EDGE_FRACTION)


def erode_masks(masks: np.ndarray, size: int) -> np.ndarray:
    """Erode each bool mask of `masks`, `[slice, row, column]`, by a square of `size` pixels."""
    kernel = np.ones((size, size), np.uint8)
    return np.stack([cv2.erode(mask.view(np.uint8), kernel) for mask in masks]) > 0


def _create_thumbnail(plane: np.ndarray, in_hu: bool) -> np.ndarray:
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    resized = cv2.resize(np.ascontiguousarray(plane), size, interpolation=cv2.INTER_AREA)
    if not in_hu:
        return resized
    low, high = _THUMBNAIL_HU_RANGE
    return ((resized.clip(low, high) - low) // _THUMBNAIL_HU_PER_LEVEL).astype(np.uint8)


def _compute_tissue_threshold(thumbnails: np.ndarray) -> float:
    """Return Otsu's threshold. Black padding is excluded, as it would put air above it."""
    levels = thumbnails[thumbnails > PADDING_LEVEL]
    if levels.size == 0:
        return 255
    threshold = cv2.threshold(levels, 0, 255, cv2.THRESH_OTSU)[0]
    # If air is clipped to black, only tissue remains, and Otsu's threshold would split it.
    return min(threshold, _MAX_THRESHOLD_FRACTION * float(np.percentile(levels, 90)))
