"""Statistics that compare an external mask with the model's mask of the same scan.

"External" is the user's mask, whose label values have an unknown meaning. "Predicted" is the
model's tissue mask.
"""

from functools import cached_property
from itertools import product

import numpy as np

from emtn.core.errors import InputError
from emtn.core.tissues import CONSOLIDATION, GGO, LUNG, get_lesion_mask, get_lung_mask

# Of the predicted lung, for labels to count as a mask of the whole lungs.
MIN_WHOLE_LUNG_COVERAGE = 0.7

_LABEL_COUNT = 256
_SAMPLES_PER_AXIS = 96
_EDGE_SLICE_COUNT = 24

# A lesion label: its minimum predicted lesion fraction, absolute and relative to the other lung.
_MIN_LESION_FRACTION = 0.3
_MIN_LESION_ENRICHMENT = 2

# Fractions of edge pixels that the two masks have in common.
_MIN_EDITED_EDGE_FRACTION = 0.8
_MIN_ALIGNED_EDGE_FRACTION = 0.5
_MAX_INVERTED_LUNG_FRACTION = 0.1  # a mask with less predicted lung inside it is inverted

# A label of a lung or a lobe.
_MIN_INSIDE_LUNG_FRACTION = 0.25  # of the label
_MIN_REGION_FRACTION = 0.02  # of the predicted lung
_MIN_LOBE_COUNT = 3
_MAX_LOBE_FRACTION = 0.6  # of all lobes
_MAX_LOBE_SPREAD_RATIO = 0.7  # the standard deviation of its columns, over that of all lobes
_MAX_TISSUE_VALUE = 4  # tissue masks use values up to this; 4 is a lesion of unspecified class

# Two labels that are the right and the left lung.
_MIDLINE_MARGIN_DIVISOR = 7  # of the lungs' width
_MAX_CROSSING_FRACTION = 0.002  # of their voxels, beyond the margin on the opposite side
_MIN_SIDE_FRACTION = 0.15
_MAX_MEDIASTINUM_PROFILE_RATIO = 0.4  # the column profile's minimum there, over its maximum
_MAX_LESION_FRACTION_DIFFERENCE = 0.5

# Alignment, as fractions of the external labels that lie outside the predicted region.
_MAX_LUNG_OUTSIDE_FRACTION, _MAX_LESION_OUTSIDE_FRACTION = 0.3, 0.8
_MAX_LUNG_MISMATCH, _MAX_LESION_MISMATCH = 0.03, 0.25  # above these, flips are tested
_MAX_FLIPPED_MISMATCH_RATIO = 0.5
_MIN_FLIP_TEST_LESION_RATIO = 0.2  # a smaller lesion may match the predicted ones by chance
_FLIP_NAMES = ("flipped head to feet", "flipped front to back", "mirrored left to right")


def select_labels(mask: np.ndarray, values: list[int]) -> np.ndarray:
    """Return a boolean array that is True where the uint8 `mask` has one of `values`."""
    return np.isin(np.arange(_LABEL_COUNT), values)[mask]


class MaskComparison:
    """An external and a predicted mask. Fractions are estimated from a regular subsample.

    Args:
        external: uint8 `[slice, row, column]` in the axial view, with a nonzero voxel.
        predicted: The model's tissue mask, in the same view.

    Attributes:
        values: The nonzero labels of `external`, in ascending order.
    """

    def __init__(self, external: np.ndarray, predicted: np.ndarray) -> None:
        self._external, self._predicted = external, predicted
        counts = sum(np.bincount(plane[plane > 0], minlength=_LABEL_COUNT) for plane in external)
        self.values: list[int] = np.flatnonzero(counts).tolist()
        self._strides = tuple(
            slice(None, None, max(1, length // _SAMPLES_PER_AXIS)) for length in external.shape
        )
        if not external[self._strides].any():  # the subsample missed a mask of a few voxels
            self._strides = (slice(None),) * 3
        self._sample = np.ascontiguousarray(external[self._strides])
        self._lung = get_lung_mask(predicted[self._strides])
        self._lesion = get_lesion_mask(predicted[self._strides])

    def compute_lung_coverage(self, values: list[int]) -> float:
        """Return the fraction of the predicted lung that has one of the labels `values`."""
        return _compute_overlap(select_labels(self._sample, values), self._lung)

    def compute_lesion_fraction(self, values: list[int]) -> float:
        """Return the fraction of the voxels labelled `values` that is predicted lesion."""
        return _compute_overlap(self._lesion, select_labels(self._sample, values))

    def matches_lesions(self, values: list[int]) -> bool:
        """Return True if the labels `values` are concentrated on the predicted lesions."""
        selected = select_labels(self._sample, values)
        background_fraction = _compute_overlap(self._lesion, self._lung & ~selected)
        threshold = max(_MIN_LESION_FRACTION, _MIN_LESION_ENRICHMENT * background_fraction)
        return _compute_overlap(self._lesion, selected & self._lung) > threshold

    @property
    def is_edited_prediction(self) -> bool:
        """Whether its edges match the prediction's more closely than an independent mask's do."""
        external, predicted = self._edges
        return (
            self._is_aligned and _compute_overlap(predicted, external) > _MIN_EDITED_EDGE_FRACTION
        )

    def find_lung_region_labels(self) -> list[int]:
        """Return the labels of the two lungs or of the lobes; empty for any other mask."""
        counts = np.bincount(self._sample.ravel(), minlength=_LABEL_COUNT)
        lung_counts = np.bincount(self._sample[self._lung], minlength=_LABEL_COUNT)
        lung_labels = [
            value
            for value in self.values
            if lung_counts[value] > _MIN_INSIDE_LUNG_FRACTION * counts[value]
        ]
        min_count = _MIN_REGION_FRACTION * lung_counts.sum()
        regions = [value for value in lung_labels if lung_counts[value] > min_count]
        if max(self.values) <= CONSOLIDATION.value:
            sides = [LUNG.value, GGO.value]
            return sides if set(sides) <= set(regions) and self._are_sides(*sides) else []
        if len(regions) < 2 or self.compute_lung_coverage(lung_labels) < MIN_WHOLE_LUNG_COVERAGE:
            return []
        # Unlike a lobe, a tissue class is bilateral or holds most of the voxels.
        are_lobes = (
            len(regions) >= _MIN_LOBE_COUNT
            and lung_counts[regions].max() < _MAX_LOBE_FRACTION * lung_counts[regions].sum()
            and (max(regions) > _MAX_TISSUE_VALUE or len(regions) == _MAX_TISSUE_VALUE)
            and self._are_unilateral(regions)
        )
        return lung_labels if are_lobes or (len(regions) == 2 and self._are_sides(*regions)) else []

    def validate_alignment(self, values: list[int], *, are_lesions: bool = False) -> None:
        """Check that the labels `values` lie on the predicted lungs.

        If `are_lesions`, the labels mark lesions rather than lung, and the lesion limits apply.

        Raises:
            InputError: If the mask is flipped, transposed, or outside the lungs.
        """
        self.validate_orientation(values, are_lesions=are_lesions)
        # The model may miss a dense lesion but little healthy lung, so test that label alone.
        has_tissue_labels = self.values[0] == LUNG.value and values[-1] <= CONSOLIDATION.value
        tested = [LUNG.value] if has_tissue_labels and not are_lesions else values
        outside = _compute_overlap(~self._lung, select_labels(self._sample, tested))
        limit = _MAX_LESION_OUTSIDE_FRACTION if are_lesions else _MAX_LUNG_OUTSIDE_FRACTION
        if outside > limit and not self._is_aligned:
            raise InputError(
                f"{outside:.0%} of the mask's {'lesion' if are_lesions else 'lung'} lies outside "
                f"the lungs (limit {limit:.0%}); the mask is shifted, belongs to another scan, or "
                "segments another structure"
            )

    def validate_orientation(self, values: list[int], *, are_lesions: bool = False) -> None:
        """Check that no flip or transposition fits the labels `values` much better.

        The fit is to the predicted lesions if `are_lesions`, and otherwise to the predicted lungs.

        Raises:
            InputError: Naming the flip that does.
        """
        outside = ~(self._lesion if are_lesions else self._lung)

        def compute_mismatch(mask: np.ndarray) -> float:
            selected = select_labels(mask[self._strides], values)
            return _compute_overlap(outside, selected) if selected.any() else 1

        mismatch = compute_mismatch(self._external)
        if are_lesions:
            voxel_count = np.count_nonzero(select_labels(self._sample, values))
            is_small = voxel_count < _MIN_FLIP_TEST_LESION_RATIO * self._lesion.sum()
            if mismatch < _MAX_LESION_MISMATCH or is_small:
                return
        elif mismatch < _MAX_LUNG_MISMATCH or self._is_aligned:
            return
        mismatches: dict[str, float] = {}
        is_square = self._external.shape[1] == self._external.shape[2]
        for *flips, transpose in product(*[(False, True)] * 3, (False, True)[: 1 + is_square]):
            names = [name for name, flip in zip(_FLIP_NAMES, flips, strict=True) if flip]
            flipped = np.flip(self._external, tuple(np.flatnonzero(flips)))
            name = " and ".join(names + ["transposed"] * transpose)
            mismatches[name] = compute_mismatch(flipped.swapaxes(1, 2) if transpose else flipped)
        best = min(mismatches, key=mismatches.__getitem__)
        if mismatches[best] < _MAX_FLIPPED_MISMATCH_RATIO * mismatch:
            raise InputError(
                f"the mask is {best} against the scan; export it again with the scan's geometry"
            )

    @cached_property
    def _edges(self) -> list[np.ndarray]:
        stride = max(1, len(self._external) // _EDGE_SLICE_COUNT)
        return [np.diff(mask[::stride] > 0) for mask in (self._external, self._predicted)]

    @property
    def _is_aligned(self) -> bool:
        """Whether half of either mask's edges are common, however much was added or removed."""
        external, predicted = self._edges
        common = max(_compute_overlap(predicted, external), _compute_overlap(external, predicted))
        is_inverted = _compute_overlap(self._lung, self._sample > 0) < _MAX_INVERTED_LUNG_FRACTION
        return common > _MIN_ALIGNED_EDGE_FRACTION and not is_inverted

    def _compute_column_profile(self, value: int) -> np.ndarray:
        return np.count_nonzero(self._sample == value, axis=(0, 1))

    def _are_unilateral(self, values: list[int]) -> bool:
        """Return True if none of the labels `values` spans the width of the lungs."""

        def compute_spread(profile: np.ndarray) -> float:
            return float(np.sqrt(np.cov(np.arange(len(profile)), aweights=profile, ddof=0)))

        profiles = [self._compute_column_profile(value) for value in values]
        total_spread = compute_spread(np.sum(profiles, axis=0))
        return max(map(compute_spread, profiles)) < _MAX_LOBE_SPREAD_RATIO * total_spread

    def _are_sides(self, first: int, second: int) -> bool:
        """Return True if the mediastinum separates two labels of similar lesion content."""
        left, right = sorted(
            map(self._compute_column_profile, (first, second)),
            key=lambda profile: np.average(np.arange(len(profile)), weights=profile),
        )
        total = left + right
        midline = int((np.cumsum(right) - np.cumsum(left)).argmin())
        margin = max(1, int(np.ptp(np.flatnonzero(total))) // _MIDLINE_MARGIN_DIVISOR)
        crossing_count = left[midline + margin :].sum() + right[: max(midline - margin, 0)].sum()
        mediastinum = total[max(midline - margin // 2, 0) : midline + margin // 2 + 2]
        return bool(
            crossing_count < _MAX_CROSSING_FRACTION * total.sum()
            and min(left.sum(), right.sum()) > _MIN_SIDE_FRACTION * total.sum()
            and mediastinum.min() < _MAX_MEDIASTINUM_PROFILE_RATIO * total.max()
            and self.compute_lesion_fraction([second]) - self.compute_lesion_fraction([first])
            < _MAX_LESION_FRACTION_DIFFERENCE
        )


def _compute_overlap(mask: np.ndarray, reference: np.ndarray) -> float:
    """Return the fraction of `reference` that lies in `mask`; 0 if `reference` is empty."""
    return int(np.count_nonzero(mask & reference)) / max(int(np.count_nonzero(reference)), 1)
