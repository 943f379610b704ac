import errno
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import inject_fault_at_each_step

from emtn import InputError
from emtn.storage import locking
from emtn.storage.output_directory import (
    LOCK_FILE_NAME,
    MANIFEST_FILE_NAME,
    OutputDirectory,
    get_directory_purpose,
    lock_directory,
)

NAMES = ("mask.nii.gz", "report.html", "result.json", "seg.dcm")


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def read_files_under_lock(directory):
    with lock_directory(directory):
        return read_visible_files(directory)


def build_files(tag, names=NAMES):
    return {name: f"{tag} {name}".encode() for name in names}


@pytest.fixture
def output(tmp_path):
    return OutputDirectory(tmp_path / "out", "result")


@pytest.fixture(params=["local", "nfs", "windows"])
def lock_platform(request, monkeypatch):
    """Run the locking code of each platform. The NFS rules are those of flock(2)."""
    fcntl = pytest.importorskip("fcntl")
    real_flock = fcntl.flock

    def flock_like_nfs(descriptor, operation):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and is_read_only:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real_flock(descriptor, operation)

    if request.param == "nfs":
        monkeypatch.setattr(fcntl, "flock", flock_like_nfs)
    elif request.param == "windows":
        monkeypatch.setattr(locking, "sys", type("sys", (), {"platform": "win32"}))


def test_files_with_the_same_identity_accumulate(output, caplog):
    output.write(build_files("a", NAMES[:3]), identity="a")
    assert output.write(build_files("a", NAMES[3:]), identity="a") == []
    assert output.write({}, identity="b") == []
    assert read_visible_files(output.path) == build_files("a") and not caplog.text


def test_files_with_another_identity_are_removed_with_a_warning(output, caplog):
    output.write(build_files("a"), identity="a")
    assert output.write(build_files("b", NAMES[2:]), identity="b") == list(NAMES[:2])
    assert read_visible_files(output.path) == build_files("b", NAMES[2:])
    assert "mask.nii.gz, report.html" in caplog.text


@pytest.mark.parametrize("names", [NAMES, ["result.json"]])
def test_edited_file_blocks_another_result(output, names):
    output.write(build_files("a"), identity="a")
    (output.path / "mask.nii.gz").write_bytes(b"edited")
    expected = read_visible_files(output.path)
    with pytest.raises(InputError, match=r"mask\.nii\.gz .* edited"):
        output.write(build_files("b", names), identity="b")
    assert read_visible_files(output.path) == expected


def test_keep_preserves_an_edited_file(output):
    output.write(build_files("a"), identity="a")
    (output.path / "mask.nii.gz").write_bytes(b"edited")
    output.write(build_files("b", ["result.json"]), identity="b", keep=["mask.nii.gz"])
    assert output.get_file_states() == {"mask.nii.gz": "edited", "result.json": "intact"}


def test_directory_rejects_another_purpose(output):
    output.write(build_files("a"))
    other = OutputDirectory(output.path, "evaluation")
    for operation in (other.check, other.claim, lambda: other.write({"metrics.json": b""})):
        with pytest.raises(InputError, match="holds emtn's result"):
            operation()


def test_emptied_directory_accepts_another_purpose(output):
    output.write(build_files("a"))
    for name in NAMES:
        (output.path / name).unlink()
    OutputDirectory(output.path, "evaluation").write({"metrics.json": b""})
    assert get_directory_purpose(output.path) == "evaluation"


def test_run_directory_with_unmanaged_files_is_rejected_unchanged(tmp_path):
    (tmp_path / "log.csv").write_text("user data")
    with pytest.raises(InputError, match="holds other files"):
        OutputDirectory(tmp_path, "training run").claim()
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


@pytest.mark.usefixtures("lock_platform")
def test_exclusive_lock_admits_one_command(tmp_path):
    run = OutputDirectory(tmp_path, "training run")
    for _ in range(2):
        with run.acquire_exclusive_lock():
            (tmp_path / "log.csv").touch()
            with pytest.raises(InputError, match="another emtn"), run.acquire_exclusive_lock():
                pass


def test_exclusive_lock_outlasts_a_write(output):
    with output.acquire_exclusive_lock():
        output.write(build_files("a"))
        with pytest.raises(InputError, match="another emtn"), output.acquire_exclusive_lock():
            pass


@pytest.mark.usefixtures("lock_platform")
def test_reading_creates_no_lock_file(tmp_path):
    (tmp_path / "model.json").touch()
    assert read_files_under_lock(tmp_path) == {"model.json": b""}
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]


def test_file_system_without_locks_gives_a_warning(output, monkeypatch, caplog):
    def reject_lock(descriptor, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", reject_lock)
    locking._warn_locks_unsupported.cache_clear()
    output.write(build_files("a"))
    assert read_files_under_lock(output.path) == build_files("a")
    assert "does not support locks" in caplog.text


@pytest.mark.parametrize("content", ["", "[]", '{"files": 3}', '{"files": {"../x": "1-0"}}'])
def test_invalid_manifest_prevents_replacement(output, content):
    output.write(build_files("a"))
    (output.path / MANIFEST_FILE_NAME).write_text(content)
    with pytest.raises(InputError, match="not written by emtn"):
        output.write(build_files("b"))
    assert read_visible_files(output.path) == build_files("a")


@pytest.mark.parametrize("mode", ["error", "full", "interrupt", "kill"])
@pytest.mark.parametrize("seed", range(6))
def test_write_is_atomic_under_a_fault_at_any_step(output, mode, seed):
    rng = random.Random(seed)
    tag = "ab"[seed % 2]
    before = build_files("a", rng.sample(NAMES, rng.randint(1, 4) if seed else 0))
    new_files = build_files(tag, rng.sample(NAMES, rng.randint(1, 4)))
    after = before | new_files if tag == "a" else new_files

    def reset_directory():
        shutil.rmtree(output.path, ignore_errors=True)
        if before:
            output.write(before, identity="a")

    def write_files():
        output.write(new_files, identity=tag)

    for _ in inject_fault_at_each_step(write_files, output.path, mode, prepare=reset_directory):
        unlocked = read_visible_files(output.path)  # what another program sees
        assert unlocked.items() <= before.items() or unlocked.items() <= after.items()
        if mode in ("error", "interrupt") or ("result.json" in unlocked and tag == "b"):
            assert unlocked in (before, after)
        assert read_files_under_lock(output.path) in (before, after)
        write_files()
        assert read_visible_files(output.path) == after
        hidden_names = {path.name for path in output.path.glob(".*")}
        assert hidden_names == {MANIFEST_FILE_NAME, LOCK_FILE_NAME}


def test_recovery_preserves_an_edit_made_after_a_kill(output):
    def reset_directory():
        shutil.rmtree(output.path, ignore_errors=True)
        output.write(build_files("a"))

    for _ in inject_fault_at_each_step(
        lambda: output.write(build_files("b")), output.path, "kill", prepare=reset_directory
    ):
        (output.path / "mask.nii.gz").write_bytes(b"edited")
        assert read_files_under_lock(output.path)["mask.nii.gz"] == b"edited"
        assert output.get_file_states()["mask.nii.gz"] == "edited"


@pytest.mark.usefixtures("lock_platform")
def test_concurrent_threads_never_mix_files(output):
    def write_and_read(tag):
        output.write(build_files(tag), identity=str(tag))
        return read_files_under_lock(output.path)

    with ThreadPoolExecutor(4) as pool:
        snapshots = list(pool.map(write_and_read, range(60)))
    assert all(snapshot in map(build_files, range(60)) for snapshot in snapshots)


def test_killed_concurrent_processes_never_mix_files(output):
    code = (
        "import sys, pathlib; from emtn.storage.output_directory import OutputDirectory\n"
        "output, tag = OutputDirectory(pathlib.Path(sys.argv[1]), 'result'), sys.argv[2]\n"
        f"while True: output.write({{n: (tag + ' ' + n).encode() for n in {NAMES}}}); print()"
    )
    rng = random.Random(0)
    for _ in range(4):
        writers = [
            subprocess.Popen(
                [sys.executable, "-uc", code, output.path, tag], stdout=subprocess.PIPE, bufsize=0
            )
            for tag in "ab"
        ]
        try:
            assert all(writer.stdout.readline() for writer in writers)
            time.sleep(rng.uniform(0, 0.03))
            assert [writer.poll() for writer in writers] == [None, None]
        finally:
            for writer in writers:
                writer.kill()
                writer.communicate()
        assert read_files_under_lock(output.path) in (build_files("a"), build_files("b"))
