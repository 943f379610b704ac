"""NIfTI and Analyze reader, and NIfTI writer.

Headers are parsed with nibabel, because ITK rejects an affine with shear from rounding or tilt.
"""

import struct
from collections.abc import Iterable
from itertools import product
from math import ceil
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel.quaternions import quat2mat
from numpy.typing import DTypeLike

from emtn.core.geometry import ImageGeometry
from emtn.io.archive import InputPath
from emtn.io.intensity_scale import convert_to_hu
from emtn.io.limits import get_volume_shape
from emtn.io.nifti_geometry import SWAP_RAS_LPS, find_unset_sform_axes
from emtn.io.raw_data import DataLayout, Encoding, wrap_decode_errors
from emtn.io.uniform_grid import get_uniform_geometry

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIFTI_UNITS_METER and NIFTI_UNITS_MICRON
_SPATIAL_UNIT_BITS = 0b111
_MIN_DETERMINANT = 1e-12
_MIN_QUATERNION_A_SQUARED = 1e-7
_GZIP_MAGIC, _GZIP_WBITS = b"\x1f\x8b\x08", 31
_GEOMETRY_FIELDS = (
    *("dim", "pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_nifti(
    file: InputPath, data_file: InputPath | None = None
) -> tuple[np.ndarray, ImageGeometry]:
    """Read a NIfTI-1, NIfTI-2 or Analyze 7.5 volume.

    Args:
        file: The `.nii` or `.hdr` file, optionally gzipped.
        data_file: The `.img` file of a `.hdr`.

    Returns:
        The values `[k, j, i]` (int16 if the header scales them), and their geometry.

    Raises:
        InputError: If the file is damaged, exceeds the limits or is not one scalar volume.
    """
    with wrap_decode_errors("NIfTI"):
        header = _read_header(file)
        dimension = int(header["dim"][0])
        shape = get_volume_shape(header["dim"][1 : dimension + 1].tolist())
        geometry = _build_geometry(header, shape)
        offset = max(int(header["vox_offset"]), 0 if data_file else header.single_vox_offset)
        data_file = data_file or file
        encoding = _detect_encoding(data_file) if data_file.is_file() else "raw"
        layout = DataLayout([data_file], header.get_data_dtype(), encoding, skipped_bytes=offset)
        values = layout.read_array(shape)
        slope, intercept = (float(header[name]) for name in ("scl_slope", "scl_inter"))
        scaling = (slope, intercept if np.isfinite(intercept) else 0)
        if np.isfinite(slope) and slope != 0 and scaling != (1, 0):
            values = convert_to_hu(values, *scaling)
    return values, geometry


def read_nibabel_image(image: Any) -> tuple[np.ndarray, ImageGeometry]:
    """Copy a nibabel image, with the geometry that `read_nifti` would find in its saved file.

    Returns:
        The scaled values `[k, j, i]`, and their geometry.

    Raises:
        InputError: If the image's file is damaged, or it is not one volume within the limits.
    """
    with wrap_decode_errors("NIfTI"):
        shape = get_volume_shape(image.shape)
        values = np.array(np.asanyarray(image.dataobj).reshape(shape[::-1]).T, order="C")
        is_nifti = isinstance(image.header, nibabel.Nifti1Header)
        header: Any = image.header.copy() if is_nifti else nibabel.Nifti1Header()
        if not is_nifti:
            header["dim"][:4] = (3, *shape[::-1])
            header["pixdim"][1:4] = (*image.header.get_zooms(), 0)[:3]
        # Analyze 7.5 has no orientation, and its affine is a guess.
        has_affine = is_nifti or not isinstance(image.header, nibabel.AnalyzeHeader)
        affine = image.affine if has_affine else None
        if affine is not None and not (is_nifti and np.allclose(affine, header.get_best_affine())):
            header.set_sform(affine, "aligned")
            header.set_qform(affine, "unknown")
        return values, _build_geometry(header, shape)


def _detect_encoding(file: InputPath) -> Encoding:
    """Detect gzip by content, because browsers and scripts (de)compress without renaming."""
    with file.open("rb") as stream:
        return "gzip" if stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC else "raw"


def _read_header(file: InputPath) -> Any:
    with file.open("rb") as stream:
        decompressed: Any = igzip.open(stream) if _detect_encoding(file) == "gzip" else stream
        prefix = decompressed.read(nibabel.Nifti2Header.sizeof_hdr)
    header_classes: tuple[Any, ...] = (nibabel.Nifti1Header, nibabel.Nifti2Header)
    byte_orders = (("little", "<"), ("big", ">"))
    for header_class, (byte_order, symbol) in product(header_classes, byte_orders):
        size = header_class.sizeof_hdr
        if prefix[:4] == size.to_bytes(4, byte_order) and len(prefix) >= size:
            header = header_class(prefix[:size], symbol, check=False)
            if not header["magic"].item().startswith((b"n+", b"ni")):  # Analyze: no orientation
                header["qform_code"] = header["sform_code"] = header["xyzt_units"] = 0
            return header
    raise ValueError("no NIfTI header was found")


def _build_geometry(header: Any, shape: tuple[int, ...]) -> ImageGeometry:
    pixdim = np.abs(header["pixdim"][1:4]).astype(float)
    is_valid_pixdim = (pixdim > 0) & np.isfinite(pixdim)
    pixdim[~is_valid_pixdim] = 1
    sform = header.get_sform()
    has_sform = header["sform_code"] > 0 and abs(np.linalg.det(sform[:3, :3])) > _MIN_DETERMINANT
    has_qform = header["qform_code"] > 0
    is_unset = find_unset_sform_axes(sform, pixdim) if has_sform else np.zeros(3, bool)
    has_orientation, has_spacing = True, bool(is_valid_pixdim.all())
    if has_sform and not (has_qform and is_unset.any()):
        affine, has_spacing = sform * [*np.where(is_unset, pixdim, 1), 1], True
    elif has_qform:
        affine = _compute_qform(header, pixdim)
    else:
        affine, has_orientation = np.diag([*pixdim, 1.0]), False
    affine[:3, 3] = np.nan_to_num(affine[:3, 3], posinf=0, neginf=0)  # a NaN origin is unknown
    if has_orientation:
        affine = SWAP_RAS_LPS @ affine
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0)
    return ImageGeometry(
        shape,
        affine,
        has_spacing=has_spacing and bool(header["dim"][0] > 2),
        has_orientation=has_orientation,
        nifti={name: header[name] for name in _GEOMETRY_FIELDS},
    )


def _compute_qform(header: Any, pixdim: np.ndarray) -> np.ndarray:
    """Compute the qform as nifti1_io does; nibabel rejects a quaternion norm slightly above 1."""
    bcd = np.array([header[f"quatern_{name}"] for name in "bcd"], float)
    a_squared = 1 - bcd @ bcd
    a = np.sqrt(a_squared) if a_squared > _MIN_QUATERNION_A_SQUARED else 0
    affine = np.eye(4)
    affine[:3, :3] = quat2mat([a, *bcd]) * pixdim
    affine[:3, 2] *= -1 if header["pixdim"][0] < 0 else 1
    affine[:3, 3] = [header[f"qoffset_{name}"] for name in "xyz"]
    return affine


def encode_nifti(mask: np.ndarray, geometry: ImageGeometry, *, extension: bytes = b"") -> bytes:
    """Return the content of a `.nii.gz` file.

    Args:
        mask: uint8 or uint16 labels `[k, j, i]`.
        geometry: The geometry of `mask`. If it was read from NIfTI, the source's geometry fields
            are copied unchanged. Non-uniformly spaced slices are repeated on a uniform grid.
        extension: The content of a header extension with code 0, such as a label table.
    """
    return encode_nifti_volumes([mask], 1, geometry, dtype=mask.dtype, extension=extension)


def encode_nifti_volumes(
    volumes: Iterable[np.ndarray],
    volume_count: int,
    geometry: ImageGeometry,
    *,
    slope: float = 1,
    dtype: DTypeLike = np.uint8,
    extension: bytes = b"",
) -> bytes:
    """Return the content of a `.nii.gz` file with several volumes along its fourth axis.

    Args:
        volumes: Arrays `[k, j, i]`. They are consumed one at a time to limit peak memory.
        volume_count: The number of `volumes`.
        geometry: As for `encode_nifti`.
        slope: The value of `scl_slope`.
        dtype: The type of each volume. Boolean volumes are stored as uint8.
        extension: As for `encode_nifti`.
    """
    source_indices, geometry = geometry.uniform_source_indices, get_uniform_geometry(geometry)
    header: Any = nibabel.Nifti1Header()
    header.set_data_dtype(np.promote_types(dtype, np.uint8))
    header.set_data_shape(geometry.shape[::-1])
    header.set_xyzt_units("mm")
    header.set_qform(SWAP_RAS_LPS @ geometry.orthogonal_affine, "scanner")
    header.set_sform(SWAP_RAS_LPS @ geometry.affine, "scanner")
    for name, value in (geometry.nifti or {}).items():
        header[name] = value
    if volume_count > 1:
        header["dim"], header["pixdim"][4] = (4, *geometry.shape[::-1], volume_count, 1, 1, 1), 1
    extension_block = _encode_extension(extension)
    header.set_data_offset(header.sizeof_hdr + len(extension_block))
    header.set_slope_inter(slope, 0)
    compressor = isal_zlib.compressobj(1, wbits=_GZIP_WBITS)
    chunks = [compressor.compress(header.binaryblock + extension_block)]
    for volume in volumes:
        parts = [volume] if source_indices is None else [volume[k] for k in source_indices]
        chunks += [compressor.compress(np.ascontiguousarray(p).data.cast("B")) for p in parts]
        del volume, parts  # release them before the generator computes the next volume
    return b"".join([*chunks, compressor.flush()])


def _encode_extension(content: bytes) -> bytes:
    """Return the bytes between the header and the voxels: a flag, and one extension if any."""
    if not content:
        return bytes(4)
    size = 16 * ceil((len(content) + 8) / 16)  # esize includes itself and ecode
    return struct.pack("=B3xii", 1, size, 0) + content.ljust(size - 8)
