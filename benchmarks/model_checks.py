"""Measures the diagnosis's reliance on shortcuts, and the faithfulness of its explanations.

    python benchmarks/model_checks.py COHORT.csv MODEL... [--source cc-ccii]

Each patient is assigned to a model that did not train on them, as in `emtn evaluate`.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from emtn import InputError
from emtn.cohorts.cohort import read_cohort
from emtn.cohorts.references import read_reference_mask
from emtn.core.geometry import ImageGeometry
from emtn.core.partial_labels import PartialLabel
from emtn.core.tissues import get_lung_mask
from emtn.evaluation.bootstrap import (
    DEFAULT_RESAMPLE_COUNT,
    collect_estimates,
    compute_bootstrap_mean,
    draw_bootstrap_weights,
)
from emtn.evaluation.case_evaluation import (
    CaseEvaluation,
    evaluate_case,
    find_held_out_model,
    group_cases_by_patient,
    read_scans,
)
from emtn.evaluation.patients import group_evaluations_by_patient
from emtn.evaluation.scoring import compute_diagnosis_statistics
from emtn.evaluation.tables import format_table
from emtn.inference.calibration import compute_calibrated_probabilities, compute_network_features
from emtn.inference.predictor import compute_slice_heatmap, load_model
from emtn.preprocessing.body_segmentation import segment_body
from emtn.preprocessing.intensity import estimate_window

FIXED_BAG = 4
WINDOWS = ((1500, -600), (1200, -600), (1600, -500), (1400, -500), (1000, -700))
rng = np.random.default_rng(0)


def replace_voxels(scan, voxels):
    return replace(
        scan, voxels=voxels, grid=ImageGeometry.from_spacing(voxels.shape, None), slice_names=()
    )


def apply_window(scan, width, level):
    """Saturated pixels cannot be recovered, so they are treated as soft tissue."""
    window = estimate_window(segment_body(scan))
    hu = (scan.voxels - window.air) / (window.water - window.air) * 1000 - 1000
    hu[scan.voxels >= 252] = max(hu.max(), 45)
    return replace_voxels(
        scan, np.rint(((hu - level) / width + 0.5).clip(0, 1) * 255).astype(np.uint8)
    )


def build_variants(scan):
    indices = np.sort(np.resize(rng.permutation(len(scan.voxels)), FIXED_BAG))
    fixed = replace_voxels(scan, scan.voxels[indices])
    window = WINDOWS[rng.integers(len(WINDOWS))]
    return {
        "The model": scan,
        f"Every bag cut or repeated to {FIXED_BAG} slices": fixed,
        "Windows randomised": apply_window(scan, *window),
        "Both": apply_window(fixed, *window),
        "Every scan in the narrowest window": apply_window(scan, *WINDOWS[-1]),
    }


def extract_shortcut_features(scan):
    values = scan.voxels
    levels = np.percentile(values, [1, 5, 25, 50, 75, 95])
    return [len(values), values.mean(), values.std(), (values >= 254).mean(), *levels]


def fit_shortcut_baseline(rows):
    cases, features = zip(*rows, strict=True)
    probabilities = cross_val_predict(
        RandomForestClassifier(200, random_state=0),
        np.array(features),
        [("covid19", "pneumonia", "normal").index(case.diagnosis) for case in cases],
        cv=PredefinedSplit([case.fold for case in cases]),
        method="predict_proba",
    )
    return [
        CaseEvaluation(case, compute_network_features(np.log(p + 1e-3)))
        for case, p in zip(cases, probabilities, strict=True)
    ]


def measure_faithfulness(case, scan, model):
    """Return the metrics of one positive scan, omitting those that are undefined for it."""
    try:
        prediction = model.predict(scan, explain=False)
    except InputError:
        return {}
    attention, keys, metrics = prediction.attention, prediction.key_slices, {}
    if not keys:
        return metrics
    target = prediction.class_probabilities.argmax()
    is_key = np.isin(attention.bag, prediction.transform.slab_indices[keys])

    def compute_probability_drop(removed):
        features = prediction.calibration_features | compute_network_features(
            model.backend.classify_bag(attention.embeddings[~removed])[0]
        )
        after = compute_calibrated_probabilities(features, model.info.calibration)
        return (prediction.class_probabilities - after)[target]

    if len(is_key) >= 20 and case.mask:  # whole scans; the others show lesions on every slice
        metrics["key"] = compute_probability_drop(is_key)
        metrics["random"] = np.mean(
            [compute_probability_drop(rng.permutation(is_key)) for _ in range(20)]
        )
    if case.mask:
        truth = scan.grid.to_axial(read_reference_mask(case, scan).tissues)
        is_lesion, is_lung = PartialLabel.LESION.is_subset, PartialLabel.INSIDE.is_subset
        mask = prediction.label_map.axial
        hits = [
            (
                is_lesion(truth[n]).flat[compute_slice_heatmap(scan, prediction, n).argmax()],
                is_lesion(prediction.transform.box.crop(truth[n])).mean(),
                is_lesion(truth[n]).sum() / (is_lung(truth[n]) | get_lung_mask(mask[n])).sum(),
            )
            for n in keys[:10]
        ]
        metrics |= dict(zip(("peak", "slice", "lung"), np.mean(hits, axis=0), strict=True))
    return metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--source", default="cc-ccii", help="the source with all three classes")
    options = parser.parse_args()
    models = [load_model(path) for path in options.models]
    cases = [case for case in read_cohort(options.cohort) if case.diagnosis]

    evaluations, features, explained = defaultdict(list), [], defaultdict(list)
    for patient_cases in group_cases_by_patient(cases):
        scans = read_scans(patient_cases)
        model = find_held_out_model(models, scans)
        for case, scan in zip(patient_cases, scans, strict=True):
            if case.source == options.source:
                features.append((case, extract_shortcut_features(scan)))
            if model and case.source == options.source:
                for name, variant in build_variants(scan).items():
                    evaluations[name].append(evaluate_case(case, variant, model))
            elif model and case.mask:
                for name, value in measure_faithfulness(case, scan, model).items():
                    explained[name].append((case.patient, value))
    tested = {evaluation.case for evaluation in evaluations["The model"]}
    baseline = fit_shortcut_baseline(features)
    evaluations["Bag size and grey levels alone"] = [e for e in baseline if e.case in tested]

    def compute_diagnosis_metrics(group):
        return collect_estimates(
            compute_diagnosis_statistics(
                group_evaluations_by_patient(group), DEFAULT_RESAMPLE_COUNT
            )
        )["three_class"]

    rows = {name: compute_diagnosis_metrics(group) for name, group in evaluations.items()}
    print(format_table("Shortcuts", rows, {"accuracy": "Accuracy", "auc": "Macro AUC"}))

    def average_by_patient(pairs):
        means = np.array([np.mean([v for p, v in pairs if p == name]) for name in dict(pairs)])
        return {
            "mean": compute_bootstrap_mean(
                means, draw_bootstrap_weights(len(means), DEFAULT_RESAMPLE_COUNT)
            ).to_estimate()
        }

    titles = {
        "key": "Drop in probability without the key slices",
        "random": "Drop without as many random slices",
        "peak": "Key slices whose map peaks in a labelled lesion",
        "slice": "Chance, anywhere in the slice",
        "lung": "Chance, anywhere in the lung",
    }
    rows = {title: average_by_patient(explained[k]) for k, title in titles.items()}
    print(format_table("Faithfulness", rows, {"mean": "Mean over patients"}))


if __name__ == "__main__":
    main()
