"""The spatial distribution of the lesions within the lungs."""

from dataclasses import dataclass

import cv2
import numpy as np

from emtn.core.geometry import ImageGeometry
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.lesion_statistics import LesionStatistics
from emtn.storage.serialization import Percent

_PERIPHERY_MM = 20
_DISTANCE_PIXEL_MM = 2.0
# The anterior fraction of the gap between the lungs that is mediastinum; the rest is spine.
_MEDIASTINUM_FRACTION = 2 / 3


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """Percentages of the lesion volume. Each group sums to 100, or is None if it is unknown."""

    peripheral_percent: Percent | None = None  # within 20 mm of the chest wall
    central_percent: Percent | None = None
    upper_percent: Percent | None = None  # thirds of the lung volume
    middle_percent: Percent | None = None
    lower_percent: Percent | None = None
    dorsal_percent: Percent | None = None  # halves of the lung volume
    ventral_percent: Percent | None = None


def measure_distribution(
    geometry: ImageGeometry,
    coarse_grid: CoarseGrid,
    statistics: LesionStatistics,
    slice_ml: np.ndarray,
    *,
    partly_covered: bool,
) -> Distribution | None:
    """Measure where the lesion volume lies.

    Args:
        geometry: The geometry of the scan.
        coarse_grid: The grid of the lung mask.
        statistics: The lesion voxels on that grid.
        slice_ml: The lung volume of each slice of the box.
        partly_covered: Whether part of the lungs is outside the scan; there are then no zones.

    Returns:
        None if the scan has neither spacing nor orientation.
    """
    percents = 100 * statistics.ml / statistics.ml.sum()
    values = {}
    is_upright = geometry.has_orientation and not geometry.roll_degrees
    if geometry.has_spacing:
        depths_mm = _compute_depths_mm(coarse_grid, statistics, is_upright)
        is_peripheral = depths_mm <= _PERIPHERY_MM
        values["peripheral_percent"] = float(percents[is_peripheral].sum())
        values["central_percent"] = float(percents[~is_peripheral].sum())
    if is_upright and coarse_grid.lung.any():
        row_areas = np.count_nonzero(coarse_grid.lung, axis=(0, 2))
        halves = _sum_by_equal_volume(row_areas, statistics.rows, percents, 2)
        values |= zip(("ventral_percent", "dorsal_percent"), halves, strict=True)
    if geometry.has_orientation and not partly_covered:
        thirds = _sum_by_equal_volume(slice_ml, statistics.slices, percents, 3)
        values |= zip(("lower_percent", "middle_percent", "upper_percent"), thirds, strict=True)
    return Distribution(**values) if values else None


def _sum_by_equal_volume(
    lung_profile: np.ndarray, indices: np.ndarray, percents: np.ndarray, zone_count: int
) -> list[float]:
    """Sum `percents`, at `indices` along one axis, within zones of equal lung volume."""
    lung_profile = lung_profile + 1e-9  # np.interp needs strictly increasing coordinates
    lesion_profile = np.bincount(indices, percents, len(lung_profile))
    boundaries = np.linspace(0, lung_profile.sum(), zone_count + 1)
    cumulative = np.r_[0, lung_profile.cumsum()], np.r_[0, lesion_profile.cumsum()]
    return np.diff(np.interp(boundaries, *cumulative)).tolist()


def _compute_depths_mm(
    coarse_grid: CoarseGrid, statistics: LesionStatistics, is_upright: bool
) -> np.ndarray:
    """Return the in-plane distance from each entry of `statistics` to the chest wall.

    The mediastinum is filled first, so that a lesion at the hilum is central.
    """
    # Resample to isotropic pixels: the source of each pixel, and the pixel of each entry.
    source_indices, entry_indices = [], []
    for centres_mm, pixel_mm, coarse_indices in zip(
        coarse_grid.centres_mm[1:],
        coarse_grid.pixel_mm,
        (statistics.rows, statistics.columns),
        strict=True,
    ):
        stop_mm = centres_mm[-1] + pixel_mm + 1
        points = np.arange(0.5 * _DISTANCE_PIXEL_MM, stop_mm, _DISTANCE_PIXEL_MM)
        sources = np.interp(points, centres_mm, np.arange(len(centres_mm)))
        source_indices.append(sources.round().astype(int))
        targets = np.minimum(centres_mm // _DISTANCE_PIXEL_MM, len(points) - 1)
        entry_indices.append(targets.astype(int)[coarse_indices])
    filled_fraction = _MEDIASTINUM_FRACTION if is_upright else 1
    filled_row_count = round(len(source_indices[0]) * filled_fraction)

    coarse_slices = coarse_grid.coarse_indices[0][statistics.slices]
    depths = np.empty(len(coarse_slices))
    for index in np.unique(coarse_slices):
        lung = coarse_grid.lung[index].take(source_indices[0], 0).take(source_indices[1], 1)
        anterior = lung[:filled_row_count]
        anterior[...] = (
            np.logical_or.accumulate(anterior, axis=1)
            & np.logical_or.accumulate(anterior[:, ::-1], axis=1)[:, ::-1]
        )
        chest = cv2.copyMakeBorder(lung.view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
        contours = cv2.findContours(chest, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        cv2.drawContours(chest, contours, -1, (1,), cv2.FILLED)  # fill the holes at vessels
        distances = cv2.distanceTransform(chest, cv2.DIST_L2, 5)[1:-1, 1:-1]
        entries = slice(*np.searchsorted(coarse_slices, [index, index + 1]))
        depths[entries] = distances[entry_indices[0][entries], entry_indices[1][entries]]
    # Distances are between pixel centres, and the wall begins half a pixel earlier.
    return (depths - 0.5) * _DISTANCE_PIXEL_MM
