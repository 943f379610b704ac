"""Decoding of frames to Hounsfield units.

Pixel data is passed directly to NumPy or imagecodecs. pydicom takes nine times as long for
uncompressed and RLE data (benchmarks/dicom.py), and needs a plugin for each JPEG variant.
"""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import get_frame

from emtn.core.errors import InputError
from emtn.io.dicom.codestreams import decode_codestream, is_supported_codec
from emtn.io.dicom.headers import DicomFile, Frame, create_damaged_file_error, inflate_dataset
from emtn.io.dicom.tags import get_number, get_raw_value, get_uint16, has_value
from emtn.io.intensity_scale import convert_to_hu
from emtn.io.padding import AIR_HU, keep_border_components
from emtn.io.public_names import get_public_file_name

_NATIVE_SYNTAXES = frozenset(uid.UncompressedTransferSyntaxes)
_MAX_TRAILER_BYTES = 1 << 16
_MAX_DEFLATED_TRAILER_BYTES = 4096
_MAX_AIR_PADDING_HU = -1000
# Within these bounds, stored value plus intercept cannot overflow int16.
_MAX_FAST_INTERCEPT, _MAX_FAST_STORED_VALUE = 8192, 24000
_MAX_SIGNED_INTERCEPT = -500  # with a higher intercept, air needs negative stored values
_MAX_UNSIGNED_PRECISION = 12  # these bits span the whole HU range only if they are unsigned


def get_unsupported_syntax_name(file: DicomFile) -> str | None:
    """Return the name of the file's transfer syntax if it cannot be decoded, else None."""
    syntax = file.transfer_syntax
    if syntax in _NATIVE_SYNTAXES or is_supported_codec(syntax):
        return None
    return uid.UID_dictionary.get(syntax, [f"transfer syntax {syntax[:64]}"])[0]


def decode_frame(frame: Frame) -> np.ndarray:
    """Return int16 HU `[row, column]`, or raise `InputError` if the frame cannot be decoded."""
    (hu,) = decode_frames([frame])  # exhausting the iterator verifies a zip member's checksum
    return hu


def decode_frames(frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Decode several frames, opening each file once.

    Args:
        frames: Grouped by file and in ascending order, since a backward seek in a zip is slow.

    Yields:
        int16 HU `[row, column]` for each frame, with declared padding set to air.

    Raises:
        InputError: If a file is damaged, or its transfer syntax is not supported.
    """
    for file, file_frames in groupby(frames, key=lambda frame: frame.file):
        if syntax_name := get_unsupported_syntax_name(file):
            name = get_public_file_name(file.path)
            raise InputError(f"{name} is encoded as {syntax_name}, which is not supported")
        try:
            with file.path.open("rb") as stream:
                pixel_stream = _open_pixel_stream(file, stream)
                for frame in file_frames:
                    stored, bit_count = _read_stored_values(frame, pixel_stream)
                    yield _convert_stored_values(stored.reshape(file.shape[1:]), bit_count, frame)
                stream.read(_MAX_TRAILER_BYTES)  # reading to EOF verifies a zip member's checksum
        except InputError, MemoryError, PermissionError:
            raise
        except Exception as error:  # the codecs have no common exception type
            message = f"{create_damaged_file_error(file.path)}: its pixels cannot be decoded"
            raise InputError(message) from error


def get_modality_lut(frame: Frame) -> Dataset | None:
    """Return the Modality LUT item of `frame`, which replaces slope and intercept, or None."""
    if not has_value(frame.rescale, "ModalityLUTSequence"):
        return None
    try:
        return next(iter(frame.rescale.ModalityLUTSequence), None)
    except Exception as error:  # sequences are parsed lazily
        raise create_damaged_file_error(frame.file.path) from error


def _get_byte_order(file: DicomFile) -> str:
    return ">" if file.transfer_syntax == uid.ExplicitVRBigEndian else "<"


def _get_stored_dtype(file: DicomFile) -> np.dtype:
    kind = "i" if get_uint16(file.header, "PixelRepresentation") else "u"
    byte_count = {8: 1, 16: 2, 32: 4}[get_uint16(file.header, "BitsAllocated")]
    return np.dtype(f"{_get_byte_order(file)}{kind}{byte_count}")


def _get_bits_stored(file: DicomFile) -> int:
    return get_uint16(file.header, "BitsStored") or 16


def _open_pixel_stream(file: DicomFile, stream: IO[bytes]) -> IO[bytes]:
    assert file.pixel_offset is not None
    if file.is_deflated:
        stream.seek(file.dataset_offset)
        byte_count = int(np.prod(file.shape)) * _get_stored_dtype(file).itemsize
        return inflate_dataset(stream, file.pixel_offset + byte_count + _MAX_DEFLATED_TRAILER_BYTES)
    if file.transfer_syntax in _NATIVE_SYNTAXES or isinstance(file.path, Path):
        return stream
    return io.BytesIO(stream.read())  # locating an encapsulated frame seeks backwards


def _read_stored_values(frame: Frame, stream: IO[bytes]) -> tuple[np.ndarray, int]:
    """Return the frame's stored values, and the number of their low bits that are significant."""
    file, dtype = frame.file, _get_stored_dtype(frame.file)
    assert file.pixel_offset is not None
    bits_stored = _get_bits_stored(file)
    if file.transfer_syntax in _NATIVE_SYNTAXES:
        frame_bytes = file.shape[1] * file.shape[2] * dtype.itemsize
        stream.seek(file.pixel_offset + frame.index * frame_bytes)
        values = np.frombuffer(stream.read(frame_bytes), dtype)
        return values.astype(dtype.newbyteorder("="), copy=False), bits_stored

    stream.seek(file.pixel_offset)
    data = get_frame(stream, frame.index, number_of_frames=file.shape[0])
    values, precision = decode_codestream(
        data, file.transfer_syntax, file.shape[1:], dtype, bits_stored
    )
    if precision is None:
        return values.astype(dtype, copy=False), bits_stored
    return _reconcile_precision(values, precision, frame)


def _reconcile_precision(
    values: np.ndarray, precision: int, frame: Frame
) -> tuple[np.ndarray, int]:
    """Resolve a codestream whose precision or signedness differs from the header's."""
    dtype, bits_stored = _get_stored_dtype(frame.file), _get_bits_stored(frame.file)
    intercept = get_number(frame.rescale, "RescaleIntercept") or 0
    has_unsigned_range = intercept < _MAX_SIGNED_INTERCEPT
    if values.dtype.kind == "i" and (dtype.kind == "i" or not has_unsigned_range):
        return values.astype(f"i{dtype.itemsize}", copy=False), 8 * dtype.itemsize
    bit_count = precision
    if precision > bits_stored and values.min() >= 0 and not int(values.max()) >> bits_stored:
        bit_count = bits_stored  # the encoder was given values without sign extension
    elif dtype.kind == "i" and has_unsigned_range and precision <= _MAX_UNSIGNED_PRECISION:
        bit_count = max(precision, bits_stored)
    return values.astype(dtype, copy=False), bit_count


def _convert_stored_values(stored: np.ndarray, bit_count: int, frame: Frame) -> np.ndarray:
    # The unused high bits may contain an overlay, or lack the sign extension.
    unused_bits = max(8 * stored.itemsize - bit_count, 0)
    values = (stored << unused_bits) >> unused_bits if unused_bits else stored
    hu = _apply_modality_transform(values, frame)
    if padding_range := _get_padding_range(frame.file, stored.dtype):
        low, high = padding_range
        bounds = (np.array(padding_range, stored.dtype) << unused_bits) >> unused_bits
        if _apply_modality_transform(bounds[None], frame).max() > _MAX_AIR_PADDING_HU:
            padding = ((stored >= low) & (stored <= high)) | ((values >= low) & (values <= high))
            if padding.any():
                hu[keep_border_components(padding)] = AIR_HU  # tissue has these values too
    return hu


def _get_padding_range(file: DicomFile, dtype: np.dtype) -> tuple[int, int] | None:
    """Return the inclusive range of padding in stored values, whether its VR is US or SS."""
    if not has_value(file.header, "PixelPaddingValue"):
        return None
    keywords = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    words = [get_uint16(file.header, k) for k in keywords if has_value(file.header, k)]
    bounds = np.array(words).astype(f"{dtype.kind}2").astype(dtype)
    return int(bounds.min()), int(bounds.max())


def _apply_modality_transform(values: np.ndarray, frame: Frame) -> np.ndarray:
    if (lut := get_modality_lut(frame)) is not None:
        return _apply_lut(values, lut, frame.file)
    slope = get_number(frame.rescale, "RescaleSlope") or 1.0
    intercept = get_number(frame.rescale, "RescaleIntercept") or 0.0
    is_shift = slope == 1 and intercept.is_integer() and abs(intercept) <= _MAX_FAST_INTERCEPT
    if is_shift and max(-int(values.min()), int(values.max())) < _MAX_FAST_STORED_VALUE:
        return np.add(values, np.int16(intercept), dtype=np.int16, casting="unsafe")
    return np.require(convert_to_hu(values[None], slope, intercept)[0], requirements="W")


def _apply_lut(values: np.ndarray, lut: Dataset, file: DicomFile) -> np.ndarray:
    """Read the entries as signed: LUTData is unsigned, so writers wrap negative HU around."""
    byte_order = _get_byte_order(file)
    descriptor, data = (get_raw_value(lut, keyword) for keyword in ("LUTDescriptor", "LUTData"))
    first_mapped_value = np.frombuffer(descriptor, f"{byte_order}{values.dtype.kind}2")[1]
    table = np.frombuffer(data, f"{byte_order}i2").astype(np.int16)
    return table.take(values.astype(np.int32) - int(first_mapped_value), mode="clip")
