"""Compare emtn's SEG and SR writers with highdicom's: CPU time, memory, size and validity.

    python benchmarks/dicom_outputs.py DICOM_DIRECTORY

It needs the dev extra and dciodvfy. The highdicom report has as many measurement groups and
numeric items as emtn's, with placeholder values.
"""

import io
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pydicom

import emtn
from emtn.outputs.dicom import codes
from emtn.outputs.dicom.derived_measurements import build_derived_measurements
from emtn.outputs.structures import list_structures


def write_with_emtn(result, name):
    from emtn.outputs.dicom.objects import render_dicom_files

    return render_dicom_files(result, [name])[0][name]


def write_with_highdicom(result, name):
    import highdicom as hd
    from pydicom.sr.coding import Code

    frames, structures = result.context.scan.series.frames, list_structures(result)
    images = [pydicom.dcmread(frame.file.path, stop_before_pixels=True) for frame in frames]
    if name == "seg":
        family = Code(*codes.ARTIFICIAL_INTELLIGENCE)
        algorithm = hd.AlgorithmIdentificationSequence("emtn", family, "1")
        descriptions = [
            hd.seg.SegmentDescription(
                structure.number,
                structure.name,
                Code(*codes.get_category_code(structure.segment)),
                Code(*structure.segment.code),
                "AUTOMATIC",
                algorithm,
            )
            for structure in structures
        ]
        masks = np.stack([s.label_map.array == s.segment.value for s in structures], axis=-1)
        dataset = hd.seg.Segmentation(
            images, masks, "BINARY", descriptions, hd.UID(), 1, hd.UID(), 1, *["emtn"] * 4
        )
    else:
        volume, unit = Code(*codes.VOLUME), Code(*codes.MILLILITRE)
        item_count = len(list(build_derived_measurements(result))) // len(structures) + 2
        groups = [
            hd.sr.MeasurementsAndQualitativeEvaluations(
                hd.sr.TrackingIdentifier(hd.UID(), structure.name),
                measurements=[
                    hd.sr.Measurement(
                        volume, 1.0, unit, finding_sites=[hd.sr.FindingSite(Code(*structure.site))]
                    )
                    for _ in range(item_count)
                ],
            )
            for structure in structures
        ]
        device = hd.sr.DeviceObserverIdentifyingAttributes(hd.UID())
        observer = hd.sr.ObserverContext(Code(*codes.DEVICE), device)
        context = hd.sr.ObservationContext(observer_device_context=observer)
        report = hd.sr.MeasurementReport(
            context, Code(*codes.CHEST_CT), groups, referenced_images=images
        )
        dataset = hd.sr.ComprehensiveSR(images, report, hd.UID(), 1, hd.UID(), 1, "emtn")
    dataset.save_as(buffer := io.BytesIO())
    return buffer.getvalue()


def count_validation_errors(content):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "object.dcm")).write_bytes(content)
        subprocess.run(["dcmconv", "+te", path, path], check=True, capture_output=True)
        process = subprocess.run(["dciodvfy", path], capture_output=True)
    return sum(line.startswith(b"Error") for line in process.stderr.splitlines())


def main():
    warnings.simplefilter("ignore")
    result = emtn.analyze(sys.argv[1])
    list_structures(result)  # Computes the deferred label maps outside the timing.
    print("| Object | Writer | CPU s | Peak MiB | MB | dciodvfy errors |\n" + "|---" * 6 + "|")
    for name in ("seg", "sr"):  # The time of each SEG includes the writer's imports.
        for label, write in (("emtn", write_with_emtn), ("highdicom", write_with_highdicom)):
            start = time.process_time()
            content = write(result, name)
            seconds = time.process_time() - start
            tracemalloc.start()
            write(result, name)
            peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(
                f"| {name} | {label} | {seconds:.2f} | {peak_mib:.0f} | {len(content) / 1e6:.2f} "
                f"| {count_validation_errors(content)} |"
            )


if __name__ == "__main__":
    main()
