"""The sensitivity for solid spheres that are painted at random positions in clear lungs.

    python benchmarks/simulated_masses.py SCAN...

Each SCAN is in HU, and has no focal lesion.
"""

import sys
from dataclasses import replace

import numpy as np
from scipy import ndimage

import emtn

CASES = ((10, False), (16, False), (30, False), (60, False), (40, True))  # mm, and has a cavity
POSITION_COUNT = 5
SOLID_HU, AIR_HU, NOISE_HU, WALL_MM = 30, -990, 12, 6


def paint_sphere(result, diameter_mm, has_cavity, rng):
    """Return the scan of `result` with a sphere that lies mostly within a mid-chest slice."""
    scan, lung = result.context.scan, result.label_map.axial > 0
    spacing, areas = scan.grid.axial_spacing, lung.sum(axis=(1, 2))
    index = rng.choice(np.flatnonzero(areas > 0.6 * areas.max()))
    depths_mm = ndimage.distance_transform_edt(lung[index], spacing[1:])
    is_deep = depths_mm > min(0.35 * diameter_mm, 0.8 * depths_mm.max())
    center = index, *rng.choice(np.argwhere(is_deep))
    axes = zip(np.ogrid[*map(slice, lung.shape)], center, spacing, strict=True)
    inset_mm = diameter_mm / 2 - np.sqrt(sum(((axis - at) * mm) ** 2 for axis, at, mm in axes))
    voxels, is_inside = scan.voxels.copy(), lung & (inset_mm > 0)
    hu = np.where(has_cavity & (inset_mm[is_inside] > WALL_MM), AIR_HU, SOLID_HU)
    scan.grid.to_axial(voxels)[is_inside] = rng.normal(hu, NOISE_HU)
    return replace(scan, voxels=voxels)


rng, originals = np.random.default_rng(0), list(map(emtn.analyze, sys.argv[1:]))
print("| Sphere | Focal lesion | Labelled `normal` |\n|---|--:|--:|")
for diameter_mm, has_cavity in CASES:
    focal_count = normal_count = 0
    for original in originals * POSITION_COUNT:
        result = emtn.analyze(paint_sphere(original, diameter_mm, has_cavity, rng))
        focal_count += any(lesion.focal for lesion in result.lesions)
        normal_count += result.diagnosis.label == "normal"
    name = f"{diameter_mm} mm{', with a cavity' * has_cavity}"
    print(f"| {name} | {focal_count} of {len(originals) * POSITION_COUNT} | {normal_count} |")
