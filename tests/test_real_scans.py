"""The bundled model on scans from hospitals outside its training data."""

import csv
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk
from builders import apply_window, write_series
from sklearn.metrics import roc_auc_score

import emtn
from emtn.io.reader import read_scan

pytestmark = pytest.mark.slow

SERIES = ["covid19", "pneumonia", "normal", "noisy-clear"]
analyze_cached = cache(emtn.analyze)


@pytest.mark.parametrize("name", SERIES)
def test_the_reader_agrees_with_itk(shared_scans, name, tmp_path):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(shared_scans / name))
    image, scan = sitk.ReadImage(files), analyze_cached(shared_scans / name).context.scan
    np.testing.assert_array_equal(scan.voxels, sitk.GetArrayFromImage(image))
    np.testing.assert_allclose(scan.grid.spacing, image.GetSpacing(), rtol=1e-4)
    np.testing.assert_array_equal(read_scan(write_series(scan, tmp_path)).voxels, scan.voxels)


@pytest.mark.parametrize("name", ["covid19", "covid19-thin.nii.gz"])
def test_covid19_is_classified(shared_scans, name):
    diagnosis = analyze_cached(shared_scans / name).diagnosis
    assert (diagnosis.label, diagnosis.pneumonia) == ("covid19", "present")


def test_a_mild_pneumonia_is_segmented_with_indeterminate_etiology(shared_scans):
    result = analyze_cached(shared_scans / "pneumonia")
    assert result.diagnosis.label == "indeterminate" and "too little" in result.diagnosis.reason
    assert result.diagnosis.probabilities["normal"] < 0.1
    assert result.diagnosis.probabilities["covid19"] < 0.75  # the wrong etiology is not confident
    left, right = (result.sides[side].infection_rate_percent for side in ("left", "right"))
    assert left > 1 and left > 2 * right  # the lesion is in the left lower lobe


@pytest.mark.parametrize("name", ["nodule.nii.gz", "whole-body.nii.gz"])
def test_a_tumor_is_not_classified_as_pneumonia(shared_scans, name):
    assert analyze_cached(shared_scans / name).diagnosis.pneumonia != "present"


def test_attention_ranks_the_infected_slices(shared_scans):
    with (shared_scans / "infected-slices.csv").open() as file:
        infected = {row["file"]: int(row["infected"]) for row in csv.DictReader(file)}
    pooled = []
    for name in ("covid19", "pneumonia"):
        result = analyze_cached(shared_scans / name)
        slices = map(result.context.describe_slice, result.context.prediction.lung_slices)
        pairs = [(infected[f"{name}/{entry.file}"], entry.weight) for entry in slices]
        # The network segments no lesion on the outermost 3 of pneumonia's 10 positive slices.
        assert roc_auc_score(*zip(*pairs, strict=True)) >= 0.75
        pooled += pairs
    assert roc_auc_score(*zip(*pooled, strict=True)) >= 0.85


@pytest.mark.parametrize("name", ["normal", "noisy-clear"])
def test_negative_scans_are_classified_as_normal(shared_scans, name):
    result = analyze_cached(shared_scans / name)
    assert (result.diagnosis.label, result.diagnosis.headline) == ("normal", "No pneumonia found")
    assert result.infection_rate_percent <= 0.3


def test_a_whole_body_has_lung_only_in_the_chest(shared_scans):
    result = analyze_cached(shared_scans / "whole-body.nii.gz")
    lung_indices = np.flatnonzero(result.context.slice_pixel_counts.any(axis=1))
    assert (np.diff(lung_indices) == 1).all() and len(lung_indices) <= 32
    for part in (
        result.context.scan.axial[: lung_indices[0] - 1],
        result.context.scan.axial[lung_indices[-1] + 2 :],
    ):
        with pytest.raises(emtn.NoLungsError):
            emtn.analyze(part, spacing=result.context.scan.grid.axial_spacing[::-1])


@pytest.mark.parametrize("name", ["covid19", "normal"])
@pytest.mark.parametrize("perturbation", ["mirror", "halve", "noise", "window"])
def test_the_result_is_invariant_to_a_perturbation(shared_scans, name, perturbation):
    expected = analyze_cached(shared_scans / name)
    voxels = expected.context.scan.voxels
    if perturbation == "noise":
        noise = 30 * np.random.default_rng(0).standard_normal(voxels.shape, np.float32)
        actual = emtn.analyze(
            replace(expected.context.scan, voxels=voxels + noise.astype(np.int16))
        )
    else:
        perturbed = {"mirror": voxels[..., ::-1], "halve": voxels[::2]}.get(perturbation)
        actual = emtn.analyze(apply_window(voxels) if perturbed is None else perturbed)
    assert actual.diagnosis.label == expected.diagnosis.label
    assert actual.infection_rate_percent == pytest.approx(expected.infection_rate_percent, abs=1)
