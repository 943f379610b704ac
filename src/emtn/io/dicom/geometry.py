"""Slice order and volume geometry of a series."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice
from emtn.io.dicom.headers import DEFAULT_ORIENTATION, Frame
from emtn.io.dicom.pixels import decode_frame
from emtn.io.dicom.series import (
    FOUR_DIMENSIONAL_REASON,
    MIN_GAP_RATIO,
    POSITION_TOLERANCE_MM,
    Series,
    are_close,
)
from emtn.io.dicom.tags import get_number, get_text
from emtn.io.limits import check_shape
from emtn.io.padding import AIR_HU

_MAX_LISTED_GAPS = 3
_SPACING_TOLERANCE_FRACTION, _SPACING_TOLERANCE_MM = 0.05, 0.02
_IN_PLANE_TOLERANCE_MM = 0.3


@dataclass(frozen=True, eq=False)
class SliceStack:
    """A series in slice order, on one grid.

    Attributes:
        series: One frame for each k of `geometry`.
        geometry: The geometry of the volume.
        notices: Irregularities of the series.
        transforms: Affine maps `[slice, 2, 3]` from the grid's pixels (x, y) to each frame's, or
            None if no resampling is needed.
    """

    series: Series
    geometry: ImageGeometry
    notices: list[Notice]
    transforms: np.ndarray | None

    @classmethod
    def from_series(cls, series: Series) -> SliceStack:
        """Sort the frames and remove duplicates. Raises `InputError` if the series is 4D."""
        notices = []
        part_count = len(series.get_distinct_values("SeriesInstanceUID"))
        if 1 < part_count < len(series.frames):
            message = f"{part_count} adjacent series were merged into one scan."
            notices.append(Notice("joined_series", message))
        series, overlap_count = _sort_slices(series)
        if overlap_count:
            message = f"Acquisitions overlap; {overlap_count} repeated slices were omitted."
            notices.append(Notice("overlapping_slices", message))
        series, shape, transforms = _fit_common_grid(series)
        if transforms is not None:
            message = (
                "The pixel spacing or the field of view changes between slices, so they were "
                "resampled to one grid. The mask lies on that grid."
            )
            notices.append(Notice("resampled_slices", message))
        if series.slice_positions_mm is not None and len(series.frames) > 1:
            notices += _create_spacing_notices(np.diff(series.slice_positions_mm))
        if len(series.frames) > 1 and not all(frame.position for frame in series.frames):
            source = "InstanceNumber" if series.slice_positions_mm is None else "SliceLocation"
            message = (
                f"ImagePositionPatient is absent or constant, so the slices were ordered by "
                f"{source}, which does not state the direction from feet to head."
            )
            notices.append(Notice("slice_order_inferred", message))
        return cls(series, _build_geometry(series, shape), notices, transforms)

    def resample_slice(self, index: int, hu: np.ndarray) -> np.ndarray:
        """Return the decoded frame `hu` `[row, column]` of slice `index` on the common grid."""
        if self.transforms is None:
            return hu
        import cv2

        return cv2.warpAffine(
            hu.clip(AIR_HU),
            self.transforms[index],
            self.geometry.shape[:0:-1],
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=(AIR_HU,),
        )


def _sort_slices(series: Series) -> tuple[Series, int]:
    """Sort ascending along the slice normal, as ITK does, and keep one frame per position.

    Returns:
        The sorted series, and the number of positions that had different images.
    """
    frames, sort_keys = series.frames, series.slice_positions_mm
    if sort_keys is None:
        numbers = [get_number(frame.file.header, "InstanceNumber") for frame in frames]
        is_numbered = None not in numbers and len(set(numbers)) > 1 and series.file.shape[0] == 1
        sort_keys = np.array(numbers) if is_numbered else np.arange(len(numbers))
    order = np.argsort(sort_keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(sort_keys[order]) > POSITION_TOLERANCE_MM) + 1)
    check_shape((len(groups), *series.file.shape[1:]))
    if len(groups) == len(frames):
        return Series([frames[index] for index in order]), 0

    acquisitions = [get_text(frame.file.header, "AcquisitionNumber") for frame in frames]
    acquisition_sizes = Counter(acquisitions)

    def get_priority(index: int) -> tuple[int, str, float]:
        """Prefer the longest acquisition, so that the result does not depend on file names."""
        instance_number = get_number(frames[index].file.header, "InstanceNumber") or 0
        return acquisition_sizes[acquisitions[index]], acquisitions[index], -instance_number

    selected_frames, overlap_count = [], 0
    for group in groups:
        best = max(group, key=get_priority)
        selected_frames.append(frames[best])
        if len(group) > 1:
            reference = decode_frame(frames[best])
            repeats = (decode_frame(frames[index]) for index in group if index != best)
            overlap_count += any(not np.array_equal(reference, repeat) for repeat in repeats)
    if 2 * overlap_count >= len(groups):
        raise InputError(f"the series {FOUR_DIMENSIONAL_REASON}")
    return Series(selected_frames), overlap_count


def _get_plane_directions(frame: Frame) -> np.ndarray:
    """Return the unit vectors `[2, 3]` of increasing column and increasing row, in LPS."""
    directions = np.reshape(frame.orientation or DEFAULT_ORIENTATION, (2, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _fit_common_grid(series: Series) -> tuple[Series, tuple[int, ...], np.ndarray | None]:
    """Find a grid with the finest pixel spacing that covers every slice's field of view.

    Returns:
        The series with its frames' geometry on that grid, the shape, and `SliceStack.transforms`.
    """
    frames, positions_mm = series.frames, series.slice_positions_mm
    shape: tuple[int, ...] = (len(frames), *series.file.shape[1:])
    has_geometry = all(frame.position and frame.pixel_spacing for frame in frames)
    if len(frames) < 2 or positions_mm is None or not has_geometry:
        return series, shape, None
    directions = _get_plane_directions(frames[0])
    origins = np.array([frame.position for frame in frames])
    pixel_spacings = np.array([frame.pixel_spacing for frame in frames])[:, ::-1]  # x, y
    sizes = np.array([frame.file.shape[:0:-1] for frame in frames])
    finest = int(pixel_spacings.prod(axis=1).argmin())

    # Gantry tilt shifts the in-plane origin linearly with position; a new field of view does not.
    in_plane_origins = origins @ directions.T
    shifts, spacings = np.diff(in_plane_origins, axis=0), np.diff(positions_mm)[:, None]
    residuals = shifts - np.median(shifts / spacings, axis=0) * spacings
    is_inlier = (np.abs(residuals) < _IN_PLANE_TOLERANCE_MM).all(axis=1)
    shear = np.zeros(2)
    if is_inlier.any():
        shear = shifts[is_inlier].sum(axis=0) / spacings[is_inlier].sum()
    offsets = in_plane_origins - in_plane_origins[finest]
    offsets -= np.outer(positions_mm - positions_mm[finest], shear)
    if (
        all(are_close(frame.pixel_spacing, frames[0].pixel_spacing) for frame in frames)
        and (sizes == sizes[0]).all()
        and (np.abs(offsets) < pixel_spacings + _IN_PLANE_TOLERANCE_MM).all()
    ):
        return series, shape, None

    target_spacing = pixel_spacings[finest]
    first_index = np.rint(offsets.min(axis=0) / target_spacing)
    last_index = np.rint((offsets + (sizes - 1) * pixel_spacings).max(axis=0) / target_spacing)
    shape = (len(frames), *(int(length) for length in (last_index - first_index + 1)[::-1]))
    check_shape(shape)
    translations = first_index * target_spacing - offsets
    transforms = np.zeros((len(frames), 2, 3))
    transforms[:, [0, 1], [0, 1]] = target_spacing / pixel_spacings
    transforms[:, :, 2] = translations / pixel_spacings
    resampled_frames = [
        replace(frame, position=tuple(origin), pixel_spacing=frames[finest].pixel_spacing)
        for frame, origin in zip(
            frames, (origins + translations @ directions).tolist(), strict=True
        )
    ]
    return Series(resampled_frames), shape, transforms


def _build_geometry(series: Series, shape: tuple[int, ...]) -> ImageGeometry:
    first, last, positions_mm = series.frames[0], series.frames[-1], series.slice_positions_mm
    has_slice_spacing = positions_mm is not None and shape[0] > 1
    affine = np.eye(4)
    affine[:3, :2] = _get_plane_directions(first).T * (first.pixel_spacing or (1, 1))[::-1]
    affine[:3, 2] = series.normal
    affine[:3, 3] = first.position or 0
    if has_slice_spacing:
        affine[:3, 2] *= series.length_mm / (shape[0] - 1)
        if first.position and last.position:
            affine[:3, 2] = np.subtract(last.position, first.position) / (shape[0] - 1)
    elif shape[0] == 1 and first.slice_thickness_mm:  # a single slice extends over its thickness
        affine[:3, 2] *= first.slice_thickness_mm
        has_slice_spacing, positions_mm = True, None
    has_spacing = has_slice_spacing and first.pixel_spacing is not None
    return ImageGeometry(
        shape,
        affine,
        has_spacing=has_spacing,
        has_orientation=first.orientation is not None,
        positions=positions_mm if has_spacing else None,
    )


def _create_spacing_notices(spacings_mm: np.ndarray) -> list[Notice]:
    median_mm = float(np.median(spacings_mm))
    gaps = np.flatnonzero(spacings_mm > MIN_GAP_RATIO * median_mm)
    notices = []
    if gaps.size:
        listing = ", ".join(
            f"{spacings_mm[gap]:.1f} mm after slice {gap}"
            for gap in sorted(gaps, key=lambda gap: -spacings_mm[gap])[:_MAX_LISTED_GAPS]
        )
        if gaps.size > _MAX_LISTED_GAPS:
            listing += f" and {gaps.size - _MAX_LISTED_GAPS} more"
        message = (
            f"Slices are missing: the median slice spacing is {median_mm:.3g} mm, but there is a "
            f"gap of {listing}. Volumes and mask files fill a gap with the adjacent slices."
        )
        notices.append(Notice("missing_slices", message))
    if np.ptp(spacings_mm) > _SPACING_TOLERANCE_FRACTION * median_mm + _SPACING_TOLERANCE_MM:
        message = (
            "The slice spacing is non-uniform. Each slice counts up to halfway to its neighbours, "
            "and mask files repeat it on a uniform grid."
        )
        notices.append(Notice("uneven_steps", message))
    return notices
