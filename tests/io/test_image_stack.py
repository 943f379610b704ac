import errno
import os

import cv2
import numpy as np
import pytest
import SimpleITK as sitk
from builders import apply_window, write_image_stack

import emtn
from emtn import InputError
from emtn.io.reader import read_scan


@pytest.mark.parametrize("suffix", [".png", ".PNG", ".tif", ".bmp"])
@pytest.mark.parametrize("channels", [1, 3])
def test_stack_is_read_in_natural_order(chest, tmp_path, suffix, channels):
    grey = apply_window(chest.voxels)
    write_image_stack(grey[..., None].repeat(channels, axis=3), tmp_path, suffix)
    (tmp_path / "._1.png").write_bytes(b"a resource fork")
    (tmp_path / "Thumbs.db").write_bytes(b"unrelated")
    np.testing.assert_array_equal(read_scan(tmp_path).voxels, grey)


@pytest.mark.parametrize("inaccessible_name", ["scan", "part"])
def test_inaccessible_entry_raises_permission_error(
    chest, tmp_path, monkeypatch, inaccessible_name
):
    (tmp_path / "scan/part").mkdir(parents=True)
    write_image_stack(apply_window(chest.voxels), tmp_path / "scan", ".png")
    stat = os.stat

    def stat_with_denial(path, **options):  # chmod has no effect if tests run as root
        if str(path).endswith(inaccessible_name):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_with_denial)
    with pytest.raises(InputError, match="Permission denied"):
        read_scan(tmp_path / "scan")


def test_multi_page_tiff_is_read_as_stack(chest, tmp_path):
    cv2.imwritemulti(str(tmp_path / "all.tiff"), list(apply_window(chest.voxels)))
    np.testing.assert_array_equal(
        read_scan(tmp_path / "all.tiff").voxels, apply_window(chest.voxels)
    )


@pytest.mark.parametrize("offset", [1024, 32768])
def test_16_bit_images_are_converted_to_hu(chest, tmp_path, offset):
    hu = chest.voxels.clip(-1024)
    scan = read_scan(write_image_stack((hu.astype(int) + offset).astype(np.uint16), tmp_path))
    assert scan.in_hu
    np.testing.assert_array_equal(scan.voxels, hu)


@pytest.mark.slow
def test_stack_without_spacing_has_rate_but_no_volume(chest, analysis, tmp_path):
    directory = write_image_stack(apply_window(chest.voxels), tmp_path / "scan", ".jpg")
    result = emtn.analyze(directory)
    assert result.to_dict()["volumes_ml"] == {"lung": None, "ggo": None, "consolidation": None}
    assert result.to_dict()["sides"] is None
    assert result.infection_rate_percent == pytest.approx(analysis.infection_rate_percent, abs=1)
    result.save(tmp_path / "out")
    saved = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out/mask.nii.gz"))
    assert (saved == analysis.mask).mean() > 0.99

    lung = emtn.analyze(directory, spacing=chest.grid.spacing).volumes_ml["lung"]
    assert lung == pytest.approx(analysis.volumes_ml["lung"], rel=0.02)


def test_output_directory_inside_scan_is_skipped(chest, analysis, tmp_path):
    write_image_stack(apply_window(chest.voxels), tmp_path)
    analysis.save(tmp_path / "out")
    assert read_scan(tmp_path).voxels.shape == chest.voxels.shape


def test_mixed_sizes_are_rejected(tmp_path):
    write_image_stack([np.zeros((64, 64), np.uint8), np.zeros((64, 80), np.uint8)], tmp_path)
    with pytest.raises(InputError, match=r"1\.png is 64 x 64, 2\.png is 80 x 64"):
        read_scan(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_truncated_image_is_rejected_by_name(chest, tmp_path, suffix):
    path = write_image_stack(apply_window(chest.voxels), tmp_path, suffix) / f"7{suffix}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"7{suffix}"):
        read_scan(tmp_path)


def test_colour_image_is_rejected(tmp_path):
    write_image_stack(
        np.random.default_rng(0).integers(256, size=(1, 64, 64, 3), dtype=np.uint8), tmp_path
    )
    with pytest.raises(InputError, match="colour"):
        read_scan(tmp_path)


@pytest.mark.slow
def test_soft_tissue_window_is_rejected(chest):
    with pytest.raises(InputError, match="soft-tissue window"):
        emtn.analyze(apply_window(chest.voxels, 400, 40))
