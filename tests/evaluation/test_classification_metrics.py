"""Classification metrics and bootstrap intervals, against scikit-learn and worked examples."""

import numpy as np
import pytest
from sklearn import metrics

from emtn.evaluation.bootstrap import (
    collect_estimates,
    compute_bootstrap_mean,
    draw_bootstrap_weights,
    subtract_statistics,
)
from emtn.evaluation.classification import (
    compute_calibration_error,
    compute_concordant_partial_aucs,
    compute_roc_curve,
    compute_three_class_metrics,
)


def test_partial_aucs_match_worked_example():
    is_positive = np.array([1, 1, 0, 1, 1, 1, 0, 0, 1, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0], bool)
    curve = compute_roc_curve(is_positive, -np.arange(20), draw_bootstrap_weights(20, 0))
    partial_aucs = compute_concordant_partial_aucs(*curve, fpr_boundaries=(0, 0.3, 0.5, 1))
    assert np.ravel(partial_aucs) == pytest.approx([0.33, 0.12, 0.23])


@pytest.mark.parametrize("seed", range(20))
def test_partial_aucs_sum_to_auc_with_ties(seed):
    rng = np.random.default_rng(seed)
    is_positive = np.append([True, False], rng.random(rng.integers(1, 40)) < 0.5)
    scores = rng.integers(6, size=len(is_positive)) + is_positive
    weights = rng.integers(1, 4, len(is_positive))
    curve = compute_roc_curve(is_positive, scores, weights[None])
    expected = metrics.roc_auc_score(is_positive, scores, sample_weight=weights)
    assert sum(compute_concordant_partial_aucs(*curve)) == pytest.approx(expected)


def test_macro_metrics_match_scikit_learn_in_every_resample():
    rng = np.random.default_rng(0)
    targets, weights = rng.integers(3, size=60), draw_bootstrap_weights(60, 4)
    odds = np.exp(rng.normal(size=(60, 3)) + np.eye(3)[targets])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    statistics = compute_three_class_metrics(targets, probabilities, weights)
    for index, repeats in enumerate(weights.astype(int)):
        y_true, y_score = targets.repeat(repeats), probabilities.repeat(repeats, axis=0)
        expected = [
            *metrics.precision_recall_fscore_support(y_true, y_score.argmax(1), average="macro")[
                :3
            ],
            metrics.roc_auc_score(y_true, y_score, multi_class="ovr"),
        ]
        actual = [statistics[name,].values[index] for name in ("precision", "recall", "f1", "auc")]
        assert actual == pytest.approx(expected)


def test_rejected_patient_counts_as_misclassified():
    probabilities = np.array([[1.0, 0, 0], [0, 0, 0]])
    weights = draw_bootstrap_weights(2, 0)
    statistics = compute_three_class_metrics(np.array([0, 0]), probabilities, weights)
    assert statistics["accuracy",].values == 0.5


@pytest.mark.parametrize(("targets", "expected"), [([0, 0, 0, 1], 0), ([0, 0, 1, 1], 0.25)])
def test_calibration_error_matches_worked_example(targets, expected):
    probabilities, weights = np.tile([0.75, 0.25, 0], (4, 1)), draw_bootstrap_weights(4, 0)
    error = compute_calibration_error(np.array(targets), probabilities, weights)
    assert error == pytest.approx(expected)


def compute_accuracy(correct_count):
    return compute_bootstrap_mean(np.arange(400) < correct_count, draw_bootstrap_weights(400, 1000))


def test_proportion_interval_matches_normal_approximation():
    expected = {"value": 0.8, "low": 0.761, "high": 0.839, "n": 400}
    assert compute_accuracy(320).to_estimate() == pytest.approx(expected, abs=0.006)


def test_paired_interval_excludes_zero_where_unpaired_intervals_overlap():
    first, second = ({("accuracy",): compute_accuracy(count)} for count in (320, 312))
    estimate = collect_estimates(subtract_statistics(first, second))["accuracy"]
    expected = {"value": 0.02, "low": 0.008, "high": 0.035, "n": 400}
    assert estimate == pytest.approx(expected, abs=3e-3)
