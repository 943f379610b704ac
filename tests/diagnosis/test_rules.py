"""The label, reason and headline that the rules derive from probabilities and lesions."""

from dataclasses import replace

import numpy as np
import pytest

from emtn.diagnosis.records import LesionSummary
from emtn.diagnosis.rules import derive_diagnosis
from emtn.inference.thresholds import DEFAULT_THRESHOLDS

THRESHOLDS = replace(DEFAULT_THRESHOLDS, max_normal_rate_percent=0.5, min_illness_rate_percent=2)


@pytest.mark.parametrize(
    ("probabilities", "rate_percent", "lesion_count", "label", "pneumonia", "reason"),
    [
        ((0.9, 0.05, 0.05), 10, 2, "covid19", "present", None),
        ((0.02, 0.03, 0.95), 0.1, 1, "normal", "absent", None),
        ((0.02, 0.03, 0.95), 3, 1, "indeterminate", "uncertain", "found no pneumonia"),
        ((0.05, 0.9, 0.05), 0, 0, "indeterminate", "uncertain", "no lesion"),
        ((0.9, 0.05, 0.05), 1.9, 3, "indeterminate", "uncertain", "too little"),
        ((0.05, 0.9, 0.05), 2, 3, "pneumonia", "present", None),
        ((0.5, 0.45, 0.05), 10, 2, "indeterminate", "present", "unsure"),
        ((0.5, 0.05, 0.45), 10, 2, "indeterminate", "uncertain", "unsure"),
    ],
)
def test_label_is_indeterminate_at_low_confidence_or_when_the_mask_disagrees(
    probabilities, rate_percent, lesion_count, label, pneumonia, reason
):
    summary = LesionSummary(rate_percent, lesion_count)
    diagnosis = derive_diagnosis(np.array(probabilities), summary, THRESHOLDS)
    assert (diagnosis.label, diagnosis.pneumonia) == (label, pneumonia)
    assert diagnosis.reason is None if reason is None else reason in diagnosis.reason


@pytest.mark.parametrize(
    ("probabilities", "summary", "expected"),
    [
        (
            (0, 0, 1),
            LesionSummary(0, 0, [41.2]),
            ("indeterminate", "absent", "Focal lesion of 41 mm; no pneumonia found"),
        ),
        (
            (0, 0, 1),
            LesionSummary(0, 0, [None, None]),
            ("indeterminate", "absent", "2 focal lesions; no pneumonia found"),
        ),
        (
            (1, 0, 0),
            LesionSummary(0, 0, [20]),
            (
                "indeterminate",
                "uncertain",
                "Focal lesion of 20 mm; uncertain whether there is pneumonia",
            ),
        ),
        (
            (1, 0, 0),
            LesionSummary(9, 4, [20]),
            ("covid19", "present", "Pneumonia, most like COVID-19; focal lesion of 20 mm"),
        ),
        (
            (0, 0, 1),
            LesionSummary(0, 0, is_partly_covered=True),
            ("indeterminate", "uncertain", "Lungs only partly covered: pneumonia not ruled out"),
        ),
    ],
)
def test_focal_lesion_or_partial_coverage_is_never_normal(probabilities, summary, expected):
    diagnosis = derive_diagnosis(np.array(probabilities), summary, THRESHOLDS)
    assert (diagnosis.label, diagnosis.pneumonia, diagnosis.headline) == expected
