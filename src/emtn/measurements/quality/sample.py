"""A downsampled copy of a scan and its masks, on which the quality checks run."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from emtn.core.findings import ParentRegion, select_findings
from emtn.core.tissues import get_lesion_mask, get_lung_mask
from emtn.measurements.result import Result
from emtn.preprocessing.intensity import WATER_LEVEL

_PIXEL_MM = 3.0
_MAX_SLICE_COUNT = 64
_SLICE_MARGIN_FRACTION = 0.25  # of the lung's length, sampled beyond each end of the mask


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QualitySample:
    """Up to 64 axial slices of the body, at about 3 mm. Arrays are `[slice, row, column]`.

    Attributes:
        hu: int16 densities, clipped to [-1000, 150]. Estimated if the scan has only grey levels.
        labels: uint8 values of the tissue mask.
        pleural_findings: Boolean masks of the findings outside the lung, by key.
        pixel_mm: The pixel size. Estimated if the scan has no spacing.
        midline: The column of the body's midline.
        in_hu: Whether `hu` is calibrated.
        slice_indices: The index of each slice in the axial view of the scan.
    """

    hu: np.ndarray
    labels: np.ndarray
    pleural_findings: dict[str, np.ndarray]
    pixel_mm: float
    midline: float
    in_hu: bool
    slice_indices: np.ndarray

    @classmethod
    def from_result(cls, result: Result) -> Self:
        """Sample a result that has its analysis context."""
        context = result.require_context()
        transform = context.prediction.transform
        box, source_pixel_mm = transform.body_box, transform.slice_pixel_mm2**0.5
        stride = max(1, round(_PIXEL_MM / source_pixel_mm))
        height, width = (size // stride for size in box.shape)
        indices = _select_slices(context.slice_pixel_counts.any(axis=1))

        def downsample_slice(index: int) -> np.ndarray:
            plane = box.crop(context.scan.axial[index])[: height * stride, : width * stride]
            plane = np.ascontiguousarray(plane)
            plane = cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA)
            return transform.crop_resize.window.apply(plane)

        def sample_labels(axial: np.ndarray) -> np.ndarray:
            centres = slice(stride // 2, None, stride)
            return box.crop(axial)[:, centres, centres][indices, :height, :width]

        levels = np.stack(list(map(downsample_slice, indices)))
        return cls(
            hu=(levels * np.float32(1000 / WATER_LEVEL) - 1000).astype(np.int16),
            labels=sample_labels(context.mask.axial),
            pleural_findings={
                spec.key: sample_labels(result.label_maps[spec.key].axial) > 0
                for spec in select_findings(result.label_maps)
                if spec.parent is ParentRegion.OUTSIDE_LUNG
            },
            pixel_mm=source_pixel_mm * stride,
            midline=(transform.midline - box.left) / stride,
            in_hu=context.scan.in_hu,
            slice_indices=indices,
        )

    @cached_property
    def lung(self) -> np.ndarray:
        """The lung mask, including lesions."""
        return get_lung_mask(self.labels)

    @cached_property
    def lesion(self) -> np.ndarray:
        """GGO and consolidation."""
        return get_lesion_mask(self.labels)

    @cached_property
    def healthy_lung(self) -> np.ndarray:
        """The lung mask without lesions."""
        return self.lung & ~self.lesion

    @cached_property
    def parenchyma_hu(self) -> float:
        """The median density of `healthy_lung`, or of `lung` if all of it is lesion."""
        region = self.healthy_lung if self.healthy_lung.any() else self.lung
        return float(np.median(self.hu[region]))

    def compute_percent_of_lung(self, region: np.ndarray) -> float:
        """Return the volume of the boolean array `region` as a percentage of the lung's."""
        return 100 * np.count_nonzero(region) / np.count_nonzero(self.lung)


def _select_slices(has_lung: np.ndarray) -> np.ndarray:
    first, last = np.flatnonzero(has_lung)[[0, -1]]
    margin = np.ceil(_SLICE_MARGIN_FRACTION * (last - first))
    start, end = max(0, first - margin), min(len(has_lung) - 1, last + margin)
    return np.unique(np.linspace(start, end, _MAX_SLICE_COUNT).round().astype(int))
