"""Whole batches in real worker processes."""

import csv
import gzip
import json
import signal
import subprocess
import sys
import time

import pytest
from builders import EMTN_COMMAND, run_emtn, write_volume

import emtn

pytestmark = pytest.mark.slow

OUTPUTS = "json,mask"
SCAN_COUNT = 9
TIMEOUT_SECONDS = 180
CRASHING_SCRIPT = """
import ctypes, json, pathlib, signal
import emtn
from emtn.batches import jobs, runner

def run_job_or_crash(job, options):
    name, marker = job.case.listed_scan[0], pathlib.Path("crashed-once")
    if name == "1":
        ctypes.string_at(0)
    if name == "2" or (name == "3" and not marker.exists()):
        if name == "3":
            marker.touch()
        signal.raise_signal(signal.SIGKILL)
    return jobs.run_job(job, options)

runner.run_job = run_job_or_crash
print(json.dumps(emtn.batch("in/c.csv", "out", write="json").column("error")))
"""


def read_summary(directory):
    with (directory / "summary.csv").open() as file:
        return list(csv.DictReader(file))


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/result.json")}


def wait_for_results(directory, result_count):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(get_result_mtimes(directory)) < result_count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def scans(chest, tmp_path):
    for index in range(SCAN_COUNT):
        voxels = chest.voxels.copy()
        voxels[0, 0, 0] += index  # outside the network's input, so its outputs are cached
        write_volume(chest, tmp_path / f"in/{index}/scan.nii", voxels)
    return tmp_path / "in"


def test_invalid_scan_or_row_fails_only_its_row(scans, tmp_path):
    (scans / "1/scan.nii").write_bytes(b"broken")
    (scans / "c.csv").write_text(
        "scan,diagnosis\n0/scan.nii,flu\n1/scan.nii\n=gone\n2\\scan.nii\n0/scan.nii\n,flu\n~old/a.png"
    )
    process = run_emtn("batch", scans / "c.csv", "-o", tmp_path / "out", "--write", OUTPUTS)
    assert process.returncode == 1
    assert "3 of 7" in process.stdout and "Traceback" not in process.stderr
    rows = read_summary(tmp_path / "out")
    assert [index for index, row in enumerate(rows) if row["status"] == "ok"] == [0, 3, 4]
    assert all(bool(row["error"]) != bool(row["output"]) for row in rows)
    assert [row["scan"] for row in rows[2:4]] == ["'=gone", "2\\scan.nii"]
    assert rows[4]["output"] == rows[0]["output"] != rows[3]["output"]
    result = json.loads((tmp_path / "out" / rows[0]["output"] / "result.json").read_text())
    assert float(rows[0]["infection_rate_percent"]) == result["infection_rate_percent"]


def test_crash_fails_one_row_of_script_without_main_guard(scans, tmp_path):
    (scans / "c.csv").write_text("scan\n" + "\n".join(f"{index}/scan.nii" for index in range(5)))
    (tmp_path / "script.py").write_text(CRASHING_SCRIPT)
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert process.stderr == b""
    errors = json.loads(process.stdout)  # valid JSON only if no worker ran the script too
    assert "1/scan.nii: the analysis crashed (SIGSEGV)" in errors[1] and "memory" in errors[2]
    assert [errors[0], *errors[3:]] == [None] * 3


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_batch_resumes_unfinished_scans(scans, tmp_path, signal_number, in_process):
    output = tmp_path / "out"
    process = subprocess.Popen(
        [*EMTN_COMMAND, "batch", scans, "-o", output, "--write", OUTPUTS],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for_results(output, 3)
    process.send_signal(signal_number)
    # The pipe closes only after the workers have exited too.
    assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode
    finished = get_result_mtimes(output)
    assert len(finished) < SCAN_COUNT
    assert not emtn.batch(scans, output, write=OUTPUTS).failed
    assert len(get_result_mtimes(output)) == SCAN_COUNT
    assert finished.items() <= get_result_mtimes(output).items()


def test_cluster_matches_local_results_after_worker_loss(scans, tmp_path, in_process):
    from distributed import LocalCluster

    local, remote = tmp_path / "local", tmp_path / "remote"
    emtn.batch(scans, local, write=OUTPUTS)
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        command = [*EMTN_COMMAND, "batch", "in", "-o", "remote", "--write", OUTPUTS]
        batch = subprocess.Popen([*command, "--scheduler", cluster.scheduler_address], cwd=tmp_path)
        wait_for_results(remote, 3)
        subprocess.run(["kill", "-9", str(cluster.workers[0].pid)], check=True)
        assert len(get_result_mtimes(remote)) < SCAN_COUNT
        assert batch.wait(timeout=TIMEOUT_SECONDS) == 0
    assert read_summary(remote) == read_summary(local)
    for path in local.glob("*/[mrt]*"):
        # ISA-L's compressed output is not deterministic.
        decompress = gzip.decompress if path.suffix == ".gz" else bytes
        remote_path = remote / path.relative_to(local)
        assert decompress(path.read_bytes()) == decompress(remote_path.read_bytes())
