"""Detection of missing images. DICOM has no end-of-study signal, so the geometry is tested."""

from dataclasses import dataclass

import numpy as np

from emtn.core.scan import Scan
from emtn.io.dicom.tags import get_number
from emtn.measurements.result import Result

# Lung area on the first or last slice, as a fraction of the largest. Complete scans reach 0.07.
_TRUNCATED_AREA_FRACTION = 0.15
_SUSPECT_AREA_FRACTION = 0.01
_GAP_RATIO = 1.5  # A spacing this many times the reference has room for another slice.
_MIN_SLICE_COUNT = 8


@dataclass(frozen=True)
class CompletenessWarning:
    """Evidence that images are missing. If not `is_conclusive`, the study may be complete."""

    reason: str
    is_conclusive: bool


def check_completeness(result: Result, *, transfer_interrupted: bool) -> CompletenessWarning | None:
    """Return the strongest evidence that the analysed series lacks images, if there is any.

    Args:
        result: With its analysis context.
        transfer_interrupted: Makes any evidence conclusive.
    """
    context = result.require_context()
    areas = context.slice_pixel_counts.sum(axis=1)
    end_fraction = max(areas[0], areas[-1]) / areas.max()
    spacings_mm, skips_numbers = _measure_slice_sequence(context.scan)
    thickness_mm = context.scan.acquisition.slice_thickness_mm or np.inf

    has_gap = any(notice.code == "missing_slices" for notice in result.notices)
    if has_gap or (skips_numbers and spacings_mm.max() > _GAP_RATIO * spacings_mm.min()):
        return CompletenessWarning("there are gaps between its slices", True)
    if end_fraction > _TRUNCATED_AREA_FRACTION or len(areas) < _MIN_SLICE_COUNT:
        return CompletenessWarning("its slices cover only part of the lungs", True)
    if end_fraction > _SUSPECT_AREA_FRACTION:
        return CompletenessWarning("the lungs reach its first or last slice", transfer_interrupted)
    if skips_numbers and spacings_mm.min() > _GAP_RATIO * thickness_mm:
        return CompletenessWarning("it has only every nth slice", transfer_interrupted)
    return None


def _measure_slice_sequence(scan: Scan) -> tuple[np.ndarray, bool]:
    """Return the slice spacings in mm, and whether the instance numbers are not consecutive."""
    series = scan.series
    if series is None or series.slice_positions_mm is None or len(series.frames) < 2:
        return np.ones(1), False
    files = {frame.file for frame in series.frames}
    numbers = {get_number(file.header, "InstanceNumber") or 0 for file in files}
    is_consecutive = len(numbers) == len(files) == max(numbers) - min(numbers) + 1
    return np.abs(np.diff(series.slice_positions_mm)), not is_consecutive
