"""Fitting of the etiology's log-odds: the network's, averaged with a lesion-embedding probe's.

The two are calibrated separately. A joint fit would favor the network, which is the better one on
the sources that it trained on, although their mean transfers better to a new source.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.evaluation.patients import PatientEvaluation
from emtn.inference.calibration import CONSTANT, ETIOLOGY, LESION_EMBEDDING, Calibration
from emtn.inference.embedding_model import EmbeddingModel

MAX_TEMPERATURE = 8
MIN_CLASS_SIZE = 10  # patients, for a fit
_PRIOR_NETWORK_WEIGHT = 0.5
_NETWORK_PRIOR_STRENGTH = 4
_PROBE_PRIOR_STRENGTH = 100  # for embeddings scaled to unit variance
_MIN_PRIOR_PRECISION = 1e-3
_NEWTON_ITERATION_COUNT = 25
_NEWTON_STEP_SIZE = 0.5
_COMPONENT_COUNT = 16
_STORED_DECIMALS = 5


def fit_etiology(
    patients: Sequence[PatientEvaluation], presence_temperature: float, expert_weight: float = 0.5
) -> Calibration:
    """Fit the etiology's temperature, its intercept and, given embeddings, the embedding model.

    Args:
        patients: Patients with features. COVID-19 is the positive class, and the others negative.
            The classes get equal weight. The network's training patients serve only the embedding
            model, whose encoder saw none of them.
        presence_temperature: Copied to the result.
        expert_weight: Of the network and of the probe, if there is one. See `fit_expert_weight`.

    Returns:
        A calibration without thresholds, whose embedding model has no distance limit.
    """
    held_out = [patient for patient in patients if patient.is_held_out]
    log_odds = stack_feature(held_out, ETIOLOGY)
    (weight,), intercept = _fit_logistic_regression(
        log_odds[:, None],
        *_balance_classes(held_out),
        prior_mean=_PRIOR_NETWORK_WEIGHT,
        prior_precision=_NETWORK_PRIOR_STRENGTH * log_odds.var(),
    )
    temperature = 1 / np.clip(weight, 1 / MAX_TEMPERATURE, 1)  # never sharpens the network
    embedding_model = None
    embedded = [patient for patient in patients if LESION_EMBEDDING in (patient.features or ())]
    if count_smaller_class(embedded) >= MIN_CLASS_SIZE:
        embeddings = stack_feature(embedded, LESION_EMBEDDING)
        centered = embeddings - embeddings.mean(axis=0)
        probe, probe_intercept = _fit_logistic_regression(
            centered,
            *_balance_classes(embedded),
            prior_mean=0,
            prior_precision=_PROBE_PRIOR_STRENGTH * centered.var(),
        )
        embedding_model = _build_embedding_model(embeddings, probe * expert_weight)
        temperature /= expert_weight
        intercept = (intercept + probe_intercept) * expert_weight
    return Calibration(
        (presence_temperature, round(float(temperature), 3)),
        {ETIOLOGY: {CONSTANT: round(intercept, 4)}},
        embedding_model=embedding_model,
    )


def fit_expert_weight(patients: Sequence[PatientEvaluation]) -> float:
    """Return 0.5 if the network and the probe are redundant, and up to 1 if they are independent.

    Args:
        patients: As for `fit_etiology`, each with a calibration of weight 0.5 from other patients.
    """
    covid19, other, _ = np.log([patient.probabilities for patient in patients]).T
    (scale,), _ = _fit_logistic_regression(
        (covid19 - other)[:, None],
        *_balance_classes(patients),
        prior_mean=1,
        prior_precision=_NETWORK_PRIOR_STRENGTH,
    )
    return float(np.clip(scale / 2, 0.5, 1))


def count_smaller_class(patients: Sequence[PatientEvaluation]) -> int:
    """Return the number of `patients` with COVID-19 or without it, whichever is smaller."""
    covid19_count = sum(patient.reference_label == DiagnosisClass.COVID19 for patient in patients)
    return min(covid19_count, len(patients) - covid19_count)


def compute_source_weights(patients: Sequence[PatientEvaluation]) -> np.ndarray:
    """Return weights of `patients` that sum to 1; a source's total is the root of its size."""
    source_sizes = Counter(patient.case.source for patient in patients)
    weights = np.array([source_sizes[patient.case.source] ** -0.5 for patient in patients])
    return weights / weights.sum()


def stack_feature(patients: Sequence[PatientEvaluation], name: str) -> np.ndarray:
    """Return the feature `name` of those `patients` who have features, along the first axis."""
    return np.array([patient.features[name] for patient in patients if patient.features], float)


def _balance_classes(patients: Sequence[PatientEvaluation]) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each patient has COVID-19, and weights that give both classes one total."""
    is_covid19 = np.array([p.reference_label == DiagnosisClass.COVID19 for p in patients])
    sample_weights = np.empty(len(patients))
    for is_member in (is_covid19, ~is_covid19):
        members = [patients[index] for index in np.flatnonzero(is_member).tolist()]
        sample_weights[is_member] = compute_source_weights(members)
    sample_weights *= 2 * count_smaller_class(patients)
    return is_covid19, sample_weights


def _build_embedding_model(embeddings: np.ndarray, probe: np.ndarray) -> EmbeddingModel:
    """Fit probabilistic PCA (Tipping and Bishop, 1999) to `embeddings` `[patient, F]`."""
    patient_count, width = embeddings.shape
    mean = embeddings.mean(axis=0)
    _, singular_values, components = np.linalg.svd(embeddings - mean, full_matrices=False)
    variances = singular_values**2 / patient_count
    count = min(_COMPONENT_COUNT, len(variances) // 2)
    variances = np.append(variances[:count], variances[count:].sum() / (width - count))
    return EmbeddingModel(
        mean=mean.round(_STORED_DECIMALS).tolist(),
        components=components[:count].round(_STORED_DECIMALS).tolist(),
        variances=np.maximum(variances, np.finfo(np.float32).eps).tolist(),
        probe=probe.round(_STORED_DECIMALS).tolist(),
    )


def _fit_logistic_regression(
    features: np.ndarray,
    targets: np.ndarray,
    sample_weights: np.ndarray,
    *,
    prior_mean: float,
    prior_precision: float,
) -> tuple[np.ndarray, float]:
    """Return the weights and the intercept under a Gaussian prior, by damped Newton steps."""
    features = np.column_stack([features, np.ones(len(features))])
    is_weight = np.arange(features.shape[1]) < features.shape[1] - 1
    means, precisions = prior_mean * is_weight, prior_precision * is_weight + _MIN_PRIOR_PRECISION
    weights = means.astype(float)
    for _ in range(_NEWTON_ITERATION_COUNT):
        probabilities = np.exp(-np.logaddexp(0, -features @ weights))
        gradient = features.T @ (sample_weights * (probabilities - targets))
        gradient += precisions * (weights - means)
        hessian = (features.T * sample_weights * probabilities * (1 - probabilities)) @ features
        weights -= _NEWTON_STEP_SIZE * np.linalg.solve(hessian + np.diag(precisions), gradient)
    return weights[:-1], float(weights[-1])
