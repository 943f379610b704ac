"""Overlap, surface distance and extent metrics."""

from pathlib import Path

import numpy as np
import pytest

from emtn.cohorts.cohort import Case
from emtn.core.findings import EFFUSION, MASS
from emtn.core.geometry import ImageGeometry
from emtn.core.partial_labels import MASK_VALUE_LABELS
from emtn.evaluation.bootstrap import collect_estimates, draw_bootstrap_weights
from emtn.evaluation.case_evaluation import CaseEvaluation
from emtn.evaluation.patients import group_evaluations_by_patient
from emtn.evaluation.scoring import compute_extent_statistics
from emtn.evaluation.segmentation import (
    FINDING_BIT,
    compare_masks,
    compute_segmentation_metrics,
    compute_surface_distance,
)

# The `PartialLabel` of each reference mask value: 0 to 5, and 6 for an unlabelled slice.
LABELS = np.array(list(MASK_VALUE_LABELS.values()), np.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_overlaps_exclude_ambiguous_voxels(seed):
    rng = np.random.default_rng(seed)
    reference, predicted = (rng.integers(end, size=(3, 20, 20), dtype=np.uint8) for end in (7, 4))
    expected = {
        key: ((is_true & is_predicted).sum(), (is_predicted & is_labelled).sum(), is_true.sum())
        for key, is_true, is_predicted, is_labelled in (
            ("lesion", np.isin(reference, (2, 3, 4)), predicted > 1, reference < 6),
            ("lung", np.isin(reference, (1, 2, 3, 4)), predicted > 0, reference < 5),
        )
    }
    assert compare_masks(LABELS[reference], predicted).overlaps == expected


def compare_with_finding(finding):
    effusion = FINDING_BIT
    predicted = np.array([[[effusion, effusion, 3, 0, effusion, 2]]], np.uint8)
    reference = np.array([[[1] * 4 + [0] * 2]], np.uint8)
    return compare_masks(reference, predicted, finding=finding)


def test_effusion_reference_scores_only_effusion():
    comparison = compare_with_finding(EFFUSION)
    assert comparison.overlaps == {"effusion": (2, 3, 4)}
    assert comparison.finding_fraction_in_lesion == 0.25


def test_tumour_reference_scores_only_fraction_in_lesion():
    comparison = compare_with_finding(MASS)
    assert (comparison.overlaps, comparison.rates_percent) == ({}, None)
    assert comparison.finding_fraction_in_lesion == 0.25


@pytest.mark.parametrize(
    ("group", "metric", "expected_value", "expected_patient_count"),
    [
        ("lesion", "pooled_dice", 0.8, 4),
        ("lesion", "scan_dice", 0.5, 2),
        ("infection_rate", "mean_absolute_error", 25, 3),
    ],
)
def test_metric_counts_only_patients_where_defined(
    group, metric, expected_value, expected_patient_count
):
    mask_pairs = [
        ([1, 1, 2, 2, 2, 2], [1, 1, 2, 2, 2, 2]),
        ([1, 1, 1, 2], [1, 1, 1, 1]),
        ([1, 1], [1, 2]),
        ([5, 5], [1, 1]),
    ]
    patients = [
        [compare_masks(LABELS[np.array([[reference]])], np.uint8([[predicted]]))]
        for reference, predicted in mask_pairs
    ]
    statistics = compute_segmentation_metrics(patients, draw_bootstrap_weights(4, 10))
    estimate = collect_estimates(statistics)[group][metric]
    assert (estimate["value"], estimate["n"]) == (expected_value, expected_patient_count)


@pytest.fixture(params=range(3))
def spheres(request):
    """Spheres of radius 8 and 13 mm, and their anisotropic spacing."""
    rng = np.random.default_rng(request.param)
    spacing = rng.uniform(0.8, 1.6, 3)
    coordinates = np.moveaxis(np.indices((40, 40, 40)), 0, -1) * spacing
    first, second = (
        np.linalg.norm(coordinates - rng.normal(20, 1, 3) * spacing, axis=-1) < radius
        for radius in (8, 13)
    )
    return first, second, spacing


def test_surface_distance_matches_a_nearest_neighbor_search(spheres):
    from scipy import ndimage, spatial

    *masks, spacing = spheres
    first, second = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in masks)
    distances = [spatial.KDTree(a).query(b)[0] for a, b in ((first, second), (second, first))]
    expected = np.concatenate(distances).mean()
    assert compute_surface_distance(*spheres).mean_mm == pytest.approx(expected, rel=1e-3)


def test_comparison_with_geometry_has_physical_units(spheres):
    first, second, spacing = spheres
    geometry = ImageGeometry.from_spacing(first.shape, tuple(spacing[::-1]))
    comparison = compare_masks(LABELS[first.view(np.uint8)], second.view(np.uint8), geometry)
    assert comparison.overlaps["lung"].reference == pytest.approx(4 / 3 * np.pi * 0.8**3, rel=0.05)
    assert comparison.surface_distances["lung"] == compute_surface_distance(*spheres)


def test_extent_correlation_pools_slices():
    extents = np.random.default_rng(0).multivariate_normal([20, 30], [[9, 7], [7, 9]], (6, 10))
    patients = group_evaluations_by_patient(
        CaseEvaluation(Case("", Path(), str(index)), extents_percent=list(pairs))
        for index, pairs in enumerate(extents)
    )
    estimate = compute_extent_statistics(patients, 5)["pearson_r",].to_estimate()
    expected = np.corrcoef(extents.reshape(-1, 2).T)[0, 1]
    assert (estimate["value"], estimate["n"]) == (pytest.approx(expected), 6)
