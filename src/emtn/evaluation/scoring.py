"""All metrics of a set of patients, in the structure of metrics.json."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, DiagnosisClass
from emtn.core.findings import FINDINGS, ParentRegion
from emtn.evaluation.bootstrap import (
    Statistic,
    Statistics,
    collect_estimates,
    compute_bootstrap_mean,
    divide_or_nan,
    draw_bootstrap_weights,
    prefix_keys,
    subtract_statistics,
)
from emtn.evaluation.classification import (
    CLASS_PAIRS,
    REJECTED_INDEX,
    compute_abstention_metrics,
    compute_pair_metrics,
    compute_pair_scores,
    compute_three_class_metrics,
    get_pair_name,
    predict_class_indices,
)
from emtn.evaluation.patients import REJECTED_LABEL, PatientEvaluation, stack_diagnoses
from emtn.evaluation.segmentation import (
    SCORED_FINDINGS,
    MaskComparison,
    compute_segmentation_metrics,
)
from emtn.evaluation.user_classes import (
    compute_user_class_statistics,
    count_user_labels,
    get_reference_class,
)
from emtn.measurements.severity import Severity

FORMAT_VERSION = 2
ALL_SOURCES = "all"

Patients = Sequence[PatientEvaluation]
Scores = dict[str, dict[str, Any]]  # by section, then by source or experiment arm

_COUNT_KEYS = (
    *("patients", *map(str, DiagnosisClass), REJECTED_LABEL, "present", "focal"),
    *SCORED_FINDINGS,
    *map(str, Severity),
)


def compute_diagnosis_statistics(patients: Patients, resample_count: int) -> Statistics:
    """Compute three-class and pairwise classification metrics.

    Args:
        patients: At least one, each with a reference diagnosis.
        resample_count: Number of bootstrap resamples.
    """
    targets, probabilities = stack_diagnoses(patients)
    weights = draw_bootstrap_weights(len(targets), resample_count)
    three_class = compute_three_class_metrics(targets, probabilities, weights)
    if patients[0].thresholds:
        abstains = np.array([patient.label not in DIAGNOSIS_CLASSES for patient in patients])
        three_class |= compute_abstention_metrics(targets, probabilities, abstains, weights)
    statistics = prefix_keys("three_class", three_class)
    for pair in CLASS_PAIRS:
        if set(pair) <= set(targets):
            is_positive, scores = compute_pair_scores(targets, probabilities, pair)
            metrics = compute_pair_metrics(is_positive, scores, weights[:, np.isin(targets, pair)])
            statistics |= prefix_keys("pairs", prefix_keys(get_pair_name(pair), metrics))
    return statistics


def list_comparisons(patient: PatientEvaluation) -> list[MaskComparison]:
    """Return the comparisons of `patient`: those of the masks, then of the user's findings."""
    findings = [comparison for scan in patient.scans for comparison in scan.finding_comparisons]
    return [*patient.mask_comparisons, *findings]


def compute_mask_statistics(patients: Patients, resample_count: int) -> Statistics:
    """Compute segmentation metrics, and how much of each finding is predicted as lesion.

    Args:
        patients: At least one, each with a reference mask.
        resample_count: Number of bootstrap resamples.
    """
    weights = draw_bootstrap_weights(len(patients), resample_count)
    statistics = compute_segmentation_metrics(list(map(list_comparisons, patients)), weights)
    for spec in FINDINGS.values():
        name = spec.cohort_name
        fractions = np.array(
            [p.finding_fraction_in_lesion if p.case.finding == name else None for p in patients],
            float,
        )
        statistics[name, "share_in_lesion"] = compute_bootstrap_mean(fractions, weights)
        if spec.parent is ParentRegion.LESION:
            is_detected = np.where(np.isnan(fractions), np.nan, fractions >= 0.5)
            statistics[name, "half_in_lesion"] = compute_bootstrap_mean(is_detected, weights)
    return statistics


def compute_extent_statistics(patients: Patients, resample_count: int) -> Statistics:
    """Compute Pearson's r and the mean absolute error of the infection rate over slices.

    Each patient contributes sufficient statistics, so the bootstrap resamples patients.

    Args:
        patients: At least one, each with reference extents.
        resample_count: Number of bootstrap resamples.
    """
    patient_sums = []
    for patient in patients:
        x, y = np.array([pair for scan in patient.scans for pair in scan.extents_percent]).T
        patient_sums.append([len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y, np.abs(x - y).sum()])
    weights = draw_bootstrap_weights(len(patients), resample_count)
    count, sum_x, sum_y, sum_xx, sum_yy, sum_xy, sum_error = (weights @ np.array(patient_sums)).T
    covariance = count * sum_xy - sum_x * sum_y
    variance_product = (count * sum_xx - sum_x**2) * (count * sum_yy - sum_y**2)
    correlation = divide_or_nan(covariance, np.sqrt(variance_product.clip(0)))
    return {
        ("pearson_r",): Statistic(correlation, len(patients)),
        ("mean_absolute_error",): Statistic(sum_error / count, len(patients)),
    }


class _Section(NamedTuple):
    """A top-level section of metrics.json."""

    has_reference: Callable[[PatientEvaluation], object]
    compute_statistics: Callable[[Patients, int], Statistics]


_SECTIONS = {
    "diagnosis": _Section(lambda patient: patient.case.diagnosis, compute_diagnosis_statistics),
    "custom_diagnosis": _Section(get_reference_class, compute_user_class_statistics),
    "segmentation": _Section(list_comparisons, compute_mask_statistics),
    "extent": _Section(
        lambda patient: any(scan.extents_percent for scan in patient.scans),
        compute_extent_statistics,
    ),
}


def group_patients_by_source(patients: Patients) -> dict[str, Patients]:
    """Return all `patients` under `ALL_SOURCES` and, if there are several sources, each source."""
    groups = {ALL_SOURCES: patients}
    sources = {patient.case.source for patient in patients}
    if len(sources) > 1:
        for source in sorted(sources - {ALL_SOURCES}):
            groups[source or "no source"] = [p for p in patients if p.case.source == source]
    return groups


def score_groups(groups: dict[str, Patients], resample_count: int) -> Scores:
    """Compute the diagnosis, segmentation and extent sections of metrics.json.

    Args:
        groups: Patients by source or experiment arm. A group is omitted from a section for which
            none of its patients has a reference.
        resample_count: Number of bootstrap resamples.
    """
    scores: Scores = {section_name: {} for section_name in _SECTIONS}
    for group_name, group in groups.items():
        for section_name, section in _SECTIONS.items():
            if patients := list(filter(section.has_reference, group)):
                estimates = collect_estimates(section.compute_statistics(patients, resample_count))
                scores[section_name][group_name] = {"patients": len(patients), **estimates}
        if diagnosis_scores := scores["diagnosis"].get(group_name):
            diagnosis_scores.setdefault("pairs", {})
            diagnosis_scores["confusion"] = _compute_confusion_matrix(group)
        if custom_scores := scores["custom_diagnosis"].get(group_name):
            custom_scores["confusion"] = count_user_labels(group)
    return scores


def score_differences(groups: dict[str, tuple[Patients, Patients]], resample_count: int) -> Scores:
    """Compute paired differences, first minus second, on the patients common to both.

    Args:
        groups: Two models' evaluations, by source or experiment arm.
        resample_count: Number of bootstrap resamples.
    """
    scores: Scores = {section_name: {} for section_name in _SECTIONS}
    for group_name, pair in groups.items():
        for section_name, section in _SECTIONS.items():
            first, second = (
                {p.case.listed_scan: p for p in patients if section.has_reference(p)}
                for patients in pair
            )
            if common_scans := [scan for scan in first if scan in second]:
                statistics = (
                    section.compute_statistics([by_scan[s] for s in common_scans], resample_count)
                    for by_scan in (first, second)
                )
                estimates = collect_estimates(subtract_statistics(*statistics))
                scores[section_name][group_name] = {"patients": len(common_scans), **estimates}
    return scores


def count_labels(groups: dict[str, Patients]) -> dict[str, dict[str, dict[str, int]]]:
    """Count predicted labels, severities and findings, by group and then by reference label.

    `groups` maps each group's name to its patients. Those without a reference label are skipped.
    """
    counts: dict[str, dict[str, dict[str, int]]] = {}
    for group_name, group in groups.items():
        for reference_label in sorted({p.reference_label for p in group if p.reference_label}):
            patients = [p for p in group if p.reference_label == reference_label]
            counter = Counter(key for patient in patients for key in _list_count_keys(patient))
            row = {key: counter[key] for key in _COUNT_KEYS}
            counts.setdefault(group_name, {})[str(reference_label)] = row
    return counts


def _list_count_keys(patient: PatientEvaluation) -> set[str]:
    """Return the `_COUNT_KEYS` under which `patient` is counted."""
    keys = {"patients", patient.label}
    keys.update(*(scan.detected_findings for scan in patient.scans))
    if severity := patient.scans[0].severity:
        keys.add(severity)
    if patient.lesion_summary and patient.lesion_summary.focal_diameters_mm:
        keys.add("focal")
    if patient.diagnosis and patient.diagnosis.pneumonia == "present":
        keys.add("present")
    return keys


def _compute_confusion_matrix(patients: Patients) -> list[list[int]]:
    """Return counts as `[reference class][predicted class]`; the last column is rejections."""
    targets, probabilities = stack_diagnoses(patients)
    matrix = np.zeros((len(DIAGNOSIS_CLASSES), REJECTED_INDEX + 1), int)
    np.add.at(matrix, (targets, predict_class_indices(probabilities)), 1)
    return matrix.tolist()
