"""The bundled model on a real normal scan, with simulated disease that the cohort lacks."""

import numpy as np
import pytest
from builders import apply_window
from scipy import ndimage

import emtn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def normal(shared_scans):
    return emtn.analyze(shared_scans / "normal")


@pytest.fixture
def hu(normal):
    return normal.context.scan.voxels.astype(np.float32)


@pytest.fixture(scope="module")
def lung(normal):
    return normal.mask > 0


def analyze_voxels(normal, hu):
    return emtn.analyze(hu.astype(np.int16), spacing=normal.context.scan.grid.spacing)


def draw_sphere(normal, center, radius_mm):
    grid = normal.context.scan.grid
    axes = zip(np.ogrid[*map(slice, grid.shape)], center, grid.axial_spacing, strict=True)
    return sum(((indices - index) * mm) ** 2 for indices, index, mm in axes) < radius_mm**2


@pytest.mark.parametrize("is_windowed", [False, True])
def test_diffuse_ground_glass_is_segmented(normal, hu, lung, is_windowed):
    hu[lung] *= 0.6  # about -520 HU
    result = emtn.analyze(apply_window(hu)) if is_windowed else analyze_voxels(normal, hu)
    assert result.infection_rate_percent > 80
    assert result.diagnosis.pneumonia == "present"


def test_a_pneumothorax_is_a_finding_outside_the_lung(normal, hu, lung):
    air = lung & ~np.roll(lung, (40, -30), axis=(1, 2))
    air[..., :256] = False
    hu[air] = np.random.default_rng(0).normal(-1000, 15, air.sum())
    result = analyze_voxels(normal, hu)
    air_ml = normal.volumes_ml["lung"] * air.sum() / lung.sum()
    assert result.pneumothorax_ml == pytest.approx(air_ml, rel=0.2)
    assert result.volumes_ml["lung"] == pytest.approx(normal.volumes_ml["lung"] - air_ml, rel=0.05)
    assert result.diagnosis.label == "indeterminate"


def test_a_complete_pneumothorax_is_a_finding(normal, hu, lung):
    air = ndimage.binary_closing(lung, np.ones((1, 9, 9))) & (np.arange(512) < 256)
    hu[air] = np.random.default_rng(0).normal(-1000, 15, air.sum())
    result = analyze_voxels(normal, hu)
    assert result.pneumothorax_ml == pytest.approx(
        normal.sides["right"].volumes_ml["lung"], rel=0.2
    )
    assert result.diagnosis.label == "indeterminate"


def test_a_bulla_is_emphysema_within_the_lung(normal, hu, lung):
    is_bulla = lung & draw_sphere(normal, (24, 190, 190), 45)
    hu[is_bulla] = np.random.default_rng(0).normal(-995, 12, is_bulla.sum())
    result = analyze_voxels(normal, hu)
    assert result.pneumothorax_ml == 0
    assert result.volumes_ml["lung"] == pytest.approx(normal.volumes_ml["lung"], rel=0.01)
    increase = result.density.emphysema_percent - normal.density.emphysema_percent
    assert increase == pytest.approx(100 * is_bulla.sum() / lung.sum(), rel=0.2)


def test_a_large_round_mass_is_a_focal_lesion(normal, hu, lung):
    is_mass = lung & draw_sphere(normal, (20, 215, 350), 28)
    hu[is_mass] = np.random.default_rng(0).normal(30, 12, is_mass.sum())
    result = analyze_voxels(normal, hu)
    focal = result.label_maps["focal"].array > 0
    assert 2 * (focal & is_mass).sum() / (focal.sum() + is_mass.sum()) > 0.9
    assert result.diagnosis.label == "indeterminate"


def test_air_in_the_chest_wall_is_not_lung(normal, hu, lung):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=hu.shape), (0, 4, 4))
    body = np.stack([ndimage.binary_fill_holes(plane) for plane in hu > -300]) | lung
    depth = np.stack([ndimage.distance_transform_cdt(plane, "taxicab") for plane in body])
    is_fat = (ndimage.minimum_filter(hu, (1, 7, 7)) > -300) & (hu < -30)
    hu[is_fat & (depth < 40) & (noise > 0)] = -960
    result = analyze_voxels(normal, hu)
    assert result.volumes_ml["lung"] == pytest.approx(normal.volumes_ml["lung"], rel=0.02)
    assert (result.diagnosis.label, result.pneumothorax_ml) == ("normal", 0), result
