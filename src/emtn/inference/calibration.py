"""Calibrated class probabilities from the classifier's logits and the lesion features.

The three classes are factored into two binary tasks: presence (pneumonia or normal) and etiology
(COVID-19 or other pneumonia). Each has its own temperature, since presence is far easier, and its
own feature weights.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emtn.inference.embedding_model import EmbeddingModel

# By feature name; the names are stored in model.json. All are floats but LESION_EMBEDDING.
CalibrationFeatures = dict[str, Any]
LESION_EMBEDDING = "lesion_embedding"  # an array; absent if it was not computed
PRESENCE, ETIOLOGY = "illness", "kind"  # the tasks, and the features with the network's log-odds
CONSTANT = "constant"  # the intercept: always 1
EXTENT = "extent"  # log(lesion percentage of the lung + EXTENT_OFFSET_PERCENT)
EXTENT_OFFSET_PERCENT = 0.2
_MIN_SHRINKAGE_FACTOR = 0.1  # positive, so that the order of the two etiologies is preserved


@dataclass(frozen=True)
class Calibration:
    """A task's log-odds are the network's log-odds / temperature + the weighted features."""

    temperatures: tuple[float, ...]  # for presence and etiology
    cue_weights: dict[str, dict[str, float]] = field(default_factory=dict)  # by task
    thresholds: dict[str, float] = field(default_factory=dict)  # fitted thresholds, by name
    embedding_model: EmbeddingModel | None = None  # adds to the etiology's log-odds


def compute_network_features(logits: np.ndarray) -> CalibrationFeatures:
    """Return both tasks' log-odds from bag `logits` `[3]`, and the intercept."""
    covid19, pneumonia, normal = map(float, logits)
    return {
        PRESENCE: float(np.logaddexp(covid19, pneumonia)) - normal,
        ETIOLOGY: covid19 - pneumonia,
        CONSTANT: 1,
    }


def get_lesion_percent(features: CalibrationFeatures) -> float:
    """Return the lesions' percentage of the lung, from the extent in `features`."""
    return float(np.exp(features[EXTENT])) - EXTENT_OFFSET_PERCENT


def compute_calibrated_probabilities(
    features: CalibrationFeatures, calibration: Calibration | None
) -> np.ndarray:
    """Return the class probabilities `[3]`, in the order of `DIAGNOSIS_CLASSES`.

    Args:
        features: The network features, and every feature that `calibration` refers to.
        calibration: None gives the network's softmax.
    """
    calibration = calibration or Calibration((1, 1))
    task_probabilities = []
    for task, temperature in zip((PRESENCE, ETIOLOGY), calibration.temperatures, strict=True):
        weights = calibration.cue_weights.get(task, {})
        log_odds = features[task] / temperature
        log_odds += sum(weight * features[name] for name, weight in weights.items())
        if task == ETIOLOGY:
            if calibration.embedding_model and LESION_EMBEDDING in features:
                log_odds += calibration.embedding_model.compute_log_odds(features[LESION_EMBEDDING])
            log_odds *= _compute_etiology_shrinkage(features, calibration)
        task_probabilities.append(np.exp(-np.logaddexp(0, [-log_odds, log_odds])))
    (positive, negative), etiologies = task_probabilities
    return np.append(positive * etiologies, negative)


def compute_lesion_distance(
    features: CalibrationFeatures, calibration: Calibration | None
) -> float:
    """Return the lesions' distance from those of the calibration's patients.

    Args:
        features: One scan's or one patient's. Without an embedding, the distance is 0.
        calibration: Without an embedding model, the distance is 0.
    """
    model = calibration and calibration.embedding_model
    embedding = features.get(LESION_EMBEDDING)
    return model.compute_distance(embedding) if model and embedding is not None else 0


def is_atypical(features: CalibrationFeatures, calibration: Calibration | None) -> bool:
    """Return whether `compute_lesion_distance` of `features` exceeds the limit of `calibration`."""
    model = calibration and calibration.embedding_model
    limit = model.max_distance if model else None
    return limit is not None and compute_lesion_distance(features, calibration) > limit


def _compute_etiology_shrinkage(features: CalibrationFeatures, calibration: Calibration) -> float:
    """Return a factor that falls linearly below `kind_fade_rate_percent`, to 0 at 3/4 of it.

    Mild cases in the training cohorts are mostly COVID-19, which biases the network at low extent.
    Atypical lesions get the minimum factor.
    """
    if is_atypical(features, calibration):
        return _MIN_SHRINKAGE_FACTOR
    if not (full_percent := calibration.thresholds.get("kind_fade_rate_percent")):
        return 1
    lesion_percent = get_lesion_percent(features)
    return float(np.clip(4 * lesion_percent / full_percent - 3, _MIN_SHRINKAGE_FACTOR, 1))
