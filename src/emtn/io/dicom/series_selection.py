"""Selection of the best axial chest series in a study."""

import re
from collections import defaultdict

import numpy as np

from emtn.core.errors import InputError
from emtn.io.dicom.lung_coverage import LungCoverage, estimate_lung_coverage
from emtn.io.dicom.series import Series
from emtn.io.dicom.series_index import SeriesIndex
from emtn.io.dicom.tags import get_decoded_text
from emtn.io.errors import MultipleStudiesError, NotAxialCtError

_MIN_LUNG_FRACTION = 0.88  # of the largest volume; reconstructions of one scan differ by less
_MIN_EXTENSION_MM = 5  # in addition to half of the slice spacing
_EXPIRATION = re.compile(r"E[XK]S?PIR|\u547c\u6c14|(?<![A-Z])(?:EXS?P|ESPIR[A-Z]*)(?![A-Z])")
_MAX_KEY_IMAGE_COUNT = 8
_MAX_UNREADABLE_LENGTH_RATIO = 2


def select_series(all_series: list[Series], selector: str | None) -> tuple[Series, str | None]:
    """Select the series to analyse.

    Args:
        all_series: Every series of the input.
        selector: The value of `--series`, which restricts the candidates.

    Returns:
        The series, and a sentence that explains the selection if there were other series.

    Raises:
        NotAxialCtError: If no candidate is usable, and the largest is another type of image.
        MultipleStudiesError: If the candidates belong to several studies or patients.
        InputError: If no series matches `selector`, or the chest series is unusable.
    """
    index = SeriesIndex(all_series)
    matches = [s for s in index.names if selector is None or index.matches_selector(s, selector)]
    if not matches:
        listing = index.format_series(index.names, with_descriptions=True)
        raise InputError(f"there is no series {selector!r}; found {listing}")
    candidates = _filter_candidates(matches, index)

    unreadable = {series: series.unreadable_reason for series in matches}
    if len(candidates) == 1:
        best, reason = candidates[0], "as requested" if selector else "the only axial CT series"
    else:
        coverages = {series: estimate_lung_coverage(series) for series in candidates}
        unreadable |= {series: "is damaged" for series in candidates if not coverages[series]}
        decodable = {series: coverage for series, coverage in coverages.items() if coverage}
        best, reason = _rank_candidates(decodable) if decodable else (candidates[0], "")
    # A few bolus-tracking slices must not replace a chest series that cannot be read.
    for series, problem in unreadable.items():
        if problem and series.length_mm > _MAX_UNREADABLE_LENGTH_RATIO * best.length_mm:
            raise InputError(
                f"its longest series, {index.names[series]}, {problem}; "
                f"or select a shorter one with --series {index.names[best]}"
            )
    if not (others := [series for series in index.names if series is not best]):
        return best, None
    selected_text, others_text = index.format_series([best]), index.format_series(others)
    return best, f"Series {selected_text} was used: {reason}. Others: {others_text}."


def _filter_candidates(matches: list[Series], index: SeriesIndex) -> list[Series]:
    """Return the usable stacks among `matches`, which must belong to one study."""
    usable = [series for series in matches if not series.unusable_reason]
    if not usable:
        largest = max(matches, key=lambda series: len(series.frames))
        error_type = NotAxialCtError if largest.not_axial_ct_reason else InputError
        raise error_type(f"it {largest.unusable_reason}")
    # Ignore scanned documents and key images if there is a stack of slices.
    usable = [
        series
        for series in usable
        if series.slice_positions_mm is not None or len(series.frames) > _MAX_KEY_IMAGE_COUNT
    ] or usable
    if (patient_count := len({series.file.patient for series in usable})) > 1:
        message = f"it contains {patient_count} patients; use `emtn batch` for many scans"
        raise MultipleStudiesError(message, _list_study_files(matches, usable))
    usable = [series for series in usable if len(series.frames) > 1] or usable
    if (study_count := len({series.file.study for series in usable})) > 1:
        message = (
            f"it contains {study_count} studies of one patient; use `emtn batch`, or select one "
            f"with --series (earliest first): {index.format_studies(usable)}"
        )
        raise MultipleStudiesError(message, _list_study_files(matches, usable))
    return usable


def _list_study_files(matches: list[Series], usable: list[Series]) -> dict[str, list[str]]:
    """Return the file paths of each study that has a series in `usable`."""
    paths: dict[str, dict[str, None]] = defaultdict(dict)
    for series in matches:
        paths[series.file.study] |= dict.fromkeys(str(frame.file.path) for frame in series.frames)
    return {series.file.study: list(paths[series.file.study]) for series in usable}


def _rank_candidates(coverages: dict[Series, LungCoverage]) -> tuple[Series, str]:
    """Rank by lung volume, then by coverage, inspiration, original data and slice count."""
    min_volume_mm3 = _MIN_LUNG_FRACTION * max(c.volume_mm3 for c in coverages.values())
    chests = {series: c for series, c in coverages.items() if c.volume_mm3 >= min_volume_mm3}
    omissions = {series: _count_omitted_ends(series, chests) for series in chests}
    complete = [series for series in chests if omissions[series] == min(omissions.values())]
    if len(complete) == 1:
        return complete[0], "it covers the most lung"
    best = max(complete, key=lambda s: (not _is_expiration(s), not s.is_derived, _count_slices(s)))
    return best, (
        "of those that cover the lungs, inspiration comes first, then originals, then the most "
        "slices"
    )


def _count_omitted_ends(series: Series, coverages: dict[Series, LungCoverage]) -> int:
    """Count the ends at which `series` stops within the lungs while another series continues."""
    coverage = coverages[series]
    tolerance_mm = _MIN_EXTENSION_MM + series.length_mm / len(series.frames) / 2
    count = 0
    for end, sign in enumerate((-1, 1)):
        extension_mm = max(
            sign * (other.z_range_mm[end] - coverage.z_range_mm[end])
            for other in coverages.values()
        )
        count += coverage.is_truncated[end] and bool(extension_mm > tolerance_mm)
    return count


def _is_expiration(series: Series) -> bool:
    description = get_decoded_text(series.header, "SeriesDescription").upper()
    # A description that names both phases is that of the protocol.
    return bool(_EXPIRATION.search(description)) and "INSP" not in description


def _count_slices(series: Series) -> int:
    positions = series.slice_positions_mm
    return len(series.frames) if positions is None else len(np.unique(positions.round(2)))
