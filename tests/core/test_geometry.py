from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest

from emtn.core.geometry import ImageGeometry

SHAPE = (3, 4, 5)


def generate_geometries():
    """Yield all 48 axis orders and directions, with anisotropic spacing."""
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        affine = np.diag([*np.multiply(signs, (0.7, 0.9, 2.5)), 1.0])[[*order, 3]]
        yield ImageGeometry(SHAPE, affine)


def compute_lps_coordinates(geometry):
    return np.tensordot(geometry.affine[:3, :3], np.indices(SHAPE)[::-1], 1)


def test_axial_view_increases_superiorly_posteriorly_and_leftwards():
    for geometry in generate_geometries():
        for axis, coordinates in enumerate(compute_lps_coordinates(geometry)[::-1]):
            steps = np.diff(geometry.to_axial(coordinates), axis=axis)
            np.testing.assert_allclose(steps, geometry.axial_spacing[axis])


@pytest.mark.parametrize("reverses_slices", [False, True])
@pytest.mark.parametrize("mirrored", [False, True])
def test_corrections_rotate_and_flip_the_axial_view(reverses_slices, mirrored):
    array = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    for geometry, count in product(generate_geometries(), range(4)):
        expected = np.rot90(geometry.to_axial(array), count, (1, 2))
        expected = expected[:: -1 if reverses_slices else 1, :, :: -1 if mirrored else 1]
        corrected = replace(geometry, reverses_slices=reverses_slices)
        corrected = corrected.with_rotation(count, mirrored=mirrored)
        np.testing.assert_array_equal(corrected.to_axial(array), expected)


def test_slice_positions_ascend_for_descending_non_uniform_input():
    geometry = ImageGeometry(SHAPE, np.diag([1, 1, -2.5, 1]), positions=np.array([10.0, 9, 5]))
    np.testing.assert_array_equal(geometry.slice_positions_mm, [0, 4, 5])
