"""CPU time of emtn's DICOM reading against pydicom's, which justifies emtn's own reader.

python benchmarks/dicom.py DICOM_DIRECTORY
"""

import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import pydicom
from pydicom import uid

from emtn.io.dicom.headers import read_headers
from emtn.io.dicom.pixels import decode_frame
from emtn.io.reader import read_scan

SLICE_COUNT, REPEAT_COUNT = 24, 3
SYNTAXES = (uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless)


def measure_milliseconds(function, items):
    times = []
    for _ in range(REPEAT_COUNT):
        start = time.process_time()
        try:
            for item in items:
                function(item)
        except RuntimeError:
            return "no decoder"
        times.append(time.process_time() - start)
    return f"{1000 * min(times) / len(items):.2f}"


def read_hu_with_pydicom(path):
    image = pydicom.Dataset()
    return pydicom.pixels.apply_rescale(pydicom.pixel_array(path, ds_out=image), image)


def write_slices(scan, syntax, directory):
    for index, frame in enumerate(scan.series.frames[:SLICE_COUNT]):
        image = pydicom.dcmread(frame.file.path, stop_before_pixels=True)
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        stored = (scan.voxels[index].clip(-1024, 3071) + 1024).astype("u2")
        image.set_pixel_data(stored, "MONOCHROME2", 16)
        if syntax == uid.JPEG2000Lossless:
            data = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True)
            image.PixelData = pydicom.encaps.encapsulate([data])
            image.file_meta.TransferSyntaxUID = syntax
        elif syntax.is_compressed:
            image.compress(syntax)
        image.save_as(directory / f"{index}.dcm")
    return sorted(directory.iterdir())


pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
scan = read_scan(Path(sys.argv[1]))
print("| CPU ms per slice | emtn | pydicom |\n|---|--:|--:|")
paths = [frame.file.path for frame in scan.series.frames[:SLICE_COUNT]]
emtn_ms = measure_milliseconds(lambda path: read_headers([path]), paths)
pydicom_ms = measure_milliseconds(
    lambda path: pydicom.dcmread(path, stop_before_pixels=True), paths
)
print(f"| Header | {emtn_ms} | {pydicom_ms} |")
for syntax in SYNTAXES:
    with tempfile.TemporaryDirectory() as directory:
        paths = write_slices(scan, syntax, Path(directory))
        emtn_ms, pydicom_ms = (
            measure_milliseconds(decode_frame, read_headers(paths).frames),
            measure_milliseconds(read_hu_with_pydicom, paths),
        )
        print(f"| {syntax.name} | {emtn_ms} | {pydicom_ms} |")
