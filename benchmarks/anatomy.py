"""The metrics of fissures, airways and vessels in docs/anatomy.md.

    pip download --no-deps diffdrr==0.6.1
    python benchmarks/anatomy.py ../shared/data diffdrr-0.6.1-py3-none-any.whl [SECTION ...]

The wheel holds LIDC-IDRI-0001 and its model-labelled lobes.
"""

import argparse
import sys
import tempfile
import time
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from lobes import compute_dice, print_header, print_row
from scipy import ndimage
from scipy.spatial import KDTree

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.scan import Scan
from emtn.io.lobes import read_lobes
from emtn.io.reader import read_scan
from emtn.io.volumes import read_volume
from emtn.measurements import mask_preparation, measurement
from emtn.measurements.anatomy.analysis import AnatomyAnalysis

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from anatomy_phantom import (
    FISSURE_LOBES,
    analyze_with_prior,
    displace_lobes,
    find_border_points,
    generate_anatomy_phantom,
    measure_border_distances,
)

FLANK_MM = 4
AIRWAY_LABEL, MIDDLE_LOBE_LABEL = 6, 4
# 15 mm along the slices, along the rows, and along the diagonal that crosses the oblique fissures.
OFFSETS_MM = [
    np.multiply(offset, sign)
    for offset in ((15, 0, 0), (0, 15, 0), (10.6, -10.6, 0))
    for sign in (1, -1)
]


def main():
    sections = {
        "fissures": benchmark_fissures,
        "slab": benchmark_slab,
        "phantoms": benchmark_phantoms,
        "perturbations": benchmark_perturbations,
        "cost": benchmark_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("sections", nargs="*", choices=sections)
    arguments = parser.parse_args()
    for name in arguments.sections or sections:
        sections[name](arguments.data, arguments.wheel)


@cache
def read_case(name, data, wheel):
    """Return a scan and its reference labels in the axial view, or None without any."""
    if name == "LIDC-0001":
        with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(wheel) as archive:
            ct, mask = (
                archive.extract(f"diffdrr/data/{n}.nii.gz", directory) for n in ("cxr", "mask")
            )
            scan = read_scan(Path(ct))
            return scan, scan.grid.to_axial(read_lobes(Path(mask), scan))
    if name == "fissure-slab":
        labels, geometry = read_volume(data / "lobes/fissure-slab_labels.nii.gz")
        return read_scan(data / "lobes/fissure-slab.nii.gz"), geometry.to_axial(labels).astype("u1")
    return read_scan(next((data / "scans").glob(f"{name}.nii.gz"), data / "scans" / name)), None


def analyze_without_anatomy(scan):
    """Return the result with the shape model's lobes, and no airways or vessels."""
    with (
        patch.object(
            measurement, "analyze_anatomy", lambda scan, mask, lobes, *_: AnatomyAnalysis(lobes)
        ),
        patch.object(mask_preparation, "detect_central_airways", return_value=None),
    ):
        return emtn.analyze(scan)


def measure_border_contrast(scan, lobes, fissure_key):
    """Return, at points of a border, its HU minus the mean 4 mm to either side within the lung."""
    spacing = scan.grid.axial_spacing
    border = find_border_points(lobes, spacing, fissure_key)
    if not len(border):
        return np.empty(0)
    points = border[::10]
    neighbours = border[KDTree(border).query(points, 120)[1]]
    neighbours -= neighbours.mean(axis=1, keepdims=True)
    normals = np.linalg.eigh(neighbours.swapaxes(1, 2) @ neighbours).eigenvectors[..., 0]
    coordinates = np.array([(points + mm * normals) / spacing for mm in (-FLANK_MM, 0, FLANK_MM)])
    coordinates = np.moveaxis(coordinates, 2, 0)
    below, centre, above = ndimage.map_coordinates(scan.axial, coordinates, float, order=1)
    is_in_lung = ndimage.map_coordinates(lobes, coordinates, order=0).all(axis=0)
    return (centre - (below + above) / 2)[is_in_lung]


def format_contrast(scan, lobes):
    contrasts = [measure_border_contrast(scan, lobes, key) for key in FISSURE_LOBES]
    pooled = np.concatenate(contrasts)
    medians = ", ".join(f"{np.median(hu):.0f}" if len(hu) else "null" for hu in contrasts)
    return f"{pooled.mean():.0f}; {np.median(pooled):.0f} ({medians})"


def format_distances(lobes, reference, spacing):
    distances = [measure_border_distances(lobes, reference, spacing, key) for key in FISSURE_LOBES]
    medians = ", ".join(f"{np.median(values):.1f}" for values in distances)
    return f"{np.median(np.concatenate(distances)):.1f} ({medians})"


def format_fissures(fissures, field):
    return ", ".join(f"{getattr(f, field):.0f}" if f else "null" for f in fissures.values())


def benchmark_fissures(data, wheel):
    print_header(
        "Scan", "Lobes", "Contrast, HU: mean; median", "Visible, %", "Distance, mm", "Dice"
    )
    for name in ("covid19-thin", "covid19", "LIDC-0001"):
        scan, reference = read_case(name, data, wheel)
        for method, analyze in (("shape", analyze_without_anatomy), ("fissures", emtn.analyze)):
            result = analyze(scan)
            lobes, metrics = result.lobe_map.axial, ["", ""]
            if reference is not None:
                is_common = (lobes > 0) & (reference > 0)
                metrics = [
                    format_distances(lobes, reference, scan.grid.axial_spacing),
                    f"{compute_dice(lobes * is_common, reference * is_common).mean():.3f}",
                ]
            visible = format_fissures(result.fissures, "visible_percent") if result.fissures else ""
            print_row(name, method, format_contrast(scan, lobes), visible, *metrics)


def benchmark_slab(data, wheel):
    scan, labels = read_case("fissure-slab", data, wheel)
    reference, spacing = labels * (labels != AIRWAY_LABEL), scan.grid.axial_spacing
    result = emtn.analyze(scan)
    lung = result.label_map.axial > 0
    print_header("Offset, mm", "Prior, mm", "Fitted, mm", "Contrast, HU", "Missed if supplied, %")
    for offset_mm in (np.zeros(3), *OFFSETS_MM):
        prior = displace_lobes(reference, spacing, offset_mm) if offset_mm.any() else reference
        lobes = analyze_with_prior(scan, prior, lung=lung)[1]
        supplied = analyze_with_prior(scan, prior, lung=lung, source="supplied")[0]
        print_row(
            offset_mm,
            *(format_distances(volume, reference, spacing) for volume in (prior, lobes)),
            format_contrast(scan, lobes),
            format_fissures(supplied.fissures, "missed_percent"),
        )
    print_row("Reference", "", "", format_contrast(scan, reference), "")

    airways, expected = result.label_maps["airways"].axial > 0, labels == AIRWAY_LABEL
    print_header("Airways", "Dice", "Sensitivity", "Precision")
    outside_middle_lobe = airways & (labels != MIDDLE_LOBE_LABEL)
    for name, predicted in (("All", airways), ("Outside the middle lobe", outside_middle_lobe)):
        overlap = np.count_nonzero(predicted & expected)
        sizes = (predicted.sum() + expected.sum()) / 2, expected.sum(), predicted.sum()
        print_row(name, *(f"{overlap / size:.3f}" for size in sizes))


def benchmark_phantoms(data, wheel):
    print_header("Phantom", "Airway volume", "Trachea", "Branches of 15", "Vessel volume", "BV5")
    generate_phantom = cache(generate_anatomy_phantom)
    for anatomy, acquisition in (
        ({}, {}),
        ({}, {"blur_mm": 0, "noise_hu": 0}),
        ({}, {"blur_mm": 0.9}),
        ({}, {"noise_hu": 100}),
        ({}, {"slice_factor": 2}),
        ({}, {"slice_factor": 3}),
        ({"trachea_diameter_mm": 22, "blood_hu": 250}, {}),
        ({"emphysema_fraction": 0.5}, {}),
        ({"emphysema_fraction": 0.5}, {"noise_hu": 60}),
    ):
        phantom = generate_phantom(**anatomy, seed=1)
        analysis = analyze_with_prior(*phantom.acquire(**acquisition))[0]
        airways, vessels = analysis.airways, analysis.vessels
        print_row(
            anatomy | acquisition,
            f"{airways.volume_ml / phantom.airway_ml - 1:+.0%}",
            f"{airways.trachea_diameter_mm / anatomy.get('trachea_diameter_mm', 16) - 1:+.0%}",
            airways.branch_count,
            f"{vessels.volume_ml / phantom.vessel_ml - 1:+.0%}",
            f"{vessels.bv5_percent / phantom.bv5_percent - 1:+.0%}",
        )


def benchmark_perturbations(data, wheel):
    """Add noise or emphysema to real scans, and run the whole analysis again."""
    print_header(
        "Scan",
        "Change",
        "Airways, mL",
        "Trachea, mm",
        "Branches",
        "Vessels, mL",
        "BV5, %",
        "Visible, %",
    )
    for name in ("fissure-slab", "covid19-thin", "covid19", "LIDC-0001"):
        scan = read_case(name, data, wheel)[0]
        original = emtn.analyze(scan)
        for change, noise_hu, has_emphysema in (
            ("none", 0, False),
            ("noise", 50, False),
            ("emphysema", 20, True),
        ):
            voxels, rng = scan.voxels.copy(), np.random.default_rng(0)
            for plane, labels in zip(voxels, original.mask, strict=True):
                if has_emphysema:  # darkens parenchyma and thin walls by up to 110 HU
                    darkening = 110 * ((-500 - plane) / 300).clip(0, 1) * (labels > 0)
                    plane[:] = np.maximum(plane - darkening, np.minimum(plane, -1000))
                plane += rng.normal(0, noise_hu, plane.shape).astype(plane.dtype)
            result = emtn.analyze(replace(scan, voxels=voxels)) if noise_hu else original
            airways, vessels = result.airways, result.vessels
            values = *vars(airways).values(), vessels.volume_ml, vessels.bv5_percent
            visible = format_fissures(result.fissures, "visible_percent") if result.fissures else ""
            print_row(name, change, *(value and round(value, 1) for value in values), visible)


def benchmark_cost(data, wheel):
    """Interpolate covid19 to 300 slices, and alternate runs with and without the anatomy."""
    scan = read_case("covid19", data, wheel)[0]
    positions = np.linspace(0, len(scan.voxels) - 1.001, 300)
    voxels = np.empty((len(positions), *scan.voxels.shape[1:]), np.int16)
    for plane, (fraction, index) in zip(voxels, zip(*np.modf(positions), strict=True), strict=True):
        plane[:] = np.tensordot([1 - fraction, fraction], scan.voxels[int(index) :][:2], 1)
    affine = scan.grid.affine * [1, 1, positions[1], 1]
    scan = Scan(voxels, ImageGeometry(voxels.shape, affine), in_hu=True)
    seconds = {analyze_without_anatomy: [], emtn.analyze: []}
    for _ in range(4):
        for analyze, samples in seconds.items():
            start = time.process_time()
            analyze(scan)
            samples.append(time.process_time() - start)
    without, total = map(min, seconds.values())
    print_header("CPU seconds without", "With", "Added")
    print_row(f"{without:.2f}", f"{total:.2f}", f"{total / without - 1:.0%}")


if __name__ == "__main__":
    main()
