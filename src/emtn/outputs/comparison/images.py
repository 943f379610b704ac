"""Matched slices with vector overlays, and a projection of new, persisting and resolved lesion."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from emtn.core.label_map import LabelMap
from emtn.core.tissues import GGO, get_lesion_mask, get_lung_mask
from emtn.longitudinal.matching import LesionChangeStatus, Matching, RegisteredTimepoint
from emtn.longitudinal.resampled_lung import VOXEL_MM, dilate_mask, sample_nearest
from emtn.outputs.layers import TISSUE_BITS, Layer, build_layers, get_label_dtype, set_layer_bit
from emtn.outputs.redaction import blank_outside_body
from emtn.outputs.rendering import (
    apply_window,
    compute_image_size,
    encode_jpeg_url,
    find_contours,
)


def _create_change_layer(value: int, name: str, color: tuple[int, int, int]) -> Layer:
    return Layer(replace(GGO, key=name.lower(), name=name, colour=color), 0.35, 0xFF, value, value)


# The colors differ from those of the tissues, which are shown beside them.
_NEW = _create_change_layer(1, "New", (232, 62, 140))
_PERSISTING = _create_change_layer(2, "Persisting", (140, 150, 255))
_RESOLVED = _create_change_layer(3, "Resolved", (60, 235, 170))
CHANGE_LAYERS = (_NEW, _PERSISTING, _RESOLVED)

_IMAGE_SIDE = 440
_MARGIN_MM = 10
_MASK_GRAY_LEVELS = np.array([20, 60, 60, 60], np.uint8)  # by tissue, for a result without its CT
_MASK_SIGMA_PIXELS = 1.2

_PROJECTION_SIGMA_VOXELS = 0.6
_BACKGROUND_GRAY, _LUNG_GRAY_RANGE = 14, 75
_ATTENUATION_LENGTH_MM, _MAX_OPACITY = 12, 0.9


class Overlay(NamedTuple):
    """The contours of one layer, as an SVG path in the pixels of its image."""

    layer: Layer
    path: str


class SliceImage(NamedTuple):
    """A JPEG data URL of (width, height) `size`, and its non-empty overlays in drawing order."""

    url: str
    size: tuple[int, int]
    overlays: list[Overlay]


class MatchedImages(NamedTuple):
    """One slice of each scan, and the later one again with the lesion changes."""

    earlier: SliceImage
    later: SliceImage
    change: SliceImage


def render_matched_slices(matching: Matching) -> list[MatchedImages]:
    """Render each pair of `matching.plane_pairs`, undeformed and at one scale."""
    earlier, later = matching.earlier, matching.later
    max_shape = np.maximum(earlier.change_map.shape, later.change_map.shape)
    extent_mm = VOXEL_MM * max_shape[1:] + 2 * _MARGIN_MM
    width, height = size = compute_image_size(extent_mm, _IMAGE_SIDE)
    pixel_offsets = np.indices((height, width)) - np.reshape((height - 1, width - 1), (2, 1, 1)) / 2
    voxel_offsets = pixel_offsets * extent_mm.max() / _IMAGE_SIDE / VOXEL_MM
    earlier_layers, later_layers = build_layers(earlier.result), build_layers(later.result)
    resolved = earlier.change_map == LesionChangeStatus.UNMATCHED
    new = later.change_map == LesionChangeStatus.UNMATCHED
    new |= dilate_mask(new, 1) & (later.change_map == 0)  # the native mask has a finer boundary

    def label_changes(points: np.ndarray, is_lesion: np.ndarray) -> np.ndarray:
        # Every second pixel is enough for the resampled voxels.
        earlier_points = later.transform(points[:, ::2, ::2])
        is_resolved = _smooth_mask(sample_nearest(resolved, earlier_points), size)
        is_new = _smooth_mask(sample_nearest(new, points), size)
        status = sample_nearest(later.change_map, points)
        is_covered = status != LesionChangeStatus.OUTSIDE_FIELD_OF_VIEW
        conditions = [is_lesion & is_new, is_lesion & is_covered, ~is_lesion & is_resolved]
        return np.select(conditions, [layer.min_value for layer in CHANGE_LAYERS])

    images = []
    for earlier_plane, later_plane in matching.plane_pairs:
        earlier_points = _compute_sample_points(earlier, earlier_plane, voxel_offsets)
        later_points = _compute_sample_points(later, later_plane, voxel_offsets)
        earlier_url, earlier_labels = _sample_slice(earlier, earlier_layers, earlier_points)
        later_url, later_labels = _sample_slice(later, later_layers, later_points)
        changes = label_changes(later_points, get_lesion_mask(later_labels & TISSUE_BITS))
        images.append(
            MatchedImages(
                SliceImage(earlier_url, size, _trace_overlays(earlier_labels, earlier_layers)),
                SliceImage(later_url, size, _trace_overlays(later_labels, later_layers)),
                SliceImage(later_url, size, _trace_overlays(changes, CHANGE_LAYERS)),
            )
        )
    return images


def render_change_projection(matching: Matching) -> str:
    """Return a frontal projection of the lesion changes in `matching`, as a JPEG data URL.

    The background is the later scan's lungs.
    """
    change_map = matching.later.change_map
    resolved = np.zeros(change_map.shape, bool)
    axes = zip(matching.resolved_points, change_map.shape, strict=True)
    resolved[tuple(np.rint(axis).astype(int).clip(0, length - 1) for axis, length in axes)] = True
    size = compute_image_size(change_map.shape[::2], _IMAGE_SIDE)

    def project_thickness_mm(mask: np.ndarray) -> np.ndarray:
        thickness = VOXEL_MM * np.count_nonzero(mask, axis=1)[::-1].astype(np.float32)
        smoothed = cv2.GaussianBlur(thickness, (0, 0), _PROJECTION_SIGMA_VOXELS)
        return cv2.resize(smoothed, size)[..., None]

    lung_mm = project_thickness_mm(get_lung_mask(matching.later.volume.labels))
    gray = _BACKGROUND_GRAY + _LUNG_GRAY_RANGE * np.sqrt(lung_mm / lung_mm.max())
    thickness_mm = {
        _NEW: project_thickness_mm(change_map == LesionChangeStatus.UNMATCHED),
        _PERSISTING: project_thickness_mm(change_map == LesionChangeStatus.PERSISTING),
        _RESOLVED: project_thickness_mm(resolved),
    }
    total_mm = sum(thickness_mm.values(), np.float32(1e-3))
    color = (
        sum(mm * np.array(layer.segment.colour) for layer, mm in thickness_mm.items()) / total_mm
    )
    opacity = _MAX_OPACITY * (1 - np.exp(-total_mm / _ATTENUATION_LENGTH_MM))
    return encode_jpeg_url((gray + opacity * (color - gray)).round().astype(np.uint8))


def _compute_sample_points(
    timepoint: RegisteredTimepoint, plane: int, offsets: np.ndarray
) -> np.ndarray:
    """Return resampled coordinates `[3, row, column]`, at `offsets` from the plane's center."""
    center = (np.reshape(timepoint.change_map.shape[1:], (2, 1, 1)) - 1) / 2
    return np.array([np.full(offsets.shape[1:], plane), *(center + offsets)], np.float32)


def _sample_slice(
    timepoint: RegisteredTimepoint, layers: list[Layer], points: np.ndarray
) -> tuple[str, np.ndarray]:
    """Sample the acquired slice nearest to `points`: return its JPEG URL and packed labels."""
    volume, context = timepoint.volume, timepoint.result.context
    grid, index = volume.mask.grid, volume.axial_slices[int(points[0, 0, 0])]
    rows, columns = (
        ((VOXEL_MM * points[axis] + volume.corner_mm[axis]) / grid.axial_spacing[axis]).astype("f4")
        for axis in (1, 2)
    )

    def sample_label_map(label_map: LabelMap) -> np.ndarray:
        if grid is not timepoint.result.label_maps["mask"].grid:  # registered in another pose
            label_map = LabelMap(label_map.array, grid, label_map.classes)
        return cv2.remap(label_map.get_axial_slice(index), columns, rows, cv2.INTER_NEAREST)

    tissues = sample_label_map(volume.mask)
    labels = tissues.astype(get_label_dtype(layers))
    for layer in layers:
        if layer.label_map:
            set_layer_bit(labels, layer, sample_label_map(layer.label_map))
    if context is None:
        return encode_jpeg_url(_MASK_GRAY_LEVELS[tissues]), labels
    values = grid.to_axial(context.scan.voxels)[index].copy()
    blank_outside_body(values, volume.mask.axial[index], in_hu=context.scan.in_hu)
    gray = apply_window(values) if context.scan.in_hu else values
    return encode_jpeg_url(cv2.remap(gray, columns, rows, cv2.INTER_LINEAR)), labels


def _trace_overlays(labels: np.ndarray, layers: Iterable[Layer]) -> list[Overlay]:
    overlays = []
    for layer in layers:
        contours = find_contours(layer.select_voxels(labels))
        subpaths = (
            "M" + " ".join(map(str, contour.ravel().tolist())) + "z" for contour in contours
        )
        if contours:
            overlays.append(Overlay(layer, "".join(subpaths)))
    return overlays


def _smooth_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    resized = cv2.resize(mask.astype(np.float32), size)
    return cv2.GaussianBlur(resized, (0, 0), _MASK_SIGMA_PIXELS) > 0.5
