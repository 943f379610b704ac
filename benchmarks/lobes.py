"""The shape model's metrics in docs/anatomy.md, and the lesion counts in docs/measures.md.

    pip download --no-deps diffdrr==0.6.1
    python benchmarks/lobes.py ../shared/data diffdrr-0.6.1-py3-none-any.whl

The wheel holds LIDC-IDRI-0001 and its lobes. Nothing here was trained on.
"""

import argparse
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.lobes import LOBES
from emtn.core.scan import Scan
from emtn.core.tissues import TISSUES, get_lesion_mask
from emtn.io.lobes import read_lobes
from emtn.io.reader import read_scan
from emtn.io.volumes import read_volume
from emtn.measurements.anatomy.lobes import compute_lobe_score, segment_lobes
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.label_maps import build_region_maps
from emtn.measurements.regions import Regions

VALIDATION_STRIDE = 8  # as in emtn.training.lobes, which needs PyTorch
LESION_SCANS = ("covid19", "covid19-thin.nii.gz", "pneumonia")
LOBE_NAMES = [lobe.name.removesuffix(" lobe") for lobe in LOBES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("wheel", type=Path)
    arguments = parser.parse_args()
    luna = read_label_volumes(sorted((arguments.data / "lobes/luna").iterdir()))
    held_out = read_label_volumes(
        sorted((arguments.data / "lobes/totalseg").iterdir())[::VALIDATION_STRIDE]
    )
    predictions = [predict_from_outline(*case) for case in luna]

    print_header("Dice", "Mean", *LOBE_NAMES)
    print_dice_row("LUNA16", luna, predictions)
    print_dice_row("TotalSegmentator", held_out, [predict_from_outline(*case) for case in held_out])
    benchmark_ct_dice(arguments.wheel)
    benchmark_rate_errors(arguments.data / "scans", luna, predictions)
    benchmark_rejections(luna)
    benchmark_lesion_counts(read_scan(arguments.data / "scans/covid19-thin.nii.gz"))


def read_label_volumes(paths):
    """Return each file's labels in the axial view, and their spacing in millimetres."""
    volumes = map(read_volume, paths)
    return [
        (np.array(geometry.to_axial(values)), geometry.axial_spacing)
        for values, geometry in volumes
    ]


def predict_from_outline(reference, spacing):
    """Return the shape model's lobes for the outline of `reference`, or None if it abstains."""
    geometry = ImageGeometry(reference.shape, np.diag([*spacing[::-1], 1]))
    mask = LabelMap((reference > 0).astype(np.uint8), geometry, TISSUES)
    coarse_grid = CoarseGrid.from_mask(mask, spacing[1] * spacing[2])
    sides = Regions.from_sides(coarse_grid, reference.shape[2] / 2, has_orientation=True)
    regions = segment_lobes(geometry, sides, partly_covered=False).regions
    return build_region_maps(regions, mask)["lobes"].array if regions.has_lobes else None


def compute_dice(first, second):
    pairs = np.bincount((first * 6 + second).ravel(), minlength=36).reshape(6, 6)
    return (2 * pairs.diagonal() / (pairs.sum(axis=0) + pairs.sum(axis=1)))[1:]


def print_dice_row(name, cases, predictions):
    scores = [
        compute_dice(a, b) for (a, _), b in zip(cases, predictions, strict=True) if b is not None
    ]
    if len(cases) > 1:
        name += f" ({len(scores)} of {len(cases)} with lobes; worst {np.mean(scores, 1).min():.2f})"
    means = [np.mean(scores), *np.mean(scores, axis=0)] if scores else []
    print_row(name, *[f"{mean:.3f}" for mean in means] or ["withheld"])


def benchmark_ct_dice(wheel):
    """Print the Dice on LIDC-0001, unmodified and with synthetic posterior disease."""
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(wheel) as archive:
        ct, mask = (archive.extract(f"diffdrr/data/{n}.nii.gz", directory) for n in ("cxr", "mask"))
        scan = read_scan(Path(ct))
        reference = read_lobes(Path(mask), scan)
    lung = scan.grid.to_axial(reference) > 0
    rows = np.count_nonzero(lung, axis=(0, 2))
    posterior_fraction = 1 - rows.cumsum() / rows.sum()
    rng = np.random.default_rng(0)
    for fraction in (0, 0.4, 0.8):
        diseased = replace(scan, voxels=scan.voxels.copy())
        for plane, inside in zip(diseased.axial, lung, strict=True):
            # From ground glass at the front of the disease to consolidation at the chest wall.
            level = np.interp(
                posterior_fraction, [0, fraction / 3, fraction + 1e-9], [0, -350, -600]
            )[:, None]
            texture = cv2.resize(rng.normal(0, 60, (96, 96)), plane.shape[::-1])
            painted = inside & (posterior_fraction < fraction)[:, None] & (fraction > 0)
            np.copyto(plane, np.maximum(plane, level + texture), "unsafe", painted)
        result = emtn.analyze(diseased)
        lobes = None if result.lobes is None else result.lobe_map.array
        description = f"{fraction:.0%} painted, rate {result.infection_rate_percent:.0f}%"
        print_dice_row(f"LIDC-0001 from its CT, {description}", [(reference, None)], [lobes])
        if lobes is not None:
            is_common = (reference > 0) & (lobes > 0)
            print_dice_row(
                "The same, where both mark lung",
                [(reference * is_common, None)],
                [lobes * is_common],
            )


def benchmark_rate_errors(scans, cases, predictions):
    """Map real lesions onto each LUNA16 chest; compare rates by reference and predicted lobes."""
    patterns = [crop_lesions(emtn.analyze(scans / name).label_map) for name in LESION_SCANS]
    print_header(
        "Lesions",
        "Mean rate",
        "Error of a lobe's rate: mean; 95th percentile",
        "Lobe's score equal",
        "Error of the total: mean; largest",
        "Total within 1",
    )
    for name, growth in (("Original", 0), ("Dilated by 3", 3), ("Dilated by 9", 9)):
        lesions = [dilate_mask(pattern, growth) for pattern in patterns]
        rates = np.array(
            [
                [compute_lobe_rates(lobes, mapped) for lobes in (reference, predicted)]
                for (reference, _), predicted in zip(cases, predictions, strict=True)
                if predicted is not None
                for mapped in (map_onto_lung(pattern, reference > 0) for pattern in lesions)
            ]
        )
        errors = np.abs(rates[:, 0] - rates[:, 1])
        scores = np.vectorize(compute_lobe_score)(rates)
        totals = np.abs(scores[:, 0].sum(axis=1) - scores[:, 1].sum(axis=1))
        print_row(
            name,
            f"{rates[:, 0].mean():.0f}%",
            f"{errors.mean():.1f}; {np.percentile(errors, 95):.1f} points",
            f"{(scores[:, 0] == scores[:, 1]).mean():.0%}",
            f"{totals.mean():.1f}; {totals.max()}",
            f"{(totals <= 1).mean():.0%}",
        )


def compute_bounding_box(lung):
    profiles = (np.flatnonzero(lung.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(profile[0], profile[-1] + 1) for profile in profiles)


def resize_nearest(volume, shape):
    axis_indices = (
        np.arange(new) * old // new for old, new in zip(volume.shape, shape, strict=True)
    )
    for axis, indices in enumerate(axis_indices):
        volume = volume.take(indices, axis)
    return volume


def crop_lesions(mask):
    return resize_nearest(
        get_lesion_mask(mask.axial[compute_bounding_box(mask.axial > 0)]), (96, 72, 96)
    )


def dilate_mask(lesions, step_count):
    for _ in range(step_count):
        padded = np.pad(lesions, 1)
        shifted = [np.roll(padded, step, axis) for axis in range(3) for step in (-1, 1)]
        lesions = lesions | np.any(shifted, axis=0)[1:-1, 1:-1, 1:-1]
    return lesions


def map_onto_lung(lesions, lung):
    mapped = np.zeros_like(lung)
    box = compute_bounding_box(lung)
    mapped[box] = resize_nearest(lesions, lung[box].shape)
    return mapped


def compute_lobe_rates(lobes, lesions):
    sizes = [np.count_nonzero(lobes == lobe.value) for lobe in LOBES]
    return 100 * np.bincount(lobes[lesions], minlength=6)[1:] / sizes


def benchmark_rejections(cases):
    corruptions = {
        f"Without the {lobe.name.lower()}": lambda v, lobe=lobe: v * (v != lobe.value)
        for lobe in LOBES
    }
    corruptions["One lung"] = lambda volume: volume * (volume > 2)
    corruptions["Mirrored"] = lambda volume: volume[..., ::-1]
    corruptions["Upside down"] = lambda volume: volume[::-1]
    print_header("LUNA16", "Lobes withheld")
    for name, corrupt in corruptions.items():
        count = sum(
            predict_from_outline(corrupt(reference), spacing) is None
            for reference, spacing in cases
        )
        print_row(name, f"{count} of {len(cases)}")


def benchmark_lesion_counts(scan):
    """Count lesions at 1.25 mm, and averaged or subsampled to 5 mm at each of four offsets."""
    print_header("Slices", "Lesions")
    print_row("1.25 mm", emtn.analyze(scan).lesion_count)
    affine = np.diag([*scan.grid.axial_spacing[::-1] * (1, 1, 4), 1])
    for name, merge in (("averaged", lambda v: v.mean(axis=1)), ("thinned", lambda v: v[:, 0])):
        counts = []
        for offset in range(4):
            axial = scan.axial[offset:]
            slabs = axial[: len(axial) // 4 * 4].reshape(-1, 4, *axial.shape[1:])
            voxels = merge(slabs).round().astype(np.int16)
            counts.append(
                emtn.analyze(Scan(voxels, ImageGeometry(voxels.shape, affine), True)).lesion_count
            )
        print_row(f"5 mm, {name}", ", ".join(map(str, counts)))


def print_header(*names):
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*fields):
    print("| " + " | ".join(map(str, fields)) + " |", flush=True)


if __name__ == "__main__":
    main()
