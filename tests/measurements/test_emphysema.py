"""The emphysema mask: stability under noise and sharpening, and recovery of painted emphysema."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.scan import Scan
from emtn.core.tissues import TISSUES
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.density import DensitySettings
from emtn.measurements.emphysema import segment_emphysema


def smooth_slices(voxels, sigma):
    return ndimage.gaussian_filter(voxels.astype(np.float32), (0, sigma, sigma))


PERTURBATIONS = {
    "none": lambda hu, pixel_mm: hu,
    "noise": lambda hu, pixel_mm: hu + np.random.default_rng(1).normal(0, 50, hu.shape),
    "sharpening": lambda hu, pixel_mm: hu + 1.5 * (hu - smooth_slices(hu, 1 / pixel_mm)),
}


def build_slices(pixel_mm, hole_diameter_mm):
    """Return HU, the lung and its holes: a disc of textured lung with a lattice of holes."""
    rng = np.random.default_rng(0)
    y, x = (np.indices((3, *[round(200 / pixel_mm)] * 2))[1:] + 0.5) * pixel_mm
    lung = np.hypot(y - 100, x - 100) < 90
    period = 2 * max(hole_diameter_mm, 1)
    holes = lung & (
        np.hypot(y % period - period / 2, x % period - period / 2) < hole_diameter_mm / 2
    )
    hu = np.select([holes, lung], [-985, -860], 30) + rng.normal(0, 30, lung.shape)
    return smooth_slices(hu, 0.5 / pixel_mm), lung, holes


def segment_slices(hu, lung, pixel_mm):
    geometry = ImageGeometry(hu.shape, np.diag([pixel_mm, pixel_mm, 5, 1]))
    mask = LabelMap(lung.astype(np.uint8), geometry, TISSUES)
    coarse_grid, volume = CoarseGrid.from_mask(mask, 1), np.zeros(hu.shape, bool)
    scan = Scan(np.rint(hu).astype(np.int16), geometry, in_hu=True)
    emphysema = segment_emphysema(scan, mask, coarse_grid, -950)
    for index, plane in enumerate(coarse_grid.crop(volume)):
        plane[...] = emphysema.get_plane(index)
    return volume


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
@pytest.mark.parametrize("pixel_mm", [0.6, 1.0])
@pytest.mark.parametrize("hole_diameter_mm", [0, 12, 25])
def test_known_extent_is_recovered_within_two_points(perturbation, pixel_mm, hole_diameter_mm):
    hu, lung, holes = build_slices(pixel_mm, hole_diameter_mm)
    emphysema = segment_slices(PERTURBATIONS[perturbation](hu, pixel_mm), lung, pixel_mm)
    assert 100 * emphysema[lung].mean() == pytest.approx(100 * holes[lung].mean(), abs=2)


def test_mask_lies_on_the_holes():
    hu, lung, holes = build_slices(0.7, 15)
    emphysema = segment_slices(hu, lung, 0.7)
    assert 2 * (emphysema & holes).sum() / (emphysema.sum() + holes.sum()) > 0.9


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 7), (1, 3, 2)])
def test_lung_smaller_than_the_filters_is_segmented(shape):
    assert segment_slices(np.full(shape, -990), np.ones(shape, bool), 0.5).all()


@pytest.mark.slow
def test_real_scan_is_stable_under_noise_and_sharpening(shared_scans):
    result = emtn.analyze(shared_scans / "noisy-clear")
    hu, lung = result.context.scan.axial.clip(-1024), result.label_map.axial > 0
    pixel_mm = result.scan.spacing_mm[0]
    assert result.density.emphysema_percent < 1 < 10 < result.density.laa950_percent
    for perturb in PERTURBATIONS.values():
        percent = 100 * segment_slices(perturb(hu, pixel_mm), lung, pixel_mm)[lung].mean()
        assert percent == pytest.approx(result.density.emphysema_percent, abs=1.5)


@pytest.mark.slow
def test_result_reports_the_mask_by_side_at_the_given_threshold(chest, truth):
    hole = (truth == 1) & (np.arange(192) < 60)
    scan = replace(chest, voxels=np.where(hole, np.int16(-945), chest.voxels))
    result = emtn.analyze(scan, mask=truth, emphysema_threshold=-920, laa_thresholds=[-920])
    density, voxel_count = result.density, result.label_maps["emphysema"].array.sum()
    assert density.emphysema_percent == pytest.approx(100 * voxel_count / (truth > 0).sum())
    assert (
        density.sides["right"].emphysema_percent > 20 > 2 > density.sides["left"].emphysema_percent
    )
    assert (density.emphysema_threshold_hu, list(density.laa_percent)) == (-920, ["-920"])


@pytest.mark.parametrize(
    "arguments", [(950, ()), (-950.5, ()), (True, ()), (-950, -960), (-950, "-960"), (-950, [-9e9])]
)
def test_invalid_threshold_is_rejected(arguments):
    with pytest.raises(emtn.InputError, match="threshold"):
        DensitySettings(*arguments)
