"""The diagnosis rules. They return classes and reason codes; `messages` has the sentences."""

from collections.abc import Mapping

import numpy as np

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, DiagnosisClass
from emtn.diagnosis.consistency import find_mask_conflict
from emtn.diagnosis.messages import format_headline, format_reason
from emtn.diagnosis.records import Diagnosis, LesionSummary, Pneumonia, ReasonCode
from emtn.inference.thresholds import DiagnosisThresholds

__all__ = [
    "Diagnosis",
    "LesionSummary",
    "Pneumonia",
    "ReasonCode",
    "derive_diagnosis",
]


def derive_diagnosis(
    probabilities: np.ndarray, summary: LesionSummary, thresholds: DiagnosisThresholds
) -> Diagnosis:
    """Classify the presence of pneumonia and then its etiology. Either task may abstain.

    Args:
        probabilities: Calibrated probabilities `[3]`, in the order of `DIAGNOSIS_CLASSES`.
        summary: The measurements of the mask.
        thresholds: The model's thresholds.
    """
    by_class = {
        label.value: float(probability)
        for label, probability in zip(DIAGNOSIS_CLASSES, probabilities, strict=True)
    }
    pneumonia, code = classify_presence(by_class[DiagnosisClass.NORMAL], summary, thresholds)
    label = DiagnosisClass.INDETERMINATE if code else DiagnosisClass.NORMAL
    if pneumonia is Pneumonia.PRESENT:
        label, code = classify_etiology(by_class, summary, thresholds)
    return Diagnosis(
        headline=format_headline(label, pneumonia, summary),
        pneumonia=pneumonia,
        label=label,
        probabilities=by_class,
        reason=format_reason(code, by_class, summary, thresholds) if code else None,
        reason_code=code,
    )


def classify_presence(
    normal_probability: float, summary: LesionSummary, thresholds: DiagnosisThresholds
) -> tuple[Pneumonia, ReasonCode | None]:
    """Return whether pneumonia is present, and any reason that rules out a definite label.

    Args:
        normal_probability: The probability of the normal class, in [0, 1].
        summary: The lesions and findings of the masks, which may contradict the classifier.
        thresholds: The model's decision thresholds.
    """
    if conflict := find_mask_conflict(normal_probability, summary, thresholds):
        return Pneumonia.UNCERTAIN, conflict
    if normal_probability >= thresholds.min_normal_probability:
        if summary.has_airless_lung:
            return Pneumonia.UNCERTAIN, ReasonCode.AIRLESS_LUNG
        if summary.is_partly_covered:
            return Pneumonia.UNCERTAIN, ReasonCode.PARTIAL_COVERAGE
        if summary.focal_diameters_mm:
            return Pneumonia.ABSENT, ReasonCode.FOCAL_LESION
        return Pneumonia.ABSENT, ReasonCode.OTHER_FINDING if summary.abnormal_findings else None
    if 1 - normal_probability < thresholds.min_probability:
        return Pneumonia.UNCERTAIN, ReasonCode.LOW_PRESENCE_CONFIDENCE
    if summary.rate_percent < thresholds.min_illness_rate_percent:
        return Pneumonia.UNCERTAIN, ReasonCode.LOW_EXTENT_FOR_PRESENCE
    return Pneumonia.PRESENT, None


def classify_etiology(
    probabilities: Mapping[str, float], summary: LesionSummary, thresholds: DiagnosisThresholds
) -> tuple[DiagnosisClass, ReasonCode | None]:
    """Return the etiology of a pneumonia, or `INDETERMINATE` and the reason.

    Args:
        probabilities: The probability of each diagnosis class.
        summary: The lesions, whose `rate_percent` must be high enough to judge the etiology.
        thresholds: The model's decision thresholds.
    """
    if summary.rate_percent < thresholds.min_kind_rate_percent:
        return DiagnosisClass.INDETERMINATE, ReasonCode.LOW_EXTENT_FOR_ETIOLOGY
    if summary.has_atypical_lesions:
        return DiagnosisClass.INDETERMINATE, ReasonCode.ATYPICAL_LESIONS
    label, min_probability = thresholds.select_etiology(probabilities)
    if probabilities[label] < min_probability:
        return DiagnosisClass.INDETERMINATE, ReasonCode.LOW_ETIOLOGY_CONFIDENCE
    return label, None
