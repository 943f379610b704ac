import cv2
import numpy as np
import pytest
from builders import get_notice_codes


def fill_with_soft_tissue(scan, is_selected):
    """Analyze `scan` with the lung that `is_selected(z, y, x)` picks made airless.

    The coordinates run from 0 to 1 over the lungs' bounding box.
    """
    kernel = np.ones((5, 5), np.uint8)
    lung = np.stack([cv2.dilate(np.uint8(plane > 0), kernel) for plane in scan.result.mask]) > 0
    indices = np.argwhere(lung)
    indices = indices[is_selected(*((indices - indices.min(axis=0)) / np.ptp(indices, axis=0)).T)]
    voxels = scan.voxels.copy()
    voxels[*indices.T] = np.random.default_rng(0).normal(35, 10, len(indices))
    return scan.analyze_voxels(voxels)


@pytest.mark.parametrize(
    ("is_selected", "subject"),
    [
        (lambda z, y, x: x > 0.5, "The left lung"),
        (lambda z, y, x: x < 0.5, "The right lung"),
        (lambda z, y, x: (x < 0.5) & (y > z + 0.1), "The lower part of the right lung"),
        (lambda z, y, x: (x > 0.5) & (y > z + 0.1), "The lower part of the left lung"),
        (lambda z, y, x: (x < 0.5) & (z > 0.6 + 0.2 * y), "The upper part of the right lung"),
    ],
)
@pytest.mark.slow
def test_airless_lung_is_reported_and_never_normal(load_reduced_scan, is_selected, subject):
    scan = load_reduced_scan("normal")
    result = fill_with_soft_tissue(scan, is_selected)
    assert result.diagnosis.label != "normal"
    is_segmented = result.volumes_ml["lung"] > 0.92 * scan.result.volumes_ml["lung"]
    messages = [notice.message for notice in result.notices if notice.code == "airless_lung"]
    assert is_segmented or (len(messages) == 1 and messages[0].startswith(subject))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "noisy-clear", "covid19"])
def test_aerated_lungs_have_no_notice(load_reduced_scan, name):
    assert "airless_lung" not in get_notice_codes(load_reduced_scan(name).result)


def test_a_high_diaphragm_in_a_partial_scan_is_not_airless_lung(load_reduced_scan):
    scan = load_reduced_scan("normal")
    start = np.flatnonzero(scan.result.mask.any(axis=(1, 2)))[0]
    result = scan.analyze_voxels(scan.voxels[start : start + 7])
    assert "airless_lung" not in get_notice_codes(result)
