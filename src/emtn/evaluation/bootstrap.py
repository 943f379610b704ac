"""95% confidence intervals from a patient-level bootstrap, vectorized over the resamples."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np

DEFAULT_RESAMPLE_COUNT = 1000
_INTERVAL_PERCENTILES = (2.5, 97.5)


class Estimate(TypedDict):
    """A metric in metrics.json: point estimate, 95% interval and number of patients."""

    value: float
    low: float
    high: float
    n: int


class Statistic(NamedTuple):
    """A metric on the original sample and on every bootstrap resample.

    Attributes:
        values: Shape `[1 + resample_count]`. Index 0 is the original sample. NaN where undefined.
        patient_count: Number of patients that contribute to the metric.
    """

    values: np.ndarray
    patient_count: int

    def to_estimate(self) -> Estimate:
        """Return the point estimate with its percentile interval."""
        low, high = np.percentile(self.values[~np.isnan(self.values)], _INTERVAL_PERCENTILES)
        return Estimate(
            value=float(self.values[0]), low=float(low), high=float(high), n=self.patient_count
        )


# Statistics by key path in metrics.json.
Statistics = dict[tuple[str, ...], Statistic]


def draw_bootstrap_weights(patient_count: int, resample_count: int) -> np.ndarray:
    """Draw the multiplicity of each patient in each resample.

    The seed is fixed, so two models evaluated on the same patients share their resamples, and
    their differences are paired.

    Args:
        patient_count: Number of patients in the original sample.
        resample_count: Number of bootstrap resamples.

    Returns:
        Shape `[1 + resample_count, patient_count]`. Row 0 is all ones: the original sample.
    """
    probabilities = [1 / patient_count] * patient_count
    resamples = np.random.default_rng(0).multinomial(patient_count, probabilities, resample_count)
    return np.vstack([np.ones(patient_count), resamples])


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is 0."""
    quotient = np.full(np.shape(numerator), np.nan)
    return np.divide(numerator, denominator, out=quotient, where=denominator != 0)


def compute_bootstrap_mean(values: np.ndarray, weights: np.ndarray) -> Statistic:
    """Compute the mean of `values` in every resample.

    Args:
        values: Shape `[patient]`. NaN entries are excluded.
        weights: Shape `[resample, patient]`, from `draw_bootstrap_weights`.
    """
    values = np.asarray(values, float)
    is_defined = ~np.isnan(values)
    means = divide_or_nan(weights @ np.nan_to_num(values), weights @ is_defined)
    return Statistic(means, int(is_defined.sum()))


def prefix_keys(prefix: str, statistics: Mapping[tuple[str, ...], Statistic]) -> Statistics:
    """Return `statistics` with `prefix` prepended to every key path."""
    return {(prefix, *path): statistic for path, statistic in statistics.items()}


def subtract_statistics(first: Statistics, second: Statistics) -> Statistics:
    """Return the paired differences `first - second` for the key paths that both have.

    Both arguments must be computed on the same patients in the same order.
    """
    return {
        path: Statistic(
            statistic.values - second[path].values,
            min(statistic.patient_count, second[path].patient_count),
        )
        for path, statistic in first.items()
        if path in second
    }


def collect_estimates(statistics: Statistics) -> dict:
    """Convert `statistics` to `Estimate`s, nested by key path.

    Metrics that are undefined (NaN) on the original sample are omitted.
    """
    root: dict = {}
    for (*parent_keys, name), statistic in statistics.items():
        if not np.isnan(statistic.values[0]):
            node = root
            for key in parent_keys:
                node = node.setdefault(key, {})
            node[name] = statistic.to_estimate()
    return root
