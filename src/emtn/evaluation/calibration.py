"""Fitting of a probability calibration on held-out patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from emtn.cohorts.cohort import FINDING_NAMES, Case
from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, NORMAL_INDEX, DiagnosisClass
from emtn.core.errors import InputError
from emtn.evaluation.etiology_fitting import (
    MAX_TEMPERATURE,
    MIN_CLASS_SIZE,
    compute_source_weights,
    count_smaller_class,
    fit_etiology,
    fit_expert_weight,
    stack_feature,
)
from emtn.evaluation.patients import PatientEvaluation, stack_diagnoses
from emtn.inference.calibration import ETIOLOGY, PRESENCE, Calibration, compute_lesion_distance
from emtn.inference.thresholds import DEFAULT_THRESHOLDS
from emtn.storage.serialization import read_record


class _ThresholdRule(NamedTuple):
    """How the probability threshold of one label is fitted."""

    name: str  # field of DiagnosisThresholds
    negative_labels: tuple[str, ...]
    max_false_positive_rate: float
    min_threshold: float


# The lower bound is 1: on a small, perfectly separated sample, log loss would drive it to 0.
_TEMPERATURE_GRID = np.geomspace(1, MAX_TEMPERATURE, 85).round(2)
_MIN_PATIENT_COUNT = 20
_COVID19_INDEX = DIAGNOSIS_CLASSES.index(DiagnosisClass.COVID19)
_ETIOLOGIES = (DiagnosisClass.COVID19, DiagnosisClass.PNEUMONIA)
# A missed pneumonia or a missed COVID-19 costs most, so their false negative rates are the lowest.
_THRESHOLD_RULES = {
    DiagnosisClass.COVID19: _ThresholdRule(
        "min_covid19_probability", (DiagnosisClass.PNEUMONIA, *FINDING_NAMES), 0.08, 0.75
    ),
    DiagnosisClass.PNEUMONIA: _ThresholdRule(
        "min_other_probability", (DiagnosisClass.COVID19,), 0.02, 0.85
    ),
    # `normal` also requires a nearly clear mask, which by itself excludes most pneumonia.
    DiagnosisClass.NORMAL: _ThresholdRule("min_normal_probability", _ETIOLOGIES, 0.02, 0.5),
}
_MIN_MIMIC_LESION_PERCENT = 1
_LESION_PERCENTILE = 2
_MIN_PATIENT_COUNT_FOR_PERCENTILE = 50
_INNER_FOLD_COUNT = 5
_MAX_ATYPICAL_FRACTION = 0.02


def fit_temperatures(patients: Sequence[PatientEvaluation]) -> list[float] | None:
    """Fit the presence and etiology temperatures by a grid search on log loss.

    Args:
        patients: Only the held-out ones with a reference diagnosis and features are used.

    Returns:
        `[presence, etiology]`, or None with fewer than 20 usable patients or a single class.
    """
    labelled = [p for p in patients if p.is_held_out and p.features and p.case.diagnosis]
    targets, _ = stack_diagnoses(labelled)
    if len(labelled) < _MIN_PATIENT_COUNT or len(set(targets)) < 2:
        return None
    presence_logits, etiology_logits = (stack_feature(labelled, n) for n in (PRESENCE, ETIOLOGY))
    has_pneumonia = targets != NORMAL_INDEX
    presence_margins = np.where(has_pneumonia, presence_logits, -presence_logits)
    etiology_margins = np.where(targets == _COVID19_INDEX, etiology_logits, -etiology_logits)
    losses = (
        np.logaddexp(0, -margins / _TEMPERATURE_GRID[:, None]).sum(axis=1)
        for margins in (presence_margins, etiology_margins[has_pneumonia])
    )
    return [float(_TEMPERATURE_GRID[loss.argmin()]) for loss in losses]


def can_fit_etiology(cases: Sequence[Case]) -> bool:
    """Return whether `cases` have enough of both etiologies for `fit_calibration`."""
    return min(map([case.diagnosis for case in cases].count, _ETIOLOGIES)) >= _MIN_PATIENT_COUNT


def fit_calibration(patients: Sequence[PatientEvaluation]) -> Calibration | None:
    """Fit both tasks' log-odds, and the decision thresholds by leave-one-source-out.

    Args:
        patients: Those whose scans were all rejected are ignored. Those that the model trained on
            serve only the embedding model.

    Returns:
        The calibration, or None with fewer than 20 held-out patients of either etiology.
    """
    accepted = [patient for patient in patients if patient.features and patient.lesion_summary]

    def select_patients(*labels: str) -> list[PatientEvaluation]:
        return [p for label in labels for p in accepted if p.reference_label == label]

    covid19 = select_patients(DiagnosisClass.COVID19)
    other_pneumonia = select_patients(DiagnosisClass.PNEUMONIA)
    other_findings = select_patients(*FINDING_NAMES)
    temperatures = fit_temperatures(accepted)
    held_out = [patient for patient in accepted if patient.is_held_out]
    if not (temperatures and can_fit_etiology([patient.case for patient in held_out])):
        return None

    # Atelectasis and inflammation next to another finding are negatives for COVID-19 too.
    mimics = [p for p in other_findings if _get_lesion_percent(p) >= _MIN_MIMIC_LESION_PERCENT]
    training = covid19 + other_pneumonia + mimics
    # Presence gets only a temperature. Cohorts have few mild cases, so a fitted intercept or a
    # weight on lesion extent would classify those as normal.
    fit = partial(fit_etiology, presence_temperature=temperatures[0])
    scored = [patient for patient in training if patient.is_held_out]
    weight = fit_expert_weight(_calibrate_without_own_source(scored, training, fit))
    fit = partial(fit, expert_weight=weight)
    calibration = fit(training)

    left_out = _calibrate_without_own_source(accepted, training, fit)
    min_percent = _fit_min_etiology_lesion_percent(covid19, other_pneumonia)
    thresholds = {"min_kind_rate_percent": min_percent, "kind_fade_rate_percent": min_percent}
    for label, rule in _THRESHOLD_RULES.items():
        negatives = [
            p for p in left_out if p.is_held_out and p.reference_label in rule.negative_labels
        ]
        index = DIAGNOSIS_CLASSES.index(label)
        scores = [patient.probabilities[index] for patient in negatives]
        threshold = _compute_upper_quantile(negatives, scores, rule.max_false_positive_rate)
        thresholds[rule.name] = max(threshold, rule.min_threshold)
    if model := calibration.embedding_model:
        typical = [
            patient
            for patient in left_out
            if patient.reference_label in _ETIOLOGIES
            and _get_lesion_percent(patient) >= min_percent
        ]
        distances = [compute_lesion_distance(p.features or {}, p.calibration) for p in typical]
        limit = _compute_upper_quantile(typical, distances, _MAX_ATYPICAL_FRACTION)
        calibration = replace(calibration, embedding_model=replace(model, max_distance=limit))
    return replace(calibration, thresholds=thresholds)


def cross_calibrate_patients(patients: Sequence[PatientEvaluation]) -> list[PatientEvaluation]:
    """Calibrate the patients of each uncalibrated model on the patients of the other models.

    Args:
        patients: Out-of-fold evaluations. Those that have a calibration keep it.

    Returns:
        The same patients in the same order. `calibration` stays None where the other folds have
        too few patients.
    """

    def fit_without_model(model_id: str | None) -> Calibration | None:
        other_folds = [patient for patient in patients if patient.model_id != model_id]
        if calibration := fit_calibration(other_folds):
            return calibration
        temperatures = fit_temperatures(other_folds)
        return Calibration(tuple(temperatures)) if temperatures else None

    model_ids = {patient.model_id for patient in patients if not patient.calibration}
    calibrations = {model_id: fit_without_model(model_id) for model_id in model_ids}
    return [
        replace(patient, calibration=patient.calibration or calibrations[patient.model_id])
        for patient in patients
    ]


@dataclass(frozen=True)
class _CalibrationRecord:
    """The calibration fields of metrics.json."""

    fitted_temperatures: tuple[float, ...] | None
    fitted_calibration: Calibration | None = None


def read_calibration(evaluation_directory: Path) -> Calibration:
    """Read the calibration that `emtn evaluate` fitted.

    Args:
        evaluation_directory: The output directory of `emtn evaluate`.

    Raises:
        InputError: If it has no metrics.json, or that holds no calibration.
    """
    path = evaluation_directory / "metrics.json"
    if not path.is_file():
        raise InputError(f"{evaluation_directory} is not an evaluation: it has no {path.name}")
    record = read_record(_CalibrationRecord, path, [lambda format_1: format_1])
    if not record.fitted_temperatures:
        raise InputError(
            f"{evaluation_directory} had too few diagnosed patients to fit a calibration "
            f"(minimum {_MIN_PATIENT_COUNT}, of at least two classes)"
        )
    return record.fitted_calibration or Calibration(record.fitted_temperatures)


def _calibrate_without_own_source(
    patients: Sequence[PatientEvaluation],
    training: Sequence[PatientEvaluation],
    fit: Callable[[Sequence[PatientEvaluation]], Calibration],
) -> list[PatientEvaluation]:
    """Give each of `patients` an etiology fitted on the part of `training` from other sources.

    A source without which `training` has too few patients of a class is cross-validated instead.
    """
    calibrated = []
    for source in sorted({patient.case.source for patient in patients}):
        members = [patient for patient in patients if patient.case.source == source]
        remaining = [p for p in training if p.is_held_out and p.case.source != source]
        can_leave_out = count_smaller_class(remaining) >= MIN_CLASS_SIZE
        members.sort(key=lambda patient: str(patient.reference_label))  # stratifies the folds
        fold_count = 1 if can_leave_out else _INNER_FOLD_COUNT
        for fold in (members[start::fold_count] for start in range(fold_count)):
            excluded = set(map(id, fold))
            others = [patient for patient in training if id(patient) not in excluded]
            calibration = fit(others)
            calibrated += [replace(patient, calibration=calibration) for patient in fold]
    return calibrated


def _compute_upper_quantile(
    patients: Sequence[PatientEvaluation], values: Sequence[float], fraction: float
) -> float:
    """Return the lowest multiple of 0.01 that at most `fraction` of the `values` exceed."""
    weights = compute_source_weights(patients)
    quantile = np.quantile(values, 1 - fraction, weights=weights, method="inverted_cdf")
    return float(np.ceil(100 * quantile)) / 100


def _fit_min_etiology_lesion_percent(*groups: list[PatientEvaluation]) -> float:
    """Return the lesion percentage below which some etiology group has almost no patients."""
    minimum = DEFAULT_THRESHOLDS.min_kind_rate_percent
    if min(map(len, groups)) < _MIN_PATIENT_COUNT_FOR_PERCENTILE:
        return minimum
    percentiles = [
        np.percentile(list(map(_get_lesion_percent, g)), _LESION_PERCENTILE) for g in groups
    ]
    return round(float(max(minimum, *percentiles)), 1)


def _get_lesion_percent(patient: PatientEvaluation) -> float:
    return patient.lesion_summary.rate_percent if patient.lesion_summary else 0.0
