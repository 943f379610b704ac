"""Small files that declare large sizes are rejected within memory and CPU limits."""

import bz2
import gzip
import io
import json
import subprocess
import sys
import zipfile
import zlib

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from builders import build_slice_datasets, save_datasets
from fuzzing import run_fuzzer, write_seed_files
from PIL import Image
from pydicom import uid

_RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys
from pathlib import Path
import emtn.io.dicom.reader, emtn.io.nifti, emtn.io.image_stack
from emtn.cohorts.cohort import read_cohort
from emtn.core.errors import InputError
from emtn.io.reader import read_scan

used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        (read_cohort if path.suffix == ".xlsx" else read_scan)(path)
    except InputError as error:
        messages[path.name] = str(error)
print(json.dumps(messages))
"""


def build_nrrd_header(sizes, type_name="short", encoding="raw"):
    return (
        f"NRRD0004\ntype: {type_name}\ndimension: 3\nsizes: {sizes}\nendian: little\n"
        f"encoding: {encoding}\n\n"
    ).encode()


def build_nifti(shape, **fields):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    for name, value in fields.items():
        header[name] = value
    return gzip.compress(header.binaryblock + bytes(4000))


def compress_zeros(compressor, mebibytes):
    return (
        b"".join(compressor.compress(bytes(2**20)) for _ in range(mebibytes)) + compressor.flush()
    )


def write_oversized_files(small_chest, directory):
    """Return the expected part of the error message for each file name."""
    from isal import isal_zlib

    metaimage_header = (
        "NDims = 3\nDimSize = 1000 1000 1000\nElementType = MET_SHORT\n{}ElementDataFile = LOCAL\n"
    )
    cases = {
        "short.nrrd": (build_nrrd_header("1000 1000 1000") + b"1", "truncated"),
        "gzip.nrrd": (
            build_nrrd_header("1000 1000 1000", encoding="gzip") + gzip.compress(b"1"),
            "truncated",
        ),
        "bzip2.nrrd": (
            build_nrrd_header("1000 1000 1000", encoding="bzip2") + bz2.compress(b"1"),
            "truncated",
        ),
        "text.nrrd": (build_nrrd_header("1000 1000 1000", encoding="text") + b"1", "truncated"),
        "many.nrrd": (build_nrrd_header("1024 1024 1025"), "exceeds the limit"),
        "wide.nrrd": (build_nrrd_header("1000 1000 1000", "double"), "exceeds the limit"),
        "short.mha": (metaimage_header.format("").encode() + b"1", "truncated"),
        "zlib.mha": (
            metaimage_header.format("CompressedData = True\n").encode() + zlib.compress(b"1"),
            "truncated",
        ),
        "short.nii.gz": (build_nifti((1000, 1000, 1000)), "truncated"),
        "offset.nii.gz": (build_nifti((8, 8, 8), vox_offset=4e9), "damaged"),
    }
    Image.new("1", (9000, 9000)).save(png := io.BytesIO(), "PNG")
    cases["large.png"] = (png.getvalue(), "exceeds the limit")

    frames, codec, deflated = build_slice_datasets(small_chest)[:3]
    frames.NumberOfFrames, frames.Rows, frames.Columns = 1000, 1000, 1000
    stream = bytearray(imagecodecs.jpegls_encode(np.zeros((64, 64), "u2")))
    offset = stream.index(b"\xff\xf7") + 5
    stream[offset : offset + 4] = b"\x7f\xff\x7f\xff"
    codec.PixelData = pydicom.encaps.encapsulate([bytes(stream)])
    codec.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    save_datasets([frames, codec, deflated], directory)
    start = (directory / "2.dcm").read_bytes()
    start = start[: 144 + int.from_bytes(start[140:144], "little")]
    cases["2.dcm"] = (start + compress_zeros(isal_zlib.compressobj(1, wbits=-15), 600), "damaged")

    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for n in range(5):
            archive.writestr(f"{n}.dcm", b"")
            archive.filelist[-1].file_size = 2**31 - 1
    cases["listed.zip"] = cases["listed.xlsx"] = (buffer.getvalue(), "limit")
    for name, (content, _) in cases.items():
        (directory / name).write_bytes(content)
    return {"0.dcm": "truncated", "1.dcm": "decoded"} | {
        n: cause for n, (_, cause) in cases.items()
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_oversized_declarations_are_rejected_within_resource_limits(small_chest, tmp_path):
    expected_causes = write_oversized_files(small_chest, tmp_path)
    process = subprocess.run(
        [sys.executable, "-c", _RESOURCE_LIMITED_SCRIPT, tmp_path], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    messages = json.loads(process.stdout)
    assert {
        name: cause for name, cause in expected_causes.items() if cause not in messages[name]
    } == {}


@pytest.mark.slow
def test_mutated_files_are_read_or_raise_input_error(tmp_path):
    assert run_fuzzer(write_seed_files(tmp_path), range(400)) == {}
