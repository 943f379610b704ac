"""Sides and zones under a wrong header, an oblique posture or a single lung."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from builders import apply_window, get_notice_codes

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice
from emtn.io.reader import read_scan
from emtn.preprocessing import localization
from emtn.preprocessing.lung_shape import LungShape, compute_moments, flip_moments
from emtn.preprocessing.orientation import resolve_orientation
from emtn.preprocessing.roll import PlaneRotation, estimate_roll

HEADER_ERRORS = {
    "rotated by 180 degrees": np.s_[:, ::-1, ::-1],
    "back to front": np.s_[:, ::-1],
    "head and feet swapped": np.s_[::-1],
    "feet first": np.s_[::-1, :, ::-1],
}


@pytest.fixture
def covid19(load_reduced_scan):
    return load_reduced_scan("covid19")


def rotate_slices(voxels, degrees, padding=-1000):
    padded = np.pad(voxels, ((0, 0), (40, 40), (40, 40)), constant_values=padding)
    size = padded.shape[:0:-1]
    matrix = cv2.getRotationMatrix2D((size[0] / 2 + 8, size[1] / 2), degrees, 1)
    return np.stack([cv2.warpAffine(plane, matrix, size, borderValue=padding) for plane in padded])


def get_orientation_codes(result):
    expected = {"orientation_contradicted", "orientation_uncertain", "rolled", "turned"}
    return [code for code in get_notice_codes(result) if code in expected]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("axis", range(3))
def test_flipped_moments_equal_the_moments_of_the_flipped_mask(seed, axis):
    mask = np.random.default_rng(seed).random((7, 9, 11)) < 0.3
    expected = compute_moments(np.flip(mask, axis))
    np.testing.assert_allclose(flip_moments(compute_moments(mask), axis), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_plane_rotation_is_invertible(seed):
    rng = np.random.default_rng(seed)
    affine = np.diag([*rng.uniform(0.7, 1.2, 3), 1])
    rotation = PlaneRotation.from_geometry(
        ImageGeometry((1, 40, 50), affine, roll_degrees=rng.uniform(-45, 45))
    )
    ramp = (np.indices((40, 50)).sum(axis=0) * 10).astype(np.int16)
    restored = rotation.to_slice(rotation.to_canvas(ramp))
    np.testing.assert_allclose(restored[3:-3, 3:-3], ramp[3:-3, 3:-3], atol=2)


@pytest.mark.parametrize(("degrees", "expected"), [(0, 0), (12, 0), (30, 30), (55, -35), (220, 40)])
def test_the_roll_is_estimated_modulo_90_degrees(chest, degrees, expected):
    image = rotate_slices(chest.voxels[10:16], degrees).mean(axis=0) + 1000
    body = rotate_slices(chest.voxels[:1], degrees)[0] > -500
    assert estimate_roll(image * body, body, 1) == pytest.approx(expected, abs=3)


def test_a_correct_header_has_no_orientation_notice(covid19, analysis):
    assert get_orientation_codes(covid19.result) == get_orientation_codes(analysis) == []


@pytest.mark.parametrize("index", HEADER_ERRORS.values(), ids=HEADER_ERRORS)
@pytest.mark.slow
def test_a_header_error_does_not_change_sides_or_zones(covid19, index):
    result = covid19.analyze_voxels(covid19.voxels[index])
    assert get_orientation_codes(result) == ["orientation_contradicted"]
    np.testing.assert_array_equal(result.mask, covid19.result.mask[index])
    assert result.sides == covid19.result.sides
    assert result.distribution == covid19.result.distribution


@pytest.mark.slow
def test_sides_do_not_follow_lung_size(load_reduced_scan):
    scan = load_reduced_scan("noisy-clear")
    voxels = scan.voxels.copy()
    voxels[..., :48][scan.result.mask[..., :48] > 0] = 40  # thickens the right chest wall
    expected = scan.analyze_voxels(voxels).sides
    assert expected["left"].volumes_ml["lung"] > expected["right"].volumes_ml["lung"]
    assert scan.analyze_voxels(voxels[:, ::-1, ::-1]).sides == expected


@pytest.mark.slow
def test_the_shape_corrects_a_rotation_that_the_network_misses(covid19, monkeypatch):
    monkeypatch.setattr(localization, "estimate_quarter_turns", lambda *arguments: 0)
    assert covid19.analyze_voxels(covid19.voxels[:, ::-1]).sides == covid19.result.sides


@pytest.mark.slow
def test_a_correct_header_wins_over_a_wrong_network_rotation(covid19, monkeypatch):
    monkeypatch.setattr(localization, "estimate_quarter_turns", lambda *arguments: 2)
    result = covid19.analyze_voxels(covid19.voxels)
    assert result.sides == covid19.result.sides
    assert get_orientation_codes(result) == ["orientation_uncertain"]


@pytest.mark.slow
def test_a_mirror_image_is_flagged_but_keeps_its_header(covid19):
    result = covid19.analyze_voxels(covid19.voxels[..., ::-1])
    assert get_orientation_codes(result) == ["orientation_uncertain"]
    expected = covid19.result.sides["left"].volumes_ml["lung"]
    assert result.sides["right"].volumes_ml["lung"] == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_a_symmetric_chest_under_a_wrong_header_has_no_sides(covid19, tmp_path):
    right_half = covid19.voxels[..., :128]
    symmetric = np.concatenate([right_half, right_half[..., ::-1]], axis=2)
    result = covid19.analyze_voxels(symmetric[:, ::-1])
    assert (result.sides, result.lobes) == (None, None)
    result.save(tmp_path, write="json,mask")
    np.testing.assert_array_equal(emtn.load(tmp_path).mask, result.mask)


def test_an_inferred_slice_order_is_corrected_without_contradiction(covid19):
    scan = covid19.result.context.scan.with_notices(Notice("slice_order_inferred", ""))
    shape = LungShape.from_masks(covid19.result.mask[::-1, ::4, ::4] > 0, None)
    geometry, notices = resolve_orientation(scan, scan.grid, shape)
    assert (geometry.reverses_slices, geometry.has_orientation, notices) == (True, True, ())


@pytest.mark.parametrize("slice_count", [1, 10])
def test_a_few_slices_do_not_overrule_the_header(chest, truth, slice_count):
    masks = np.repeat(truth[9:10, ::-3, ::3] > 0, slice_count, axis=0)
    shape = LungShape.from_masks(masks, np.arange(slice_count) * 2.0)
    geometry, notices = resolve_orientation(chest, chest.grid, shape)
    assert (geometry.correction, geometry.reverses_slices, notices) == ((0, False), False, ())


@pytest.mark.slow
def test_trust_header_disables_the_correction(covid19):
    result = covid19.analyze_voxels(covid19.voxels[::-1], trust_header=True)
    assert get_orientation_codes(result) == ["orientation_uncertain"]
    expected = covid19.result.distribution.lower_percent
    assert result.distribution.upper_percent == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("degrees", [40, -55, 135, 215])
@pytest.mark.slow
def test_a_rolled_chest_keeps_both_sides(covid19, degrees):
    result = covid19.analyze_voxels(rotate_slices(covid19.voxels, degrees))
    assert get_orientation_codes(result) == ["rolled"]
    assert not result.scan.partly_covered
    for side, expected in covid19.result.sides.items():
        actual = result.sides[side]
        assert actual.volumes_ml["lung"] == pytest.approx(expected.volumes_ml["lung"], rel=0.03)
        assert actual.infection_rate_percent == pytest.approx(
            expected.infection_rate_percent, abs=1.5
        )


@pytest.mark.slow
def test_a_rolled_image_stack_is_segmented_like_an_upright_one(covid19):
    result = emtn.analyze(apply_window(rotate_slices(covid19.voxels[4:18:2], 50)))
    expected = rotate_slices(np.uint8(covid19.result.mask[4:18:2] > 0), 50, padding=0) > 0
    actual = result.mask > 0
    assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.95


@pytest.mark.parametrize("name", ["right-lung-earlier.nii.gz", "right-lung-later.nii.gz"])
@pytest.mark.parametrize(("side", "direction"), [("right", 1), ("left", -1)])
@pytest.mark.slow
def test_a_single_lung_gets_the_side_of_its_header(shared_scans, name, side, direction):
    scan = read_scan(shared_scans / name)
    voxels = np.ascontiguousarray(scan.axial[::5, :, ::direction])
    affine = np.diag([*scan.grid.axial_spacing[::-1] * (1, 1, 5), 1])
    result = emtn.analyze(replace(scan, voxels=voxels, grid=ImageGeometry(voxels.shape, affine)))
    assert result.sides[side].volumes_ml["lung"] > 0.98 * result.volumes_ml["lung"]
    assert "airless_lung" not in get_notice_codes(result)
