"""Applying and fitting a calibration, on simulated patients."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from emtn.cohorts.cohort import Case
from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.diagnosis.rules import LesionSummary
from emtn.evaluation.calibration import cross_calibrate_patients, fit_calibration, fit_temperatures
from emtn.evaluation.case_evaluation import CaseEvaluation
from emtn.evaluation.patients import PatientEvaluation, group_evaluations_by_patient
from emtn.inference.calibration import (
    Calibration,
    compute_calibrated_probabilities,
    compute_network_features,
)
from emtn.inference.lesion_features import FEATURE_NAMES
from emtn.inference.predictor import load_model
from emtn.inference.thresholds import DEFAULT_THRESHOLDS


def compute_probabilities(logits, temperatures=(1, 1)):
    """Return probabilities `[patient, class]` for `logits` of the same shape."""
    calibration = Calibration(temperatures)
    features = map(compute_network_features, logits)
    return np.array([compute_calibrated_probabilities(row, calibration) for row in features])


def simulate_evaluation(rng, index, logits, temperatures, model=None):
    """Draw a reference diagnosis for which `temperatures` are the true calibration."""
    class_index = rng.choice(3, p=compute_probabilities([logits], temperatures)[0])
    case = Case("", Path(), str(index), diagnosis=DIAGNOSIS_CLASSES[class_index])
    return CaseEvaluation(case, compute_network_features(logits), model=model)


def simulate_patient(rng, index):
    """The etiology logit is overconfident by 2, and one embedding axis is as informative."""
    diagnosis = DIAGNOSIS_CLASSES[index % 3]
    has_pneumonia, etiology_sign = diagnosis != "normal", 1 if diagnosis == "covid19" else -1
    features = dict(zip(sorted(FEATURE_NAMES), rng.normal(size=len(FEATURE_NAMES)), strict=True))
    features |= {
        "constant": 1,
        "illness": rng.normal(8 if has_pneumonia else -8, 2),
        "kind": 4 * rng.normal(etiology_sign, 1),
        "lesion_embedding": rng.normal(etiology_sign * np.eye(40)[0], 1),
    }
    rate_percent = rng.uniform(4, 30) * has_pneumonia
    evaluation = CaseEvaluation(
        Case("", Path(), str(index), diagnosis=diagnosis, source=str(index % 2)),
        features | {"extent": np.log(rate_percent + 0.2)},
        lesion_summary=LesionSummary(rate_percent, 3 * has_pneumonia),
    )
    return PatientEvaluation([evaluation], thresholds=DEFAULT_THRESHOLDS)


@pytest.fixture(params=range(3))
def logits(request):
    return np.random.default_rng(request.param).normal(0, 3, (50, 3))


@pytest.fixture(scope="module")
def fitted_calibration():
    rng = np.random.default_rng(0)
    return fit_calibration([simulate_patient(rng, index) for index in range(6000)])


def test_unit_temperatures_give_softmax(logits):
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(compute_probabilities(logits), expected)


def test_etiology_temperature_scales_only_etiology_odds(logits):
    original, scaled = compute_probabilities(logits), compute_probabilities(logits, (1, 2))
    np.testing.assert_allclose(scaled[:, 2], original[:, 2])
    expected_odds = (original[:, 0] / original[:, 1]) ** 0.5
    np.testing.assert_allclose(scaled[:, 0] / scaled[:, 1], expected_odds)


def test_presence_temperature_scales_only_presence_odds(logits):
    original, scaled = compute_probabilities(logits), compute_probabilities(logits, (2, 1))
    np.testing.assert_allclose(scaled[:, 0] / scaled[:, 1], original[:, 0] / original[:, 1])
    np.testing.assert_allclose(1 / scaled[:, 2] - 1, (1 / original[:, 2] - 1) ** 0.5)


def test_fit_recovers_temperatures():
    rng = np.random.default_rng(0)
    patients = group_evaluations_by_patient(
        simulate_evaluation(rng, index, row, (1.5, 3))
        for index, row in enumerate(rng.normal(0, 3, (2000, 3)))
    )
    assert fit_temperatures(patients) == pytest.approx((1.5, 3), rel=0.15)


def test_calibration_adds_an_independent_probe_to_the_network(fitted_calibration):
    informative, *others = fitted_calibration.embedding_model.probe
    assert fitted_calibration.temperatures[1] == pytest.approx(2, rel=0.25)
    assert informative == pytest.approx(2, rel=0.25)
    assert np.abs(others).max() < 0.3


def test_distant_lesion_embedding_withholds_only_the_etiology(fitted_calibration):
    (scan,) = simulate_patient(np.random.default_rng(2), 0).scans
    distant = replace(scan, features=scan.features | {"lesion_embedding": np.full(40, 3.0)})
    diagnosis = PatientEvaluation([distant], fitted_calibration, DEFAULT_THRESHOLDS).diagnosis
    assert (diagnosis.pneumonia, diagnosis.reason_code) == ("present", "atypical_lesions")


def test_calibration_recovers_min_lesion_percent(fitted_calibration):
    assert 4 < fitted_calibration.thresholds["min_kind_rate_percent"] < 5


def test_calibration_bounds_etiology_error_rate(fitted_calibration):
    rng = np.random.default_rng(1)
    covid19_patients = (simulate_patient(rng, 3 * index) for index in range(2000))
    labels = [replace(p, calibration=fitted_calibration).label for p in covid19_patients]
    assert labels.count("covid19") > 1600
    assert labels.count("pneumonia") < 60


@pytest.mark.parametrize(
    ("rate_percent", "expected_covid19"), [(0.5, 0.599), (1.75, 0.881), (2, 0.982), (30, 0.982)]
)
def test_small_lesions_shrink_only_etiology_odds(rate_percent, expected_covid19):
    features = {"illness": 3, "kind": 4, "extent": np.log(rate_percent + 0.2)}
    original, shrunk = (
        compute_calibrated_probabilities(features, Calibration((1, 1), thresholds=thresholds))
        for thresholds in ({}, {"kind_fade_rate_percent": 2})
    )
    assert original[0] / original[:2].sum() == pytest.approx(0.982, abs=0.001)
    assert shrunk[0] / shrunk[:2].sum() == pytest.approx(expected_covid19, abs=0.001)
    assert shrunk[2] == original[2]


def test_fold_is_calibrated_on_other_folds():
    rng = np.random.default_rng(0)
    models = [replace(load_model().info, id=model_id, temperatures=None) for model_id in "ab"]
    true_temperatures = [(1, 1), (1.5, 3)]
    patients = group_evaluations_by_patient(
        simulate_evaluation(rng, index, row, true_temperatures[index % 2], models[index % 2])
        for index, row in enumerate(rng.normal(0, 3, (2000, 3)))
    )
    first, second = cross_calibrate_patients(patients)[:2]
    assert first.calibration.temperatures == pytest.approx(true_temperatures[1], rel=0.2)
    assert second.calibration.temperatures == pytest.approx(true_temperatures[0], rel=0.2)


def test_training_patients_serve_only_the_probe():
    rng = np.random.default_rng(0)
    held_out = [simulate_patient(rng, index) for index in range(90)]
    trained = []
    for index in range(1500):
        (scan,) = (patient := simulate_patient(rng, index)).scans
        memorized = scan.features | {"kind": 50 if index % 3 else -50, "illness": 50}
        trained.append(
            replace(patient, scans=[replace(scan, features=memorized, is_held_out=False)])
        )
    alone, together = fit_calibration(held_out), fit_calibration(held_out + trained)
    assert together.temperatures[0] == alone.temperatures[0]
    assert together.temperatures[1] == pytest.approx(alone.temperatures[1], rel=0.5)
    assert together.embedding_model.probe[0] > 2 * alone.embedding_model.probe[0]
    assert fit_calibration(trained) is None
