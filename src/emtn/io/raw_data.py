"""The voxel data of volume formats, either after the header or in detached data files."""

import bz2
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, Literal

import numpy as np
from isal import igzip, isal_zlib

from emtn.core.errors import InputError, summarize_error
from emtn.io.archive import InputPath, get_file_size
from emtn.io.limits import MAX_AXIS_LENGTH, MAX_DEFLATE_RATIO, check_shape
from emtn.io.public_names import get_public_file_name

Encoding = Literal["raw", "gzip", "zlib", "bzip2", "text"]

ALIGNED_TO_END = -1  # an offset that means that the voxels are the last bytes of the data
_MAX_COMPRESSION_RATIOS = {
    **{"raw": 1, "text": 8, "bzip2": 2_000_000},
    **{"gzip": MAX_DEFLATE_RATIO, "zlib": MAX_DEFLATE_RATIO},
}
_MAX_HEADER_LINES = 20_000
_MAX_LINE_BYTES = 1 << 16
_MAX_TOKEN_BYTES = 100
_MAX_SKIPPED_BYTES = 1 << 28
_CHUNK_BYTES, _COMPRESSED_CHUNK_BYTES = 1 << 20, 1 << 16
_GZIP_WBITS, _ZLIB_WBITS = 31, 15
_TRUNCATED_MESSAGE = "the data ends before the last voxel"
_DECODE_ERRORS: Any = (OSError, EOFError, ValueError, LookupError, ArithmeticError, isal_zlib.error)
_MM_PER_UNIT = {
    **dict.fromkeys(("", "?", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
}


@dataclass(frozen=True)
class DataLayout:
    """The location and encoding of a volume's voxels.

    Attributes:
        files: The data files, each of which contains an equal number of voxels.
        dtype: The stored type, with its byte order.
        encoding: The compression or text encoding.
        offset: File bytes before the encoded data, or `ALIGNED_TO_END` for raw data.
        skipped_bytes: Decoded bytes before the first voxel, or `ALIGNED_TO_END`.
        skipped_lines: Text lines between `offset` and the encoded data.
    """

    files: Sequence[InputPath]
    dtype: np.dtype
    encoding: Encoding = "raw"
    offset: int = 0
    skipped_bytes: int = 0
    skipped_lines: int = 0

    def read_array(self, shape: tuple[int, ...]) -> np.ndarray:
        """Read an array of `shape` in native byte order. Call it within `wrap_decode_errors`."""
        if self.dtype.kind not in "iuf":
            raise InputError("the voxels are colours or complex numbers; expected scalars")
        check_shape(shape, self.dtype.itemsize)
        bytes_per_file = int(np.prod(shape)) * self.dtype.itemsize // len(self.files)
        for file in self.files:
            if not file.is_file():
                raise InputError(f"the data file {get_public_file_name(file)} is missing")
            if get_file_size(file) * _MAX_COMPRESSION_RATIOS[self.encoding] < bytes_per_file:
                raise EOFError(_TRUNCATED_MESSAGE)
        if not ALIGNED_TO_END <= self.skipped_bytes <= _MAX_SKIPPED_BYTES:
            raise ValueError(f"invalid data offset of {self.skipped_bytes} bytes")
        if not 0 <= self.skipped_lines <= _MAX_HEADER_LINES:
            raise ValueError(f"invalid data offset of {self.skipped_lines} lines")
        values = np.empty(shape, self.dtype)
        for file, part in zip(self.files, values.reshape(len(self.files), -1), strict=True):
            with file.open("rb") as stream:
                is_at_end = self.offset == ALIGNED_TO_END
                stream.seek(get_file_size(file) - bytes_per_file if is_at_end else self.offset)
                for _ in range(self.skipped_lines):
                    stream.readline(_CHUNK_BYTES)
                self._decode_into(part, stream)
        if not self.dtype.isnative:
            values = values.byteswap(inplace=True).view(self.dtype.newbyteorder())
        return values

    def _decode_into(self, values: np.ndarray, stream: Any) -> None:
        if self.encoding == "text":
            values[:] = np.fromiter(_read_tokens(stream), float, len(values))
            return
        skipped_bytes = self.skipped_bytes
        if skipped_bytes == ALIGNED_TO_END:
            skipped_bytes = self._count_leading_bytes(stream, values.nbytes)
        if self.encoding != "raw":
            stream = _DECOMPRESSORS[self.encoding](stream)
        stream.read(skipped_bytes)
        remaining = values.view(np.uint8).data
        while remaining:
            if not (byte_count := stream.readinto(remaining[:_CHUNK_BYTES])):
                raise EOFError(_TRUNCATED_MESSAGE)
            remaining = remaining[byte_count:]
        stream.read(1)  # reading to EOF verifies the checksum

    def _count_leading_bytes(self, stream: IO[bytes], voxel_bytes: int) -> int:
        """Return the decompressed size minus `voxel_bytes`, and restore the stream's position."""
        start, byte_count = stream.tell(), -voxel_bytes
        decompressed = _DECOMPRESSORS[self.encoding](stream)
        while chunk := decompressed.read(_CHUNK_BYTES):
            if (byte_count := byte_count + len(chunk)) > _MAX_SKIPPED_BYTES:
                raise ValueError(f"more than {_MAX_SKIPPED_BYTES} bytes precede the voxels")
        stream.seek(start)
        return max(byte_count, 0)


class _ZlibStream(io.RawIOBase):
    """Decompresses a zlib or gzip stream incrementally."""

    def __init__(self, stream: IO[bytes]) -> None:
        is_gzip = stream.read(2) == b"\x1f\x8b"
        stream.seek(-2, io.SEEK_CUR)
        self._stream = stream
        self._decompressor = isal_zlib.decompressobj(_GZIP_WBITS if is_gzip else _ZLIB_WBITS)

    def readinto(self, buffer: Any) -> int:
        decompressor = self._decompressor
        while len(buffer) and not decompressor.eof:
            compressed = decompressor.unconsumed_tail or self._stream.read(_COMPRESSED_CHUNK_BYTES)
            if data := decompressor.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not decompressor.eof:
                raise EOFError(_TRUNCATED_MESSAGE)
        return 0


_DECOMPRESSORS: dict[str, Any] = {"gzip": igzip.open, "bzip2": bz2.open, "zlib": _ZlibStream}


def _read_tokens(stream: IO[bytes]) -> Iterator[bytes]:
    remainder = b""
    while (chunk := stream.read(_CHUNK_BYTES)) and len(remainder) < _MAX_TOKEN_BYTES:
        *tokens, remainder = re.split(rb"[\s,]+", remainder + chunk)
        yield from filter(None, tokens)
    yield from filter(None, [remainder])


@contextmanager
def wrap_decode_errors(format_name: str) -> Iterator[None]:
    """Convert the exceptions of a malformed file to an `InputError` that names `format_name`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError, PermissionError:
        raise
    except _DECODE_ERRORS as error:
        is_field_error = isinstance(error, KeyError)
        cause = f"missing or invalid {error}"[:80] if is_field_error else summarize_error(error)
        raise InputError(f"the {format_name} file is truncated or damaged: {cause}") from error


def read_header_lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stripped lines of the text header in `stream`, preserving non-UTF-8 bytes."""
    for line in islice(iter(lambda: stream.readline(_MAX_LINE_BYTES), b""), _MAX_HEADER_LINES):
        yield line.decode(errors="surrogateescape").strip()


def resolve_data_files(
    header: InputPath, field: str, remaining_lines: Iterator[str]
) -> list[InputPath]:
    """Expand the data file field of a detached header.

    Args:
        header: The header file.
        field: A file name, `LIST`, or a pattern with a range, such as `%03d.raw 1 90 1`.
        remaining_lines: The header lines after the field, which name the files of a `LIST`.

    Raises:
        InputError: If a file is outside the directory of `header`.
    """
    if re.fullmatch(r"LIST(\s+\dD?)?", field):
        names = list(filter(None, remaining_lines))
    elif match := re.fullmatch(r"([^%]*)%(0?\d?d)(\S*)\s+(\d+)\s+(\d+)\s+(-?\d+)( \d)?", field):
        first, last, step = map(int, match.group(4, 5, 6))
        numbers = range(first, last + (1 if step > 0 else -1), step)[: MAX_AXIS_LENGTH + 1]
        names = [f"{match[1]}{number:{match[2]}}{match[3]}" for number in numbers]
    else:
        names = [field]
    return [_resolve_within(header.parent, name.replace("\\", "/")) for name in names]


def _resolve_within(directory: InputPath, name: str) -> InputPath:
    """Prevent path traversal, by which an uploaded header could read another patient's file."""
    if ".." in name.split("/"):
        raise InputError(
            "the data file is outside the header's directory; move it into that directory"
        )
    is_absolute = re.match(r"/|\w:", name)
    return directory / (name.rpartition("/")[2] if is_absolute else name)


def get_mm_per_unit(unit: str) -> float:
    """Return the length of `unit` in mm, or raise `InputError` if it is not a known length unit."""
    try:
        return _MM_PER_UNIT[unit.strip().lower().removesuffix("s")]
    except KeyError:
        raise InputError(f"the spacing has the unknown unit {unit[:20]!r}") from None
