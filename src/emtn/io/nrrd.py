"""NRRD reader.

ITK's reader is not used: it requires a path on disk, ignores units, allocates memory before it
validates the header, and aborts the process on a file name that is not UTF-8.
"""

import re

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io.archive import InputPath
from emtn.io.limits import get_volume_shape
from emtn.io.raw_data import (
    ALIGNED_TO_END,
    DataLayout,
    Encoding,
    get_mm_per_unit,
    read_header_lines,
    resolve_data_files,
    wrap_decode_errors,
)

_TYPE_NAMES = {
    "i1": "signed char,int8,int8_t",
    "u1": "uchar,unsigned char,uint8,uint8_t",
    "i2": "short,short int,signed short,signed short int,int16,int16_t",
    "u2": "ushort,unsigned short,unsigned short int,uint16,uint16_t",
    "i4": "int,signed int,int32,int32_t",
    "u4": "uint,unsigned int,uint32,uint32_t",
    "i8": "longlong,long long,long long int,signed long long,signed long long int,int64,int64_t",
    "u8": "ulonglong,unsigned long long,unsigned long long int,uint64,uint64_t",
    "f4": "float",
    "f8": "double",
}
_DTYPES = {name: code for code, names in _TYPE_NAMES.items() for name in names.split(",")}
_ENCODINGS: dict[str, Encoding] = {
    **{"raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"},
    **{"ascii": "text", "text": "text", "txt": "text"},
}
_SIGNS_TO_LPS = {"lps": (1, 1, 1), "ras": (-1, -1, 1), "las": (1, -1, 1)}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_MAX_LAYER_COUNT = 64


def read_nrrd(file: InputPath) -> tuple[np.ndarray, ImageGeometry]:
    """Read an `.nrrd` or `.nhdr` file.

    Returns:
        The stored values `[k, j, i]`, and their geometry.

    Raises:
        InputError: If the file is damaged, exceeds the limits or is not one scalar volume.
    """
    layers, geometry, _ = read_nrrd_layers(file, max_layer_count=1)
    return layers[0], geometry


def read_nrrd_layers(
    file: InputPath, max_layer_count: int = _MAX_LAYER_COUNT
) -> tuple[np.ndarray, ImageGeometry, dict[str, str]]:
    """Read a volume that may have a non-spatial first axis, as a Slicer segmentation has.

    Returns:
        The stored values `[layer, k, j, i]`, their geometry, and the header's fields.

    Raises:
        InputError: If the file is damaged, exceeds the limits or has more than `max_layer_count`
            values per voxel.
    """
    with wrap_decode_errors("NRRD"):
        fields, layout = read_nrrd_header(file)
        sizes = list(map(int, fields["sizes"].split()))
        kinds = fields.get("kinds", "").lower().split() or ["domain"] * len(sizes)
        spatial_axes = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS]
        for axis, size in enumerate(sizes):
            if axis not in spatial_axes and not 1 <= size <= (1 if axis else max_layer_count):
                raise InputError(
                    f"the image has {size} values per voxel (colour, layers or 4D); expected 1"
                )
        shape = get_volume_shape([sizes[axis] for axis in spatial_axes])
        geometry = _build_geometry(fields, shape, spatial_axes[:3])
        values = layout.read_array((*shape, 1 if 0 in spatial_axes else sizes[0]))
        return np.moveaxis(values, -1, 0), geometry, fields


def read_nrrd_header(file: InputPath) -> tuple[dict[str, str], DataLayout]:
    """Return the header fields of `file`, and the layout of its voxel data.

    Field names are converted to lower case without spaces, such as `spaceorigin`. The keys of
    key/value pairs are kept as they are.
    """
    fields: dict[str, str] = {}
    data_files = None
    with file.open("rb") as stream:
        lines = read_header_lines(stream)
        if not next(lines, "").startswith("NRRD"):
            raise ValueError("no NRRD header was found")
        for line in iter(lambda: next(lines, ""), ""):
            if match := re.fullmatch(r"([a-zA-Z ]+):(?!=)\s*(.*)", line):
                fields[name := match[1].replace(" ", "").lower()] = match[2]
                if name == "datafile":
                    data_files = resolve_data_files(file, match[2], lines)
            elif match := re.fullmatch(r"(\w+_\w+):=(.*)", line):
                fields[match[1]] = match[2]
        offset = 0 if data_files else stream.tell()
    if not (encoding := _ENCODINGS.get(fields["encoding"].lower())):
        raise InputError(f"NRRD encoding {fields['encoding'][:20]!r} is not supported; use gzip")
    byte_order = {"little": "<", "big": ">"}[fields.get("endian", "little").lower()]
    dtype = np.dtype(byte_order + _DTYPES[fields["type"].lower()])
    byte_skip, line_skip = int(fields.get("byteskip", 0)), int(fields.get("lineskip", 0))
    data_files = data_files or [file]
    if byte_skip == ALIGNED_TO_END and encoding == "raw":
        return fields, DataLayout(data_files, dtype, offset=ALIGNED_TO_END)
    return fields, DataLayout(data_files, dtype, encoding, offset, byte_skip, line_skip)


def _build_geometry(
    fields: dict[str, str], shape: tuple[int, ...], axes: list[int]
) -> ImageGeometry:
    directions = _parse_vectors(fields.get("spacedirections", ""))[:3]
    if len(axes) < 3 or len(directions) < 3:
        spacings = np.array(fields.get("spacings", "").split(), float)
        if len(axes) < 3 or not spacings.size or np.isnan(spacings[axes]).any():
            return ImageGeometry.from_spacing(shape, None)
        mm_per_unit = _parse_units(fields.get("units", ""), axes)
        return ImageGeometry.from_spacing(shape, tuple(np.abs(spacings[axes]) * mm_per_unit))

    space = fields.get("space", "").lower()
    words = space.replace("_", "-").split("-")
    signs = _SIGNS_TO_LPS.get(("".join(w[:1] for w in words) if len(words) > 2 else space)[:3])
    origin = next(iter(_parse_vectors(fields.get("spaceorigin", ""))), [0, 0, 0])
    scale = _parse_units(fields.get("spaceunits", ""), [0, 1, 2]) * (signs or 1)
    affine = np.eye(4)
    origin = np.nan_to_num(origin, posinf=0, neginf=0).tolist()  # NaN means unknown
    affine[:3] = np.transpose([*directions, origin]) * scale[:, None]
    return ImageGeometry(shape, affine, has_orientation=signs is not None)


def _parse_vectors(text: str) -> list[list[float]]:
    return [list(map(float, vector.split(",")))[:3] for vector in re.findall(r"\(([^()]*)\)", text)]


def _parse_units(text: str, axes: list[int]) -> np.ndarray:
    """Return the mm per unit along each of `axes`."""
    names = re.findall(r'"([^"]*)"', text) or text.split()
    return np.array([get_mm_per_unit(names[axis]) if names else 1.0 for axis in axes])
