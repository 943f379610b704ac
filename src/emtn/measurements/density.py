"""Densitometry: the distribution of the lung volume over Hounsfield units."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Annotated

import numpy as np

from emtn.core.errors import InputError
from emtn.measurements.quantification import HU_LEVELS, TissueHistogram
from emtn.measurements.regions import ALL_LOBES, LOBE_VALUES, SIDE_VALUES, Regions
from emtn.storage.serialization import Digits, Hounsfield, Millimetres, Percent

_BIN_EDGES_HU = range(-1050, 151, 50)
_WELL_AERATED_RANGE_HU = (-950, -700)
_HIGH_ATTENUATION_RANGE_HU = (-600, -250)
_EMPHYSEMA_THRESHOLD_RANGE_HU = (-1000, -800)
_LAA_THRESHOLD_RANGE_HU = (-1100, 200)
_AIR_HU = -1000  # 0 g/mL; water, at 0 HU, is 1 g/mL
_MIN_VARIANCE_HU2 = 1e-3  # below it, the region is uniform and has no shape statistics


@dataclass(frozen=True)
class DensitySettings:
    """The thresholds that a user can set.

    Attributes:
        emphysema_threshold_hu: Of `emphysema_percent` and the emphysema mask.
        laa_thresholds_hu: Additional thresholds of the unfiltered image, for `laa_percent`.

    Raises:
        InputError: If a threshold is not an integer within its range.
    """

    emphysema_threshold_hu: int = -950
    laa_thresholds_hu: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.laa_thresholds_hu, Sequence | np.ndarray):
            raise InputError(
                f"laa_thresholds must be a sequence of integers, not {self.laa_thresholds_hu!r}"
            )
        laa_thresholds = {
            _validate_threshold("each of laa_thresholds", value, _LAA_THRESHOLD_RANGE_HU)
            for value in self.laa_thresholds_hu
        }
        emphysema_threshold = _validate_threshold(
            "emphysema_threshold", self.emphysema_threshold_hu, _EMPHYSEMA_THRESHOLD_RANGE_HU
        )
        # Normalized, so that equivalent settings are equal and have one digest.
        object.__setattr__(self, "laa_thresholds_hu", tuple(sorted(laa_thresholds)))
        object.__setattr__(self, "emphysema_threshold_hu", emphysema_threshold)


def _validate_threshold(name: str, value: object, range_hu: tuple[int, int]) -> int:
    low, high = range_hu
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high} HU, not {value!r}")
    return int(value)


DEFAULT_DENSITY_SETTINGS = DensitySettings()


@dataclass(frozen=True, kw_only=True)
class DensityMeasurements:
    """Densitometry of one region's lung, lesions included. Ranges are inclusive.

    The fields that have defaults are absent from results of format 2.
    """

    emphysema_percent: Percent | None = None  # LAA after noise normalization
    laa950_percent: Percent  # below -950 HU, unfiltered
    laa910_percent: Percent | None = None
    laa856_percent: Percent | None = None
    laa_percent: dict[str, Percent] = field(default_factory=dict)  # by the user's thresholds
    perc15_hu: Hounsfield  # the 15th percentile
    well_aerated_percent: Percent  # -950 to -700 HU
    haa_percent: Percent  # -600 to -250 HU
    mass_g: Annotated[float, Digits(1)] | None = None  # None without spacing
    skewness: Annotated[float, Digits(4)] | None = None
    kurtosis: Annotated[float, Digits(4)] | None = None  # excess: 0 for a normal distribution
    histogram_percent: list[Percent]  # the first and last bins are unbounded


@dataclass(frozen=True, kw_only=True)
class Density(DensityMeasurements):
    """The inherited fields describe both lungs. A region without lung is None."""

    emphysema_threshold_hu: int | None = None
    histogram_edges_hu: list[int]
    kernel: str | None
    slice_thickness_mm: Millimetres | None
    sides: dict[str, DensityMeasurements | None] | None
    lobes: dict[str, DensityMeasurements | None] | None


def measure_density(
    histogram: TissueHistogram,
    regions: Regions,
    emphysema_ml: np.ndarray,
    settings: DensitySettings,
) -> Density:
    """Return the densitometry of both lungs, each side and each lobe.

    Args:
        histogram: Of a scan in HU.
        regions: The partition that `histogram` was counted by.
        emphysema_ml: The volume of the emphysema mask by lobe, `[5]`.
        settings: The thresholds.
    """

    def measure_region(region: Sequence[int]) -> DensityMeasurements:
        region_emphysema_ml = float(emphysema_ml[np.subtract(region, 1)].sum())
        return _measure_region(histogram, region, region_emphysema_ml, settings)

    acquisition = histogram.scan.acquisition
    return Density(
        **vars(measure_region(ALL_LOBES)),
        emphysema_threshold_hu=settings.emphysema_threshold_hu,
        histogram_edges_hu=list(_BIN_EDGES_HU),
        kernel=acquisition.kernel,
        slice_thickness_mm=acquisition.slice_thickness_mm,
        sides=histogram.map_regions(measure_region, SIDE_VALUES) if regions.has_sides else None,
        lobes=histogram.map_regions(measure_region, LOBE_VALUES) if regions.has_lobes else None,
    )


def _measure_region(
    histogram: TissueHistogram,
    region: Sequence[int],
    emphysema_ml: float,
    settings: DensitySettings,
) -> DensityMeasurements:
    histogram_ml = histogram.get_histogram(region)
    lung_ml = float(histogram_ml.sum())
    percents = 100 * histogram_ml / lung_ml

    def sum_range(low_hu: int, high_hu: int) -> float:
        return float(percents[low_hu - HU_LEVELS[0] : high_hu - HU_LEVELS[0] + 1].sum())

    def sum_below(threshold_hu: int) -> float:
        return sum_range(int(HU_LEVELS[0]), threshold_hu - 1)

    mean, second, third, fourth = (histogram.get_power_sums(region) / lung_ml).tolist()
    variance = second - mean**2
    skewness = kurtosis = None
    if variance > _MIN_VARIANCE_HU2:
        skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
        kurtosis = (
            fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        ) / variance**2 - 3
    mass_g = lung_ml * max(1 - mean / _AIR_HU, 0)
    bin_starts = [0, *(np.array(_BIN_EDGES_HU[1:-1]) - HU_LEVELS[0])]
    return DensityMeasurements(
        emphysema_percent=100 * emphysema_ml / lung_ml,
        laa950_percent=sum_below(-950),
        laa910_percent=sum_below(-910),
        laa856_percent=sum_below(-856),
        laa_percent={str(hu): sum_below(hu) for hu in settings.laa_thresholds_hu},
        perc15_hu=float(HU_LEVELS[np.searchsorted(percents.cumsum().round(9), 15)]),
        well_aerated_percent=sum_range(*_WELL_AERATED_RANGE_HU),
        haa_percent=sum_range(*_HIGH_ATTENUATION_RANGE_HU),
        mass_g=mass_g if histogram.scan.grid.has_spacing else None,
        skewness=skewness,
        kurtosis=kurtosis,
        histogram_percent=np.add.reduceat(percents, bin_starts).tolist(),
    )
