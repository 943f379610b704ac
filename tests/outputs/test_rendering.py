"""Windowing, overlays, plane extraction and projections."""

from dataclasses import replace
from itertools import permutations, product

import cv2
import numpy as np
import pytest
from results import build_result

from emtn.core.geometry import ImageGeometry
from emtn.core.tissues import CONSOLIDATION, GGO, LUNG
from emtn.outputs.layers import TISSUE_LAYERS
from emtn.outputs.lesion_projections import project_lesions
from emtn.outputs.navigation import convert_to_axial_index
from emtn.outputs.planes import PlaneExtractor
from emtn.outputs.redaction import blank_outside_body
from emtn.outputs.rendering import (
    LUNG_WINDOW,
    SOFT_TISSUE_WINDOW,
    apply_window,
    draw_layers,
    resize_image,
    resize_labels,
)


@pytest.mark.parametrize(
    ("window", "expected"),
    [(LUNG_WINDOW, [0, 0, 202, 255, 255, 255]), (SOFT_TISSUE_WINDOW, [0, 0, 0, 198, 255, 255])],
)
def test_window_maps_hu_to_gray_levels(window, expected):
    hu = np.array([[-2000, -1350, -160, 150, 240, 3000]], np.int16)
    assert apply_window(hu, window).tolist() == [expected]


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [
        pytest.param((2, 5), LUNG.colour, id="lung outline"),
        pytest.param((5, 5), (100, 100, 100), id="lung interior"),
        pytest.param((8, 10), GGO.colour, id="lesion outline"),
        pytest.param((10, 10), (125, 123, 94), id="lesion interior"),
    ],
)
def test_overlay_outlines_lung_and_fills_lesion(pixel, expected):
    labels = np.zeros((20, 20), np.uint8)
    labels[2:18, 2:18], labels[8:14, 8:14] = LUNG.value, GGO.value
    image = draw_layers(np.full((20, 20), 100, np.uint8), labels, TISSUE_LAYERS)
    assert tuple(image[pixel]) == expected


@pytest.mark.parametrize("in_hu", [True, False])
@pytest.mark.parametrize("font_thickness", [1, 3])
def test_burned_in_text_is_blanked_and_body_is_unchanged(chest, truth, in_hu, font_thickness):
    hu, labels = resize_image(chest.voxels[12], (512, 512)), resize_labels(truth[12], (512, 512))
    text = np.zeros(hu.shape, np.uint8)
    cv2.putText(text, "DOE^JANE 1950", (8, 40), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 1, font_thickness)
    is_text, is_body = text > 0, cv2.blur(hu, (15, 15)) > -100
    hu[is_text] = 3000
    original = hu if in_hu else apply_window(hu)
    image = original.copy()
    blank_outside_body(image, labels, in_hu=in_hu)
    assert set(image[is_text].tolist()) == {-1000 if in_hu else 0}
    np.testing.assert_array_equal(image[is_body | (labels > 0)], original[is_body | (labels > 0)])


def test_blanking_keeps_lung_without_chest_wall():
    image = np.full((200, 200), -850, np.int16)
    image[:, 80:120] = 40  # only the mediastinum is in the field of view
    original = image.copy()
    blank_outside_body(image, (image < 0).view(np.uint8), in_hu=True)
    np.testing.assert_array_equal(image, original)


def test_extracted_plane_omits_burned_in_text(positive_result):
    planes = PlaneExtractor(positive_result, 256)
    voxels, box = planes.scan.voxels.copy(), planes.box
    voxels[:, box.top + 1, box.left + 1 : box.left + 8] = 3000
    context = replace(planes.context, scan=replace(planes.scan, voxels=voxels))
    plane = PlaneExtractor(replace(positive_result, context=context), 256).extract_axial(12)
    np.testing.assert_array_equal(plane.values, planes.extract_axial(12).values)


def test_reslicing_follows_nonuniform_slice_positions(chest, truth):
    indices, spacing_mm = [*range(12), *range(12, 24, 2)], chest.grid.spacing[2]
    positions = np.array(indices) * spacing_mm
    affine = chest.grid.affine * [1, 1, np.diff(positions).mean() / spacing_mm, 1]
    grid = ImageGeometry(chest.voxels[indices].shape, affine, positions=positions)
    scan = replace(chest, voxels=chest.voxels[indices], grid=grid)
    planes = PlaneExtractor(build_result(scan, truth[indices]), 256)
    ys = [planes.get_slice_y(index) for index in planes.slice_indices]
    expected_mm = -np.diff(positions[planes.slice_indices])
    assert np.diff(ys) * planes.pixel_mm == pytest.approx(expected_mm)


@pytest.mark.parametrize("slice_step", [1, -1])
def test_projections_show_lesion_in_anatomical_position(chest, truth, slice_step):
    mask = truth.clip(0, 1)
    mask[15:19, 100:, :96] *= CONSOLIDATION.value  # right, superior and posterior
    grid = replace(chest.grid, affine=chest.grid.affine * [1, 1, slice_step, 1])
    scan = replace(chest, voxels=chest.voxels[::slice_step], grid=grid)
    projections = project_lesions(PlaneExtractor(build_result(scan, mask[::slice_step]), 256))
    for image, expected_in_top_half in (projections.coronal, True), (projections.axial, False):
        rows, columns = np.nonzero(image[..., 0] > image[..., 2].astype(int) + 60)
        assert columns.max() < image.shape[1] / 2
        assert (rows.mean() < len(image) / 2) == expected_in_top_half


def test_axial_index_addresses_same_voxel_in_every_layout():
    values = np.arange(3 * 4 * 5).reshape(3, 4, 5)
    layouts = product(permutations(range(3)), product((1, -1), repeat=3), (0, 1))
    for axis_order, signs, rotation in layouts:
        affine = np.diag([*signs, 1.0])[[*axis_order, 3]]
        grid = ImageGeometry(values.shape, affine).with_rotation(rotation)
        assert grid.to_axial(values)[convert_to_axial_index(grid, (4, 1, 0))] == values[0, 1, 4]
