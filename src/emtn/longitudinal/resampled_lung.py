"""The lungs of one scan on an isotropic 2 mm grid, and the filters that registration needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from emtn.core.label_map import LabelMap
from emtn.core.tissues import LUNG

VOXEL_MM = 2.0
VOXEL_ML = VOXEL_MM**3 / 1000
_MARGIN_MM = 16
_SIZE_MULTIPLE = 4  # so that the grid can be halved twice
_MAX_MARGIN_FRACTION = 0.4  # of the field of view, so that a thin slab keeps its centre
_MAX_END_AREA_FRACTION = 0.3  # of the largest slice, on the first or last slice of a whole lung
_MAX_VESSEL_HU = -200
_HEALTHY_MARGIN_VOXELS = 2
_BACKGROUND_SIGMA_VOXELS = 4


@dataclass(frozen=True, eq=False, repr=False)
class ResampledLung:
    """Arrays `[slice, row, column]`, oriented as the axial view. A point is a float index of them.

    Outside the scan's field of view, `labels` is 0 and the other arrays repeat the edge.

    Attributes:
        mask: The tissue mask on the scan's grid.
        labels: That mask, by nearest-neighbour resampling.
        lung: float32: the lung fraction of each voxel.
        hu: float32 mean intensities, or None without the CT.
        corner_mm: The centre of the first voxel, relative to the axial view's first voxel.
        axial_slices: For each plane, the nearest slice of the axial view.
        limits: `[low or high, axis]`: the points at which the field of view truncates the lungs;
            infinite where it does not.
    """

    mask: LabelMap
    labels: np.ndarray
    lung: np.ndarray
    hu: np.ndarray | None
    corner_mm: np.ndarray
    axial_slices: np.ndarray
    limits: np.ndarray

    @classmethod
    def from_mask(cls, mask: LabelMap, hu: np.ndarray | None = None) -> ResampledLung:
        """Resample the lung bounding box, with a margin.

        Args:
            mask: A tissue mask with spacing and at least one lung voxel.
            hu: The intensities, in the voxel order of `mask`.
        """
        geometry, axial = mask.grid, mask.axial
        spacing = geometry.axial_spacing
        positions = [np.arange(size) * mm for size, mm in zip(axial.shape, spacing, strict=True)]
        positions[0] = geometry.slice_positions_mm
        projection = axial.max(axis=0)
        profiles = (axial.max(axis=(1, 2)), projection.max(axis=1), projection.max(axis=0))
        centres = [
            _compute_centres_mm(mm[profile > 0])
            for mm, profile in zip(positions, profiles, strict=True)
        ]
        indices = tuple(
            np.interp(targets, mm, np.arange(len(mm)))
            for targets, mm in zip(centres, positions, strict=True)
        )
        labels = axial[np.ix_(*(np.rint(index).astype(int) for index in indices))]

        limits = np.array([[-np.inf] * 3, [np.inf] * 3])
        slice_areas = np.array([np.count_nonzero(plane) for plane in axial])
        for axis, mm in enumerate(positions):
            for end, direction in ((0, -1), (-1, 1)):
                last = np.flatnonzero(profiles[axis])[end]
                # A mask that ends abruptly is truncated too, as in a padded scan.
                is_abrupt = (
                    axis == 0 and slice_areas[last] > _MAX_END_AREA_FRACTION * slice_areas.max()
                )
                if profiles[axis][end] or is_abrupt:
                    edge_mm = mm[last] + direction * spacing[axis] / 2
                    limits[end, axis] = (edge_mm - centres[axis][0]) / VOXEL_MM
                    indices[axis][direction * (indices[axis] - last) > 0] = last
            planes = np.arange(labels.shape[axis])
            labels.swapaxes(0, axis)[(planes < limits[0, axis]) | (planes > limits[1, axis])] = 0

        return cls(
            mask=mask,
            labels=labels,
            lung=_resample_mean(axial, indices, spacing, max_value=1),
            hu=None if hu is None else _resample_mean(geometry.to_axial(hu), indices, spacing),
            corner_mm=np.array([mm[0] for mm in centres]),
            axial_slices=np.rint(indices[0]).astype(int),
            limits=limits,
        )

    def is_in_view(self, points: np.ndarray, margin: float = 0) -> np.ndarray:
        """Return whether each of `points` `[axis, ...]` is within `limits` by `margin` voxels."""
        margins = np.minimum(margin, _MAX_MARGIN_FRACTION * (self.limits[1] - self.limits[0]))
        axes = zip(points, self.limits[0] + margins, self.limits[1] - margins, strict=True)
        return np.all([(low <= values) & (values <= high) for values, low, high in axes], axis=0)

    @cached_property
    def healthy_lung(self) -> np.ndarray:
        """Boolean: lung at a margin from the pleura and from lesions, which may change."""
        return ~dilate_mask(self.labels != LUNG.value, _HEALTHY_MARGIN_VOXELS)

    @cached_property
    def vessels(self) -> np.ndarray:
        """HU above the local mean, which depends on inspiration; 0 outside `healthy_lung`."""
        assert self.hu is not None
        weights = self.healthy_lung.astype(np.float32)
        density = np.minimum(self.hu, _MAX_VESSEL_HU)
        local_sum = smooth_gaussian(density * weights, _BACKGROUND_SIGMA_VOXELS)
        local_mean = local_sum / (smooth_gaussian(weights, _BACKGROUND_SIGMA_VOXELS) + 1e-6)
        return (density - local_mean) * weights


def _compute_centres_mm(lung_mm: np.ndarray) -> np.ndarray:
    """Return the voxel centres along one axis that span `lung_mm` and the margin."""
    length_mm = np.ptp(lung_mm) + 2 * _MARGIN_MM
    count = _SIZE_MULTIPLE * int(np.ceil(length_mm / VOXEL_MM / _SIZE_MULTIPLE))
    return (lung_mm[0] + lung_mm[-1]) / 2 + (np.arange(count) - (count - 1) / 2) * VOXEL_MM


def _resample_mean(
    axial: np.ndarray,
    indices: tuple[np.ndarray, ...],
    spacing: np.ndarray,
    max_value: int | None = None,
) -> np.ndarray:
    """Return the mean of `axial`, clipped to `max_value`, over 2 mm voxels at `indices`."""
    slices, rows, columns = (slice(int(index[0]), int(index[-1]) + 2) for index in indices)
    maps = np.meshgrid(indices[2] - columns.start, indices[1] - rows.start)
    column_map, row_map = (coordinates.astype(np.float32) for coordinates in maps)
    kernel_size = [2 * int(VOXEL_MM / mm / 2) + 1 for mm in spacing[:0:-1]]

    def resample_plane(plane: np.ndarray) -> np.ndarray:
        clipped = plane if max_value is None else np.minimum(plane, max_value)
        smoothed = cv2.blur(clipped.astype(np.float32, order="C"), kernel_size)
        return cv2.remap(smoothed, column_map, row_map, cv2.INTER_LINEAR)

    planes = np.stack([resample_plane(plane) for plane in axial[slices, rows, columns]])
    distances = np.abs(indices[0][:, None] - slices.start - np.arange(len(planes)))
    weights = (1 - distances / max(1, 0.75 * VOXEL_MM / spacing[0])).clip(0).astype(np.float32)
    return np.tensordot(weights / weights.sum(axis=1, keepdims=True), planes, axes=1)


def smooth_gaussian(volume: np.ndarray, sigma: float) -> np.ndarray:
    """Filter a float32 3D `volume` with an isotropic Gaussian of `sigma` voxels."""
    border = cv2.BORDER_REPLICATE
    planes = np.stack(
        [cv2.GaussianBlur(plane, (0, 0), sigma, borderType=border) for plane in volume]
    )
    length = 2 * int(3 * sigma + 0.5) + 1
    flat = cv2.GaussianBlur(planes.reshape(len(volume), -1), (1, length), sigma, borderType=border)
    return flat.reshape(volume.shape)


def dilate_mask(mask: np.ndarray, iterations: int) -> np.ndarray:
    """Dilate a boolean 3D `mask` by `iterations` voxels.

    Iterations alternate between 6- and 26-connectivity, to approximate a sphere.
    """
    for iteration in range(iterations):
        source, mask = mask, mask.copy()
        for axis in range(3):
            source = mask.copy() if iteration % 2 else source
            target_view, source_view = mask.swapaxes(0, axis), source.swapaxes(0, axis)
            target_view[1:] |= source_view[:-1]
            target_view[:-1] |= source_view[1:]
    return mask


def sample_nearest(volume: np.ndarray, points: Iterable[np.ndarray]) -> np.ndarray:
    """Sample `volume` at `points` `[axis, ...]` by nearest neighbour, replicating its edges."""
    axes = zip(points, volume.shape, strict=True)
    return volume[tuple((values + 0.5).astype(int).clip(0, size - 1) for values, size in axes)]


def sample_linear(volume: np.ndarray, points: Iterable[np.ndarray]) -> np.ndarray:
    """Sample `volume` `[..., slice, row, column]` trilinearly at `points` `[axis, ...]`."""
    depth, height, width = shape = volume.shape[-3:]
    clipped = [values.clip(0, size - 1.001) for values, size in zip(points, shape, strict=True)]
    floors = [np.floor(values) for values in clipped]
    fractions = [values - floor for values, floor in zip(clipped, floors, strict=True)]
    slices, rows, columns = (floor.astype(int) for floor in floors)
    flat = volume.reshape(*volume.shape[:-3], depth * height * width)

    def interpolate_axes(start: np.ndarray, axes: list[tuple[int, np.ndarray]]) -> np.ndarray:
        if not axes:
            return flat.take(start, axis=-1)
        (stride, fraction), *rest = axes
        low = interpolate_axes(start, rest)
        return low + fraction * (interpolate_axes(start + stride, rest) - low)

    axes = list(zip((height * width, width, 1), fractions, strict=True))
    return interpolate_axes((slices * height + rows) * width + columns, axes)
