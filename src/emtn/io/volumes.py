"""Dispatch to the NIfTI, Analyze, NRRD and MetaImage readers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.io.archive import InputPath
from emtn.io.formats import METAIMAGE_SUFFIXES, NRRD_SUFFIXES, get_stem, has_suffix
from emtn.io.intensity_scale import build_scan
from emtn.io.metaimage import read_metaimage, read_metaimage_header
from emtn.io.nifti_geometry import SPACING_CONFLICT_CODE, create_header_notices
from emtn.io.nrrd import read_nrrd, read_nrrd_header
from emtn.io.raw_data import wrap_decode_errors
from emtn.io.slice_axis import check_slice_axis

_SCANNER_MATRIX_SIZES = (512, 768, 1024)  # at 1 mm, these exceed a scanner's field of view
_LOST_SPACING_NOTICE = Notice(
    "default_spacing",
    "The header has a library's default geometry (1 mm, at the origin) on a scanner's original "
    "matrix, so its spacing was not used.",
)


def read_volume(file: InputPath) -> tuple[np.ndarray, ImageGeometry]:
    """Read a volume file in the format that its suffix indicates.

    Returns:
        The values `[k, j, i]`, and their geometry.

    Raises:
        InputError: If the file is damaged, exceeds the limits or is not one scalar volume.
    """
    if has_suffix(file, NRRD_SUFFIXES):
        return read_nrrd(file)
    if has_suffix(file, METAIMAGE_SUFFIXES):
        return read_metaimage(file)
    from emtn.io.nifti import read_nifti

    return read_nifti(file, _find_img_file(file))


def build_volume_scan(
    values: np.ndarray, geometry: ImageGeometry, spacing: Sequence[float] | None
) -> Scan:
    """Build a scan from a volume whose geometry may have been written by hand.

    Args:
        values: Voxels `[k, j, i]`.
        geometry: The geometry of `values`.
        spacing: Voxel spacing (x, y, z) in mm, which replaces an absent or contradictory one.

    Raises:
        InputError: If the values, the axis order or the spacing are not those of an axial CT.
    """
    notices = create_header_notices(geometry)
    rows, columns = geometry.to_axial(values).shape[1:]
    is_scanner_matrix = rows == columns and rows in _SCANNER_MATRIX_SIZES
    if spacing is None and geometry.has_default_spacing and is_scanner_matrix:
        geometry, notices = replace(geometry, has_spacing=False), [_LOST_SPACING_NOTICE]
    scan = build_scan(values, geometry)
    check_slice_axis(scan)
    if spacing is not None and any(notice.code == SPACING_CONFLICT_CODE for notice in notices):
        return replace(scan, grid=geometry.with_spacing(tuple(spacing))).with_spacing(None)
    return scan.with_notices(*notices).with_spacing(spacing)


def list_detached_data_files(header: InputPath) -> list[InputPath]:
    """Return the existing data files that `header` refers to; none if it cannot be parsed."""
    files = [img_file] if (img_file := _find_img_file(header)) else []
    with suppress(InputError), wrap_decode_errors("header"):
        if has_suffix(header, NRRD_SUFFIXES):
            files += read_nrrd_header(header)[1].files
        elif has_suffix(header, METAIMAGE_SUFFIXES):
            files += read_metaimage_header(header)[1].files
    return [file for file in files if file != header and file.is_file()]


def _find_img_file(header: InputPath) -> InputPath | None:
    """Return the `.img` path of a `.hdr` file, or None for any other format."""
    if not has_suffix(header, (".hdr", ".hdr.gz")):
        return None
    paths = [header.parent / (get_stem(header) + end) for end in (".img", ".IMG", ".img.gz")]
    return next((path for path in paths if path.is_file()), paths[0])
