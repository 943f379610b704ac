"""Replacement of slice positions that an anonymiser or a converter has made constant or rounded."""

from dataclasses import replace

import numpy as np

from emtn.io.dicom.lung_coverage import segment_lung
from emtn.io.dicom.series import POSITION_TOLERANCE_MM, Series
from emtn.io.dicom.tags import get_number

_MAX_ROUNDING_MM = 1
_SAMPLED_FRAME_COUNT = 5
_MAX_DICE_ACROSS_LEVELS = 0.5  # breathing changes one level's lung mask less than this


def repair_positions(series: Series) -> Series:
    """Return `series`, with repeated positions corrected or removed if they are not real.

    SliceLocation replaces them if it distinguishes more slices. If it does not, a constant
    position is removed unless the frames show one level over time, as in bolus tracking.
    """
    positions = series.slice_positions_mm
    if positions is None or series.not_axial_ct_reason:
        return series
    if (position_count := _count_distinct(positions)) == len(series.frames):
        return series
    locations = np.array([frame.slice_location for frame in series.frames], float)
    if not np.isnan(locations).any() and _count_distinct(locations) > position_count:
        if position_count == 1:
            return Series([replace(frame, position=None) for frame in series.frames])
        return _refine_positions(series, positions, locations)
    if position_count == 1 and _shows_several_levels(series):
        return Series([replace(f, position=None, slice_location=None) for f in series.frames])
    return series


def _count_distinct(positions_mm: np.ndarray) -> int:
    return 1 + int((np.diff(np.sort(positions_mm)) > POSITION_TOLERANCE_MM).sum())


def _refine_positions(series: Series, positions: np.ndarray, locations: np.ndarray) -> Series:
    """Move each frame along the normal to its SliceLocation, whose sign and origin are free."""
    differences = min((sign * locations - positions for sign in (1, -1)), key=np.ptp)
    shifts = differences - differences.mean()
    if np.abs(shifts).max() > _MAX_ROUNDING_MM:
        return series
    origins = np.array([frame.position for frame in series.frames])
    origins += np.outer(shifts, series.normal)
    pairs = zip(series.frames, origins.tolist(), strict=True)
    return Series([replace(frame, position=tuple(origin)) for frame, origin in pairs])


def _shows_several_levels(series: Series) -> bool:
    frames = sorted(series.frames, key=lambda f: get_number(f.file.header, "InstanceNumber") or 0)
    indices = np.unique(np.linspace(0, len(frames) - 1, _SAMPLED_FRAME_COUNT).astype(int))
    masks = [result[0] for index in indices if (result := segment_lung(frames[index]))]
    if not masks:
        return True  # the damage is reported if the series is selected
    largest = max(masks, key=np.count_nonzero)
    min_dice = min((2 * (m & largest).sum() + 1) / (m.sum() + largest.sum() + 1) for m in masks)
    is_zero_position = not any(frames[0].position or ())  # no scanner writes (0, 0, 0)
    return bool(min_dice < (1 if is_zero_position else _MAX_DICE_ACROSS_LEVELS))
