"""Projections of the whole mask, like a radiograph.

Only the frontal and the axial direction are rendered: in those, neither lung hides the other.
"""

from typing import NamedTuple

import cv2
import numpy as np

from emtn.outputs.layers import LUNG_LAYER
from emtn.outputs.planes import PlaneExtractor

_GRID_SIZE = 112  # coarse voxels along the longest axis
_BACKGROUND_COLOR, _MAX_LUNG_COLOR = (11, 15, 20), (58, 104, 140)
_LUNG_GAMMA = 0.6
_BLUR_SIGMA_VOXELS = 0.6
_ATTENUATION_LENGTH_MM = 14  # a lesion of this thickness is drawn at 63% opacity


class LesionProjections(NamedTuple):
    """uint8 RGB images with the size and field of view of a coronal and an axial plane."""

    coronal: np.ndarray
    axial: np.ndarray


def project_lesions(planes: PlaneExtractor) -> LesionProjections:
    """Project the default layers of `planes`, whose `can_reslice` must be True."""
    (width, height), depth, box = planes.size, planes.resliced_height, planes.box
    voxel_pixels = max(width, height, depth) / _GRID_SIZE
    column_count, row_count, slice_count = (
        max(1, round(length / voxel_pixels)) for length in (width, height, depth)
    )
    indices = planes.interpolate_slice_indices((np.arange(slice_count) + 0.5) * depth / slice_count)
    crop = slice(box.top, box.bottom), slice(box.left, box.right)
    sections = (planes.extract_labels((int(index), *crop)) for index in indices.round())
    size = column_count, row_count
    labels = np.stack([cv2.resize(s, size, interpolation=cv2.INTER_NEAREST) for s in sections])
    masks = [(layer, layer.select_voxels(labels)) for layer in planes.default_layers]

    def project_along(axis: int, image_size: tuple[int, int]) -> np.ndarray:
        image = np.full((labels.shape[1 - axis], column_count, 3), _BACKGROUND_COLOR, np.float32)
        for layer, mask in masks:
            counts = mask.view(np.uint8).sum(axis, np.uint8).astype(np.float32)
            if not counts.any():
                continue
            counts = cv2.GaussianBlur(counts, (3, 3), _BLUR_SIGMA_VOXELS)[..., None]
            thickness_mm = counts * voxel_pixels * planes.pixel_mm
            if layer is LUNG_LAYER:
                opacity, color = (counts / counts.max()) ** _LUNG_GAMMA, _MAX_LUNG_COLOR
            else:
                opacity = 1 - np.exp(-thickness_mm / _ATTENUATION_LENGTH_MM)
                color = layer.segment.colour
            image += opacity * (np.array(color) - image)
        return cv2.resize(cv2.convertScaleAbs(image), image_size, interpolation=cv2.INTER_CUBIC)

    return LesionProjections(project_along(1, (width, depth)), project_along(0, planes.size))
