"""Which results a second run reuses, replaces and removes."""

import json
import shutil

import numpy as np
import pytest
from builders import apply_window, write_image_stack, write_volume

import emtn
from emtn.batches import jobs
from emtn.batches.cache_record import JobCacheRecord
from emtn.inference.model_bundle import BUNDLED_MODEL_DIRECTORY
from emtn.io.reader import read_scan


def get_mtimes(table, pattern="*/*"):
    return {path: path.stat().st_mtime_ns for path in table.folder.glob(pattern)}


def test_unchanged_scans_are_not_reanalysed(run_cohort):
    table = run_cohort()
    mtimes = get_mtimes(table)
    assert run_cohort() == run_cohort(write="json") == table
    assert get_mtimes(table) == mtimes


def test_deleted_output_reanalyses_only_its_scan(run_cohort):
    table = run_cohort()
    mtimes = get_mtimes(table, "*/result.json")
    (table.folder / table[0]["output"] / "mask.nii.gz").unlink()
    assert run_cohort() == table
    assert len(get_mtimes(table, "*/result.json").items() & mtimes.items()) == 1
    assert len(get_mtimes(table, "*/mask.nii.gz")) == 2


def test_changed_scan_is_reanalysed(run_cohort, chest, tmp_path):
    table = run_cohort("scan", "b.nii")
    write_volume(chest, tmp_path / "b.nii", chest.voxels + 30)
    assert run_cohort("scan", "b.nii")[0]["mean_hu"] > table[0]["mean_hu"] + 15


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_changed_detached_data_file_is_reanalysed(run_cohort, chest, tmp_path, suffix):
    write_volume(chest, tmp_path / f"scan{suffix}")
    assert not run_cohort("scan", f"scan{suffix}").failed
    np.full_like(chest.voxels, -1000).tofile(tmp_path / "scan.raw")
    assert run_cohort("scan", f"scan{suffix}").failed


def test_failed_rows_keep_their_files(run_cohort, tmp_path):
    table = run_cohort()
    mtimes = get_mtimes(table)
    assert len(run_cohort(write="json,mask,report,seg").failed) == 2
    assert run_cohort() == table
    (tmp_path / "a.nii").write_bytes(b"broken")
    (tmp_path / "b.nii").unlink()
    assert len(run_cohort().failed) == 2 and get_mtimes(table) == mtimes


def test_memory_error_fails_only_its_row(run_cohort, monkeypatch):
    def read_or_exhaust_memory(path, **options):
        return np.empty(2**55) if path.name == "a.nii" else read_scan(path, **options)

    monkeypatch.setattr(jobs, "read_scan", read_or_exhaust_memory)
    assert run_cohort().column("error") == ["this machine has too little memory for the scan", None]


def test_outputs_of_one_analysis_accumulate(run_cohort, caplog):
    run_cohort(write="mask")
    table = run_cohort(write="json")
    assert len(get_mtimes(table, "*/mask.nii.gz")) == len(get_mtimes(table, "*/result.json")) == 2
    assert not caplog.text


def test_changed_model_removes_stale_outputs(run_cohort, tmp_path, caplog):
    table = run_cohort()
    model = shutil.copytree(BUNDLED_MODEL_DIRECTORY, tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(description | {"temperatures": [3, 3]}))
    recalibrated = run_cohort(write="json", model=model)
    assert recalibrated[0]["probability_normal"] != table[0]["probability_normal"]
    assert not get_mtimes(table, "*/mask.nii.gz") and "mask.nii.gz (2)" in caplog.text


def test_unavailable_output_is_not_retried(run_cohort, chest, tmp_path):
    write_image_stack(apply_window(chest.voxels[12:13]), tmp_path / "slice")
    table = run_cohort("scan", "slice", write="json,lobes")
    mtimes = get_mtimes(table)
    assert not run_cohort("scan", "slice", write="json,lobes").failed
    assert get_mtimes(table) == mtimes


def test_directories_are_named_after_patients(run_cohort):
    table = run_cohort("patient,scan", "P-01,a.nii", "../É 2,b.nii")
    assert [name[:-9] for name in table.column("output")] == ["P-01", "É_2"]


def test_directory_follows_renamed_patient_without_reanalysis(run_cohort):
    table = run_cohort("patient,scan", "P-01,a.nii", "Q,b.nii")
    mtimes = set(get_mtimes(table, "*/result.json").values())
    renamed = run_cohort("patient,scan", "P-02,b.nii", "P-01,a.nii")
    assert renamed[1] == table[0] and renamed[0]["output"].startswith("P-02_")
    assert set(get_mtimes(table, "*/result.json").values()) == mtimes


def test_other_cohort_with_same_relative_path_gets_new_directory(run_cohort, tmp_path):
    table = run_cohort("patient,scan", "P,a.nii")
    mtimes = set(get_mtimes(table, "*/result.json").values())
    (other_directory := tmp_path / "other").mkdir()
    (other_directory / "c.csv").write_text("patient,scan\nQ,a.nii")
    shutil.copy(tmp_path / "b.nii", other_directory / "a.nii")
    emtn.batch(other_directory / "c.csv", table.folder, write="json")
    assert set(get_mtimes(table, "*/result.json").values()) > mtimes


def test_format_2_cache_record_is_migrated(tmp_path):
    stored = {"signature": "s", "place": "p", "fingerprint": "f", "corrected": ["mask"]}
    stored |= {"cells": {"lung_ml": 1}, "doubts": ["d"], "messages": ["m"]}
    stored |= {"pictures": ["t.jpg"], "lacking": ["lobes.nii.gz"]}
    (tmp_path / ".emtn-files.json").write_text(json.dumps({"files": {}, "note": stored}))
    assert JobCacheRecord.read(tmp_path) == JobCacheRecord(
        signature="s",
        scan_path_digest="p",
        scan_fingerprint="f",
        corrected_outputs=["mask"],
        columns={"lung_ml": 1},
        qc_flags=["d"],
        messages=["m"],
        thumbnail_names=["t.jpg"],
        unavailable_files=["lobes.nii.gz"],
    )


@pytest.mark.parametrize("name", ["summary.csv", "index.html", "lobes.csv", "methods.md"])
def test_unmanaged_file_is_never_overwritten(run_cohort, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("user data")
    with pytest.raises(emtn.InputError, match="not written by emtn"):
        run_cohort()
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["user data"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"write": 3},
        {"device": "gpu"},
        {"spacing": "1"},
        {"model": "none"},
        {"progress": 1},
        {"diagnosis": "no"},
        {"laa_thresholds": 5},
    ],
)
def test_invalid_argument_raises_input_error(run_cohort, arguments):
    with pytest.raises(emtn.InputError):
        run_cohort(**arguments)


@pytest.mark.parametrize(
    "setting",
    [
        {"diagnosis": False},
        {"trust_header": True},
        {"emphysema_threshold": -910},
        {"laa_thresholds": [-960]},
    ],
)
def test_changed_setting_reanalyses_once(run_cohort, setting):
    table = run_cohort("scan", "a.nii")
    original_mtimes = get_mtimes(table, "*/result.json")
    run_cohort("scan", "a.nii", **setting)
    mtimes = get_mtimes(table, "*/result.json")
    run_cohort("scan", "a.nii", **setting)
    assert original_mtimes != mtimes == get_mtimes(table, "*/result.json")
