"""Compressed frames with padding, or with another precision or sign than their header's."""

import imagecodecs
import numpy as np
import pytest
from builders import assert_reads_as, build_slice_datasets, save_datasets
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import get_encoder

from emtn import InputError
from emtn.io.reader import read_scan


def encode_frame(stored, syntax, precision=16):
    if syntax == uid.JPEG2000Lossless:
        return imagecodecs.jpeg2k_encode(
            stored, codecformat="j2k", reversible=True, bitspersample=precision
        )
    if syntax == uid.JPEGLosslessSV1:
        return imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=precision)
    return get_encoder(syntax).encode(
        stored,
        **{"rows": len(stored), "columns": len(stored), "number_of_frames": 1},
        **{"samples_per_pixel": 1, "photometric_interpretation": "MONOCHROME2"},
        **{"bits_allocated": 16, "bits_stored": precision, "pixel_representation": 0},
    )


def write_frames(scan, directory, syntax, frames, *, signed=False, bits_stored=16, intercept=-1024):
    images = build_slice_datasets(scan, RescaleIntercept=intercept)
    for image, frame in zip(images, frames, strict=True):
        image.PixelRepresentation, image.BitsStored = int(signed), bits_stored
        image.PixelData, image.file_meta.TransferSyntaxUID = encapsulate([bytes(frame)]), syntax
    return save_datasets(images, directory)


JPEG_SYNTAXES = [uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.JPEGLosslessSV1]


@pytest.mark.parametrize("syntax", [*JPEG_SYNTAXES, uid.RLELossless])
@pytest.mark.parametrize("padding", [bytes(64), bytes(33), b"\xff" * 500], ids=len)
def test_padding_after_frame_is_ignored(small_chest, tmp_path, syntax, padding):
    stored = (small_chest.voxels + 1024).astype("u2")
    frames = [bytes(encode_frame(plane, syntax)) + padding for plane in stored]
    assert_reads_as(write_frames(small_chest, tmp_path, syntax, frames), small_chest)


@pytest.mark.parametrize("syntax", [*JPEG_SYNTAXES, uid.RLELossless])
def test_truncated_frame_is_rejected(small_chest, tmp_path, syntax):
    stored = (small_chest.voxels + 1024).astype("u2")
    frames = [bytes(encode_frame(plane, syntax))[:-900] + bytes(64) for plane in stored]
    with pytest.raises(InputError, match="cannot be decoded"):
        read_scan(write_frames(small_chest, tmp_path, syntax, frames))


@pytest.mark.parametrize("syntax", JPEG_SYNTAXES)
@pytest.mark.parametrize(
    ("precision", "value_bits", "bits_stored"),
    [(13, 13, 16), (13, 13, 13), (13, 13, 12), (12, 12, 16), (16, 12, 12), (16, 16, 16)],
)
def test_unsigned_stream_under_signed_header_is_sign_extended(
    small_chest, tmp_path, syntax, precision, value_bits, bits_stored
):
    stored = small_chest.voxels.view("u2") & (2**value_bits - 1)
    frames = [encode_frame(plane, syntax, precision) for plane in stored]
    options = {"signed": True, "bits_stored": bits_stored, "intercept": 0}
    assert_reads_as(write_frames(small_chest, tmp_path, syntax, frames, **options), small_chest)


@pytest.mark.parametrize("syntax", JPEG_SYNTAXES)
def test_12_bit_stream_with_intercept_keeps_dense_bone(small_chest, tmp_path, syntax):
    stored = (small_chest.voxels + 1024).astype("u2")
    stored[:, 32, 32] = 4000
    frames = [encode_frame(plane, syntax, 12) for plane in stored]
    scan = read_scan(write_frames(small_chest, tmp_path, syntax, frames, signed=True))
    np.testing.assert_array_equal(scan.voxels + 1024, stored)


def test_signed_stream_under_unsigned_header_keeps_its_sign(small_chest, tmp_path):
    syntax = uid.JPEG2000Lossless
    frames = [encode_frame(plane, syntax, 13) for plane in small_chest.voxels]
    assert_reads_as(write_frames(small_chest, tmp_path, syntax, frames, intercept=0), small_chest)
