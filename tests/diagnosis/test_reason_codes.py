import numpy as np
import pytest

from emtn.diagnosis.consistency import MASK_CONFLICT_CODES, find_mask_conflict
from emtn.diagnosis.rules import LesionSummary, derive_diagnosis
from emtn.inference.thresholds import DEFAULT_THRESHOLDS

NORMAL, COVID19 = (0.01, 0.01, 0.98), (0.9, 0.09, 0.01)
CASES = {
    "low_presence_confidence": ((0.25, 0.25, 0.5), LesionSummary(5, 2)),
    "lesions_without_pneumonia": (NORMAL, LesionSummary(5, 2)),
    "pneumonia_without_lesions": (COVID19, LesionSummary(0, 0)),
    "partial_coverage": (NORMAL, LesionSummary(0, 0, is_partly_covered=True)),
    "airless_lung": (NORMAL, LesionSummary(0, 0, has_airless_lung=True)),
    "low_extent_for_presence": (COVID19, LesionSummary(0.2, 1)),
    "focal_lesion": (NORMAL, LesionSummary(0, 0, [20])),
    "other_finding": (NORMAL, LesionSummary(0, 0, findings=["pneumothorax"])),
    "low_extent_for_etiology": (COVID19, LesionSummary(1, 1)),
    "atypical_lesions": (COVID19, LesionSummary(10, 1, has_atypical_lesions=True)),
    "low_etiology_confidence": ((0.5, 0.49, 0.01), LesionSummary(5, 2)),
}


def diagnose(probabilities, summary):
    return derive_diagnosis(np.array(probabilities), summary, DEFAULT_THRESHOLDS)


@pytest.mark.parametrize("code", CASES)
def test_each_abstention_has_its_code_and_a_sentence(code):
    diagnosis = diagnose(*CASES[code])
    assert (diagnosis.label, diagnosis.reason_code) == ("indeterminate", code)
    assert diagnosis.reason.endswith(".")


@pytest.mark.parametrize("code", CASES)
def test_the_mask_check_agrees_with_the_diagnosis(code):
    probabilities, summary = CASES[code]
    expected = code if code in MASK_CONFLICT_CODES else None
    assert find_mask_conflict(probabilities[2], summary, DEFAULT_THRESHOLDS) == expected


@pytest.mark.parametrize(
    ("probabilities", "summary", "label"),
    [
        (NORMAL, LesionSummary(0, 0), "normal"),
        (NORMAL, LesionSummary(0, 0, findings=["effusion"]), "normal"),
        (COVID19, LesionSummary(5, 2), "covid19"),
    ],
)
def test_a_definite_label_has_no_reason(probabilities, summary, label):
    diagnosis = diagnose(probabilities, summary)
    assert (diagnosis.label, diagnosis.reason_code, diagnosis.reason) == (label, None, None)


def test_a_pneumothorax_starts_the_headline():
    assert diagnose(*CASES["other_finding"]).headline == "Possible pneumothorax; no pneumonia found"
