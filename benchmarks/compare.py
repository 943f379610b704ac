"""The tables of docs/compare.md: `python benchmarks/compare.py ../shared/data [PART ...]`."""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.tissues import TISSUES
from emtn.io.nifti import read_nifti
from emtn.longitudinal.comparability import match_by_anatomy
from emtn.longitudinal.registration import register_lungs
from emtn.longitudinal.resampled_lung import VOXEL_MM, ResampledLung

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from breathing import BreathingDeformation

SCANS = ("covid19", "covid19-thin.nii.gz", "nodule.nii.gz", "pneumonia", "normal", "noisy-clear")


def build_mask(labels, spacing):
    return LabelMap(labels, ImageGeometry(labels.shape, np.diag([*spacing[::-1], 1])), TISSUES)


def resample_lung(labels, spacing, hu=None):
    return ResampledLung.from_mask(build_mask(labels, spacing), hu)


def load_case(path):
    """Return the result, and its axial labels, spacing and HU at about 256 pixels."""
    result = emtn.analyze(path)
    scan = result.context.scan
    stride = 2 if scan.axial.shape[1] > 400 else 1
    labels, hu = (
        array[:, ::stride, ::stride].copy() for array in (result.label_map.axial, scan.axial)
    )
    return result, labels, scan.grid.axial_spacing * (1, stride, stride), hu


def simulate_expiration(labels, spacing, hu, seed, depth):
    """Return the deformation, the warped labels, and warped HU with denser lung and new noise."""
    deformation = BreathingDeformation(labels > 0, spacing, seed, depth)
    labels, hu = deformation.warp_volumes(labels, hu)
    hu = hu + 80 * depth * (labels > 0) + np.random.default_rng(seed).normal(0, 40, hu.shape)
    return deformation, labels, hu.astype(np.int16)


def measure_errors_mm(transform, fixed, moving, deformation):
    """Return the mean and the 95th percentile of the registration error over the fixed lung."""
    points = np.array(np.nonzero(fixed.labels))[:, ::100]
    expected = deformation(VOXEL_MM * points + fixed.corner_mm[:, None])
    actual = VOXEL_MM * transform(points) + moving.corner_mm[:, None]
    errors = np.linalg.norm(actual - expected, axis=0)
    return errors.mean(), np.percentile(errors, 95)


def print_ranges(rows_by_name, columns):
    for name, rows in rows_by_name.items():
        print(f"{name} ({columns})")
        print(np.array([np.min(rows, axis=0), np.max(rows, axis=0)]).round(1), flush=True)


def print_rejections(name, registrations):
    distances = np.percentile([item.shape_gap_mm for item in registrations], [0, 50, 100]).round(1)
    values = [item.vessel_correlation for item in registrations]
    correlations = [value for value in values if value is not None]
    text = f", vessels {min(correlations):.2f} to {max(correlations):.2f}" if correlations else ""
    count = sum(match_by_anatomy(item).mismatch_reason is not None for item in registrations)
    print(f"{name}: {count} of {len(values)} rejected; distance {distances} mm{text}", flush=True)


def benchmark_shapes(data):
    rng, volumes, same_patient = np.random.default_rng(0), [], []

    def perturb_surface(mask):
        noise = rng.normal(0, 0.2, [size // 8 + 2 for size in mask.shape]).astype(np.float32)
        noise = ndimage.zoom(noise, 8, order=1)[tuple(map(slice, mask.shape))].clip(-0.45, 0.45)
        return (ndimage.gaussian_filter(mask.astype(np.float32), 1.5) + noise > 0.5).view(np.uint8)

    for seed, path in enumerate(sorted((data / "lobes/luna").iterdir())):
        lobes, geometry = read_nifti(path)
        mask = np.pad(geometry.to_axial(lobes) > 0, 10).view(np.uint8)
        spacing = geometry.axial_spacing
        (warped,) = BreathingDeformation(mask, spacing, seed, rng.uniform(0, 1)).warp_volumes(mask)
        volumes.append(resample_lung(perturb_surface(mask), spacing))
        fixed = resample_lung(perturb_surface(warped), spacing)
        same_patient.append(register_lungs(fixed, volumes[-1]))
    print_rejections("Masks, one patient", same_patient)
    pairs = [(fixed, volumes[index - gap]) for index, fixed in enumerate(volumes) for gap in (1, 2)]
    print_rejections("Masks, two patients", [register_lungs(*pair) for pair in pairs])


def benchmark_patients(data):
    groups = {
        "Effusion scans": sorted((data / "effusions").glob("???.nii.gz")),
        "Test scans": [data / "scans" / name for name in SCANS],
    }
    for name, paths in groups.items():
        volumes = [resample_lung(*load_case(path)[1:]) for path in paths]
        registrations = [register_lungs(*pair) for pair in combinations(volumes, 2)]
        print_rejections(f"{name}, two patients", registrations)


def replace_volumes(result, labels, spacing, hu):
    mask, voxel_ml = build_mask(labels, spacing), spacing.prod() / 1000
    volumes_ml = {item.key: voxel_ml * np.count_nonzero(labels == item.value) for item in TISSUES}
    scan = replace(result.context.scan, voxels=hu, grid=mask.grid)
    context = None if hu is None else replace(result.context, scan=scan)
    return replace(result, label_maps={"mask": mask}, context=context, volumes_ml=volumes_ml)


def benchmark_accuracy(data):
    """Add a spherical lesion to the masks, and remove the lower right lesions."""
    rows = defaultdict(list)
    for seed, name in enumerate(SCANS[:3]):
        result, labels, spacing, hu = load_case(data / "scans" / name)
        mm = np.indices(labels.shape, np.float32) * np.float32(spacing).reshape(3, 1, 1, 1)
        depths = ndimage.distance_transform_edt(labels[::2, ::4, ::4] == 1, spacing * (2, 4, 4))
        centre = np.array(np.unravel_index(depths.argmax(), depths.shape)) * spacing * (2, 4, 4)
        new = (np.linalg.norm(mm - centre.reshape(3, 1, 1, 1), axis=0) < 20) & (labels == 1)
        lung_centre = mm[:, labels > 0].mean(axis=1)
        resolved = (labels >= 2) & (mm[2] < lung_centre[2]) & (mm[0] < lung_centre[0])
        edited = np.where(new, 2, np.where(resolved, 1, labels)).astype(np.uint8)
        edited_hu = np.where(new, -500, np.where(resolved, -850, hu))
        voxel_ml = spacing.prod() / 1000
        resolved_ml = voxel_ml * resolved.sum()

        for depth in (0.4, 1):
            deformation, later, later_hu = simulate_expiration(
                edited, spacing, edited_hu, seed, depth
            )
            new_ml = voxel_ml * deformation.warp_volumes(new.view(np.uint8))[0].sum()
            for basis, images in (("images", (hu, later_hu)), ("masks", (None, None))):
                start = time.process_time()
                comparison = emtn.compare(
                    replace_volumes(result, labels, spacing, images[0]),
                    replace_volumes(result, later, spacing, images[1]),
                )
                seconds = time.process_time() - start
                moving, fixed = comparison.matching.earlier, comparison.matching.later
                errors = measure_errors_mm(
                    fixed.transform, fixed.volume, moving.volume, deformation
                )
                change = comparison.lesions
                volume_errors = change.new_ml - new_ml, change.resolved_ml - resolved_ml
                rows[basis].append((*errors, *volume_errors, seconds))
            print(name, depth, f"new {new_ml:.0f} mL, resolved {resolved_ml:.0f} mL")
    print_ranges(rows, "mean mm, 95th percentile, new mL, resolved mL, CPU s")


def build_feature_image(volume):
    """Give SimpleITK the same features: the lung fraction, and the vessels if there is a CT."""
    vessels = 0 if volume.hu is None else volume.vessels.clip(-100, 300) / 300
    return sitk.GetImageFromArray(np.float32(volume.lung * (1 + vessels)))


def shrink_image(image, factor, sigma):
    return sitk.SmoothingRecursiveGaussian(sitk.BinShrink(image, [factor] * 3), sigma)


def fit_affine(fixed, moving):
    fixed, moving = shrink_image(fixed, 4, 4), shrink_image(moving, 4, 4)
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMeanSquares()
    method.SetOptimizerAsRegularStepGradientDescent(2, 0.02, 60)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(
        sitk.CenteredTransformInitializer(fixed, moving, sitk.AffineTransform(3))
    )
    return method.Execute(fixed, moving)


def fit_demons(fixed, moving):
    field = sitk.Image(fixed.GetSize(), sitk.sitkVectorFloat64)
    for factor, iterations in ((4, 40), (2, 15)):
        images = [shrink_image(image, factor, 0.7 * factor) for image in (fixed, moving)]
        method = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        method.SetNumberOfIterations(iterations)
        method.SetStandardDeviations(2)
        method.SetMaximumRMSError(0)
        initial = sitk.Resample(field, images[0], useNearestNeighborExtrapolator=True)
        field = method.Execute(*images, initial)
    return sitk.DisplacementFieldTransform(field)


def fit_b_spline(fixed, moving):
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMeanSquares()
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel([0.3, 0.08], 1)
    method.SetOptimizerAsLBFGS2(numberOfIterations=25, solutionAccuracy=1e-9)
    initial = sitk.BSplineTransformInitializer(fixed, [3] * 3)
    method.SetInitialTransformAsBSpline(initial, True, [1, 2])
    method.SetShrinkFactorsPerLevel([4, 2])
    method.SetSmoothingSigmasPerLevel([3, 1.2])
    return method.Execute(fixed, moving)


def register_with_simpleitk(fixed, moving, fit_deformation):
    fixed, moving = build_feature_image(fixed), build_feature_image(moving)
    affine = fit_affine(fixed, moving)
    deformation = fit_deformation(fixed, sitk.Resample(moving, fixed, affine))
    transform = sitk.CompositeTransform([affine, deformation])
    return lambda points: (
        np.array(
            [
                transform.TransformPoint(point)[::-1]
                for point in points[::-1].T.astype(float).tolist()
            ]
        ).T
    )


def benchmark_simpleitk(data):
    """Compare the registration with SimpleITK's demons and B-spline, at a deep expiration."""
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    methods = {
        "emtn": lambda *pair: register_lungs(*pair).transform,
        "demons": lambda *pair: register_with_simpleitk(*pair, fit_demons),
        "B-spline": lambda *pair: register_with_simpleitk(*pair, fit_b_spline),
    }
    _, labels, spacing, hu = load_case(data / "scans" / SCANS[1])
    deformation, later, later_hu = simulate_expiration(labels, spacing, hu, 1, 1)
    fixed, moving = resample_lung(later, spacing, later_hu), resample_lung(labels, spacing, hu)
    _ = fixed.vessels, moving.vessels  # cached, so that no method is timed on them
    for name, register in methods.items():
        start = time.process_time()
        transform = register(fixed, moving)
        seconds = time.process_time() - start
        mean_mm, high_mm = measure_errors_mm(transform, fixed, moving, deformation)
        print(
            f"{name}: mean {mean_mm:.1f} mm, 95th percentile {high_mm:.1f} mm, CPU {seconds:.1f} s"
        )


if __name__ == "__main__":
    benchmarks = {
        "accuracy": benchmark_accuracy,
        "patients": benchmark_patients,
        "shapes": benchmark_shapes,
        "simpleitk": benchmark_simpleitk,
    }
    for part in sys.argv[2:] or benchmarks:
        benchmarks[part](Path(sys.argv[1]))
