from dataclasses import replace

import numpy as np
import pytest

from emtn.core.geometry import ImageGeometry
from emtn.core.scan import Scan
from emtn.preprocessing.body_segmentation import segment_body
from emtn.preprocessing.crop_resize import CropResize
from emtn.preprocessing.intensity import Window
from emtn.preprocessing.midline import find_midline
from emtn.preprocessing.roi import BoundingBox
from emtn.preprocessing.slice_transform import SliceTransform


def create_transform(grid, box):
    return SliceTransform(grid, CropResize(box, Window(0, 222), 16, None), box, 16, slab_mm=3.2)


@pytest.mark.parametrize("seed", range(12))
def test_a_rotation_changes_only_the_axial_view(seed):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = rng.permutation(np.diag(rng.choice([-1, 1], 3) * rng.uniform(0.5, 3, 3)))
    voxels = rng.random((4, 5, 6))
    grid, turns, mirrored = ImageGeometry(voxels.shape, affine), seed % 4, seed % 3 == 0
    rotated = grid.with_rotation(turns, mirrored=mirrored)
    expected = np.rot90(grid.to_axial(voxels), turns, axes=(1, 2))[..., :: -1 if mirrored else 1]
    np.testing.assert_array_equal(rotated.to_axial(voxels), expected)
    assert rotated.axial_spacing[1 + turns % 2] == grid.axial_spacing[1]
    np.testing.assert_array_equal(rotated.affine, affine)


@pytest.mark.parametrize(
    ("spacing_mm", "slab_count"), [(0.625, 6), (1, 10), (1.25, 15), (2, 30), (5, 30)]
)
@pytest.mark.parametrize("is_uniform", [True, False])
def test_a_ramp_survives_the_round_trip(spacing_mm, slab_count, is_uniform, monkeypatch):
    monkeypatch.setattr("emtn.preprocessing.slice_transform._MIN_SLAB_COUNT", 1)
    indices = np.arange(30)
    ramp = 6 * indices
    grid = ImageGeometry((30, 32, 32), np.diag([0.7, 0.7, spacing_mm, 1]))
    if not is_uniform:
        grid = replace(grid, positions=spacing_mm * (indices + 0.2 * np.sin(indices) ** 2))
    scan = Scan(np.broadcast_to(ramp[:, None, None], grid.shape).astype(np.int16), grid, True)
    transform = create_transform(grid, BoundingBox(4, 28, 2, 30))
    assert transform.slab_count == slab_count
    slabs = transform.extract_slabs(scan, range(slab_count))[:, None]
    volume = transform.render_volume(
        slabs, lambda get_logits, plane: plane.fill(get_logits(0)[0, 0]), np.uint8
    )
    np.testing.assert_allclose(volume[2:-2, 9, 9], ramp[2:-2], atol=1.5)
    assert not volume[:, :4].any()


def test_an_implausibly_small_spacing_keeps_the_minimum_slab_count():
    grid = ImageGeometry((240, 32, 32), np.diag([0.7, 0.7, 0.1, 1]))
    assert create_transform(grid, BoundingBox(0, 32, 0, 32)).slab_count == 24


@pytest.mark.parametrize(
    ("columns", "bounds"), [(np.s_[:], (92, 104)), (np.s_[:96], (80, 98)), (np.s_[96:], (94, 112))]
)
def test_the_midline_is_medial_to_each_lung(chest, truth, columns, bounds):
    logits = np.zeros((len(truth), 1, *truth.shape[1:]), np.uint8)
    logits[:, 0, :, columns] = 255 * (truth[..., columns] > 0)
    midline = find_midline(logits, BoundingBox(0, 192, 0, 192), segment_body(chest))
    assert bounds[0] < midline < bounds[1]
