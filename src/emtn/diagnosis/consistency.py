"""The check of the mask against the classifier, for the diagnosis and for quality control."""

from emtn.diagnosis.records import LesionSummary, ReasonCode
from emtn.inference.thresholds import DiagnosisThresholds

MASK_CONFLICT_CODES = (ReasonCode.LESIONS_WITHOUT_PNEUMONIA, ReasonCode.PNEUMONIA_WITHOUT_LESIONS)


def find_mask_conflict(
    normal_probability: float, summary: LesionSummary, thresholds: DiagnosisThresholds
) -> ReasonCode | None:
    """Return the way in which the mask contradicts a confident classification, or None.

    Args:
        normal_probability: The calibrated probability of the normal class.
        summary: The mask's lesions.
        thresholds: The model's thresholds.
    """
    if normal_probability >= thresholds.min_normal_probability:
        if summary.lesion_count and summary.rate_percent > thresholds.max_normal_rate_percent:
            return ReasonCode.LESIONS_WITHOUT_PNEUMONIA
    elif 1 - normal_probability >= thresholds.min_probability and not summary.lesion_count:
        return ReasonCode.PNEUMONIA_WITHOUT_LESIONS
    return None
