"""MetaImage reader.

ITK's reader is not used: it has the limitations listed in `nrrd.py`, and prints to stderr.
"""

import re

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io.archive import InputPath
from emtn.io.limits import get_volume_shape
from emtn.io.raw_data import (
    DataLayout,
    Encoding,
    get_mm_per_unit,
    read_header_lines,
    resolve_data_files,
    wrap_decode_errors,
)

_DTYPES = {
    **{"CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4"},
    **{"LONG": "i4", "ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8"},
    **{"FLOAT": "f4", "DOUBLE": "f8"},
}


def read_metaimage(file: InputPath) -> tuple[np.ndarray, ImageGeometry]:
    """Read an `.mha` or `.mhd` file.

    Returns:
        The stored values `[k, j, i]`, and their geometry.

    Raises:
        InputError: If the file is damaged, exceeds the limits or is not one scalar volume.
    """
    with wrap_decode_errors("MetaImage"):
        fields, layout = read_metaimage_header(file)
        if (channel_count := int(fields.get("ElementNumberOfChannels", 1))) != 1:
            raise InputError(
                f"the image has {channel_count} values per voxel (colour, layers or 4D); expected 1"
            )
        size = list(map(int, fields["DimSize"].split()))[: int(fields["NDims"])]
        shape = get_volume_shape(size)
        geometry = _build_geometry(fields, shape, len(size))
        return layout.read_array(shape), geometry


def read_metaimage_header(file: InputPath) -> tuple[dict[str, str], DataLayout]:
    """Return the header fields of `file` by name, and the layout of its voxel data."""
    fields: dict[str, str] = {}

    def get_flag(name: str, default: str = "False") -> bool:
        return fields.get(name, default).upper().startswith(("T", "1"))

    with file.open("rb") as stream:
        lines = read_header_lines(stream)
        for line in lines:
            name, *value = map(str.strip, re.split(r"[=:]", line, maxsplit=1))
            fields[name] = "".join(value)
            if name == "ElementDataFile":  # always the last field
                break
        if fields["ElementDataFile"].upper() == "LOCAL":
            files, offset = [file], stream.tell()
        else:
            files, offset = resolve_data_files(file, fields["ElementDataFile"], lines), 0
    is_big_endian = get_flag("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "False"))
    dtype = np.dtype("<>"[is_big_endian] + _DTYPES[fields["ElementType"].removeprefix("MET_")])
    encoding: Encoding = "zlib" if get_flag("CompressedData") else "raw"
    if not get_flag("BinaryData", "True"):
        encoding = "text"
    return fields, DataLayout(files, dtype, encoding, int(fields.get("HeaderSize", 0)) or offset)


def _build_geometry(
    fields: dict[str, str], shape: tuple[int, ...], dimension: int
) -> ImageGeometry:
    def parse_vector(*synonyms: str) -> np.ndarray | None:
        text = next((fields[name] for name in synonyms if name in fields), None)
        return np.array(text.split(), float) if text else None

    if dimension < 3:
        return ImageGeometry.from_spacing(shape, None)
    spacing = parse_vector("ElementSpacing", "ElementSize")
    matrix = parse_vector("TransformMatrix", "Rotation", "Orientation")
    origin = parse_vector("Offset", "Position", "Origin")
    affine = np.eye(4)
    if matrix is not None:
        affine[:3, :3] = matrix.reshape(dimension, dimension)[:3, :3].T
    if spacing is not None:
        affine[:3, :3] *= spacing[[0, 1, 2]]
    if origin is not None:
        affine[:3, 3] = np.nan_to_num(origin[[0, 1, 2]], posinf=0, neginf=0)  # NaN: unknown
    affine[:3] *= get_mm_per_unit(fields.get("DistanceUnits", ""))
    return ImageGeometry(
        shape, affine, has_spacing=spacing is not None, has_orientation=matrix is not None
    )
