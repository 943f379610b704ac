"""A check that a volume's axial view is perpendicular to the patient's craniocaudal axis.

nibabel's arrays are (x, y, z) and SimpleITK's are (z, y, x). Confusing the two, in an array or
under a hand-made affine, yields sagittal slices that look enough like a chest to be analysed.
"""

import numpy as np

from emtn.core.errors import InputError
from emtn.core.scan import Scan

_SAMPLES_PER_AXIS = 48
_MIN_TISSUE_HU, _MIN_TISSUE_GREY_LEVEL = -400, 160
_MIN_LUNG_FRACTION = 0.03
_MAX_CRANIOCAUDAL_VALLEY_DEPTH, _MIN_MEDIASTINAL_VALLEY_DEPTH = 0.3, 0.45
_MIN_EXTERIOR_FRACTION = 0.25  # with less, the volume is cropped and has no body outline
_MIN_OUTLINE_MARGIN, _MIN_SCORE_MARGIN = 0.3, 0.4


def check_slice_axis(scan: Scan) -> None:
    """Raise `InputError` if the voxels show that the slices of `scan.axial` are not axial."""
    axial = scan.axial
    if min(axial.shape) == 1:
        return
    indices = [np.unique(np.linspace(0, n - 1, _SAMPLES_PER_AXIS).astype(int)) for n in axial.shape]
    threshold = _MIN_TISSUE_HU if scan.in_hu else _MIN_TISSUE_GREY_LEVEL
    if not (axis := _find_craniocaudal_axis(axial[np.ix_(*indices)] > threshold)):
        return
    advice = (
        "the header does not match the voxels, as when nibabel saves a (z, y, x) array; save it "
        "as (x, y, z) with the original affine"
        if scan.grid.has_orientation
        else "the voxels must be ordered [slice, row, column]; transpose an array from nibabel, "
        "or pass the image itself"
    )
    raise InputError(
        f"the slices are not axial: the patient's head-to-foot direction lies along the axis of "
        f"length {axial.shape[axis]}, not that of length {len(axial)}; {advice}"
    )


def _find_craniocaudal_axis(tissue: np.ndarray) -> int:
    """Return the craniocaudal axis of a mask with both lungs, or 0 if the evidence is weak."""
    body = np.sum([_fill_between_peaks(tissue, axis) for axis in range(3)], axis=0) >= 2
    lung = body & ~tissue
    if lung.mean() < _MIN_LUNG_FRACTION:
        return 0
    # The chest is a cylinder along its craniocaudal axis, and has two lungs across it.
    valley_depths = [_measure_valley_depth(lung, tissue, axis) for axis in range(3)]
    outline_constancies = [_measure_constancy(body, axis) for axis in range(3)]
    scores = [
        _measure_constancy(tissue, axis) + outline_constancies[axis] - valley_depths[axis]
        for axis in range(3)
    ]
    best = int(np.argmax(scores))
    is_sagittal = valley_depths[0] > _MIN_MEDIASTINAL_VALLEY_DEPTH
    is_coronal = (
        max(valley_depths) > _MIN_MEDIASTINAL_VALLEY_DEPTH
        and 1 - body.mean() > _MIN_EXTERIOR_FRACTION
        and outline_constancies[best] - outline_constancies[0] > _MIN_OUTLINE_MARGIN
    )
    is_decisive = (
        scores[best] - scores[0] > _MIN_SCORE_MARGIN
        and valley_depths[best] <= _MAX_CRANIOCAUDAL_VALLEY_DEPTH
    )
    return best if is_decisive and (is_sagittal or is_coronal) else 0


def _fill_between_peaks(values: np.ndarray, axis: int) -> np.ndarray:
    """Raise each element to the lower of the maxima before and after it along `axis`."""
    backward = np.flip(np.maximum.accumulate(np.flip(values, axis), axis), axis)
    return np.minimum(np.maximum.accumulate(values, axis), backward)


def _measure_constancy(mask: np.ndarray, axis: int) -> float:
    """Return the fraction of the variance of `mask` that its mean along `axis` explains."""
    variance = mask.var()
    return float(mask.mean(axis).var() / variance) if variance else 1.0


def _measure_valley_depth(lung: np.ndarray, tissue: np.ndarray, axis: int) -> float:
    """Return the deepest dip in the lung area along `axis`, relative to the largest area.

    A dip counts only as far as tissue fills it, since lung that a crop has opened is not in `lung`.
    """
    other_axes = tuple(other for other in range(3) if other != axis)
    lung_areas, air_areas = lung.sum(other_axes), (~tissue).sum(other_axes)
    depths = np.minimum(*(_fill_between_peaks(a, 0) - a for a in (lung_areas, air_areas)))
    return float(depths.max() / lung_areas.max())
