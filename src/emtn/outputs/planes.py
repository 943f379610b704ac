"""Axial, coronal and sagittal planes through the lungs and the tissue around them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from emtn.measurements.result import Result
from emtn.outputs.layers import LOBE_SHIFT, Layer, build_layers, get_label_dtype, set_layer_bit
from emtn.outputs.redaction import blank_outside_body
from emtn.outputs.rendering import (
    apply_window,
    blend_heatmap,
    compute_image_size,
    draw_layers,
    resize_image,
    resize_labels,
)
from emtn.preprocessing.roi import BoundingBox

# Around the lung mask, along slices, rows and columns: enough to show dense lung or fluid that
# the mask has missed.
_MARGINS_MM = (40, 40, 25)
_MIN_SIDE_PIXELS = 256
_MIN_RESLICE_SLICE_COUNT = 8
_MAX_ASPECT_RATIO = 3  # height over width; a larger ratio indicates a wrong spacing


class Plane(NamedTuple):
    """A 2D section with square pixels.

    Attributes:
        values: HU or gray levels, `[row, column]`.
        labels: Packed labels (see `emtn.outputs.layers`), same shape.
        in_hu: Whether `values` are in HU.
        layers: The layers that are visible by default, in drawing order.
    """

    values: np.ndarray
    labels: np.ndarray
    in_hu: bool
    layers: list[Layer]

    @property
    def gray(self) -> np.ndarray:
        """uint8 gray levels, in the lung window for HU."""
        return apply_window(self.values) if self.in_hu else self.values

    def draw_overlay(self, line_width: int = 1) -> np.ndarray:
        """Return uint8 RGB `[row, column, 3]`, with layer outlines of `line_width` pixels."""
        return draw_layers(self.gray, self.labels, self.layers, line_width)


class PlaneExtractor:
    """Extracts display planes from a result without copying any volume.

    Slice, row and column indices refer to the scan's axial view.

    Example:
        planes = PlaneExtractor(result, 256)
        thumbnail = encode_jpeg(planes.extract_axial(40).draw_overlay())
    """

    def __init__(self, result: Result, max_side: int, *, upsample: bool = False) -> None:
        """Crop the planes to the lungs of `result`.

        Args:
            result: Must have its context, so not a loaded result.
            max_side: Upper bound on the longer side of an axial image, in pixels.
            upsample: Use `max_side` even where the scan has fewer pixels.

        Raises:
            InputError: If `result` has no context.
        """
        self.result, self.context = result, result.require_context()
        self.scan, self.grid = self.context.scan, self.context.scan.grid
        native_side = max(*self.box.shape, _MIN_SIDE_PIXELS)
        self._side = max_side if upsample else min(max_side, native_side)
        self.layers = build_layers(result)
        self.default_layers = [layer for layer in self.layers if not layer.is_optional]
        self.label_dtype = get_label_dtype(self.layers)

    def extract_axial(self, index: int, *, with_anatomy: bool = False) -> Plane:
        """Extract slice `index`. `with_anatomy` adds lobes and optional layers to its labels."""
        labels = self.extract_labels((index, self._rows, self._columns))
        if with_anatomy:
            self._add_anatomy(labels, index)
        values = resize_image(self.scan.axial[index, self._rows, self._columns], self.size)
        labels = resize_labels(labels, self.size)
        blank_outside_body(values, labels, in_hu=self.scan.in_hu)
        return Plane(values, labels, self.scan.in_hu, self.default_layers)

    def extract_coronal(self, row: int) -> Plane:
        """Extract the coronal plane at `row`: head at the top, patient's right on the left."""
        return self._reslice((row, self._columns), self.size[0])

    def extract_sagittal(self, column: int) -> Plane:
        """Extract the sagittal plane at `column`: head at the top, anterior on the left."""
        return self._reslice((self._rows, column), self.size[1])

    def extract_labels(self, key: tuple) -> np.ndarray:
        """Return new packed labels of the default layers at `key`, an index into the axial view."""
        labels = self.context.mask.axial[key].astype(self.label_dtype, order="C")
        for layer in self.default_layers:
            if layer.label_map:
                set_layer_bit(labels, layer, layer.label_map.axial[key])
        return labels

    def draw_heatmap(self, index: int) -> np.ndarray:
        """Return slice `index` under its Grad-CAM++ heatmap, as uint8 RGB."""
        from emtn.inference.predictor import compute_slice_heatmap

        heatmap = self.box.crop(compute_slice_heatmap(self.scan, self.context.prediction, index))
        return blend_heatmap(self.extract_axial(index).gray, resize_image(heatmap, self.size))

    def convert_to_pixels(self, row: float, column: float) -> tuple[float, float]:
        """Return the (y, x) of the center of voxel (`row`, `column`) in axial image pixels."""
        (width, height), box = self.size, self.box
        return (
            (row - box.top + 0.5) * height / box.shape[0],
            (column - box.left + 0.5) * width / box.shape[1],
        )

    def get_slice_y(self, index: int) -> float:
        """Return the y of slice `index`'s center on a coronal or sagittal image, in pixels."""
        return float(self._slice_ys[abs(index - self.slice_indices[0])])

    def interpolate_slice_indices(self, ys: np.ndarray) -> np.ndarray:
        """Return fractional slice indices for `ys`: the inverse of `get_slice_y`."""
        return np.interp(ys, self._slice_ys, self.slice_indices)

    @cached_property
    def box(self) -> BoundingBox:
        """The in-plane crop: the lungs with their margins, within the body."""
        transform, lung = self.context.prediction.transform, self.context.lung_box
        body, midline = transform.body_box, transform.midline
        row_margin, column_margin = body.shape
        if self.grid.has_spacing and not self.result.scan.partly_covered:
            margins = _MARGINS_MM[1:] / self.grid.axial_spacing[1:]
            row_margin, column_margin = margins.astype(int).tolist()
        # Symmetric about the midline, because a fully consolidated lung may have no mask.
        half_width = max(midline - lung.left, lung.right - midline) + column_margin
        return BoundingBox(
            min(lung.top, max(body.top, lung.top - row_margin)),
            max(lung.bottom, min(body.bottom, lung.bottom + row_margin)),
            min(lung.left, max(body.left, round(midline - half_width))),
            max(lung.right, min(body.right, round(midline + half_width))),
        )

    @cached_property
    def slice_indices(self) -> np.ndarray:
        """The slices near the lungs, from head to feet. Without orientation: all, in order."""
        indices = np.arange(len(self.grid.input_indices))
        if not self.grid.has_orientation:
            return indices
        if self.grid.has_spacing:
            positions = self._slice_positions_mm
            lung_positions = positions[self.context.slice_pixel_counts.any(axis=1)]
            low, high = lung_positions[0] - _MARGINS_MM[0], lung_positions[-1] + _MARGINS_MM[0]
            indices = indices[(positions >= low) & (positions <= high)]
        return indices[::-1]

    @cached_property
    def size(self) -> tuple[int, int]:
        """The (width, height) of an axial image, in pixels."""
        return compute_image_size(self._extent_mm, self._side)

    @cached_property
    def sampled_voxels(self) -> tuple[np.ndarray, np.ndarray]:
        """The voxel row of each row of an axial image's labels, and the column of each column."""
        rows, columns = (
            resize_labels(np.arange(span.start, span.stop, dtype=np.int32)[None], (length, 1))[0]
            for span, length in zip((self._rows, self._columns), self.size[::-1], strict=True)
        )
        return rows, columns

    @property
    def pixel_mm(self) -> float:
        """The pixel size of every plane. Its unit is unknown for a scan without spacing."""
        return float(self._extent_mm.max() / max(self.size))

    @cached_property
    def resliced_height(self) -> int:
        """The height of a coronal or sagittal image, in pixels."""
        return max(1, round(self._slice_ys[-1] + self._slice_ys[0]))

    @property
    def has_directions(self) -> bool:
        """Whether the patient's directions, including left and right, are known."""
        return self.result.sides is not None

    @property
    def can_reslice(self) -> bool:
        """Whether the geometry allows coronal and sagittal planes."""
        return (
            self.grid.has_orientation
            and self.grid.has_spacing
            and len(self.slice_indices) >= _MIN_RESLICE_SLICE_COUNT
            and self.resliced_height <= _MAX_ASPECT_RATIO * max(self.size)
        )

    def _add_anatomy(self, labels: np.ndarray, index: int) -> None:
        if lobe_map := self.result.lobe_map:
            labels |= self.box.crop(lobe_map.get_axial_slice(index)) * np.uint8(1 << LOBE_SHIFT)
        for layer in self.layers:
            if layer.is_optional and layer.label_map:
                set_layer_bit(labels, layer, self.box.crop(layer.label_map.get_axial_slice(index)))

    def _reslice(self, line_key: tuple, width: int) -> Plane:
        """Interpolate along the slice axis. `line_key` indexes one line of an axial slice."""
        volume, size = self.scan.axial, (width, self.resliced_height)
        indices = self.interpolate_slice_indices(np.arange(self.resliced_height) + 0.5)
        lower, upper = np.floor(indices).astype(int), np.ceil(indices).astype(int)
        weights = (indices - lower).astype(np.float32)[:, None]
        values = volume[lower, *line_key] * (1 - weights) + volume[upper, *line_key] * weights
        labels = self.extract_labels((indices.round().astype(int), *line_key))
        return Plane(
            resize_image(values.round().astype(volume.dtype), size),
            resize_labels(labels, size),
            self.scan.in_hu,
            self.default_layers,
        )

    @property
    def _rows(self) -> slice:
        return slice(self.box.top, self.box.bottom)

    @property
    def _columns(self) -> slice:
        return slice(self.box.left, self.box.right)

    @cached_property
    def _extent_mm(self) -> np.ndarray:
        return self.grid.axial_spacing[1:] * self.box.shape

    @cached_property
    def _slice_positions_mm(self) -> np.ndarray:
        """Of every slice, relative to the first. The unit is unknown without spacing."""
        positions = self.context.prediction.transform.slice_positions_mm
        if positions is None:
            return np.arange(len(self.grid.input_indices)) * self.grid.axial_spacing[0]
        return positions

    @cached_property
    def _slice_ys(self) -> np.ndarray:
        positions = self._slice_positions_mm[self.slice_indices]
        return (np.abs(positions - positions[0]) + self.grid.axial_spacing[0] / 2) / self.pixel_mm
