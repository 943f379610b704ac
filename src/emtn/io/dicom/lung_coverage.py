"""Threshold-based estimates of the lung in a series, for selecting and merging series."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from emtn.core.errors import InputError
from emtn.io.dicom.headers import Frame
from emtn.io.dicom.pixels import decode_frame
from emtn.io.dicom.series import MIN_GAP_RATIO, Series

_LUNG_RANGE_HU = (-980, -400)  # the lower bound excludes bowel gas and external air
_MIN_TISSUE_HU = -200
_MIN_WALL_PIXELS = 2
_WORKING_PIXEL_SPACING_MM, _WORKING_SIZE_PIXELS = 3, 128  # the latter if the spacing is unknown
_SAMPLE_SPACING_MM, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 15, 16, 64
MIN_END_LUNG_AREA_MM2 = 500  # more than the trachea


@dataclass(frozen=True)
class LungCoverage:
    """How much lung a series contains.

    Attributes:
        volume_mm3: The lung volume, without that in gaps between slices.
        z_range_mm: The position of the most inferior and the most superior slice.
        is_truncated: Whether each of those two slices contains lung.
    """

    volume_mm3: float
    z_range_mm: tuple[float, float]
    is_truncated: tuple[bool, bool]


def segment_lung(frame: Frame) -> tuple[np.ndarray, float] | None:
    """Find the pixels of `frame` that have lung density and tissue on all four sides.

    Returns:
        A downsampled mask `[row, column]` and its pixel area in mm², or None if decoding fails.
    """
    try:
        hu = decode_frame(frame)
    except InputError:
        return None
    factor = len(hu) // _WORKING_SIZE_PIXELS
    if frame.pixel_spacing:
        factor = round(_WORKING_PIXEL_SPACING_MM / max(*frame.pixel_spacing, 0.1))
    factor = max(1, min(factor, *hu.shape))
    # Averaging blocks makes the thresholds independent of the kernel's noise.
    row_count, column_count = (length // factor for length in hu.shape)
    rows = hu[: row_count * factor, : column_count * factor].reshape(row_count, factor, -1)
    row_sums = rows.sum(axis=1, dtype=np.float32)
    block_sums = sum(row_sums[:, offset::factor] for offset in range(factor))
    hu = np.asarray(block_sums) / np.float32(factor**2)
    is_lung = (hu > _LUNG_RANGE_HU[0]) & (hu < _LUNG_RANGE_HU[1])
    for axis in (0, 1):
        tissue_before = (hu > _MIN_TISSUE_HU).cumsum(axis)
        tissue_after = tissue_before.max(axis, keepdims=True) - tissue_before
        is_lung &= np.minimum(tissue_before, tissue_after) > _MIN_WALL_PIXELS
    return is_lung, float(factor**2 * np.prod(frame.pixel_spacing or (1, 1)))


def estimate_lung_area_mm2(frame: Frame) -> float:
    """Return the area that `segment_lung` finds, or NaN if `frame` cannot be decoded."""
    segmentation = segment_lung(frame)
    return np.nan if segmentation is None else float(segmentation[0].sum() * segmentation[1])


def estimate_lung_coverage(series: Series) -> LungCoverage | None:
    """Measure a sample of the frames of `series`. Return None if none can be decoded."""
    positions_mm = series.slice_positions_mm
    if positions_mm is None:
        positions_mm = np.arange(len(series.frames), dtype=float)
    z_mm, indices = np.unique(positions_mm.round(2) * np.sign(series.normal[2]), return_index=True)
    count = np.clip(ceil(np.ptp(z_mm) / _SAMPLE_SPACING_MM), _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT)
    targets_mm = np.linspace(z_mm[0], z_mm[-1], count)
    sample = np.unique(np.interp(targets_mm, z_mm, np.arange(len(z_mm))).round().astype(int))
    areas = np.array([estimate_lung_area_mm2(series.frames[i]) for i in indices[sample]])
    if not (is_valid := ~np.isnan(areas)).any():
        return None
    areas = np.interp(z_mm, z_mm[sample][is_valid], areas[is_valid])
    volume_mm3 = float(areas[0])
    if len(z_mm) > 1:
        spacings = np.diff(z_mm)
        # A gap exceeds the spacing on both of its sides; a thicker merged part does not.
        padded = np.r_[spacings[-1], spacings, spacings[0]]
        spacings = np.minimum(spacings, MIN_GAP_RATIO * np.maximum(padded[:-2], padded[2:]))
        volume_mm3 = float(spacings @ (areas[:-1] + areas[1:]) / 2)
    is_truncated = (areas[[0, -1]] > MIN_END_LUNG_AREA_MM2).tolist()
    return LungCoverage(volume_mm3, (z_mm[0], z_mm[-1]), (is_truncated[0], is_truncated[1]))
