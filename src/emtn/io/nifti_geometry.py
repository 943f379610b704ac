"""NIfTI geometry rules that need no nibabel, chiefly for an sform that contradicts pixdim."""

from collections.abc import Mapping

import numpy as np

from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice

SWAP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
SPACING_CONFLICT_CODE = "spacing_conflict"
_UNIT_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 0.01
_NEGATIVE_PIXDIM_NOTICE = Notice(
    "negative_pixdim",
    "The header's pixdim[1] is negative. Its sign was ignored, as in nibabel; ITK mirrors left "
    "and right for such a header, so check the sides.",
)


def find_unset_sform_axes(sform: np.ndarray, pixdim: np.ndarray) -> np.ndarray:
    """Find the axes on which the sform has a placeholder scale and pixdim has the spacing.

    That is the result of an identity affine and nibabel's `set_zooms`.

    Args:
        sform: The 4 x 4 sform.
        pixdim: The positive spacing (i, j, k).

    Returns:
        A mask `[3]`, which is all False if the two also disagree on an axis with another scale.
    """
    is_unit = np.abs(np.linalg.norm(sform[:3, :3], axis=0) - 1) < _UNIT_TOLERANCE
    is_conflict = _find_conflicts(sform, pixdim)
    return is_conflict & is_unit[is_conflict].all()


def create_header_notices(geometry: ImageGeometry) -> list[Notice]:
    """Return the notices for the NIfTI fields of `geometry`, if it has any."""
    if not (fields := geometry.nifti) or not geometry.has_spacing:
        return []
    if fields["sform_code"] <= 0:
        is_negative = fields["qform_code"] > 0 and fields["pixdim"][1] < 0
        return [_NEGATIVE_PIXDIM_NOTICE] if is_negative else []
    sform, pixdim = get_sform(fields), np.abs(fields["pixdim"][1:4]).astype(float)
    is_valid = np.isfinite(pixdim).all() and pixdim.all() and np.isfinite(sform).all()
    if not is_valid or not np.linalg.det(sform) or not _find_conflicts(sform, pixdim).any():
        return []
    if find_unset_sform_axes(sform, pixdim).any():
        message = (
            f"The header's sform has unit scale, so the spacing of {geometry.spacing_text} was "
            "taken from pixdim."
        )
        return [Notice("spacing_from_pixdim", message)]
    message = (
        f"The header's sform and pixdim ({' x '.join(f'{value:.3g}' for value in pixdim)}) "
        f"disagree. The sform's spacing of {geometry.spacing_text} was used; --spacing replaces it."
    )
    return [Notice(SPACING_CONFLICT_CODE, message)]


def get_sform(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the 4 x 4 sform of the header `fields`, in RAS and in the header's units."""
    return np.array([*(fields[f"srow_{axis}"] for axis in "xyz"), (0, 0, 0, 1)], float)


def _find_conflicts(sform: np.ndarray, pixdim: np.ndarray) -> np.ndarray:
    """A pixdim of 1 is unset. With gantry tilt, it may be the distance along the slice normal."""
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    normal_distances = 1 / np.linalg.norm(np.linalg.inv(sform[:3, :3]), axis=1)
    is_close = np.isclose([lengths, normal_distances], pixdim, _RELATIVE_TOLERANCE).any(axis=0)
    return ~is_close & (pixdim != 1)
