import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import emtn
from emtn.io.arrays import convert_to_scan
from emtn.io.reader import read_scan
from emtn.preprocessing.mip_detection import reject_intensity_projection


def project_slabs(voxels, reduce, thickness, stride):
    windows = sliding_window_view(voxels, thickness, axis=0)[::stride]
    return reduce(windows, axis=-1).astype(np.int16)


@pytest.mark.parametrize(("thickness", "stride"), [(2, 1), (4, 2), (8, 1)])
@pytest.mark.parametrize(("reduce", "name"), [(np.max, "MIP"), (np.min, "MinIP")])
def test_a_projection_without_a_header_is_rejected(chest, reduce, name, thickness, stride):
    with pytest.raises(emtn.InputError, match=rf"\({name}\).*original slices"):
        emtn.analyze(project_slabs(chest.voxels, reduce, thickness, stride))


@pytest.mark.parametrize(
    "modify",
    [
        lambda voxels: project_slabs(voxels, np.mean, 6, 1),
        lambda voxels: voxels.repeat(2, axis=0),
        lambda voxels: voxels[[12] * 12],
        lambda voxels: voxels.clip(-1000, -100),
        lambda voxels: np.where(voxels > -500, 40, -900).astype(np.int16),
    ],
    ids=["averaged", "duplicated", "one slice repeated", "clipped", "noise-free"],
)
def test_other_volumes_are_accepted(chest, modify):
    assert reject_intensity_projection(convert_to_scan(modify(chest.voxels), None)) is None


@pytest.mark.parametrize("thickness", [3, 5])
@pytest.mark.parametrize(("reduce", "name"), [(np.max, "MIP"), (np.min, "MinIP")])
def test_a_real_projection_without_overlap_is_rejected(shared_scans, reduce, name, thickness):
    voxels = project_slabs(
        read_scan(shared_scans / "pneumonia").axial, reduce, thickness, thickness
    )
    with pytest.raises(emtn.InputError, match=rf"\({name}\)"):
        reject_intensity_projection(convert_to_scan(voxels, None))


@pytest.mark.parametrize("name", ["pneumonia", "noisy-clear", "whole-body.nii.gz", "nodule.nii.gz"])
def test_real_thick_slices_are_accepted(shared_scans, name):
    voxels = project_slabs(read_scan(shared_scans / name).axial, np.mean, 2, 2)
    assert reject_intensity_projection(convert_to_scan(voxels, None)) is None
