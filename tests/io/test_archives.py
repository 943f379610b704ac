import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from builders import (
    apply_window,
    assert_reads_as,
    write_image_stack,
    write_series,
    write_volume,
    zip_directory,
)

from emtn import InputError
from emtn.io.archive import Archive
from emtn.io.reader import read_scan

_AUDIT_SCRIPT = """
import os, sys
from pathlib import Path
from emtn.io.reader import read_scan

def watch(event, details):
    if event == "os.mkdir" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
        print(event, details)

sys.addaudithook(watch)
for name in sys.argv[1:]:
    print(len(read_scan(Path(name)).voxels))
"""


@pytest.mark.slow
def test_reading_an_archive_writes_nothing_to_disk(small_chest, tmp_path):
    write_series(small_chest, tmp_path / "a")
    write_volume(small_chest, tmp_path / "inner/b/ct.mhd")
    write_image_stack(apply_window(small_chest.voxels), tmp_path / "c")
    zip_directory(tmp_path / "inner/b").rename(tmp_path / "b.zip")
    with zipfile.ZipFile(tmp_path / "outer.zip", "w") as outer:
        outer.write(tmp_path / "b.zip", "b.zip")
    zip_paths = [
        zip_directory(tmp_path / "a"),
        tmp_path / "outer.zip",
        zip_directory(tmp_path / "c"),
    ]
    process = subprocess.run(
        [sys.executable, "-B", "-c", _AUDIT_SCRIPT, *zip_paths], capture_output=True
    )
    assert (process.stdout.split(), process.stderr) == ([b"16"] * 3, b"")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_threads_read_and_seek_members_concurrently(tmp_path, method):
    contents = {f"{n}.bin": np.random.default_rng(n).bytes(50_000) for n in range(64)}
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)

    def read_with_seek(member):
        with member.open("rb") as stream:
            stream.seek(30_000)
            tail = stream.read()
            stream.seek(0)
            return stream.read(30_000) + tail

    with Archive(tmp_path / "a.zip") as root, ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(read_with_seek, [root / name for name in contents] * 4))
    assert actual == list(contents.values()) * 4


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["a\\b\\{}.dcm", "/{}.dcm", "../../{}.dcm", "same.dcm"])
def test_irregular_member_names_lose_no_slice(small_chest, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for n, file in enumerate(write_series(small_chest, tmp_path / "a").iterdir()):
            archive.writestr(name.format(n), file.read_bytes())
    assert_reads_as(tmp_path / "a.zip", small_chest)


@pytest.mark.parametrize(
    ("field_offset", "value", "cause"),
    [(10, 9, "Deflate64, which is not supported"), (8, 1, "password"), (16, 0xAA, "damaged")],
)
def test_unreadable_member_reports_cause(small_chest, tmp_path, field_offset, value, cause):
    data = bytearray(
        (path := zip_directory(write_series(small_chest, tmp_path / "a"))).read_bytes()
    )
    offset = data.rindex(b"PK\1\2") + field_offset  # the last member's method, flags or CRC
    data[offset] = value if field_offset < 16 else data[offset] ^ value
    path.write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_scan(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.7z", "extract it"), ("a.npy", "not supported"), ("a.raw", "header"), ("a.zip", "damaged")],
)
def test_unsupported_file_reports_cause(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"some bytes")
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path / name)
