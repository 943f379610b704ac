"""Masks of scans with missing or unevenly spaced slices lie on the anatomy, with equal volume."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from builders import build_slice_datasets, save_datasets

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.io.masks import convert_to_mask, read_mask
from emtn.io.nifti import encode_nifti, read_nifti
from emtn.io.reader import read_scan
from emtn.io.uniform_grid import get_nonuniform_positions, restore_acquired_slices


def generate_positions(seed):
    """Return slices with random gaps, with two spacings, or with two interleaved passes."""
    rng = np.random.default_rng(seed)
    spacing_mm = rng.choice([0.625, 1, 2.5, 5])
    positions = np.arange(60) * spacing_mm
    if seed % 3 == 0:
        positions = np.sort(rng.choice(positions, 45, replace=False))
    elif seed % 3 == 1:
        positions[30:] = positions[29] + np.arange(1, 31) * rng.uniform(0.5, 5)
    else:
        positions[30:] -= spacing_mm * rng.uniform(3.1, 3.9)
    return np.sort(positions).round(2) - 100


def build_geometry(positions):
    affine = np.diag([0.7, 0.7, np.diff(positions).mean(), 1])
    affine[2, 3] = positions[0]
    return ImageGeometry((len(positions), 3, 4), affine, positions=positions)


@pytest.fixture(params=range(18))
def written_mask(request, tmp_path):
    """The path, labels and geometry of a mask in which slice k has the value k + 1."""
    geometry = build_geometry(generate_positions(request.param))
    labels = np.indices(geometry.shape, np.uint8)[0] + 1
    (tmp_path / "mask.nii.gz").write_bytes(encode_nifti(labels, geometry))
    return tmp_path / "mask.nii.gz", labels, geometry


def test_each_slice_is_written_at_its_position(written_mask):
    path, labels, geometry = written_mask
    image = sitk.ReadImage(path)
    indices = [image.TransformPhysicalPointToIndex((0, 0, z)) for z in geometry.positions]
    assert [image[index] for index in indices] == labels[:, 0, 0].tolist()


def test_file_has_the_volume_that_is_measured(written_mask):
    path, _, geometry = written_mask
    image = nibabel.load(path)
    counts = np.bincount(np.asarray(image.dataobj).ravel())[1:]
    file_ml = counts * np.prod(image.header.get_zooms()) / 1000
    np.testing.assert_allclose(file_ml, 12 * geometry.voxel_ml, rtol=1e-5)


def test_acquired_slices_are_restored(written_mask):
    path, labels, geometry = written_mask
    values, restored = restore_acquired_slices(
        *read_nifti(path), get_nonuniform_positions(geometry)
    )
    np.testing.assert_array_equal(values, labels)
    np.testing.assert_allclose(restored.affine, geometry.affine, atol=1e-4)


@pytest.mark.parametrize("spacing_mm", [0.625, 1.25, 0.45])
def test_rounded_positions_keep_their_grid(spacing_mm):
    geometry = build_geometry((np.arange(400) * spacing_mm).round(1))
    assert get_nonuniform_positions(geometry) is None


def test_gap_among_rounded_positions_adds_only_the_missing_slices():
    positions = np.delete((np.arange(400) * 0.625).round(1), range(100, 103))
    assert len(build_geometry(positions).uniform_source_indices) == 400


@pytest.mark.parametrize("form", ["written", "cropped", "itk"])
def test_corrected_mask_is_read_from_either_grid(small_chest, tmp_path, form):
    images = build_slice_datasets(small_chest)
    del images[5:8]
    scan = read_scan(save_datasets(images, tmp_path / "scan"))
    labels = np.zeros(scan.grid.shape, np.uint8)
    labels[3:9, 20:30, 20:30] = np.arange(1, 7)[:, None, None]
    (path := tmp_path / "mask.nii.gz").write_bytes(encode_nifti(labels, scan.grid))
    if form == "cropped":
        sitk.WriteImage(sitk.ReadImage(path)[20:30, 20:30, 3:12], path)
    if form == "itk":
        names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "scan"))
        (image := sitk.GetImageFromArray(labels)).CopyInformation(sitk.ReadImage(names))
        sitk.WriteImage(image, path)
    np.testing.assert_array_equal(read_mask(path, scan, partial=False), labels)
    np.testing.assert_array_equal(convert_to_mask(nibabel.load(path), scan), labels)


@pytest.mark.slow
def test_result_with_missing_slices_saves_and_loads(chest, truth, tmp_path):
    indices = [index for index in range(24) if index not in (9, 10, 11)]
    images = build_slice_datasets(chest)
    directory = save_datasets([images[index] for index in indices], tmp_path / "scan")
    result = emtn.analyze(directory, mask=truth[indices])
    result.save(tmp_path / "out", write="json,mask")
    saved = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out/mask.nii.gz"))
    np.testing.assert_array_equal(saved[indices], truth[indices])
    assert (saved > 0).sum() * chest.grid.voxel_ml[0] == pytest.approx(result.volumes_ml["lung"])
    np.testing.assert_array_equal(emtn.load(tmp_path / "out").mask, result.mask)
