"""Aggregation of scan-level evaluations into one diagnosis per patient."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from emtn.cohorts.cohort import Case
from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.core.user_classes import get_class_key
from emtn.diagnosis.rules import Diagnosis, LesionSummary, derive_diagnosis
from emtn.evaluation.case_evaluation import CaseEvaluation
from emtn.evaluation.segmentation import MaskComparison
from emtn.inference.calibration import (
    Calibration,
    CalibrationFeatures,
    compute_calibrated_probabilities,
    is_atypical,
)
from emtn.inference.thresholds import DiagnosisThresholds

REJECTED_LABEL = "refused"  # as stored in metrics.json and patients.csv


@dataclass(frozen=True)
class PatientEvaluation:
    """The scans of one patient that share a reference diagnosis.

    Log-odds and lesion percentages are averaged over the scans.

    Attributes:
        scans: At least one scan-level evaluation.
        calibration: None for the network's uncalibrated softmax.
        thresholds: None in an experiment, which evaluates the network without decision rules.
    """

    scans: list[CaseEvaluation]
    calibration: Calibration | None = None
    thresholds: DiagnosisThresholds | None = None

    @property
    def case(self) -> Case:
        """The cohort row of the first scan."""
        return self.scans[0].case

    @property
    def model_id(self) -> str | None:
        """The id of the model that analysed the scans, or None in an experiment."""
        model = self.scans[0].model
        return model.id if model else None

    @property
    def is_held_out(self) -> bool:
        """Whether the model trained on none of the scans."""
        return all(scan.is_held_out for scan in self.scans)

    @property
    def reference_label(self) -> str | None:
        """The cohort's diagnosis or, without one, its other finding."""
        return self.case.diagnosis or self.case.finding

    @property
    def mask_comparisons(self) -> list[MaskComparison]:
        """One entry per scan that has a reference mask."""
        return [scan.mask_comparison for scan in self.scans if scan.mask_comparison]

    @property
    def finding_fraction_in_lesion(self) -> float | None:
        """The mean fraction of the reference finding that is predicted as lesion, or None."""
        fractions = [comparison.finding_fraction_in_lesion for comparison in self.mask_comparisons]
        defined = [fraction for fraction in fractions if fraction is not None]
        return fmean(defined) if defined else None

    @cached_property
    def features(self) -> CalibrationFeatures | None:
        """The mean calibration features, or None if every scan was rejected."""
        scan_features = [scan.features for scan in self.scans if scan.features]
        if not scan_features:
            return None
        return {
            name: np.mean(
                [features[name] for features in scan_features if name in features], axis=0
            )
            for name in set().union(*scan_features)
        }

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Class probabilities, shape `[class]`. All zero if every scan was rejected."""
        if not self.features:
            return np.zeros(len(DIAGNOSIS_CLASSES))
        return compute_calibrated_probabilities(self.features, self.calibration)

    @property
    def rate_percent(self) -> float | None:
        """The mean infection rate, or None if every scan was rejected."""
        rates = [scan.rate_percent for scan in self.scans if scan.rate_percent is not None]
        return fmean(rates) if rates else None

    @cached_property
    def lesion_summary(self) -> LesionSummary | None:
        """The scans' lesion summaries merged into one, or None if every scan was rejected."""
        summaries = [scan.lesion_summary for scan in self.scans if scan.lesion_summary]
        if not summaries:
            return None
        return LesionSummary(
            rate_percent=fmean(summary.rate_percent for summary in summaries),
            lesion_count=max(summary.lesion_count for summary in summaries),
            focal_diameters_mm=[mm for summary in summaries for mm in summary.focal_diameters_mm],
            is_partly_covered=all(summary.is_partly_covered for summary in summaries),
            findings=sorted({key for summary in summaries for key in summary.findings}),
            has_airless_lung=any(summary.has_airless_lung for summary in summaries),
            has_atypical_lesions=is_atypical(self.features or {}, self.calibration),
        )

    @cached_property
    def diagnosis(self) -> Diagnosis | None:
        """The output of the decision rules, or None without thresholds or an accepted scan."""
        if self.lesion_summary is None or self.thresholds is None:
            return None
        thresholds = self.thresholds.with_calibration(self.calibration)
        return derive_diagnosis(self.probabilities, self.lesion_summary, thresholds)

    @property
    def label(self) -> str:
        """The predicted label, or `REJECTED_LABEL` without a diagnosis."""
        return self.diagnosis.label.value if self.diagnosis else REJECTED_LABEL


def group_evaluations_by_patient(evaluations: Iterable[CaseEvaluation]) -> list[PatientEvaluation]:
    """Group `evaluations` by patient id and reference diagnosis, in order of first occurrence."""
    groups = defaultdict(list)
    for evaluation in evaluations:
        case = evaluation.case
        groups[case.patient, case.diagnosis or get_class_key(case.user_class or "")].append(
            evaluation
        )
    return [
        PatientEvaluation(scans, model.calibration, model.thresholds)
        if (model := scans[0].model)
        else PatientEvaluation(scans)
        for scans in groups.values()
    ]


def stack_diagnoses(patients: Iterable[PatientEvaluation]) -> tuple[np.ndarray, np.ndarray]:
    """Stack the `patients` that have a reference diagnosis into arrays.

    Returns:
        Target indices into `DIAGNOSIS_CLASSES`, shape `[patient]`, and probabilities, shape
        `[patient, class]`.
    """
    targets, probabilities = [], []
    for patient in patients:
        if patient.case.diagnosis:
            targets.append(DIAGNOSIS_CLASSES.index(patient.case.diagnosis))
            probabilities.append(patient.probabilities)
    return np.array(targets, int), np.reshape(probabilities, (-1, len(DIAGNOSIS_CLASSES)))
