"""Classification metrics for the diagnosis (paper, section 4.2).

Every `weights` argument has shape `[resample, patient]`; see `draw_bootstrap_weights`.
"""

import numpy as np

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.evaluation.bootstrap import Statistic, Statistics, compute_bootstrap_mean, divide_or_nan

# (positive, negative) indices into DIAGNOSIS_CLASSES, in the order of the paper's tables.
CLASS_PAIRS = ((0, 2), (0, 1), (1, 2))
REJECTED_INDEX = len(DIAGNOSIS_CLASSES)

_FPR_BOUNDARIES = (0, 1 / 3, 2 / 3, 1)
_CALIBRATION_BIN_COUNT = 10
_EPSILON = 1e-12


def get_pair_name(pair: tuple[int, int]) -> str:
    """Return the metrics.json key of a class pair, such as "covid19_vs_normal"."""
    return f"{DIAGNOSIS_CLASSES[pair[0]]}_vs_{DIAGNOSIS_CLASSES[pair[1]]}"


def predict_class_indices(probabilities: np.ndarray) -> np.ndarray:
    """Return the argmax of `probabilities[patient, class]`; the class count for a row of zeros."""
    return np.where(probabilities.any(axis=1), probabilities.argmax(axis=1), probabilities.shape[1])


def compute_roc_curve(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Compute the ROC curve of every resample.

    Args:
        is_positive: Boolean ground truth, shape `[patient]`.
        scores: Shape `[patient]`. Tied scores share one threshold.
        weights: Shape `[resample, patient]`.

    Returns:
        False positive rates and true positive rates, each `[resample, threshold]`, starting at 0.
    """
    order = np.argsort(-scores, kind="stable")
    is_last_of_tie = np.append(np.diff(scores[order]) != 0, True)
    cumulative_counts = (
        (weights * is_member)[:, order].cumsum(axis=1)[:, is_last_of_tie]
        for is_member in (~is_positive, is_positive)
    )
    return tuple(
        np.pad(divide_or_nan(counts, counts[:, -1:]), ((0, 0), (1, 0)))
        for counts in cumulative_counts
    )


def compute_concordant_partial_aucs(
    fpr: np.ndarray, tpr: np.ndarray, fpr_boundaries: tuple[float, ...] = _FPR_BOUNDARIES
) -> list[np.ndarray]:
    """Compute the concordant partial AUC (paper, equation 16) of each FPR interval.

    Args:
        fpr: False positive rates, shape `[resample, threshold]`.
        tpr: True positive rates, same shape.
        fpr_boundaries: Increasing interval boundaries, from 0 to 1. A vertical segment of the
            curve that lies on a boundary belongs to the lower interval.

    Returns:
        One array `[resample]` per interval. They sum to the AUC.
    """
    x, y, dx, dy = fpr[:, :-1], tpr[:, :-1], np.diff(fpr), np.diff(tpr)

    def integrate_to(boundary: float) -> np.ndarray:
        fractions = np.where(
            dx == 0, x <= boundary + _EPSILON, divide_or_nan(boundary - x, dx).clip(0, 1)
        )
        areas = dx * (y + fractions * dy / 2) + dy * (1 - x - fractions * dx / 2)
        return (fractions * areas).sum(axis=1) / 2

    integrals = [integrate_to(boundary) for boundary in fpr_boundaries[1:]]
    return list(np.diff(integrals, axis=0, prepend=0))


def compute_three_class_metrics(
    targets: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> Statistics:
    """Compute accuracy, calibration error and macro averages over the classes in `targets`.

    Args:
        targets: True class indices, shape `[patient]`.
        probabilities: Shape `[patient, class]`. A row of zeros marks a patient whose scans were
            all rejected, and counts as a misclassification.
        weights: Shape `[resample, patient]`.
    """
    predictions = predict_class_indices(probabilities)
    statistics = {("accuracy",): compute_bootstrap_mean(predictions == targets, weights)}
    if len(class_indices := np.unique(targets)) > 1:
        class_metrics = [
            _compute_binary_metrics(
                targets == index, predictions == index, probabilities[:, index], weights
            )
            for index in class_indices
        ]
        for name in class_metrics[0]:
            macro_average = np.mean([metrics[name] for metrics in class_metrics], axis=0)
            statistics[name,] = Statistic(macro_average, len(targets))
    is_accepted = probabilities.any(axis=1)
    errors = compute_calibration_error(
        targets[is_accepted], probabilities[is_accepted], weights[:, is_accepted]
    )
    return statistics | {("calibration_error",): Statistic(errors, int(is_accepted.sum()))}


def compute_pair_scores(
    targets: np.ndarray, probabilities: np.ndarray, pair: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce the three-class problem to the patients of two classes.

    Args:
        targets: True class indices, shape `[patient]`.
        probabilities: Shape `[patient, class]`.
        pair: Indices of the positive and the negative class.

    Returns:
        For each patient of either class: whether the target is the positive class, and the
        positive class's probability renormalized over the pair (0.5 for a rejected patient).
    """
    is_in_pair = np.isin(targets, pair)
    positive, negative = probabilities[is_in_pair][:, list(pair)].T + _EPSILON
    return targets[is_in_pair] == pair[0], positive / (positive + negative)


def compute_pair_metrics(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> Statistics:
    """Compute binary metrics and partial AUCs from the output of `compute_pair_scores`.

    A score of exactly 0.5 (a rejected patient) counts as a misclassification.

    Args:
        is_positive: The reference class of each patient, boolean `[N]`.
        scores: The score of the positive class, `[N]` in [0, 1].
        weights: The patients' weights in each bootstrap resample, `[resample, N]`.
    """
    predictions = np.where(scores == 0.5, ~is_positive, scores > 0.5)
    false_positive_rates, true_positive_rates = compute_roc_curve(is_positive, scores, weights)
    partial_aucs = compute_concordant_partial_aucs(false_positive_rates, true_positive_rates)
    metrics = {
        "accuracy": compute_bootstrap_mean(predictions == is_positive, weights).values,
        **_compute_binary_metrics(is_positive, predictions, scores, weights),
        **{f"pauc_{number}": values for number, values in enumerate(partial_aucs, 1)},
    }
    return {(name,): Statistic(values, len(scores)) for name, values in metrics.items()}


def compute_calibration_error(
    targets: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute the expected calibration error of the top class, over ten equal-width bins.

    Args:
        targets: True class indices, shape `[patient]`.
        probabilities: Shape `[patient, class]`.
        weights: Shape `[resample, patient]`.

    Returns:
        Shape `[resample]`.
    """
    confidence = probabilities.max(axis=1)
    bin_indices = np.minimum(
        (confidence * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1
    )
    residuals = (probabilities.argmax(axis=1) == targets) - confidence
    bin_sums = (weights * residuals) @ np.eye(_CALIBRATION_BIN_COUNT)[bin_indices]
    return divide_or_nan(np.abs(bin_sums).sum(axis=1), weights.sum(axis=1))


def _compute_binary_metrics(
    is_positive: np.ndarray, predictions: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    true_positives = weights @ (is_positive & predictions)
    predicted_positives, actual_positives = weights @ predictions, weights @ is_positive
    fpr, tpr = compute_roc_curve(is_positive, scores, weights)
    return {
        "precision": np.nan_to_num(divide_or_nan(true_positives, predicted_positives)),
        "recall": divide_or_nan(true_positives, actual_positives),
        "f1": divide_or_nan(2 * true_positives, predicted_positives + actual_positives),
        "auc": np.trapezoid(tpr, fpr),
    }


def compute_abstention_metrics(
    targets: np.ndarray, probabilities: np.ndarray, abstains: np.ndarray, weights: np.ndarray
) -> Statistics:
    """Compute the abstention rate, and the accuracy on the other patients.

    Args:
        targets: Class indices, `[patient]`.
        probabilities: `[patient, class]`.
        abstains: Boolean `[patient]`.
        weights: Bootstrap weights, `[resample, patient]`.
    """
    is_correct = np.where(abstains, np.nan, probabilities.argmax(axis=1) == targets)
    return {
        ("indeterminate_share",): compute_bootstrap_mean(abstains, weights),
        ("accuracy_when_answered",): compute_bootstrap_mean(is_correct, weights),
    }
