"""Measures what each post-processing step contributes, by leaving it out.

    python benchmarks/ablation.py MODEL COHORT.csv [SCAN...]

It uses the cohort's held-out patients who are normal, or have a mask. Most of those are samples of
slices, on which the 3D steps are skipped, so it also gives the largest change on the whole SCANs.
"""

import argparse
import copy
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from emtn.cohorts.cohort import read_cohort
from emtn.core.logits import LOGIT_ZERO
from emtn.evaluation.case_evaluation import evaluate_case
from emtn.inference.predictor import load_model
from emtn.io.reader import read_scan
from emtn.postprocessing.registry import get_default_steps


def build_variants(model):
    """Return predictors by the name of the step that they lack."""
    variants, steps = {}, model.info.postprocessing
    for name in dict.fromkeys(["none", *(step.name for step in steps)]):
        variants[name] = variant = copy.copy(model)
        kept = tuple(step for step in steps if step.name != name)
        if name == "shift_lesion_logits":  # the minimum peak of a lesion rises with the offset
            kept = get_default_steps(model.info.channels)
        variant.info = replace(model.info, postprocessing=kept, embedding_model=None)
    return variants


def memoize_method(backend, name, cache):
    method = getattr(backend, name)

    def call(images):
        if (key := (name, images.tobytes())) not in cache:
            cache[key] = method(images)
        return copy.deepcopy(cache[key])

    setattr(backend, name, call)


def compute_pooled_dice(evaluations, region):
    comparisons = [item.mask_comparison for item in evaluations if item.mask_comparison]
    overlaps = np.array([item.overlaps[region] for item in comparisons if region in item.overlaps])
    totals = overlaps[overlaps[:, 2] > 0].sum(axis=0)
    return f"{2 * totals[0] / totals[1:].sum():.3f}"


def has_finding(evaluation):
    return evaluation.detected_findings or evaluation.lesion_summary.focal_diameters_mm


def summarize_evaluations(evaluations):
    groups = defaultdict(list)
    for item in evaluations:
        if item.lesion_summary:
            groups[item.case.finding or item.case.diagnosis].append(item)

    def count_patients(label, predicate):
        return f"{sum(bool(predicate(item)) for item in groups[label])} of {len(groups[label])}"

    return {
        "Lung Dice": compute_pooled_dice(groups["covid19"], "lung"),
        "Lesion Dice": compute_pooled_dice(groups["covid19"], "lesion"),
        "GGO Dice": compute_pooled_dice(groups["covid19"], "ggo"),
        "Effusion Dice": compute_pooled_dice(groups["effusion"], "effusion"),
        "Tumours focal": count_patients("tumour", lambda e: e.lesion_summary.focal_diameters_mm),
        "COVID-19, with a finding": count_patients("covid19", has_finding),
        "Normal, with a lesion": count_patients("normal", lambda e: e.lesion_summary.lesion_count),
        "Normal, with a finding": count_patients("normal", has_finding),
    }


def compute_volumes_ml(prediction):
    """Return the volumes of the lung and of its lesions."""
    lung, lesion = (prediction.logits[:, :2] >= LOGIT_ZERO).swapaxes(0, 1)
    transform = prediction.transform
    voxel_ml = transform.slab_pixel_mm2 * np.diff(transform.slab_positions_mm).mean() / 1000
    return np.array([lung.sum(), (lung & lesion).sum()]) * voxel_ml


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("cohort", type=Path)
parser.add_argument("scans", type=Path, nargs="*")
arguments = parser.parse_args()

model, cache = load_model(arguments.model), {}
for method_name in ("segment_slabs", "predict_masks_and_rotation"):
    memoize_method(model.backend, method_name, cache)
variants, evaluations, volumes = build_variants(model), defaultdict(list), defaultdict(list)
for case in read_cohort(arguments.cohort):
    if case.diagnosis == "normal" or (case.mask and (case.diagnosis or case.finding)):
        scan = read_scan(case.scan)
        if scan.fingerprint not in model.info.trained_on:
            cache.clear()
            for name, variant in variants.items():
                evaluations[name].append(evaluate_case(case, scan, variant))
for scan in map(read_scan, arguments.scans):
    cache.clear()
    for name, variant in variants.items():
        volumes[name].append(compute_volumes_ml(variant.predict(scan, explain=False)))

for index, name in enumerate(variants):
    row = {"Step left out": name} | summarize_evaluations(evaluations[name])
    changes = np.abs(np.subtract(volumes[name], volumes["none"])).reshape(-1, 2)
    lung_ml, lesion_ml = changes.max(axis=0, initial=0)
    row["Whole scans: lung; lesion, mL"] = f"{lung_ml:.1f}; {lesion_ml:.1f}"
    if not index:
        print(f"| {' | '.join(row)} |\n|---|{'--:|' * (len(row) - 1)}")
    print(f"| {' | '.join(row.values())} |")
