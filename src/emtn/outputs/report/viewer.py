"""The view model of viewer.html, and the data for its scripts."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emtn.core.lobes import LOBES
from emtn.core.tissues import TISSUES
from emtn.outputs.layers import LESION_LAYERS, LOBE_BITS, LOBE_SHIFT, Layer
from emtn.outputs.navigation import VoxelIndex
from emtn.outputs.planes import PlaneExtractor
from emtn.outputs.rendering import encode_jpeg_url
from emtn.outputs.report.volume import PackedVolume, build_window_tables

_MAX_FILE_NAME_LENGTH = 80
_PROFILE_SLICE_COUNT = 24  # sampled for the coronal and sagittal profiles


class StaticView(NamedTuple):
    """A view as it is shown before the scripts have run, or without them.

    Attributes:
        name: "Axial", "Coronal" or "Sagittal".
        image_url: A JPEG data URL.
        directions: Patient directions at the left, right, top and bottom edge, or empty.
    """

    name: str
    image_url: str
    directions: str


class Profile(NamedTuple):
    """The chart under the slider: area by tissue, for each plane of one view.

    Attributes:
        length: The number of planes.
        paths: SVG paths by tissue key, one unit wide per plane and at most one unit high.
        start: The label of the first plane.
        end: The label of the last plane.
    """

    length: int
    paths: dict[str, str]
    start: str
    end: str


def render_static_views(planes: PlaneExtractor, voxel: VoxelIndex) -> list[StaticView]:
    """Render the axial plane through `voxel` and, if `planes.can_reslice`, the other two."""
    sections = [("Axial", planes.extract_axial(voxel.slice), "RLAP")]
    if planes.can_reslice:
        sections.append(("Coronal", planes.extract_coronal(voxel.row), "RLHF"))
        sections.append(("Sagittal", planes.extract_sagittal(voxel.column), "APHF"))
    return [
        StaticView(name, encode_jpeg_url(plane.draw_overlay()), directions * planes.has_directions)
        for name, plane, directions in sections
    ]


@dataclass(frozen=True)
class Viewer:
    """The viewer of one report."""

    planes: PlaneExtractor
    volume: PackedVolume
    initial_voxel: VoxelIndex

    def format_target(self, target: VoxelIndex | int) -> str:
        """Format a voxel or an axial slice index as the value of a `data-target` attribute.

        Returns:
            The index into the embedded slices and, for a voxel, its y and x in pixels.
        """
        if isinstance(target, int):
            return str(np.abs(np.subtract(self.volume.slice_indices, target)).argmin())
        y, x = self.planes.convert_to_pixels(target.row, target.column)
        return f"{self.format_target(target.slice)} {y:.3f} {x:.3f}"

    def get_slice_name(self, axial_index: int) -> str:
        """Return the text that identifies the slice `axial_index` in the status bar."""
        record = self.planes.context.describe_slice(axial_index)
        file_name = (record.file or "")[-_MAX_FILE_NAME_LENGTH:]
        if self.planes.result.scan.slice_count == 1:
            return file_name
        key_label = "key slice" if axial_index in self._key_slices else ""
        instance = "" if record.instance_number is None else f"instance {record.instance_number}"
        return " · ".join(filter(None, [f"Slice {record.index}", key_label, instance, file_name]))

    def build_profiles(self) -> list[Profile]:
        """Return the profile of each view, in the order axial, coronal, sagittal."""
        planes, indices = self.planes, self.volume.slice_indices
        pixel_counts = planes.context.slice_pixel_counts[indices]
        # The tissue values are nested, so each area includes the tissues drawn over it.
        areas = [pixel_counts[:, column:].sum(axis=1) for column in range(len(TISSUES))]
        ends = ("Head", "Feet") if planes.grid.has_orientation else ("First", "Last")
        profiles = [_build_profile(areas, *ends)]
        if planes.can_reslice:
            sample = indices[:: math.ceil(len(indices) / _PROFILE_SLICE_COUNT)]
            masks = np.stack([planes.box.crop(planes.context.mask.axial[n]) for n in sample])
            depths = [(masks >= t.value).view(np.uint8).sum(0, np.uint8) for t in TISSUES]
            rows, columns = planes.sampled_voxels
            coronal = [depth.sum(axis=1)[rows - planes.box.top] for depth in depths]
            sagittal = [depth.sum(axis=0)[columns - planes.box.left] for depth in depths]
            profiles.append(_build_profile(coronal, "Anterior", "Posterior"))
            sides = ("Right", "Left") if planes.has_directions else ("", "")
            profiles.append(_build_profile(sagittal, *sides))
        return profiles

    def build_attention_path(self) -> str:
        """Return an SVG path of the attention weights, in the units of `Profile.paths`."""
        weights = self.planes.context.prediction.slice_weights
        return _build_step_path(weights[self.volume.slice_indices])

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON data that `Volume.decode` in volume.js takes."""
        planes, volume = self.planes, self.volume
        return {
            "size": [planes.resliced_height, *planes.size[::-1]],
            "pixelMm": planes.pixel_mm if planes.grid.has_spacing else None,
            "slices": [
                {
                    "name": self.get_slice_name(index),
                    "z": planes.get_slice_y(index),
                    "byteLengths": byte_lengths,
                }
                for index, byte_lengths in zip(
                    volume.slice_indices, volume.byte_lengths, strict=True
                )
            ],
            "initialTarget": self.format_target(self.initial_voxel),
            "windows": list(build_window_tables(planes.scan.in_hu).values()),
            "bytesPerLabel": planes.label_dtype.itemsize,
            "layers": [_describe_layer(layer) for layer in planes.layers],
            "lobeBits": LOBE_BITS,
            "lobeShift": LOBE_SHIFT,
            "lobeNames": [None, *(lobe.name for lobe in LOBES)],
        }

    @cached_property
    def _key_slices(self) -> set[int]:
        if self.planes.result.diagnosis is None:
            return set()
        return set(self.planes.context.prediction.key_slices)


def _describe_layer(layer: Layer) -> dict[str, Any]:
    return {
        "key": layer.segment.key,
        "name": layer.segment.name,
        "color": layer.segment.colour,
        "fillOpacity": layer.fill_opacity,
        "bits": layer.bits,
        "minValue": layer.min_value,
        "maxValue": layer.max_value,
        "isLesion": layer in LESION_LAYERS,
        "isOptional": layer.is_optional,
    }


def _build_profile(areas: list[np.ndarray], start: str, end: str) -> Profile:
    """`areas` has one array `[plane]` for each of `TISSUES`."""
    max_area = max(areas[0].max(), 1)
    paths = {
        tissue.key: _build_step_path(area / max_area)
        for tissue, area in zip(TISSUES, areas, strict=True)
    }
    return Profile(len(areas[0]), paths, start, end)


def _build_step_path(heights: np.ndarray) -> str:
    return "M0 1" + "".join(f"V{1 - height:.3f}h1" for height in heights.tolist()) + "V1z"
