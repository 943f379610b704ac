"""Inference of the intensity scale: HU, HU with an offset, or 8-bit grey levels."""

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.io.padding import AIR_HU, replace_padding_with_air

_SAMPLED_SLICE_COUNT, _SAMPLE_STRIDE = 16, 5
_MAX_SAMPLE_MAGNITUDE = 1e9
_MAX_LABEL_VALUE, _MAX_GREY_LEVEL = 16, 255
_INTERCEPT_OFFSET, _UINT16_OFFSET = 1024, 32768
_LUNG_RANGE_HU = (-950, -500)
_MIN_LUNG_FRACTION = 0.01
# After a duplicate intercept, only dense bone remains above this value.
_MIN_TISSUE_HU, _MAX_DENSE_BONE_FRACTION = -300, 0.01
# A soft-tissue window clips at least this fraction of the voxels to its lower bound.
_MIN_CLIPPED_FRACTION = 0.2
_MAX_WINDOW_BOTTOM_HU, _MAX_WINDOW_TOP_HU = -100, 1000
_HISTOGRAM_EDGES_HU = (-1100, -650, -200, 200, 3000)  # air, intermediate, soft tissue, bone
_MIN_PEAK_FRACTION = 0.05
_MIN_TISSUE_TO_INTERMEDIATE_RATIO, _MIN_TISSUE_TO_BONE_RATIO = 1.2, 2.5

_GREY_LEVELS_NOTICE = Notice(
    "grey_levels",
    "The values are grey levels, not Hounsfield units, so the window was estimated from air and "
    "soft tissue.",
)
_PADDING_NOTICE = Notice("frame_as_air", "Uniform padding around the scan was replaced with air.")


def convert_to_hu(values: np.ndarray, slope: float = 1, intercept: float = 0) -> np.ndarray:
    """Return `values * slope + intercept` as int16 `[k, j, i]`. NaN is padding, and becomes air."""
    if values.dtype == np.int16 and (slope, intercept) == (1, 0):
        return values
    hu = np.empty(values.shape, np.int16)
    for index, plane in enumerate(values):
        with np.errstate(over="ignore", invalid="ignore"):
            plane = np.nan_to_num(plane.astype(np.float32) * slope + intercept, nan=AIR_HU)
        hu[index] = np.rint(plane.clip(-32768, 32767))
    return hu


def build_scan(
    values: np.ndarray, geometry: ImageGeometry, slice_names: tuple[str, ...] = ()
) -> Scan:
    """Infer the intensity scale of a volume, and normalise its values.

    Args:
        values: Voxels `[k, j, i]` of any integer or floating-point type. They are not modified.
        geometry: The geometry of `values`.
        slice_names: The file name of each k, if there is one.

    Returns:
        A scan with int16 HU and air as padding, or with uint8 grey levels.

    Raises:
        InputError: If the values are on any other scale, or clipped to a soft-tissue window.
    """
    if values.dtype.kind not in "iuf":
        raise InputError(f"the voxels are of type {values.dtype}; expected integers or floats")
    # Sample the axial view, so that the result does not depend on the storage order.
    axial = geometry.to_axial(values)
    slice_stride = max(1, len(axial) // _SAMPLED_SLICE_COUNT)
    sample = axial[::slice_stride, ::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE].ravel()
    sample = sample[np.isfinite(sample)].astype(float)
    sample = sample.clip(-_MAX_SAMPLE_MAGNITUDE, _MAX_SAMPLE_MAGNITUDE)
    low, high = (float(sample.min()), float(sample.max())) if sample.size else (0.0, 0.0)

    if 0 <= low < high and _MAX_LABEL_VALUE < high <= _MAX_GREY_LEVEL:
        if values.dtype != np.uint8:
            values = convert_to_hu(values).clip(0, _MAX_GREY_LEVEL).astype(np.uint8)
        return Scan(
            values, geometry, in_hu=False, slice_names=slice_names, notices=(_GREY_LEVELS_NOTICE,)
        )
    offset = _estimate_offset(sample) if low < high else 0
    if offset == 0 and _LUNG_RANGE_HU[1] <= low < high:
        raise InputError(_describe_unsupported_scale(sample, low, high))
    hu, notices = convert_to_hu(values, 1, -offset), []
    if offset:
        offset_text = f"{'plus' if offset > 0 else 'minus'} {abs(offset)}"
        notices.append(
            Notice("offset_values", f"The values were read as Hounsfield units {offset_text}.")
        )
    if (without_padding := replace_padding_with_air(hu, geometry)) is not None:
        hu = without_padding
        notices.append(_PADDING_NOTICE)
    return Scan(hu, geometry, in_hu=True, slice_names=slice_names, notices=tuple(notices))


def _describe_unsupported_scale(sample: np.ndarray, low: float, high: float) -> str:
    if low >= 0 and high <= _MAX_LABEL_VALUE and (sample % 1 == 0).all():
        return f"the values are integers from {low:g} to {high:g}: this is a mask, not a CT"
    is_clipped = (sample == low).mean() > _MIN_CLIPPED_FRACTION
    if is_clipped and low < _MAX_WINDOW_BOTTOM_HU and high < _MAX_WINDOW_TOP_HU:
        return (
            f"the values are clipped to [{low:g}, {high:g}], as by a soft-tissue window, which "
            "removes the lungs' contrast; provide the full range of Hounsfield units"
        )
    return (
        f"the values ({low:g} to {high:g}) are not Hounsfield units or 0-255 grey levels, so this "
        "cannot be read as a CT; MR, PET, X-ray and normalised images are not supported"
    )


def _estimate_offset(sample: np.ndarray) -> int:
    """Return stored value minus HU. The minimum is not usable, as padding may have any value."""
    shifted = sample + _INTERCEPT_OFFSET
    lacks_tissue = (sample > _MIN_TISSUE_HU).mean() < _MAX_DENSE_BONE_FRACTION
    if lacks_tissue and _contains_lung(shifted) and _has_ct_histogram(shifted):
        return -_INTERCEPT_OFFSET  # the intercept was applied twice
    if _contains_lung(sample):
        return 0
    offsets = (_INTERCEPT_OFFSET, _UINT16_OFFSET)
    return next((offset for offset in offsets if _has_ct_histogram(sample - offset)), 0)


def _contains_lung(hu: np.ndarray) -> bool:
    low, high = _LUNG_RANGE_HU
    return bool(((hu > low) & (hu < high)).mean() > _MIN_LUNG_FRACTION)


def _has_ct_histogram(hu: np.ndarray) -> bool:
    """Return True for peaks near -1000 and 0 HU, with few values between or above them."""
    counts = np.histogram(hu, _HISTOGRAM_EDGES_HU)[0]
    air, intermediate, tissue, bone = counts / max(float(counts.sum()), hu.size / 2)
    return bool(
        min(air, tissue) > _MIN_PEAK_FRACTION
        and tissue > _MIN_TISSUE_TO_INTERMEDIATE_RATIO * intermediate
        and tissue > _MIN_TISSUE_TO_BONE_RATIO * bone
    )
