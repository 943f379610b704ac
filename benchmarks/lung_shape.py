"""Fit and cross-validate the lung shape models: `python benchmarks/lung_shape.py LOBES_DIRECTORY`.

The directory holds lobe label volumes (1, 2 left upper and lower; 3, 4, 5 right upper, middle and
lower) with correct headers. The weights are written to the package.
"""

import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import SimpleITK as sitk
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from emtn.preprocessing import lung_shape
from emtn.preprocessing.lung_shape import compute_moments, flip_moments

FOLD_COUNT, REPEAT_COUNT, SIZE = 5, 4, 56
LOBES_BY_REGION = (3, 5, 1, 2)  # in the order of lung_shape.REGIONS
DEGREES = np.indices(np.add(lung_shape.MOMENT_DEGREES, 1)) % 2
# The moments that each regression uses: odd along its axis, and even along those that are unknown.
FEATURE_MASKS = {
    "superior": (DEGREES[0] == 1) & (DEGREES[1] == 0) & (DEGREES[2] == 0),
    "posterior": (DEGREES[0] == 0) & (DEGREES[1] == 1) & (DEGREES[2] == 0),
    "left": DEGREES[2] == 1,
    "right_lung": (DEGREES[0] == 0) & (DEGREES[2] == 1),
}
rng = np.random.default_rng(0)


def read_lobes(file):
    labels = sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(file), "LPS"))
    planes = [cv2.resize(p, (SIZE, SIZE * 3 // 4), interpolation=cv2.INTER_NEAREST) for p in labels]
    return np.pad(planes, ((0, 0), (15, 15), (8, 8)))


def perturb_lobes(lobes, max_roll_degrees):
    """Return 14 to 40 evenly spaced slices, rotated in plane."""
    stride = len(lobes) / rng.uniform(14, 40)
    indices = np.arange(rng.uniform(0, stride), len(lobes), stride).astype(int)
    shape = lobes.shape[:0:-1]
    angle = rng.uniform(-max_roll_degrees, max_roll_degrees)
    matrix = cv2.getRotationMatrix2D((shape[0] / 2, shape[1] / 2), angle, 1)
    return np.stack([cv2.warpAffine(p, matrix, shape, flags=0) for p in lobes[indices]])


def crop_slices(mask, min_fraction):
    count = max(1, round(len(mask) * rng.uniform(min_fraction, 0.85)))
    return mask[(start := rng.integers(len(mask) - count + 1)) : start + count]


def remove_dorsal_lung(mask):
    """Return the lungs without their dependent parts, as with bilateral effusions."""
    coordinates = np.argwhere(mask)
    depths = coordinates / coordinates.std(axis=0) @ (-rng.uniform(0, 0.6), 1, 0)
    mask[*coordinates[depths > np.quantile(depths, rng.uniform(0.5, 0.85))].T] = False
    return mask


def remove_region(lobes, region):
    """Return the lungs without a lobe, or without an oblique part of similar size."""
    side, level = lung_shape.REGIONS[region]
    if rng.random() < 0.5:
        return (lobes > 0) & (lobes != LOBES_BY_REGION[region])
    coordinates = np.argwhere((lobes >= 3) if side == "right" else np.isin(lobes, (1, 2)))
    angle = np.radians(rng.uniform(35, 75) if level == "lower" else rng.uniform(170, 240))
    projections = coordinates / coordinates.std(axis=0) @ (-np.cos(angle), np.sin(angle), 0)
    mask = lobes > 0
    mask[*coordinates[projections > np.quantile(projections, rng.uniform(0.45, 0.72))].T] = False
    return mask


def generate_samples(lobes):
    """Yield the name of a condition and the moments of one such mask."""
    for _ in range(REPEAT_COUNT):
        labels = perturb_lobes(lobes, 15)
        masks = {
            "whole": labels > 0,
            "whole 2": perturb_lobes(lobes, 5) > 0,
            "whole 3": perturb_lobes(lobes, 10) > 0,
            "dorsal defect": remove_dorsal_lung(labels > 0),
            "partial": crop_slices(labels > 0, 0.3),
            **{f"missing {region}": remove_region(labels, region) for region in range(4)},
        }
        for side, lung in (("right", labels >= 3), ("left", np.isin(labels, (1, 2)))):
            masks |= {f"single {side}": lung, f"single {side} partial": crop_slices(lung, 0.05)}
        yield from ((name, compute_moments(mask)) for name, mask in masks.items() if mask.any())


def select_samples(task, conditions):
    is_single = np.char.startswith(conditions, "single")
    if task in ("left", "right_lung"):
        return is_single == (task == "right_lung")
    return ~(is_single & np.char.endswith(conditions, "partial"))


def fit_orientation(moments, conditions):
    weights = np.zeros((len(FEATURE_MASKS), *moments.shape[1:]))
    for task_weights, (task, mask) in zip(weights, FEATURE_MASKS.items(), strict=True):
        features = moments[select_samples(task, conditions)][:, mask]
        scale = np.sqrt(np.square(features).mean(axis=0))
        features = np.concatenate([features, -features]) / scale
        targets = np.arange(len(features)) < len(features) / 2
        regression = LogisticRegression(fit_intercept=False, max_iter=1000).fit(features, targets)
        task_weights[mask] = regression.coef_[0] / scale
    return weights.reshape(len(weights), -1)


def fit_missing_regions(moments, conditions):
    selected = np.char.startswith(conditions, "whole") | np.char.startswith(conditions, "missing")
    features = moments[selected].reshape(selected.sum(), -1)
    targets = conditions[selected, None] == [f"missing {region}" for region in range(4)]
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-6
    network = MLPClassifier((48,), alpha=0.3, max_iter=40, random_state=0)
    network.fit((features - mean) / scale, targets)
    return {
        "hidden": network.coefs_[0] / scale[:, None],
        "hidden_bias": network.intercepts_[0] - mean / scale @ network.coefs_[0],
        "output": network.coefs_[1],
        "output_bias": network.intercepts_[1],
    }


def fit_weights(moments, conditions):
    # A left lung is a training example of a right lung once it is mirrored.
    is_left = np.char.startswith(conditions, "single left")[:, None, None, None]
    orientation = fit_orientation(np.where(is_left, flip_moments(moments, 2), moments), conditions)
    return {"orientation": orientation, **fit_missing_regions(moments, conditions)}


def main(directory):
    volumes = [read_lobes(file) for file in sorted(directory.glob("*/*.nii.gz"))]
    volumes = [lobes for lobes in volumes if len(np.unique(lobes)) == 6]
    samples = [
        (n, *sample) for n, lobes in enumerate(volumes) for sample in generate_samples(lobes)
    ]
    subjects, conditions, moments = map(np.array, zip(*samples, strict=True))
    scores = np.zeros((len(samples), 8))
    for fold in range(FOLD_COUNT):
        is_test = subjects % FOLD_COUNT == fold
        weights = fit_weights(moments[~is_test], conditions[~is_test])
        lung_shape._load_weights = weights.copy
        scores[is_test] = [
            [*lung_shape.estimate_orientation(m), *lung_shape.estimate_missing_regions(m)]
            for m in moments[is_test]
        ]
    print(f"{len(volumes)} subjects. Percent of log-odds above 2, 4; below -2, -4, -7")
    for index, task in enumerate(FEATURE_MASKS):
        for condition in np.unique(conditions[select_samples(task, conditions)]):
            values = scores[conditions == condition, index]
            rates = [values > 2, values > 4, values < -2, values < -4, values < -7]
            print(f"{task:11}{condition:21}", *(f"{100 * rate.mean():6.1f}" for rate in rates))
    print("Percent with a missing region at log-odds above 0, 1, 2, 3")
    for condition in ("whole", *(f"missing {region}" for region in range(4))):
        values = scores[np.char.startswith(conditions, condition), 4:].max(axis=1)
        print(f"{condition:32}", *(f"{100 * (values > limit).mean():6.1f}" for limit in range(4)))
    weights = fit_weights(moments, conditions)
    np.savez(lung_shape.WEIGHTS_FILE, **{k: v.astype(np.float32) for k, v in weights.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the MLP stops before it converges, as regularization
    main(Path(sys.argv[1]))
