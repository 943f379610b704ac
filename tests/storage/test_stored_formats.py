"""Stores written by earlier releases open, resume and give the same measurements.

Fix the code when one of these fails, never the archive. training/test_stored_runs.py covers runs.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
from builders import EMTN_COMMAND
from stores import (
    assert_contains,
    assert_model_reproduces_stored_result,
    copy_stores,
    read_csv_rows,
    read_json,
    read_voxels,
    run_command,
)

import emtn
from emtn.io.reader import read_scan


def drop_format_version(document):
    return {key: value for key, value in document.items() if key != "format_version"}


def test_every_result_loads_with_all_its_values(stores):
    paths = list(stores.rglob("result.json"))
    assert len(paths) >= 7
    for path in paths:
        result = emtn.load(path)
        assert_contains(result.to_dict(), drop_format_version(read_json(path)))
        np.testing.assert_array_equal(result.mask, read_voxels(path.with_name("mask.nii.gz")))


def test_format_1_results_gain_notice_codes_and_presence(stores_by_format):
    for path in stores_by_format[1].rglob("result.json"):
        stored, result = read_json(path), emtn.load(path)
        assert stored["format_version"] == 1
        assert "other" not in [notice.code for notice in result.notices]
        is_normal = stored["diagnosis"]["label"] == "normal"
        assert (result.diagnosis.pneumonia == "absent") == is_normal


def test_loaded_result_saves_and_loads_again(stores):
    result = emtn.load(stores / "result")
    result.save("copy", write="json,mask")
    assert emtn.load("copy").to_dict() == result.to_dict()


def test_new_analysis_replaces_a_stored_result(stores):
    copy_stores(stores, "result")
    run_command("analyze scans/clear.nii.gz -o result")
    expected_name = read_scan(Path("scans/clear.nii.gz")).name
    assert read_json("result/result.json")["scan"]["name"] == expected_name
    assert expected_name in Path("result/report.html").read_text()


def test_stored_results_are_compared(stores):
    run_command(f"compare {stores}/result {stores}/result-supplied -o change")
    earlier_ml, later_ml = (
        read_json(stores / name / "result.json")["volumes_ml"]["ggo"]
        for name in ("result", "result-supplied")
    )
    change_ml = emtn.load_comparison("change").change.volumes_ml["ggo"]
    assert change_ml == pytest.approx(later_ml - earlier_ml, abs=0.01)


def test_comparison_loads_with_all_its_values(stores_by_format):
    directory = stores_by_format[2] / "comparison"
    stored = drop_format_version(read_json(directory / "comparison.json"))
    assert_contains(emtn.load_comparison(directory).to_dict(), stored)


@pytest.mark.slow
def test_batch_resumes_in_its_directories_and_keeps_a_corrected_mask(stores, in_process):
    copy_stores(stores, "batch")
    stored_rows = read_csv_rows("batch/summary.csv")
    mask_path = Path("batch", stored_rows[0]["output"], "mask.nii.gz")
    shutil.copy("scans/truth.nii.gz", mask_path)
    shutil.copy("scans/ill.nii.gz", "scans/gone.nii.gz")
    cohort = Path("scans/cohort.csv")
    cohort.write_text(cohort.read_text().replace("gone.nii", "gone.nii.gz"))
    run_command("batch scans/cohort.csv -o batch --write json,mask")
    rows = read_csv_rows("batch/summary.csv")
    assert [row["status"] for row in rows] == ["ok"] * 3
    assert [row["output"] for row in rows[:2]] == [row["output"] for row in stored_rows[:2]]
    assert len(list(Path("batch").glob("*/result.json"))) == 3
    assert [row["mask_source"] for row in rows] == ["supplied", "model", "model"]
    assert mask_path.read_bytes() == Path("scans/truth.nii.gz").read_bytes()
    expected_columns = list(dict.fromkeys(["patient", *stored_rows[0]]))
    assert list(rows[0])[: len(expected_columns)] == expected_columns


def test_model_reproduces_its_stored_result(stores):
    assert_model_reproduces_stored_result(stores / "model", stores)


@pytest.mark.slow
def test_evaluation_is_repeated_in_its_directory(stores):
    copy_stores(stores, "model", "evaluation")
    stored = read_json("evaluation/metrics.json")
    run_command("evaluate cohort/cohort.csv -o evaluation --model model")
    metrics = read_json("evaluation/metrics.json")
    assert (metrics["patients"], metrics["patients_left_out"]) == (3, 3)
    expected_dice, dice = (
        document["segmentation"]["all"]["lung"]["pooled_dice"]["value"]
        for document in (stored, metrics)
    )
    assert dice == pytest.approx(expected_dice, abs=0.01)


@pytest.mark.slow
def test_server_serves_a_stored_worklist(stores_by_format, tmp_path):
    stores = stores_by_format[2]
    directory = shutil.copytree(stores / "worklist", tmp_path / "worklist")
    command = [*EMTN_COMMAND, "serve", "-o", directory, "--port", "0", "--keep-days", "36500"]
    token = "a-token-for-the-tests"
    with subprocess.Popen(
        command, env=os.environ | {"EMTN_TOKEN": token}, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            client = httpx.Client(
                base_url=re.search(r"http://[^/]+", server.stdout.readline())[0],
                headers={"Authorization": f"Bearer {token}"},
                trust_env=False,
                timeout=60,
            )
            expected_listing = read_json(stores / "worklist-listing.json")
            assert_contains(client.get("/api/scans").json(), expected_listing)
            result_paths = list(stores.glob("worklist/scans/*/results/result.json"))
            assert len(result_paths) == 2
            for path in result_paths:
                url = f"/api/scans/{path.parents[1].name}"
                assert_contains(
                    client.get(url).json()["result"], drop_format_version(read_json(path))
                )
                mask = client.get(f"{url}/files/mask.nii.gz").content
                assert mask == path.with_name("mask.nii.gz").read_bytes()
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("name", "purpose"),
    [
        ("result", "result"),
        ("result-dicom", "result"),
        ("batch", "batch"),
        ("model", "model"),
        ("run-interrupted", "training run"),
        ("evaluation", "evaluation"),
        ("study", "study"),
        ("study/classification", "study tables"),
    ],
)
def test_directory_keeps_its_purpose(stores, name, purpose):
    copy_stores(stores)
    command = "batch scans/cohort.csv" if purpose == "result" else "analyze scans/ill.nii.gz"
    with pytest.raises(emtn.InputError, match=f"holds emtn's {purpose};"):
        run_command(f"{command} -o {stores / name}")


def test_batch_without_its_manifest_keeps_its_purpose(stores):
    copy_stores(stores, "batch")
    for name in ("summary.csv", ".emtn-files.json"):
        Path("batch", name).unlink()
    with pytest.raises(emtn.InputError, match="holds emtn's batch"):
        run_command("analyze scans/ill.nii.gz -o batch")
