"""Decoding of one compressed frame: RLE, JPEG, JPEG-LS, JPEG 2000 or JPEG XL."""

import re
from itertools import pairwise
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid

_JPEG_XL_SYNTAXES = [f"1.2.840.10008.1.2.4.{suffix}" for suffix in (110, 111, 112)]
_DECODER_NAMES: dict[Any, str] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
    **dict.fromkeys(_JPEG_XL_SYNTAXES, "jpegxl_decode"),
}
_END_OF_IMAGE_MARKER = b"\xff\xd9"
_JPEG_2000_PRECISION = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # SOC, SIZ, then Ssiz
_JPEG_PRECISION = re.compile(rb"\xff[\xc0-\xc3\xf7]\x00\x0b(.)", re.DOTALL)  # a one-component SOF
_MAX_GRADIENT_RATIO, _GRADIENT_MARGIN = 3, 10


def is_supported_codec(syntax: str) -> bool:
    """Return True if `decode_codestream` supports the transfer syntax UID `syntax`."""
    return syntax in _DECODER_NAMES or syntax == uid.RLELossless


def decode_codestream(
    data: bytes, syntax: str, shape: tuple[int, int], dtype: np.dtype, bits_stored: int
) -> tuple[np.ndarray, int | None]:
    """Decode a frame, ignoring any padding after its end.

    Args:
        data: The frame's concatenated fragments.
        syntax: The transfer syntax UID.
        shape: The header's rows and columns.
        dtype: The header's sample type.
        bits_stored: The header's BitsStored.

    Returns:
        The samples in the codestream's own type, and its precision in bits if it states one.

    Raises:
        Exception: Of the codec's own type, if `data` is truncated, corrupt or larger than `shape`.
    """
    if syntax == uid.RLELossless:
        return _decode_rle(data, shape[0] * shape[1], dtype), None
    precision = None
    if syntax not in _JPEG_XL_SYNTAXES:
        # Entropy-coded data cannot contain this marker, so its absence means truncation.
        data = data[: data.rindex(_END_OF_IMAGE_MARKER) + len(_END_OF_IMAGE_MARKER)]
        if syntax in uid.JPEG2000TransferSyntaxes:
            precision = (match := _JPEG_2000_PRECISION.search(data)) and (match[1][0] & 0x7F) + 1
        else:
            precision = (match := _JPEG_PRECISION.search(data)) and match[1][0]
    buffer = bytearray(shape[0] * shape[1] * dtype.itemsize)  # bounds the decoder's allocation
    values = getattr(imagecodecs, _DECODER_NAMES[syntax])(data, out=buffer)
    is_lossless_jpeg = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1)
    if is_lossless_jpeg and _is_corrupt_jpeg(values.astype(dtype, copy=False), bits_stored):
        raise ValueError("the lossless JPEG stream is corrupt")
    return values, precision or None


def _decode_rle(data: bytes, pixel_count: int, dtype: np.dtype) -> np.ndarray:
    """Decode each segment separately, because `dicomrle_decode` rejects a padded one."""
    segment_count, *offsets = np.frombuffer(data, "<u4", 1 + dtype.itemsize).tolist()
    if segment_count != dtype.itemsize:
        raise ValueError(f"expected {dtype.itemsize} RLE segments, got {segment_count}")
    values = np.zeros(pixel_count, f"u{dtype.itemsize}")
    for start, end in pairwise([*offsets, len(data)]):  # the most significant byte is first
        values <<= 8
        segment = data[start:end] + b"\0"  # completes a run that a last padding byte starts
        values |= np.frombuffer(imagecodecs.packbits_decode(segment), np.uint8, pixel_count)
    return values.view(dtype)


def _is_corrupt_jpeg(values: np.ndarray, bits_stored: int) -> bool:
    """Detect corruption in lossless JPEG, which has no checksum and decodes any bytes.

    Each pixel is predicted from its left neighbour, so a corrupt byte overflows BitsStored or
    offsets whole rows, which raises the vertical gradient above the horizontal one.
    """
    if values.dtype.kind == "u" and int(values.max()) >> bits_stored:
        return True
    sample = values[:-1:3, :-1:3].astype(np.int32)
    vertical_gradient, horizontal_gradient = (
        np.abs(neighbours - sample).mean()
        for neighbours in (values[1::3, :-1:3], values[:-1:3, 1::3])
    )
    return bool(vertical_gradient > _MAX_GRADIENT_RATIO * horizontal_gradient + _GRADIENT_MARGIN)
