"""CPU time, peak memory and size of report.html, for a scan resampled to several slice counts.

    python benchmarks/report.py SCAN 300 3000

Each count runs in a new process, so the first render includes imports and template compilation.
Heatmaps are computed with the prediction, and are excluded.
"""

import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np

from emtn.core.geometry import ImageGeometry
from emtn.inference.predictor import load_model
from emtn.io.reader import read_scan
from emtn.outputs.writers import WRITERS
from emtn.pipeline.analysis import analyze_scan


def benchmark_report(scan_path: Path, slice_count: int) -> None:
    """Print the cost of rendering the report of `scan_path` with `slice_count` slices."""
    scan = read_scan(scan_path)
    step = len(scan.voxels) / slice_count
    voxels = scan.voxels[(np.arange(slice_count) * step).astype(int)]
    grid = ImageGeometry(voxels.shape, scan.grid.affine * [1, 1, step, 1])
    scan = replace(scan, voxels=voxels, grid=grid, slice_names=(), series=None)
    result = analyze_scan(scan, load_model(), outputs=("report",))

    timestamps = [time.process_time()]
    render_report = WRITERS["report"].function
    for _ in range(2):
        timestamps.append(time.process_time())
        page = render_report(result)
    import_seconds, first_seconds, second_seconds = np.diff([*timestamps, time.process_time()])
    tracemalloc.start()
    render_report(result)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    print(
        f"{slice_count} slices: {import_seconds + first_seconds:.3f} s ({import_seconds:.3f} of "
        f"imports; {second_seconds:.3f} for a later report), {peak_bytes / 1e6:.0f} MB of memory, "
        f"{len(page) / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    source, *counts = sys.argv[1:]
    if len(counts) == 1:
        benchmark_report(Path(source), int(counts[0]))
    else:
        for count in counts:
            subprocess.run([sys.executable, __file__, source, count], check=True)
