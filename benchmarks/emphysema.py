"""The emphysema table of docs/measures.md: `python benchmarks/emphysema.py ../shared/data`.

For each scan, it prints the change in `emphysema_percent` under added noise and sharpening, and its
error after emphysema is painted into the lung, both in percentage points.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.tissues import TISSUES
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.emphysema import segment_emphysema

SCANS = (
    "normal",
    "noisy-clear",
    "pneumonia",
    "covid19",
    "nodule.nii.gz",
    "covid19-thin.nii.gz",
    "right-lung-later.nii.gz",
)
SLICE_COUNT = 8
PAINTED_FRACTION, PAINTED_HU, PAINTED_NOISE_HU = 0.15, -980, 15


def load_case(path):
    """Return an axial scan and mask of evenly spaced lung slices."""
    result = emtn.analyze(path)
    scan, labels = result.context.scan, result.label_map.axial
    lung_slices = np.flatnonzero(labels.any(axis=(1, 2)))
    indices = lung_slices[np.linspace(0, len(lung_slices), SLICE_COUNT + 2)[1:-1].astype(int)]
    affine = np.diag([*scan.grid.axial_spacing[:0:-1], 10, 1])
    geometry = ImageGeometry(labels[indices].shape, affine)
    scan = replace(scan, voxels=scan.axial[indices], grid=geometry)
    return scan, LabelMap(labels[indices], geometry, TISSUES)


def segment_voxels(scan, mask, voxels):
    coarse_grid, volume = CoarseGrid.from_mask(mask, 1), np.zeros(voxels.shape, bool)
    scan = replace(scan, voxels=np.rint(voxels).astype(np.int16))
    emphysema = segment_emphysema(scan, mask, coarse_grid, -950)
    for index, plane in enumerate(coarse_grid.crop(volume)):
        plane[...] = emphysema.get_plane(index)
    return volume


def smooth_slices(voxels, sigma):
    return ndimage.gaussian_filter(voxels.astype(np.float32), (0, sigma, sigma))


def perturb_voxels(voxels, pixel_mm):
    noise = np.random.default_rng(0).standard_normal(voxels.shape, np.float32)
    return {
        "Noise 30 HU": voxels + 30 * noise,
        "Noise 60 HU": voxels + 60 * noise,
        "Sharpened": voxels + 1.5 * (voxels - smooth_slices(voxels, 1 / pixel_mm)),
    }


def paint_discs(voxels, lung, pixel_mm, diameter_mm):
    """Paint discs of emphysema into `PAINTED_FRACTION` of the lung; return HU and the discs."""
    rng = np.random.default_rng(1)
    density = -np.log(1 - PAINTED_FRACTION) / (np.pi * (diameter_mm / pixel_mm / 2) ** 2)
    distances = [
        ndimage.distance_transform_edt(rng.random(plane.shape) > density, pixel_mm)
        for plane in voxels
    ]
    discs = (np.array(distances) <= diameter_mm / 2) & lung
    return np.where(discs, rng.normal(PAINTED_HU, PAINTED_NOISE_HU, voxels.shape), voxels), discs


def benchmark_scan(scan, mask):
    voxels, lung, pixel_mm = scan.voxels, mask.array > 0, scan.grid.spacing[0]

    def compute_percent(region):
        return 100 * region[lung].mean()

    def measure_percent(image):
        return compute_percent(segment_voxels(scan, mask, image))

    original = segment_voxels(scan, mask, voxels)
    row = {"Raw LAA-950": compute_percent(voxels < -950), "Emphysema": compute_percent(original)}
    for name, image in perturb_voxels(voxels, pixel_mm).items():
        row[name] = measure_percent(image) - row["Emphysema"]
    for diameter_mm in (5, 10, 20):
        painted, discs = paint_discs(voxels, mask.array == 1, pixel_mm, diameter_mm)
        percent = measure_percent(painted)
        row[f"{diameter_mm} mm discs"] = percent - compute_percent(discs | original)
    changes = [
        measure_percent(image) - percent for image in perturb_voxels(painted, pixel_mm).values()
    ]
    return row | {"20 mm, worst change": max(changes, key=abs)}


if __name__ == "__main__":
    rows = {name: benchmark_scan(*load_case(Path(sys.argv[1]) / "scans" / name)) for name in SCANS}
    print("| Scan |", " | ".join(rows[SCANS[0]]), "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(f"{value:.1f}" for value in row.values()), "|")
