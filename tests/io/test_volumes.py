import gzip
from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from builders import apply_window, assert_same_grid, to_simpleitk_image, write_volume

import emtn
from emtn import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io.nifti import encode_nifti
from emtn.io.reader import read_scan

ORIENTATIONS = [
    "".join(code) for axes in permutations(["LR", "PA", "SI"]) for code in product(*axes)
]


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"])
@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32, np.float64])
def test_each_format_and_dtype_is_read_with_upper_case_suffix(chest, tmp_path, suffix, dtype):
    path = write_volume(chest, tmp_path / f"scan{suffix}", chest.voxels.astype(dtype))
    scan = read_scan(path.rename(tmp_path / f"Lüngé{suffix.upper()}"))
    np.testing.assert_array_equal(scan.voxels, chest.voxels)
    np.testing.assert_allclose(scan.grid.affine, chest.grid.affine, atol=1e-4)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_all_48_orientations_give_one_axial_view(chest, truth, tmp_path, orientation):
    image = sitk.DICOMOrient(to_simpleitk_image(chest), orientation)
    sitk.WriteImage(image, tmp_path / "scan.nii")
    scan = read_scan(tmp_path / "scan.nii")
    np.testing.assert_array_equal(scan.axial, chest.voxels)
    np.testing.assert_allclose(scan.grid.voxel_ml, chest.grid.voxel_ml, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("orientation", ["RAS", "SAL", "PIR"])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_mask_has_input_geometry(chest, analysis, tmp_path, orientation, suffix):
    image = sitk.DICOMOrient(to_simpleitk_image(chest), orientation)
    sitk.WriteImage(image, tmp_path / f"scan{suffix}")
    result = emtn.analyze(tmp_path / f"scan{suffix}")
    result.save(tmp_path / "out")
    mask = sitk.ReadImage(tmp_path / "out" / "mask.nii.gz")
    assert_same_grid(mask, image)
    assert mask.GetPixelID() == sitk.sitkUInt8
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.DICOMOrient(mask, "LPS")), analysis.mask
    )
    assert result.sides["left"].volumes_ml["ggo"] == pytest.approx(
        analysis.sides["left"].volumes_ml["ggo"]
    )
    key_index = result.key_slices[0].index
    assert (result.mask.take(key_index, 2 - result.to_dict()["scan"]["slice_axis"]) > 1).any()


@pytest.mark.parametrize("seed", range(20))
def test_oblique_geometry_round_trips_through_nifti(tmp_path, seed):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = np.linalg.qr(rng.normal(size=(3, 3)))[0] * rng.uniform(0.4, 5, 3)
    affine[:3, 3] = rng.normal(0, 200, 3)
    mask = rng.integers(4, size=rng.integers(2, 9, 3), dtype=np.uint8)
    (tmp_path / "m.nii.gz").write_bytes(encode_nifti(mask, ImageGeometry(mask.shape, affine)))
    image = sitk.ReadImage(tmp_path / "m.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), mask)
    np.testing.assert_allclose(
        image.TransformIndexToPhysicalPoint((1, 1, 1)), affine[:3].sum(axis=1), atol=1e-2
    )


@pytest.mark.slow
def test_sheared_affine_with_trailing_axis_is_preserved(chest, analysis, tmp_path):
    affine = np.diag([-1, -1, 1, 1]) @ chest.grid.affine
    affine[0, 1], affine[1, 2] = 0.002, 0.004
    nibabel.save(nibabel.Nifti1Image(chest.voxels.T[..., None], affine), tmp_path / "scan.nii")
    result = emtn.analyze(tmp_path / "scan.nii")
    result.save(tmp_path / "out", write="mask")
    np.testing.assert_array_equal(result.mask, analysis.mask)
    np.testing.assert_allclose(nibabel.load(tmp_path / "out/mask.nii.gz").affine, affine, atol=1e-4)


def test_nifti_scaling_units_and_byte_order_are_applied(chest, tmp_path):
    header = nibabel.Nifti2Header(endianness=">")
    header.set_data_dtype(np.int16)
    affine = np.diag([-1e-3, -1e-3, 1e-3, 1]) @ chest.grid.affine
    image = nibabel.Nifti2Image((chest.voxels.T + 1000) * 2, affine, header)
    image.header.set_slope_inter(0.5, -1000)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "scan.nii.gz")
    scan = read_scan(tmp_path / "scan.nii.gz")
    np.testing.assert_array_equal(scan.voxels, chest.voxels)
    np.testing.assert_allclose(scan.grid.spacing, chest.grid.spacing)


def test_offset_of_1024_is_removed(chest, tmp_path):
    stored = (chest.voxels + 1024).clip(0).astype(np.uint16)
    scan = read_scan(write_volume(chest, tmp_path / "scan.nii", stored))
    np.testing.assert_array_equal(scan.voxels, chest.voxels.clip(-1024))


@pytest.mark.slow
def test_windowed_volume_is_read_as_grey_levels(chest, analysis, tmp_path):
    path = write_volume(chest, tmp_path / "scan.nii", apply_window(chest.voxels).astype(np.float32))
    result = emtn.analyze(path)
    assert result.mean_hu["lung"] is None
    assert result.infection_rate_percent == pytest.approx(analysis.infection_rate_percent, abs=1)


@pytest.mark.parametrize("rescale", [lambda v: (v + 1000) / 1500, lambda v: (v + 1100) * 9.0])
def test_unknown_scale_is_rejected(chest, tmp_path, rescale):
    with pytest.raises(InputError, match="not Hounsfield"):
        read_scan(write_volume(chest, tmp_path / "scan.nii", rescale(chest.voxels)))


def test_4d_volume_is_rejected(tmp_path):
    nibabel.save(
        nibabel.Nifti1Image(np.zeros((8, 8, 8, 3), np.int16), np.eye(4)), tmp_path / "a.nii"
    )
    with pytest.raises(InputError, match="4D"):
        read_scan(tmp_path / "a.nii")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("fraction", [0, 0.00005, 0.6])
def test_truncated_file_is_rejected(chest, tmp_path, suffix, fraction):
    path = write_volume(chest, tmp_path / f"scan{suffix}")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        read_scan(path)


def test_oversized_header_is_rejected_before_allocation(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(400)))
    with pytest.raises(InputError, match="exceeds the limit"):
        read_scan(tmp_path / "a.nii.gz")


@pytest.mark.slow
def test_images_and_arrays_give_the_same_result(chest, analysis):
    x, y, z = chest.grid.spacing
    for result in (
        emtn.analyze(to_simpleitk_image(chest)),
        emtn.analyze(chest.voxels.astype(float), spacing=(x, y, z)),
        emtn.analyze(chest.voxels, spacing=(z, y, x)),
    ):
        np.testing.assert_array_equal(result.mask, analysis.mask)
        assert result.volumes_ml == pytest.approx(analysis.volumes_ml)


def test_array_with_slices_last_is_rejected(chest):
    with pytest.raises(InputError, match="slices last"):
        emtn.analyze(chest.voxels.T)


@pytest.mark.slow
def test_spacing_overrides_only_default_spacing(chest, analysis):
    default_image = sitk.GetImageFromArray(chest.voxels)
    assert any("exactly 1 mm" in warning for warning in emtn.analyze(default_image).warnings)
    for image, spacing in (
        (default_image, chest.grid.spacing),
        (to_simpleitk_image(chest), (1, 1, 2)),
    ):
        assert emtn.analyze(image, spacing=spacing).volumes_ml == pytest.approx(analysis.volumes_ml)


@pytest.mark.parametrize("extension", [b"", b"<a/>", b"<12345/>", b"<123456/>"])
def test_nifti_extension_and_uint16_are_read_by_nibabel(tmp_path, extension):
    labels = np.arange(24, dtype=np.uint16).reshape(2, 3, 4) * 100
    content = encode_nifti(labels, ImageGeometry(labels.shape, np.eye(4)), extension=extension)
    (tmp_path / "a.nii.gz").write_bytes(content)
    image = nibabel.load(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(np.asarray(image.dataobj).T, labels)
    assert b"".join(item.content.strip() for item in image.header.extensions) == extension
