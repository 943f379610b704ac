"""The voxels that a viewer opens on and that links jump to."""

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from emtn.core.findings import MASS
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import SegmentDescription
from emtn.core.lobes import LOBES
from emtn.core.tissues import CONSOLIDATION, GGO, get_lesion_mask, get_lung_mask
from emtn.measurements.lesions import Lesion
from emtn.measurements.result import AnalysisContext, Result
from emtn.measurements.severity import Severity
from emtn.outputs.planes import PlaneExtractor
from emtn.outputs.text import describe_findings, list_focal_lesions

_MAX_SEARCHED_SLICE_COUNT = 128
_LOBE_VALUES = {lobe.key: lobe.value for lobe in LOBES}


class VoxelIndex(NamedTuple):
    """A voxel of the axial view."""

    slice: int
    row: int
    column: int


def has_only_false_positives(result: Result) -> bool:
    """Return True if `result` has no pneumonia, so its non-focal lesions are false positives."""
    return (
        result.diagnosis is not None
        and result.diagnosis.pneumonia == "absent"
        and result.severity is Severity.NONE
    )


def get_lesion_class(lesion: Lesion) -> SegmentDescription:
    """Return the class that the lesion table shows: mass, or else the predominant tissue."""
    if lesion.focal:
        return MASS.segment
    return GGO if lesion.is_mostly_ggo else CONSOLIDATION


def locate_initial_voxel(planes: PlaneExtractor) -> VoxelIndex:
    """Return the voxel of `planes` to show first: in a lesion, else a finding, else mid-lung."""
    if voxel := locate_max_lesion_area(planes) or next(
        iter(locate_findings(planes).values()), None
    ):
        return voxel
    (index,) = sample_lung_slices(planes.context, 1)
    return _find_interior_voxel(planes, index, get_lung_mask(planes.context.mask.axial[index]))


def locate_max_lesion_area(planes: PlaneExtractor) -> VoxelIndex | None:
    """Return a lesion voxel on the slice of `planes` with most lesion, or None without lesions."""
    if has_only_false_positives(planes.result) or not planes.result.lesion_count:
        return None
    index = int(planes.context.slice_pixel_counts[:, 1:].sum(axis=1).argmax())
    return _find_interior_voxel(planes, index, get_lesion_mask(planes.context.mask.axial[index]))


def locate_findings(planes: PlaneExtractor) -> dict[SegmentDescription, VoxelIndex]:
    """Return a voxel of `planes` on the largest section of each finding of `describe_findings`."""
    result, voxels = planes.result, {}
    for segment in describe_findings(result):
        if segment == MASS.segment:
            largest = max(list_focal_lesions(result), key=lambda lesion: lesion.diameter_mm or 0)
            voxels[segment] = locate_lesion(planes, largest)
        elif label_map := result.label_maps.get(segment.key):
            index = _find_largest_slice(label_map.axial)
            voxels[segment] = _find_interior_voxel(planes, index, label_map.axial[index] > 0)
    return voxels


def locate_lesion(planes: PlaneExtractor, lesion: Lesion) -> VoxelIndex:
    """Return a voxel of `lesion` whose class and lobe are those of its table row.

    The voxel is on `lesion.slice` or, if that slice has none, on the nearest one that has. Only
    the voxels that `planes` displays are candidates; if none matches, it is `centre_voxel`.
    """
    center = convert_to_axial_index(planes.grid, lesion.centre_voxel)
    lesion_map, slice_count = planes.result.label_maps["lesions"], planes.result.scan.slice_count
    number = lesion_map.get_axial_slice(center.slice)[center.row, center.column]
    # Breadth-first from the center slice: each entry is a slice and the steps to take from it.
    queue: deque[tuple[int, tuple[int, ...]]] = deque([(center.slice, (-1, 1))])
    while queue and number:
        index, steps = queue.popleft()
        if not (section := lesion_map.get_axial_slice(index) == number).any():
            continue
        _keep_matching_voxels(planes, lesion, index, section)
        if _sample_displayed_voxels(planes, section).any():
            return _find_interior_voxel(planes, index, section)
        queue.extend((index + step, (step,)) for step in steps if 0 <= index + step < slice_count)
    return center


def sample_lung_slices(context: AnalysisContext, count: int) -> list[int]:
    """Return up to `count` axial indices, at the centers of equal parts of the lung volume.

    The volume is taken from `context.slice_pixel_counts`.
    """
    cumulative_counts = context.slice_pixel_counts.sum(axis=1).cumsum()
    quantiles = (np.arange(count) + 0.5) / count
    indices = np.searchsorted(cumulative_counts, quantiles * cumulative_counts[-1])
    return sorted(set(indices.tolist()), reverse=context.scan.grid.has_orientation)


def convert_to_axial_index(grid: ImageGeometry, voxel: tuple[int, ...]) -> VoxelIndex:
    """Convert `voxel`, as (x, y, z) on the input grid, to an index into the axial view."""
    coordinates = (np.broadcast_to(a, grid.shape) for a in np.indices(grid.shape, sparse=True))
    origin = [grid.to_axial(coordinate)[0, 0, 0] for coordinate in coordinates]
    # The block from the axial view's origin to `voxel` is permuted like the scan.
    block = np.broadcast_to(0, np.abs(np.subtract(voxel[::-1], origin)) + 1)
    return VoxelIndex(*(length - 1 for length in grid.to_axial(block).shape))


def _keep_matching_voxels(
    planes: PlaneExtractor, lesion: Lesion, index: int, section: np.ndarray
) -> None:
    """Clear `section` in place where the topmost layer or the lobe is not that of `lesion`."""
    left, top, width, height = cv2.boundingRect(section.view(np.uint8))
    box = slice(top, top + height), slice(left, left + width)
    labels, lesion_class = planes.extract_labels((index, *box)), get_lesion_class(lesion)
    matches = np.zeros(labels.shape, bool)
    for layer in planes.default_layers:
        matches[layer.select_voxels(labels)] = layer.segment == lesion_class
    if lesion.lobe and (lobe_map := planes.result.lobe_map):
        matches &= lobe_map.get_axial_slice(index)[box] == _LOBE_VALUES[lesion.lobe]
    section[box] &= matches


def _find_largest_slice(mask: np.ndarray) -> int:
    """Return the slice of `mask` with most voxels, searching a subsample first."""
    for step in (math.ceil(len(mask) / _MAX_SEARCHED_SLICE_COUNT), 1):
        index = max(range(0, len(mask), step), key=lambda index: np.count_nonzero(mask[index]))
        if mask[index].any():
            break
    return index


def _sample_displayed_voxels(planes: PlaneExtractor, mask: np.ndarray) -> np.ndarray:
    rows, columns = planes.sampled_voxels
    return mask.take(rows, axis=0).take(columns, axis=1)


def _find_interior_voxel(planes: PlaneExtractor, index: int, mask: np.ndarray) -> VoxelIndex:
    """Return the displayed voxel of a boolean slice `mask` that is farthest from its boundary."""
    displayed = _sample_displayed_voxels(planes, mask).view(np.uint8)
    distances = cv2.distanceTransform(displayed, cv2.DIST_L1, 3, dstType=cv2.CV_8U)
    x, y = cv2.minMaxLoc(distances)[3]
    rows, columns = planes.sampled_voxels
    return VoxelIndex(index, int(rows[y]), int(columns[x]))
