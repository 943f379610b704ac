"""Stored values are converted to HU with air as padding, or rejected."""

from dataclasses import replace

import imagecodecs
import numpy as np
import pydicom
import pytest
from builders import (
    assert_reads_as,
    build_dataset,
    build_enhanced_dataset,
    build_slice_datasets,
    get_notice_codes,
    get_outside_fov_mask,
    save_datasets,
    set_pixels,
    write_series,
    write_volume,
)
from pydicom import uid

from emtn import InputError
from emtn.io.arrays import convert_to_scan
from emtn.io.reader import read_scan


def assert_padding_is_air(scan, chest, padding):
    assert scan.in_hu
    assert scan.voxels[:, padding].max() <= -1000
    assert (scan.voxels[:, ~padding] != chest.voxels[:, ~padding]).mean() < 1e-4


@pytest.mark.parametrize(
    ("dtype", "value", "vr", "bits"),
    [
        ("u2", 63536, "US", 16),
        ("u2", 63536, "SS", 16),
        ("u2", 63536, "US", 12),
        ("u2", 4095, "US", 12),
        ("i2", 32767, "SS", 16),
        ("i2", 1024, "SS", 16),  # water, which also occurs in the body
        ("i2", -2000, "US", 16),
    ],
)
def test_declared_padding_is_air(small_chest, tmp_path, dtype, value, vr, bits):
    images, padding = build_slice_datasets(small_chest), get_outside_fov_mask(small_chest)
    for image, plane in zip(images, small_chest.voxels, strict=True):
        set_pixels(image, np.where(padding, value, plane.astype(int) + 1024).astype(dtype))
        image.BitsStored, image.HighBit = bits, bits - 1
        image.add_new("PixelPaddingValue", vr, int(np.array(value).astype(f"{'ui'[vr == 'SS']}2")))
    scan = read_scan(save_datasets(images, tmp_path))
    assert_padding_is_air(scan, small_chest, padding)
    assert not scan.notices


def test_declared_padding_range_is_air(small_chest, tmp_path):
    images, padding = build_slice_datasets(small_chest), get_outside_fov_mask(small_chest)
    padding_values = np.random.default_rng(0).integers(4000, 4096, padding.shape)
    for image, plane in zip(images, small_chest.voxels, strict=True):
        set_pixels(image, np.where(padding, padding_values, plane + 1024).astype("u2"))
        image.add_new("PixelPaddingValue", "US", 4095)
        image.add_new("PixelPaddingRangeLimit", "US", 4000)
    assert_padding_is_air(read_scan(save_datasets(images, tmp_path)), small_chest, padding)


@pytest.mark.parametrize(
    ("offset", "value"),
    [
        *((1024, value) for value in (-2000, -1024, -1000, -32768, 0, 1024, 4095, 63536)),
        *((0, value) for value in (0, 24, -1, 1000, 3071, 32767, -2048)),
        (32768, 0),
        (32768, 65535),
        (-1024, -3024),
    ],
)
def test_undeclared_padding_is_air_under_any_offset(small_chest, tmp_path, offset, value):
    padding = get_outside_fov_mask(small_chest)
    stored = np.where(padding, value, small_chest.voxels.astype(np.int32) + offset)
    scan = read_scan(write_volume(small_chest, tmp_path / "a.nii", stored))
    assert_padding_is_air(scan, small_chest, padding)
    assert ("offset_values" in get_notice_codes(scan)) == bool(offset)


@pytest.mark.parametrize("noise", [0, 10])
@pytest.mark.parametrize("margins", [((20, 20), (20, 20)), ((12, 12), (0, 0))])
def test_water_padding_becomes_air_in_a_copy(chest, noise, margins):
    padded = np.pad(chest.voxels, ((0, 0), *margins))
    padding = np.pad(np.zeros((192, 192), bool), margins, constant_values=True)
    padded[:, padding] = np.random.default_rng(0).normal(0, noise, (24, padding.sum()))
    original = padded.copy()
    scan = convert_to_scan(original, None)
    assert (scan.voxels[:, padding] == -1024).mean() > 0.9999 and get_notice_codes(scan) == [
        "frame_as_air"
    ]
    np.testing.assert_array_equal(scan.voxels[:, ~padding], padded[:, ~padding])
    np.testing.assert_array_equal(original, padded)


@pytest.mark.parametrize("max_hu", [3000, 0])
@pytest.mark.parametrize("margin", [24, 30, 44])
def test_tissue_in_cropped_corners_is_not_padding(chest, max_hu, margin):
    crop = chest.voxels[:, margin + 26 : -margin - 22, margin:-margin].clip(max=max_hu)
    np.testing.assert_array_equal(convert_to_scan(crop, None).voxels, crop)


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("offset", [0, 1024])
def test_modality_lut_is_applied(small_chest, tmp_path, implicit, offset):
    table = (np.arange(4096)[::-1] - 1024 + offset).astype("<i2")
    images = build_slice_datasets(small_chest)
    for image, plane in zip(images, small_chest.voxels, strict=True):
        set_pixels(image, (3071 - plane + 7).astype("u2"))
        del image.RescaleSlope, image.RescaleIntercept
        image.ModalityLUTSequence = [item := build_dataset(ModalityLUTType="HU")]
        item.add_new("LUTDescriptor", "US", [4096, 7, 16])
        item.add_new("LUTData", "OW", table.tobytes())
        if implicit:
            image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    assert_reads_as(save_datasets(images, tmp_path), small_chest)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"RescaleType": "MGML"}, "RescaleType is 'MGML'"),
        ({"RescaleType": "Z_EFF"}, "RescaleType is 'Z_EFF'"),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, "maximum intensity"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]}, "maximum intensity"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MIN_IP"]}, "minimum intensity"),
        ({"ImageType": ["DERIVED", "PRIMARY"], "SeriesDescription": "Ax_MinIP_8"}, "minimum"),
        ({"SeriesDescription": "Lung MIP 10mm", "SliceThickness": 10}, "maximum intensity"),
    ],
)
def test_non_hu_series_is_rejected_alone_and_skipped_in_a_study(small_chest, tmp_path, tags, cause):
    write_series(
        replace(small_chest, voxels=small_chest.voxels + 9), tmp_path / "a", SeriesNumber=1, **tags
    )
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path)
    save_datasets(build_slice_datasets(small_chest)[::2], tmp_path / "b")
    np.testing.assert_array_equal(read_scan(tmp_path).voxels, small_chest.voxels[::2])


def test_enhanced_rescale_type_is_checked(small_chest, tmp_path):
    multi_frame = build_enhanced_dataset(build_slice_datasets(small_chest))
    for group in multi_frame.PerFrameFunctionalGroupsSequence:
        group.PixelValueTransformationSequence[0].RescaleType = "EDW"
    with pytest.raises(InputError, match="EDW"):
        read_scan(save_datasets([multi_frame], tmp_path))


@pytest.mark.parametrize(
    "tags",
    [{"RescaleType": "US"}, {"RescaleType": "HU"}, {"SeriesDescription": "Chest 1 mm + MIP"}],
)
def test_hu_series_with_ambiguous_tags_is_read(small_chest, tmp_path, tags):
    assert_reads_as(write_series(small_chest, tmp_path, **tags), small_chest)


def write_jpeg_xl_series(small_chest, directory, syntax):
    images = build_slice_datasets(small_chest)
    for image in images:
        set_pixels(image, image.pixel_array.astype("u2"))
        data = imagecodecs.jpegxl_encode(image.pixel_array, lossless=True, effort=1)
        image.PixelData = pydicom.encaps.encapsulate([data])
        image.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    for file in save_datasets(images, directory).iterdir():  # pydicom cannot write these syntaxes
        old = b"UI\x16\0" + uid.JPEG2000Lossless.encode()
        file.write_bytes(file.read_bytes().replace(old, b"UI\x18\0" + syntax.encode() + b"\0"))
    return directory


def test_jpeg_xl_is_decoded(small_chest, tmp_path):
    directory = write_jpeg_xl_series(small_chest, tmp_path, "1.2.840.10008.1.2.4.110")
    assert_reads_as(directory, small_chest)


def test_video_syntax_is_reported_as_unsupported(small_chest, tmp_path):
    with pytest.raises(InputError, match=r"MPEG2.*not supported"):
        read_scan(write_jpeg_xl_series(small_chest, tmp_path, "1.2.840.10008.1.2.4.100"))


def test_hu_clipped_to_soft_tissue_window_is_rejected(small_chest):
    with pytest.raises(InputError, match="soft-tissue window"):
        convert_to_scan(small_chest.voxels.clip(-160, 240), None)


def test_mask_passed_as_scan_is_rejected(small_chest):
    with pytest.raises(InputError, match="a mask, not a CT"):
        convert_to_scan((small_chest.voxels > 0).astype(np.uint8), None)
