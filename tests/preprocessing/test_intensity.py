"""The level of air in cropped images, in screenshots and on a miscalibrated HU scale."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from builders import apply_window, get_notice_codes

import emtn
from emtn.io.arrays import convert_to_scan
from emtn.preprocessing.body_segmentation import segment_body
from emtn.preprocessing.hu_scale import correct_hu_scale
from emtn.preprocessing.intensity import estimate_window


def estimate_image_window(images):
    return estimate_window(segment_body(convert_to_scan(images, None)))


def crop_to_ground_glass(chest, truth, slices, density_gain):
    lung = truth[slices] > 0
    voxels = np.where(lung, chest.voxels[slices] * (1 - density_gain), chest.voxels[slices])
    rows, columns = (np.flatnonzero(lung.any(axis=(0, axis))) for axis in (2, 1))
    return voxels[:, rows[0] : rows[-1], columns[0] : columns[-1]].astype(np.int16)


@pytest.mark.parametrize(("width", "level"), [(1500, -600), (1100, -450), (1500, -500)])
def test_diffuse_ground_glass_in_a_tight_crop_is_not_air(load_reduced_scan, width, level):
    scan = load_reduced_scan("covid19")
    voxels = crop_to_ground_glass(scan, scan.result.mask, np.s_[11:17], 0.42)
    air = estimate_image_window(apply_window(voxels, width, level)).air
    assert air * width / 255 + level - width / 2 == pytest.approx(-1000, abs=100)


@pytest.mark.parametrize("margin_level", [0, 12, 25, 40])
def test_a_screenshot_has_the_window_of_its_viewport(chest, margin_level):
    images = apply_window(chest.voxels[8:18:2])
    screenshots = np.pad(images, ((0, 0), (60, 90), (200, 150)), constant_values=margin_level)
    screenshots[:, :25], screenshots[:, :, :70] = 80, 50  # a toolbar and a side panel
    for image in screenshots:
        cv2.putText(image, "W 1500 L -600", (90, 325), 0, 0.5, 255)
    actual, expected = estimate_image_window(screenshots), estimate_image_window(images)
    assert (actual.air, actual.water) == pytest.approx((expected.air, expected.water), abs=2)


@pytest.mark.slow
def test_a_screenshot_gives_the_rate_of_its_viewport(chest):
    images = apply_window(chest.voxels[8:18:2])
    screenshots = np.pad(images, ((0, 0), (60, 90), (400, 350)), constant_values=20)
    expected = emtn.analyze(images).infection_rate_percent
    assert emtn.analyze(screenshots).infection_rate_percent == pytest.approx(expected, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "offset"), [(0.85, 30), (1, 120), (1.15, 0)])
def test_miscalibrated_values_give_the_same_rate_without_densities(chest, analysis, gain, offset):
    result = emtn.analyze(replace(chest, voxels=(chest.voxels * gain + offset).astype(np.int16)))
    assert "miscalibrated_values" in get_notice_codes(result)
    assert (result.density, result.mean_hu["lung"]) == (None, None)
    assert result.infection_rate_percent == pytest.approx(analysis.infection_rate_percent, abs=1)


@pytest.mark.slow
def test_a_miscalibrated_normal_scan_stays_normal(load_reduced_scan):
    scan = load_reduced_scan("normal")
    assert scan.analyze_voxels(scan.voxels * 0.85 + 30).diagnosis.label == "normal"


@pytest.mark.parametrize("density_gain", [0, 0.15, 0.3])
def test_dense_lung_in_a_tight_crop_is_not_miscalibration(chest, truth, density_gain):
    scan = convert_to_scan(crop_to_ground_glass(chest, truth, np.s_[8:13], density_gain), None)
    assert correct_hu_scale(scan) is scan
