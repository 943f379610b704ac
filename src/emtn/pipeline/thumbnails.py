"""Axial and coronal thumbnails of a scan with its mask, for lists of scans."""

import math

import numpy as np

from emtn.core.tissues import get_lesion_mask, get_lung_mask
from emtn.measurements.result import Result
from emtn.outputs.planes import PlaneExtractor
from emtn.outputs.rendering import encode_jpeg

AXIAL_FILE_NAME, CORONAL_FILE_NAME = "thumbnail-axial.jpg", "thumbnail-coronal.jpg"
_SIZE_PIXELS = 256
_JPEG_QUALITY = 80
_MAX_SAMPLED_SLICES = 32
_COLUMN_STRIDE = 4
_MIN_LUNG_AREA_FRACTION = 0.5  # of the largest plane, so that the lung mask can be checked too
_LUNG_AREA_WEIGHT = 0.01  # relative to lesion area


def render_thumbnails(result: Result) -> dict[str, bytes]:
    """Render the planes of `result` with the most lesion or, without any, the most lung.

    Returns:
        JPEG files by name. The coronal one is omitted if the scan cannot be resliced.
    """
    extractor, context = PlaneExtractor(result, _SIZE_PIXELS), result.require_context()
    pixel_counts = context.slice_pixel_counts
    axial_index = _select_plane(pixel_counts.sum(axis=1), pixel_counts[:, 1:].sum(axis=1))
    planes = {AXIAL_FILE_NAME: extractor.extract_axial(axial_index)}
    if extractor.can_reslice:
        lung_slices = np.flatnonzero(pixel_counts.any(axis=1))
        slice_stride = math.ceil(len(lung_slices) / _MAX_SAMPLED_SLICES)
        sample = context.mask.axial[lung_slices[::slice_stride], :, ::_COLUMN_STRIDE]
        coronal_index = _select_plane(
            get_lung_mask(sample).sum(axis=(0, 2)), get_lesion_mask(sample).sum(axis=(0, 2))
        )
        planes[CORONAL_FILE_NAME] = extractor.extract_coronal(coronal_index)
    return {
        name: encode_jpeg(plane.draw_overlay(), _JPEG_QUALITY) for name, plane in planes.items()
    }


def _select_plane(lung_areas: np.ndarray, lesion_areas: np.ndarray) -> int:
    is_eligible = lung_areas >= _MIN_LUNG_AREA_FRACTION * lung_areas.max()
    return int(np.argmax(is_eligible * (lesion_areas + _LUNG_AREA_WEIGHT * lung_areas)))
