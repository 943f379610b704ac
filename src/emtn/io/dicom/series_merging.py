"""Merging of one acquisition that an export has split by UID, number or pixel spacing."""

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from emtn.io.dicom.lung_coverage import MIN_END_LUNG_AREA_MM2, estimate_lung_area_mm2
from emtn.io.dicom.series import POSITION_TOLERANCE_MM, Series, are_close
from emtn.io.dicom.tags import get_text

_MAX_GAP_MM, _MAX_GAP_SLICES = 30, 3
_MAX_CONTIGUOUS_GAP_SLICES = 1.5
_SPACING_TOLERANCE_FRACTION = 0.05
_MAX_COMPARED_PARTS = 32


class _Difference(IntEnum):
    """The most significant attribute in which two parts differ."""

    NONE = 0
    SERIES_NUMBER = 1
    SLICE_SPACING = 2
    KERNEL = 3


@dataclass(frozen=True, eq=False)
class _Part:
    series: Series
    positions_mm: np.ndarray

    @cached_property
    def slice_spacing_mm(self) -> float:
        spacings = np.diff(np.unique(self.positions_mm.round(2)))
        return float(np.median(spacings)) if spacings.size else 0.0

    @cached_property
    def ends_in_lung(self) -> tuple[bool, ...]:
        """Whether the lowest and the highest slice contain lung."""
        indices = (self.positions_mm.argmin(), self.positions_mm.argmax())
        areas = (estimate_lung_area_mm2(self.series.frames[index]) for index in indices)
        return tuple(area > MIN_END_LUNG_AREA_MM2 for area in areas)

    def has_equal_value(self, other: _Part, keyword: str) -> bool:
        return get_text(self.series.header, keyword) == get_text(other.series.header, keyword)


def merge_adjacent_series(all_series: list[Series]) -> list[Series]:
    """Return `all_series`, with those of one study that continue each other merged into one."""
    unmergeable, parts_by_study = [], defaultdict(list)
    for series in all_series:
        has_geometry = series.frames[0].pixel_spacing and all(f.position for f in series.frames)
        if series.unusable_reason or not has_geometry or series.slice_positions_mm is None:
            unmergeable.append(series)
        else:
            parts_by_study[series.file.study].append(_Part(series, series.slice_positions_mm))
    merged = []
    for parts in parts_by_study.values():
        # Merge the most similar parts first, so that two reconstructions are not crossed.
        for max_difference in _Difference:
            parts = _merge_parts(sorted(parts, key=lambda p: p.positions_mm.min()), max_difference)
        merged += [part.series for part in parts]
    return merged + unmergeable


def _merge_parts(parts: list[_Part], max_difference: _Difference) -> list[_Part]:
    merged: list[_Part] = []
    for upper in parts:
        for index in reversed(range(len(merged))[-_MAX_COMPARED_PARTS:]):
            lower = merged[index]
            if _get_difference(lower, upper) <= max_difference and _is_continuation(lower, upper):
                positions = np.concatenate([lower.positions_mm, upper.positions_mm])
                merged[index] = _Part(Series(lower.series.frames + upper.series.frames), positions)
                break
        else:
            merged.append(upper)
    return merged


def _get_difference(lower: _Part, upper: _Part) -> _Difference:
    if lower.series.frames[0].kernel != upper.series.frames[0].kernel:
        return _Difference.KERNEL
    first, second = lower.slice_spacing_mm, upper.slice_spacing_mm
    if first and second and abs(first - second) > _SPACING_TOLERANCE_FRACTION * first:
        return _Difference.SLICE_SPACING
    has_equal_number = lower.has_equal_value(upper, "SeriesNumber")
    return _Difference.NONE if has_equal_number else _Difference.SERIES_NUMBER


def _is_continuation(lower: _Part, upper: _Part) -> bool:
    if not are_close(lower.series.frames[0].orientation, upper.series.frames[0].orientation):
        return False
    has_equal_uid = lower.has_equal_value(upper, "SeriesInstanceUID")
    if lower.series.is_derived != upper.series.is_derived and not has_equal_uid:
        return False
    lower_mm, upper_mm = lower.positions_mm, upper.positions_mm
    start, end = upper_mm.min() - POSITION_TOLERANCE_MM, upper_mm.max() + POSITION_TOLERANCE_MM
    if lower_mm.max() >= upper_mm.max() - POSITION_TOLERANCE_MM:  # `upper` can only fill a gap
        return has_equal_uid and not ((lower_mm > start) & (lower_mm < end)).any()
    gap_mm = upper_mm.min() - lower_mm.max()
    if -gap_mm > max(min(np.ptp(lower_mm), np.ptp(upper_mm)) / 2, POSITION_TOLERANCE_MM):
        return False
    spacing_mm = max(lower.slice_spacing_mm, upper.slice_spacing_mm)
    is_contiguous = abs(gap_mm) <= _MAX_CONTIGUOUS_GAP_SLICES * spacing_mm
    if has_equal_uid or (is_contiguous and _get_difference(lower, upper) is _Difference.NONE):
        return True
    # Require lung at the junction, so that a whole chest is not merged with its abdomen.
    is_near = gap_mm <= max(_MAX_GAP_MM, _MAX_GAP_SLICES * spacing_mm)
    return bool(is_near and lower.ends_in_lung[1] and upper.ends_in_lung[0])
