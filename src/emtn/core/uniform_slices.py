"""A uniformly spaced slice grid for slices with gaps or non-uniform spacing.

NIfTI and NRRD store one slice spacing. A label map is therefore written on a uniform grid from the
first slice to the last, on which every acquired slice is repeated up to halfway to its neighbours.
"""

import numpy as np

_TOLERANCE_FRACTION, _MAX_TOLERANCE_MM = 0.25, 0.5  # the fraction is of the median spacing
_MAX_SUBDIVISIONS = 5
# The slice count may grow by this factor, within these bounds.
_MAX_GROWTH_FACTOR, _MIN_SLICE_LIMIT, _MAX_SLICE_LIMIT = 3, 1024, 4096


def choose_uniform_slice_count(positions_mm: np.ndarray) -> int:
    """Return the slice count of the coarsest uniform grid that contains `positions_mm`.

    Args:
        positions_mm: At least two strictly monotonic positions along the slice normal.

    Returns:
        `len(positions_mm)` if the spacing is uniform except for rounding. If no grid within the
        size limit fits, the count of the one with the smallest position error.
    """
    distances = np.abs(positions_mm - positions_mm[0])
    spacings, length_mm, count = np.diff(distances), distances[-1], len(distances)
    median_mm = float(np.median(spacings))
    tolerance_mm = min(_TOLERANCE_FRACTION * median_mm, _MAX_TOLERANCE_MM)
    limit = int(np.clip(_MAX_GROWTH_FACTOR * count, _MIN_SLICE_LIMIT, _MAX_SLICE_LIMIT))
    # Rounded positions bias the median spacing, so the intervals are counted gap by gap.
    interval_counts = {
        int(total)
        for spacing_mm in (median_mm, spacings.min())
        for divisor in range(1, _MAX_SUBDIVISIONS + 1)
        for total in (
            round(length_mm * divisor / spacing_mm),
            np.rint(spacings / spacing_mm).sum() * divisor,
        )
    }
    errors_mm = {}
    for candidate in sorted({count, *(max(min(n + 1, limit), count) for n in interval_counts)}):
        spacing_mm = length_mm / (candidate - 1)
        error_mm = np.abs(locate_slices(positions_mm, candidate) * spacing_mm - distances).max()
        if error_mm < min(tolerance_mm, spacing_mm / 2):
            return candidate
        errors_mm[candidate] = error_mm
    return min(errors_mm, key=errors_mm.__getitem__)


def locate_slices(positions_mm: np.ndarray, uniform_count: int) -> np.ndarray:
    """Return a distinct, ascending index in a grid of `uniform_count` slices for each position.

    Args:
        positions_mm: The monotonic positions of the acquired slices, `[slice]`.
        uniform_count: The slice count of a uniform grid over the same extent.
    """
    distances = np.abs(positions_mm - positions_mm[0])
    nearest = np.rint(distances / distances[-1] * (uniform_count - 1)).astype(int)
    ranks = np.arange(len(nearest))
    return np.maximum.accumulate(nearest - ranks).clip(max=uniform_count - len(ranks)) + ranks


def compute_source_indices(positions_mm: np.ndarray) -> np.ndarray:
    """Return the index of the nearest acquired slice for each slice of the uniform grid.

    `positions_mm` is the monotonic positions of the acquired slices, `[slice]`.
    """
    uniform_count = choose_uniform_slice_count(positions_mm)
    indices = locate_slices(positions_mm, uniform_count)
    return np.searchsorted((indices[:-1] + indices[1:]) / 2, np.arange(uniform_count))
