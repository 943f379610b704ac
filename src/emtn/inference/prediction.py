"""A model's output for one scan, as plain data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from emtn.core.diagnosis_classes import NORMAL_INDEX
from emtn.core.findings import FindingSpec, ParentRegion, select_findings
from emtn.core.label_map import LabelMap, SegmentDescription
from emtn.core.logits import LESION_CHANNEL, LOGIT_ZERO, LUNG_CHANNEL, PROBABILITIES
from emtn.core.notices import Notice
from emtn.core.tissues import TISSUES
from emtn.core.user_classes import UserClassOutput
from emtn.inference.calibration import CalibrationFeatures
from emtn.inference.saliency import MIN_KEY_SLICE_WEIGHT, Attention, select_non_adjacent_slices
from emtn.inference.thresholds import ReportedThresholds
from emtn.preprocessing.slice_transform import LogitGetter, SliceRenderer, SliceTransform

# Whether each listed channel must be positive (True) or negative (False) at a voxel.
_Conditions = dict[int, bool]

_TOP_KEY_SLICE_COUNT = 4
_PARENT_CONDITIONS = {
    ParentRegion.LESION: {LUNG_CHANNEL: True, LESION_CHANNEL: True},
    ParentRegion.OUTSIDE_LUNG: {LUNG_CHANNEL: False},
    ParentRegion.ANYWHERE: {},
}


@dataclass(frozen=True)
class ModelRecord:
    """`model` in result.json: the model and the settings that produced a result."""

    name: str
    id: str
    device: str
    thresholds: ReportedThresholds


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prediction:
    """The network's outputs at its own resolution, with the transform to the scan's voxels.

    Volumes on the scan's grid are large, so each access renders a new one. Logits are upsampled
    before thresholding, which keeps contours smooth.

    Example:
        prediction = load_model().predict(scan)
        mask, probabilities = prediction.label_map, prediction.compute_probability_map(GGO)
    """

    model: ModelRecord
    model_directory: Path
    transform: SliceTransform
    channels: tuple[str, ...]
    logits: np.ndarray | None  # uint8 [slab, channel, S, S], post-processed; None once released
    calibration_features: CalibrationFeatures
    class_probabilities: np.ndarray  # in the order of DIAGNOSIS_CLASSES
    attention: Attention
    has_atypical_lesions: bool = False  # out of distribution for the etiology
    is_cut_by_padding: bool = False  # the field of view ends within the lungs
    heatmaps: dict[int, np.ndarray] = field(default_factory=dict)  # coarse, by slab index
    notices: tuple[Notice, ...] = ()
    user_findings: tuple[FindingSpec, ...] = ()
    user_class_output: UserClassOutput | None = None

    @property
    def label_map(self) -> LabelMap:
        """The tissue mask: lung, GGO and consolidation."""

        def render_slice(get_logits: LogitGetter, plane: np.ndarray) -> None:
            # Channels nest in the order of the label values, so each positive channel adds 1.
            mask = get_logits(LUNG_CHANNEL) >= LOGIT_ZERO
            _, top, _, height = cv2.boundingRect(mask.view(np.uint8))
            rows = slice(top, top + height)  # rows that are never written use no memory
            plane[rows] = mask = mask[rows]
            for channel in range(1, len(TISSUES)):
                if not mask.any():
                    break
                mask &= get_logits(channel)[rows] >= LOGIT_ZERO
                plane[rows] += mask

        array = self._render_volume(render_slice, np.uint8, {LUNG_CHANNEL: True})
        return LabelMap(array, self.transform.grid, TISSUES)

    @property
    def findings(self) -> tuple[FindingSpec, ...]:
        """The findings that the model segments."""
        return (*select_findings(self.channels), *self.user_findings)

    def get_finding_map(self, finding: FindingSpec) -> LabelMap | None:
        """Return the binary mask of `finding`, or None if the model does not segment it."""
        if finding.key not in self.channels:
            return None
        conditions = self._get_conditions(finding.segment)

        def render_slice(get_logits: LogitGetter, plane: np.ndarray) -> None:
            matches = [(get_logits(n) >= LOGIT_ZERO) == sign for n, sign in conditions.items()]
            plane[np.all(matches, axis=0)] = 1

        array = self._render_volume(render_slice, np.uint8, conditions)
        return LabelMap(array, self.transform.grid, (finding.segment,))

    def has_finding(self, finding: FindingSpec) -> bool:
        """Return whether any voxel is segmented as `finding`, without rendering its mask."""
        if finding.key not in self.channels:
            return False
        return bool(self._find_matching_slabs(self._get_conditions(finding.segment)).any())

    def compute_probability_map(
        self, segment: SegmentDescription, dtype: type = np.float32
    ) -> np.ndarray:
        """Return the probability of `segment` at each voxel, in the scan's voxel order.

        Args:
            segment: One of `TISSUES`, which are mutually exclusive, or a finding's segment.
            dtype: A float type for values in [0, 1], or `np.uint8` for values in [0, 255].
        """
        conditions = self._get_conditions(segment)

        def render_slice(get_logits: LogitGetter, plane: np.ndarray) -> None:
            product = np.ones(plane.shape, np.float32)
            for channel, is_positive in conditions.items():
                probabilities = PROBABILITIES[get_logits(channel)]
                product *= probabilities if is_positive else 1 - probabilities
            plane[...] = np.rint(255 * product) if dtype is np.uint8 else product

        return self._render_volume(render_slice, dtype)

    @cached_property
    def slice_weights(self) -> np.ndarray:
        """Each axial slice's attention weight, in [0, 1]."""
        weights = self.attention.compute_weights(self.transform.slab_count)
        return weights[self.transform.slab_indices]

    @property
    def lung_slices(self) -> np.ndarray:
        """The axial indices of the slices in the classifier's bag."""
        return np.flatnonzero(np.isin(self.transform.slab_indices, self.attention.bag))

    @property
    def key_slices(self) -> list[int]:
        """Axial indices by descending attention weight. Empty if normal is most probable."""
        if self.class_probabilities.argmax() == NORMAL_INDEX:
            return []
        return _rank_key_slices(self.slice_weights)

    @property
    def top_key_slices(self) -> list[int]:
        """Up to four non-adjacent key slices, for display."""
        slice_count = len(self.lung_slices)
        return select_non_adjacent_slices(self.key_slices, _TOP_KEY_SLICE_COUNT, slice_count)

    @property
    def user_key_slices(self) -> dict[int, float]:
        """The attention weight of up to four non-adjacent key slices of `user_class_output`.

        The keys are axial indices, by descending weight.
        """
        assert self.user_class_output
        attention = replace(self.attention, scores=self.user_class_output.attention)
        weights = attention.compute_weights(self.transform.slab_count)[self.transform.slab_indices]
        ranked, slice_count = _rank_key_slices(weights), len(self.lung_slices)
        indices = select_non_adjacent_slices(ranked, _TOP_KEY_SLICE_COUNT, slice_count)
        return {index: float(weights[index]) for index in indices}

    def release_logits(self) -> None:
        """Free the logits, a tenth of the peak memory, for every holder of this prediction."""
        object.__setattr__(self, "logits", None)

    def _get_conditions(self, segment: SegmentDescription) -> _Conditions:
        if segment in TISSUES:
            depth = TISSUES.index(segment)
            return {channel: channel <= depth for channel in range(len(TISSUES))[: depth + 2]}
        parent = {spec.key: spec.parent for spec in self.findings}[segment.key]
        return {self.channels.index(segment.key): True} | _PARENT_CONDITIONS[parent]

    def _render_volume(
        self, render_slice: SliceRenderer, dtype: type, conditions: _Conditions | None = None
    ) -> np.ndarray:
        """Render a volume, skipping the slabs on which no pixel meets `conditions`."""
        assert self.logits is not None, "the logits were released; a writer must declare its need"
        is_required = self._find_matching_slabs(conditions) if conditions else None
        return self.transform.render_volume(self.logits, render_slice, dtype, is_required)

    def _find_matching_slabs(self, conditions: _Conditions) -> np.ndarray:
        """Return bool `[slab]`. The first condition must be positive and the most selective."""
        assert self.logits is not None
        first, *others = conditions
        has_match = self.logits[:, first].max(axis=(1, 2)) >= LOGIT_ZERO
        for index in np.flatnonzero(has_match) if others else ():
            logits = self.logits[index]
            matches = [(logits[n] >= LOGIT_ZERO) == sign for n, sign in conditions.items()]
            has_match[index] = np.all(matches, axis=0).any()
        return has_match


def _rank_key_slices(weights: np.ndarray) -> list[int]:
    order = np.argsort(-weights, kind="stable")
    return order[weights[order] > MIN_KEY_SLICE_WEIGHT].tolist()
