"""Size limits, which are checked against headers and listings before memory is allocated."""

from collections.abc import Sequence
from math import prod

from emtn.core.errors import InputError

MAX_AXIS_LENGTH = 4096
MAX_VOXELS = 1024**3  # a whole body at 512 pixels and 0.5 mm, or a chest at 1,024 and 0.4 mm
MAX_VOLUME_BYTES = 4 * 1024**3
MAX_HEADER_BYTES = 32 * 1024**2
MAX_SCAN_FILES = 50_000
MAX_UNPACKED_BYTES = 8 * 1024**3  # a study contains several series
MAX_INNER_ZIP_BYTES = 1024**3
MAX_TABLE_BYTES = 64 * 1024**2
MAX_TABLE_CELLS = 10_000_000
MAX_DEFLATE_RATIO = 1040  # an upper bound of uncompressed size over compressed size


def describe_invalid_shape(shape: Sequence[int]) -> str | None:
    """Return a predicate phrase if `shape` is empty or exceeds the limits, else None."""
    size = " x ".join(map(str, shape))
    if min(shape) < 1:
        return f"is empty ({size})"
    if max(shape) > MAX_AXIS_LENGTH or prod(map(int, shape)) > MAX_VOXELS:
        return (
            f"has {size} voxels, which exceeds the limit of {MAX_AXIS_LENGTH:,} per axis "
            "or 1,024 x 1,024 x 1,024 in total"
        )
    return None


def check_shape(shape: Sequence[int], bytes_per_voxel: int = 2) -> None:
    """Raise `InputError` if `shape` is empty, or exceeds the size limits at `bytes_per_voxel`."""
    if problem := describe_invalid_shape(shape):
        raise InputError(f"the image {problem}")
    if (byte_count := prod(map(int, shape)) * bytes_per_voxel) > MAX_VOLUME_BYTES:
        raise InputError(
            f"the image has {byte_count / 2**30:.1f} GiB of voxels, which exceeds the limit of "
            f"{MAX_VOLUME_BYTES >> 30} GiB; save it with 16 bits per voxel"
        )


def get_volume_shape(size: Sequence[int]) -> tuple[int, ...]:
    """Convert a header's size to an array shape.

    Args:
        size: Lengths (i, j, k, ...). Axes after the third must have length 1.

    Returns:
        The shape `(k, j, i)`, where k is 1 for a 2D image.

    Raises:
        InputError: If `size` is not that of one 2D or 3D image within the limits.
    """
    if any(length != 1 for length in size[3:]) or len(size) < 2:
        size_text = " x ".join(map(str, size[:8]))
        raise InputError(f"expected one 3D volume, got a {len(size)}D image ({size_text})")
    shape = tuple(int(length) for length in (*size, 1)[2::-1])
    check_shape(shape)
    return shape
