"""Classifies the lesion voxels of two registered scans as new, persisting or resolved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain

import numpy as np

from emtn.core.label_map import LabelMap
from emtn.core.parallel import map_in_threads
from emtn.core.tissues import LESIONS, LUNG, get_lesion_mask
from emtn.longitudinal.registration import Registration, Transform, register_lungs
from emtn.longitudinal.resampled_lung import (
    VOXEL_ML,
    VOXEL_MM,
    ResampledLung,
    dilate_mask,
    sample_nearest,
)
from emtn.measurements.result import Result
from emtn.storage.serialization import Millilitres

_MIN_LUNG_SLICES, _MIN_LUNG_HEIGHT_MM = 8, 40
_MAX_SLICE_SPACING_MM = 20
# A thinner difference between lesions is attributed to segmentation or registration error.
_TOLERANCE_VOXELS, _MASK_ONLY_TOLERANCE_VOXELS = 2, 3
_COVERAGE_SAMPLE_STRIDE = 17
_REORIENTATION_CODES = {"turned", "rolled", "orientation_contradicted"}

# Selection of the matched slices.
_MAX_PAIR_COUNT = 6
_GAPS_PER_PAIR = 1.7  # the minimum gap is the lung height over this many gaps for each pair
_LESION_WEIGHT, _LUNG_AREA_WEIGHT = 0.1, 1e-3  # in a plane's score, beside its changed volume
_MIN_LUNG_AREA_FRACTION = 0.1  # of the largest plane
_MIN_IN_VIEW_FRACTION = 0.5


class LesionChangeStatus(IntEnum):
    """The state of a lesion voxel in the other scan."""

    UNMATCHED = 1  # new in the later scan; resolved in the earlier scan
    PERSISTING = 2
    OUTSIDE_FIELD_OF_VIEW = 3


@dataclass(frozen=True, kw_only=True)
class LesionChange:
    """Each scan's lesion volume is partitioned in that scan's own mL, so the parts sum to it."""

    new_ml: Millilitres
    persisting_ml: Millilitres  # measured in the later scan
    resolved_ml: Millilitres
    persisting_earlier_ml: Millilitres
    unseen_earlier_ml: Millilitres  # in the earlier scan, outside the later field of view
    unseen_later_ml: Millilitres


@dataclass(frozen=True)
class MatchedSlice:
    """Slice indices of the same anatomical level, each indexed as that scan's `key_slices`."""

    earlier: int
    later: int


@dataclass(frozen=True, eq=False, repr=False)
class RegisteredTimepoint:
    """One of the two scans of a `Matching`.

    Attributes:
        transform: From the points of `volume` to those of the other scan.
        change_map: `LesionChangeStatus` values on the grid of `volume`; 0 outside lesions.
        covered_fraction: The fraction of this lung within the other scan's field of view.
    """

    result: Result
    volume: ResampledLung
    transform: Transform
    change_map: np.ndarray
    covered_fraction: float

    @classmethod
    def from_transform(
        cls,
        result: Result,
        volume: ResampledLung,
        other: ResampledLung,
        transform: Transform,
        tolerance_voxels: int,
        *,
        is_other_partial: bool,
    ) -> RegisteredTimepoint:
        """Classify the lesion voxels of `volume`, which `transform` maps into `other`.

        If `is_other_partial`, whatever maps outside the other scan's lung is out of its view: a
        circular field of view, for one, is not described by `other.limits`.

        Args:
            result: The result of this timepoint.
            volume: Its resampled lung.
            other: The resampled lung of the other timepoint.
            transform: Maps voxel coordinates `[3, N]` of `volume` to those of `other`.
            tolerance_voxels: The distance to a lesion of `other` within which a voxel may persist.
            is_other_partial: Whether the other scan covers only part of the lungs.
        """
        lesion, other_lesion = get_lesion_mask(volume.labels), get_lesion_mask(other.labels)
        targets = transform(np.array(np.nonzero(lesion)))
        in_view, is_distant = other.is_in_view(targets), np.zeros_like(lesion)
        if is_other_partial:
            in_view &= sample_nearest(dilate_mask(other.labels > 0, tolerance_voxels), targets)
        is_near = sample_nearest(dilate_mask(other_lesion, tolerance_voxels), targets)
        # At the edge of the view, the counterpart of a voxel may lie just beyond it.
        in_view &= is_near | other.is_in_view(targets, tolerance_voxels)
        is_distant[lesion] = in_view & ~is_near
        # Dilate the distant voxels back, up to the border of the other scan's lesions.
        is_unmatched = dilate_mask(is_distant, tolerance_voxels)[lesion]
        is_unmatched &= ~sample_nearest(other_lesion, targets)
        change_map = np.zeros_like(volume.labels)
        change_map[lesion] = np.select(
            [~in_view, is_unmatched],
            [LesionChangeStatus.OUTSIDE_FIELD_OF_VIEW, LesionChangeStatus.UNMATCHED],
            LesionChangeStatus.PERSISTING,
        )
        lung_points = np.array(np.nonzero(volume.labels))[:, ::_COVERAGE_SAMPLE_STRIDE]
        covered_fraction = float(other.is_in_view(transform(lung_points)).mean())
        return cls(result, volume, transform, change_map, covered_fraction)

    @property
    def covered_lung_ml(self) -> float:
        """The lung volume within the other scan's field of view."""
        return self.covered_fraction * (self.result.volumes_ml[LUNG.key] or 0)

    def compute_lesion_ml(self, status: LesionChangeStatus) -> float:
        """Return the part of the result's lesion volume that has this `status`."""
        total_ml = sum(self.result.volumes_ml[lesion.key] or 0 for lesion in LESIONS)
        count = int(np.count_nonzero(self.change_map))
        return total_ml * int(np.count_nonzero(self.change_map == status)) / count if count else 0.0

    def get_input_index(self, plane: int) -> int:
        """Return the index of the input slice nearest to this `plane` of `volume`."""
        return int(self.volume.mask.grid.input_indices[self.volume.axial_slices[plane]])


@dataclass(frozen=True, eq=False, repr=False)
class Matching:
    """Two registered scans. The later scan is the fixed volume of `registration`."""

    earlier: RegisteredTimepoint
    later: RegisteredTimepoint
    registration: Registration

    @classmethod
    def from_results(cls, earlier: Result, later: Result) -> Matching:
        """Register `earlier` and `later`, for both of which `get_unusable_reason` returns None."""
        moving, fixed = map_in_threads(
            lambda result: _resample_lung(result, result.label_maps["mask"]), (earlier, later)
        )
        pairs = chain(
            [(fixed, moving)],
            ((fixed, _resample_lung(earlier, mask)) for mask in _list_other_poses(earlier)),
            ((_resample_lung(later, mask), moving) for mask in _list_other_poses(later)),
        )
        fits = ((register_lungs(*pair), pair) for pair in pairs)
        registration, (fixed, moving) = min(fits, key=lambda fit: fit[0].shape_gap_mm)
        transform = registration.transform
        inverse = transform.compute_inverse(moving.labels.shape)
        is_mask_only = registration.vessel_correlation is None
        tolerance = _MASK_ONLY_TOLERANCE_VOXELS if is_mask_only else _TOLERANCE_VOXELS
        return cls(
            RegisteredTimepoint.from_transform(
                earlier,
                moving,
                fixed,
                inverse,
                tolerance,
                is_other_partial=later.scan.partly_covered,
            ),
            RegisteredTimepoint.from_transform(
                later,
                fixed,
                moving,
                transform,
                tolerance,
                is_other_partial=earlier.scan.partly_covered,
            ),
            registration,
        )

    @property
    def lesions(self) -> LesionChange:
        """The lesion volumes by status."""
        earlier_ml, later_ml = self.earlier.compute_lesion_ml, self.later.compute_lesion_ml
        return LesionChange(
            new_ml=later_ml(LesionChangeStatus.UNMATCHED),
            persisting_ml=later_ml(LesionChangeStatus.PERSISTING),
            resolved_ml=earlier_ml(LesionChangeStatus.UNMATCHED),
            persisting_earlier_ml=earlier_ml(LesionChangeStatus.PERSISTING),
            unseen_earlier_ml=earlier_ml(LesionChangeStatus.OUTSIDE_FIELD_OF_VIEW),
            unseen_later_ml=later_ml(LesionChangeStatus.OUTSIDE_FIELD_OF_VIEW),
        )

    @cached_property
    def resolved_points(self) -> np.ndarray:
        """The resolved lesion voxels, as points `[axis, voxel]` of the later volume."""
        return self.earlier.transform(self._resolved_voxels)

    @property
    def slices(self) -> list[MatchedSlice]:
        """`plane_pairs`, as slice indices of the two inputs."""
        return [
            MatchedSlice(self.earlier.get_input_index(first), self.later.get_input_index(second))
            for first, second in self.plane_pairs
        ]

    @cached_property
    def plane_pairs(self) -> list[tuple[int, int]]:
        """Non-adjacent (earlier, later) planes of greatest change, from the head downwards."""
        later, earlier = self.later, self.earlier.volume
        areas = np.count_nonzero(later.volume.labels, axis=(1, 2))
        resolved_planes = self.resolved_points[0].round().astype(int).clip(0, len(areas) - 1)
        changed = np.bincount(resolved_planes, minlength=len(areas))
        changed += np.count_nonzero(later.change_map == LesionChangeStatus.UNMATCHED, axis=(1, 2))
        lesion_areas = np.count_nonzero(later.change_map, axis=(1, 2))
        scores = VOXEL_ML * (changed + _LESION_WEIGHT * lesion_areas)
        scores += _LUNG_AREA_WEIGHT * areas / areas.max()
        min_gap = max(
            np.count_nonzero(areas) / (_GAPS_PER_PAIR * _MAX_PAIR_COUNT),
            2 * float(later.volume.mask.grid.axial_spacing[0]) / VOXEL_MM,
        )
        pairs: dict[int, int] = {}
        for plane in np.argsort(-scores, kind="stable").tolist():
            is_near = any(abs(plane - selected) < min_gap for selected in pairs)
            is_small = areas[plane] < _MIN_LUNG_AREA_FRACTION * areas.max()
            if is_near or is_small or len(pairs) == _MAX_PAIR_COUNT:
                continue
            # The plane maps to a curved surface, so match the level of its lesions, if any.
            region = later.change_map[plane] if lesion_areas[plane] else later.volume.labels[plane]
            rows, columns = np.nonzero(region)
            targets = later.transform(np.array([np.full(len(rows), plane), rows, columns]))
            if (is_resolved := resolved_planes == plane).sum() > lesion_areas[plane]:
                targets = self._resolved_voxels[:, is_resolved]
            if earlier.is_in_view(targets).mean() > _MIN_IN_VIEW_FRACTION:
                pairs[plane] = int(np.median(targets[0]).round().clip(0, len(earlier.labels) - 1))
        return [(pairs[plane], plane) for plane in sorted(pairs, reverse=True)]

    @cached_property
    def _resolved_voxels(self) -> np.ndarray:
        return np.array(np.nonzero(self.earlier.change_map == LesionChangeStatus.UNMATCHED))


def get_unusable_reason(result: Result) -> str | None:
    """Return why `result` cannot be registered, as the predicate of a sentence, or None."""
    if (mask := result.label_map) is None:
        return "has no mask; keep mask.nii.gz beside its result.json"
    if not mask.grid.has_spacing:
        return "has no spacing; analyse it with --spacing"
    count, spacing_mm = np.count_nonzero(mask.axial.max(axis=(1, 2))), mask.grid.axial_spacing[0]
    is_short = count < _MIN_LUNG_SLICES or count * spacing_mm < _MIN_LUNG_HEIGHT_MM
    if is_short or spacing_mm > _MAX_SLICE_SPACING_MM:
        return f"has too few slices through the lungs ({count}, {spacing_mm:.3g} mm apart)"
    return None


def _resample_lung(result: Result, mask: LabelMap) -> ResampledLung:
    scan = result.context and result.context.scan
    return ResampledLung.from_mask(mask, scan.voxels if scan and scan.in_hu else None)


def _list_other_poses(result: Result) -> Iterator[LabelMap]:
    """Return the mask under each orientation that it may have, other than that of its grid."""
    mask = result.label_maps["mask"]
    geometries = [mask.grid]
    # A saved mask does not record the orientation correction of the analysis.
    codes = {notice.code for notice in result.notices}
    is_reoriented = result.context is None and bool(codes & _REORIENTATION_CODES)
    if is_reoriented:
        mirrorings = (False, True) if mask.grid.has_orientation else (False,)
        geometries = [
            mask.grid.with_rotation(quarter_turns, mirrored=mirrored)
            for quarter_turns in range(4)
            for mirrored in mirrorings
        ]
    # The slice order of image stacks and arrays is unknown, and a header's may have been reversed.
    if not mask.grid.has_orientation or (is_reoriented and "orientation_contradicted" in codes):
        geometries += [
            replace(item, reverses_slices=not item.reverses_slices) for item in geometries
        ]
    return (LabelMap(mask.array, geometry, mask.classes) for geometry in geometries[1:])
