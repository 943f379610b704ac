"""A re-encoded chest gives the same result, or a rejection that names the cause."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from builders import apply_window

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.io.reader import read_scan


def replace_voxels(chest, voxels):
    return replace(
        chest,
        voxels=np.ascontiguousarray(voxels),
        grid=ImageGeometry(voxels.shape, chest.grid.affine),
    )


@pytest.mark.slow
@pytest.mark.parametrize("margin", [((30, 30), (30, 30)), ((0, 50), (90, 10))])
@pytest.mark.parametrize("level", [255, 230])
def test_a_white_margin_does_not_change_the_mask(chest, margin, level):
    images = apply_window(chest.voxels)
    padded = emtn.analyze(np.pad(images, ((0, 0), *margin), constant_values=level))
    np.testing.assert_array_equal(padded.mask, np.pad(emtn.analyze(images).mask, ((0, 0), *margin)))


@pytest.mark.slow
@pytest.mark.parametrize(("side", "columns"), [("right", np.s_[:96]), ("left", np.s_[96:])])
def test_a_single_lung_keeps_its_side_and_is_partly_covered(chest, analysis, side, columns):
    result = emtn.analyze(replace_voxels(chest, chest.voxels[..., columns]))
    expected = analysis.sides[side].volumes_ml["lung"]
    assert result.sides[side].volumes_ml["lung"] == pytest.approx(expected, rel=0.05)
    assert result.scan.partly_covered


@pytest.mark.slow
def test_a_small_field_of_view_is_accepted_but_never_normal(shared_scans):
    scan = read_scan(shared_scans / "normal")
    radius = np.hypot(*(np.indices(scan.grid.shape[1:]) - 256)) * scan.grid.spacing[0]
    result = emtn.analyze(
        replace(scan, voxels=np.where(radius < 100, scan.voxels, np.int16(-2000)))
    )
    assert result.scan.partly_covered and result.diagnosis.label == "indeterminate"


def test_a_thick_slice_through_the_diaphragm_is_accepted(shared_scans):
    mask = emtn.analyze(shared_scans.parent / "cc-ccii/CP_1568_4256/images").mask
    assert 0.15 < (mask > 0).mean() < 0.25


@pytest.fixture(scope="module")
def covid19_scan(shared_scans):
    return replace(read_scan(shared_scans / "covid19"), series=None, slice_names=())


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
def test_a_real_hemithorax_keeps_its_side(covid19_scan, stride):
    scan = covid19_scan
    for side, columns in (("right", np.s_[:256]), ("left", np.s_[256:])):
        voxels = np.ascontiguousarray(scan.voxels[::stride, :, columns])
        grid = ImageGeometry(voxels.shape, scan.grid.affine * [1, 1, stride, 1])
        result = emtn.analyze(replace(scan, voxels=voxels, grid=grid), diagnosis=False)
        assert result.sides[side].volumes_ml["lung"] > 0.9 * result.volumes_ml["lung"]


@pytest.mark.parametrize(("name", "stride"), [("covid19", 4), ("normal", 1)])
@pytest.mark.slow
def test_a_rotated_chest_gives_the_same_result(shared_scans, name, stride):
    scan = read_scan(shared_scans / name)
    voxels = np.ascontiguousarray(scan.voxels[::stride])
    grid = ImageGeometry(voxels.shape, scan.grid.affine * [1, 1, stride, 1])
    scan = replace(scan, series=None, slice_names=(), voxels=voxels, grid=grid)
    expected = emtn.analyze(scan)
    for reorient in (lambda v: v[:, ::-1], lambda v: v[:, ::-1, ::-1], lambda v: v.swapaxes(1, 2)):
        result = emtn.analyze(replace_voxels(scan, reorient(scan.voxels)))
        np.testing.assert_array_equal(result.mask, reorient(expected.mask))
        assert result.sides == expected.sides and result.diagnosis == expected.diagnosis
        assert [notice.code for notice in result.notices] == ["orientation_contradicted"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (lambda hu, lung: apply_window(hu, 400, 40), "soft-tissue window"),
        (lambda hu, lung: apply_window(hu, 600, -700), "too narrow"),
        (lambda hu, lung: np.stack([*map(cv2.equalizeHist, apply_window(hu))]), "equalised"),
        (lambda hu, lung: 255 - apply_window(hu), "negatives"),
        (lambda hu, lung: apply_window(hu) * lung, "blanked out"),
        (lambda hu, lung: np.where(lung, hu, np.int16(-1024)), "blanked out"),
    ],
)
def test_a_rejection_names_its_cause(chest, truth, modify, cause):
    with pytest.raises(emtn.InputError, match=cause):
        emtn.analyze(modify(chest.voxels, truth > 0))
