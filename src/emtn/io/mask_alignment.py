"""Mapping of a mask to the voxel order of its scan, without interpolation."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.core.uniform_slices import locate_slices
from emtn.io.nifti_geometry import SWAP_RAS_LPS, get_sform
from emtn.io.uniform_grid import get_uniform_geometry

_TOLERANCE_VOXELS = 0.1
_MAX_INDEX = 1e6  # keeps the conversion to int defined for any affine


def align_to_scan(values: np.ndarray, geometry: ImageGeometry, target: ImageGeometry) -> np.ndarray:
    """Reorder and pad a mask that lies on the grid of a scan.

    Editors save the same grid with permuted or flipped axes, or crop it to the labelled extent.
    If the scan's slice spacing is non-uniform, the mask may also lie on its uniform grid.

    Args:
        values: Labels `[k, j, i]`.
        geometry: The geometry of `values`.
        target: The geometry of the scan.

    Returns:
        An array of `target.shape`, which is 0 outside the extent of `values`.

    Raises:
        InputError: If `geometry` is not the grid of `target` or a subregion of it.
    """
    if not target.has_orientation and values.shape == target.shape:
        return values
    if values.shape == target.shape and _has_scan_sform(geometry, target):
        return values
    if target.positions is not None and target.uniform_source_indices is not None:
        # ITK ignores gaps, and assigns the mean spacing: that is the grid of `target` itself.
        with suppress(InputError):
            return _align_to_grid(values, geometry, target)
        uniform = _align_to_grid(values, geometry, get_uniform_geometry(target))
        return uniform[locate_slices(target.positions, len(uniform))]
    return _align_to_grid(values, geometry, target)


def _has_scan_sform(geometry: ImageGeometry, target: ImageGeometry) -> bool:
    """nibabel gives a derived mask the scan's sform, even if the scan's spacing is in pixdim."""
    if not target.nifti or target.nifti["sform_code"] <= 0:
        return False
    return np.allclose(geometry.affine, SWAP_RAS_LPS @ get_sform(target.nifti))


def _align_to_grid(
    values: np.ndarray, geometry: ImageGeometry, target: ImageGeometry
) -> np.ndarray:
    aligned = np.zeros(target.shape, values.dtype)
    source, destination = geometry.to_axial(values), target.to_axial(aligned)
    is_same_shape = source.shape == destination.shape
    corner_indices = _get_corner_indices(source.shape)
    corners_mm = _compute_axial_affine(geometry, geometry.affine) @ corner_indices
    candidates = []
    for affine in (target.affine, target.orthogonal_affine):
        to_patient = _compute_axial_affine(target, affine)
        shift = np.rint(np.linalg.solve(to_patient, corners_mm[:, 0]))
        shift = shift.clip(-_MAX_INDEX, _MAX_INDEX).astype(int)
        shift[0 if is_same_shape else 3 :] = 0
        errors_mm = np.abs(to_patient @ (corner_indices + shift[:, None]) - corners_mm)
        candidates.append((errors_mm.max(), *shift[:3]))
    distance_mm, *offsets = min(candidates)
    region = tuple(
        slice(offset, offset + length) for offset, length in zip(offsets, source.shape, strict=True)
    )
    is_inside = min(offsets) >= 0 and destination[region].shape == source.shape
    is_aligned = distance_mm <= _TOLERANCE_VOXELS * target.spacing.min()
    # A library's default origin does not locate a cropped mask.
    has_valid_origin = geometry.has_orientation and not geometry.has_default_spacing
    # A zero offset is unreliable too, if only the slice count differs and the last slice is empty.
    if not any(offsets) and source.shape[1:] == destination.shape[1:] and not source[-1].any():
        has_valid_origin = False
    if not is_same_shape and not (is_aligned and is_inside and has_valid_origin):
        raise InputError(
            f"its grid is {values.shape[::-1]} voxels but the scan's is {target.shape[::-1]}, "
            "and it is not a part of that grid"
        )
    if not is_aligned:
        raise InputError(f"its grid lies up to {distance_mm:.1f} mm from the scan's")
    destination[region] = source
    return aligned


def _get_corner_indices(shape: Sequence[int]) -> np.ndarray:
    """Return the homogeneous indices `[4, 8]` of the corner voxels."""
    return np.array([(*corner, 1) for corner in product(*((0, n - 1) for n in shape))]).T


def _compute_axial_affine(geometry: ImageGeometry, affine: np.ndarray) -> np.ndarray:
    """Return the matrix from the axial view's (slice, row, column, 1) to LPS mm."""
    unit_indices = np.indices((2, 2, 2))
    corner_indices = unit_indices * (np.array(geometry.shape) - 1).reshape(3, 1, 1, 1)
    origin_index = [geometry.to_axial(index)[0, 0, 0] for index in corner_indices]
    to_stored = np.eye(4)
    for row, (unit, start) in enumerate(zip(unit_indices[::-1], origin_index[::-1], strict=True)):
        axial = geometry.to_axial(unit)
        to_stored[row] = *(axial[[1, 0, 0], [0, 1, 0], [0, 0, 1]] - axial[0, 0, 0]), start
    return affine @ to_stored
