"""Access to the stores that earlier releases wrote. fixtures/make_*.py describe the archives."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import emtn
from emtn.cli.main import app

FORMAT_VERSIONS = (1, 2)


def extract_stores(format_version, directory):
    for archive in Path(__file__).with_name("fixtures").glob(f"format-{format_version}*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(directory, filter="data")
    return directory


def copy_stores(source_directory, *names):
    """Copy the scans, the cohort and the stores called `names` to the working directory."""
    for name in ("scans", "cohort", *names):
        shutil.copytree(source_directory / name, name)


def run_command(command):
    """Run an emtn command in this process. `command` is split at spaces."""
    app(command.split(), standalone_mode=False)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def read_files(directory, pattern="*"):
    return {path: path.read_bytes() for path in Path(directory).rglob(pattern) if path.is_file()}


def assert_contains(actual, expected, path=""):
    """Assert that the JSON `actual` has every value of `expected`. It may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (actual_item, item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, item, f"{path}[{index}]")
    else:
        assert actual == expected, path


def assert_model_reproduces_stored_result(model, stores):
    """Assert that `model` gives the result that the release stored for `stores / "model"`."""
    expected = read_json(stores / "result-of-model/result.json")
    result = emtn.analyze(stores / "cohort/0.nii.gz", model=model)
    lesion_percent = sum(result.percent_of_lung[key] for key in ("ggo", "consolidation"))
    assert result.volumes_ml["lung"] == pytest.approx(expected["volumes_ml"]["lung"], rel=0.02)
    assert lesion_percent == pytest.approx(expected["infection_rate_percent"], rel=0.15)
    assert result.to_dict()["diagnosis"]["probabilities"] == pytest.approx(
        expected["diagnosis"]["probabilities"], abs=0.03
    )
    assert np.mean(result.mask == read_voxels(stores / "result-of-model/mask.nii.gz")) > 0.99
