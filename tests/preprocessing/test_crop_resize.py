"""The region of interest and the intensity scale of the network's input."""

from dataclasses import replace

import numpy as np
import pytest
from builders import apply_window

from emtn.preprocessing.body_segmentation import segment_body
from emtn.preprocessing.crop_resize import CropResize


@pytest.mark.parametrize("region", ["body", "lung"])
def test_crop_keeps_consolidation_at_the_chest_wall(chest, truth, region):
    consolidation = (truth > 0) & (np.indices(truth.shape)[1] > 110)
    scan = replace(chest, voxels=np.where(consolidation, np.int16(40), chest.voxels))
    box = CropResize.from_scan(scan, segment_body(scan), size=64, region=region).box
    assert box.crop(truth).astype(bool).sum() == truth.astype(bool).sum()
    assert box.shape[0] < 0.75 * truth.shape[1]


@pytest.mark.parametrize(
    ("width", "level"), [(1500, -600), (1200, -600), (1600, -500), (2000, -500), (1000, -700)]
)
def test_lung_windows_are_normalized_to_the_hu_scale(chest, truth, width, level):
    windowed = replace(chest, voxels=apply_window(chest.voxels, width, level), in_hu=False)
    medians = []
    for scan in (chest, windowed):
        transform = CropResize.from_scan(scan, segment_body(scan), size=128, region="body")
        images, labels = transform.transform_images(scan.axial), transform.transform_labels(truth)
        medians.append([np.median(images[labels == label]) for label in (1, 2)])
    np.testing.assert_allclose(*medians, atol=7)
