"""Random access to the slices of many scans, with everything that is known about each."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emtn.cohorts.references import get_finding
from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.core.findings import FINDINGS, ParentRegion
from emtn.core.logits import LOGIT_ZERO
from emtn.core.partial_labels import FindingLabel, PartialLabel
from emtn.inference.lesion_encoder import MIN_COARSENING_RATIO
from emtn.training.data.cache import CachedScan, get_cached_size
from emtn.training.settings import Settings

_UPLOAD_CHUNK_SLICES = 256
_MAX_DEVICE_MEMORY_FRACTION = 0.4  # of free GPU memory; a larger cohort is read from disk
_MIN_POSITIVE_LESION_FRACTION = 0.01  # of the lung, in the pseudo-label of a pneumonia patient


class SliceLabel(IntEnum):
    """The slice-level label for the diagnosis."""

    UNKNOWN = 0
    NEGATIVE = 1  # no lesion
    POSITIVE = 2  # shows pneumonia
    FOCAL = 3  # shows a focal finding and no pneumonia
    NOT_COVID = 4


class PseudoLabels(NamedTuple):
    """Model-labelled targets for each of a store's `M` slices, of cached size `P`."""

    logits: np.ndarray  # quantized uint8 [M, C, P / 2, P / 2]; LOGIT_ZERO means no label
    boxes: np.ndarray  # [M, 4], as `StoredSlices.boxes`
    lesion_fractions: np.ndarray  # [M], of the slice's lung; NaN where unknown


class StoredSlices(NamedTuple):
    """`N` slices of cached size `P`, for a network with `C` mask channels."""

    layers: Tensor  # uint8 [N, 3, P, P]: image, `PartialLabel`, `FindingLabel`
    pseudo_logits: Tensor  # uint8 [N, C, P / 2, P / 2]
    boxes: Tensor  # [N, 4]: top, bottom, left, right of the lung crop, as fractions of P
    slice_labels: Tensor  # [N] of `SliceLabel`
    extents: Tensor  # [N]: a reader's estimate of the fraction infected, or NaN
    annotated_channels: Tensor  # bool [N, C]: the finding that the `FindingLabel` layer marks
    absent_channels: Tensor  # bool [N, C]: findings that the cohort row excludes
    is_sharp: Tensor  # bool [N]: the source has more than `diagnosis_pixels` across the lungs


class SliceStore:
    """Numbers the slices of `scans` consecutively, and reads them by index.

    The slices are held in GPU memory if they fit, and are otherwise read from the cache.

    Attributes:
        offsets: Index of each scan's first slice, followed by the slice count.
        scan_indices: The scan of each slice.
        slice_labels: The `SliceLabel` of each slice.
    """

    def __init__(
        self,
        scans: Sequence[CachedScan],
        settings: Settings,
        channels: Sequence[str],
        device: torch.device,
    ) -> None:
        self.scans, self.settings, self.channels, self.device = scans, settings, channels, device
        self.size = get_cached_size(settings)
        counts = [scan.slice_count for scan in scans]
        self.offsets = np.cumsum([0, *counts])
        self.scan_indices = np.repeat(np.arange(len(scans)), counts)
        self.extents = np.array([value for scan in scans for value in scan.extents], float) / 100
        self.reference_slice_labels = np.array(
            [label for scan in scans for label in _label_slices(scan, settings)], np.int64
        )
        boxes = [scan.lung_box or [0, self.size] * 2 for scan in scans]
        self.reference_boxes = np.reshape(boxes, (-1, 4))[self.scan_indices] / self.size
        self._device_layers: Tensor | None = None
        self._device_logits: Tensor | None = None
        self._logits: np.ndarray | None = None
        slice_bytes = self.size**2 * (3 + len(channels) / 4)
        if device.type == "cuda" and (
            len(self) * slice_bytes < _MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]
        ):
            shape = (len(self), 3, self.size, self.size)
            layers = torch.empty(shape, dtype=torch.uint8, device=device)
            for chunk in torch.arange(len(self)).split(_UPLOAD_CHUNK_SLICES):
                layers[chunk] = self.read_layers(chunk).to(device)
            self._device_layers = layers
        self.set_pseudo_labels(None)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def index_device(self) -> torch.device:
        """The device on which `read` expects its indices."""
        return torch.device("cpu") if self._device_layers is None else self.device

    def set_pseudo_labels(self, pseudo_labels: PseudoLabels | None) -> None:
        """Replace the pseudo-labels, and the crops and slice labels that derive from them.

        Args:
            pseudo_labels: For every slice of the store, or None for no labels.
        """
        if pseudo_labels is None:
            self._logits, boxes = None, self.reference_boxes
            self.lesion_fractions = np.full(len(self), np.nan)
        else:
            self._logits, boxes, self.lesion_fractions = pseudo_labels
        self._device_logits = None
        if self._logits is not None and self._device_layers is not None:
            self._device_logits = torch.empty(
                self._logits.shape, dtype=torch.uint8, device=self.device
            )
            for chunk in torch.arange(len(self)).split(_UPLOAD_CHUNK_SLICES):
                self._device_logits[chunk] = self._read_logits(chunk).to(self.device)

        cases = [scan.case for scan in self.scans]
        has_pneumonia = [case.diagnosis not in (None, DiagnosisClass.NORMAL) for case in cases]
        self.slice_labels = np.where(
            (self.reference_slice_labels == SliceLabel.UNKNOWN)
            & np.array(has_pneumonia, bool)[self.scan_indices]
            & (self.lesion_fractions >= _MIN_POSITIVE_LESION_FRACTION)
            & self.settings.slice_supervision,
            SliceLabel.POSITIVE,
            self.reference_slice_labels,
        )
        self.set_boxes(boxes)

    def set_boxes(self, boxes: np.ndarray) -> None:
        """Replace the crops.

        Args:
            boxes: `[M, 4]`, as `StoredSlices.boxes`.
        """
        supervision = [[_get_supervision(s, name) for name in self.channels] for s in self.scans]
        by_slice = np.reshape(supervision, (-1, len(self.channels), 2))[self.scan_indices] > 0
        source_pixels = np.array([scan.source_pixels for scan in self.scans])[self.scan_indices]
        lung_pixels = source_pixels * np.sqrt(np.diff(boxes)[:, ::2].prod(axis=1))
        columns = (
            boxes.astype(np.float32),
            self.slice_labels,
            self.extents.astype(np.float32),
            by_slice[..., 0],
            by_slice[..., 1],
            lung_pixels > MIN_COARSENING_RATIO * self.settings.diagnosis_pixels,
        )
        self._columns = [torch.tensor(column, device=self.index_device) for column in columns]

    def read(self, indices: Tensor) -> StoredSlices:
        """Return slices on the store's device. Slices in GPU memory need no synchronization.

        Args:
            indices: `[N]`, on `index_device`.
        """
        logits = self._device_logits
        tensors = (
            self.read_layers(indices),
            self._read_logits(indices) if logits is None else logits[indices],
            *(column[indices] for column in self._columns),
        )
        return StoredSlices(*(tensor.to(self.device) for tensor in tensors))

    def read_layers(self, indices: Tensor) -> Tensor:
        """Return `StoredSlices.layers`, on `index_device`.

        Args:
            indices: `[N]`, on `index_device` or the CPU.
        """
        if self._device_layers is not None:
            return self._device_layers[indices]
        layers = np.empty((len(indices), 3, self.size, self.size), np.uint8)
        layers[:, 1], layers[:, 2] = PartialLabel.UNKNOWN, FindingLabel.UNKNOWN
        for target, index in zip(layers, indices.tolist(), strict=True):
            scan_index = self.scan_indices[index]
            cached = self.scans[scan_index].read_slice(index - self.offsets[scan_index])
            target[: len(cached)] = cached
        return torch.from_numpy(layers)

    def _read_logits(self, indices: Tensor) -> Tensor:
        if self._logits is None:
            shape = (len(indices), len(self.channels), self.size // 2, self.size // 2)
            return torch.full(shape, LOGIT_ZERO, dtype=torch.uint8, device=self.device)
        return torch.from_numpy(np.ascontiguousarray(self._logits[indices.numpy()]))


def _label_slices(scan: CachedScan, settings: Settings) -> list[SliceLabel]:
    """Return each slice's label, from its mask or else from the row's diagnosis and extents."""
    case, finding = scan.case, get_finding(scan.case)

    def label_slice(index: int) -> SliceLabel:
        if index in scan.positive_slices:
            return SliceLabel.POSITIVE
        if index in scan.negative_slices:
            return SliceLabel.NEGATIVE
        if not settings.slice_supervision:
            return SliceLabel.UNKNOWN
        if finding and case.diagnosis in (None, DiagnosisClass.NORMAL):
            is_focal = finding.parent is ParentRegion.LESION and index in scan.finding_slices
            return SliceLabel.FOCAL if is_focal else SliceLabel.NOT_COVID
        if case.diagnosis is DiagnosisClass.NORMAL or scan.extents[index] == 0:
            return SliceLabel.NEGATIVE
        is_positive = scan.extents[index] or case.source in settings.lesion_only_sources
        return SliceLabel.POSITIVE if is_positive else SliceLabel.UNKNOWN

    return [label_slice(index) for index in range(scan.slice_count)]


def _get_supervision(scan: CachedScan, channel: str) -> tuple[bool, bool]:
    """Return whether the row's mask marks the finding `channel`, and whether it is excluded."""
    case, spec = scan.case, FINDINGS.get(channel)
    if spec is None or case.finding:
        return spec is not None and spec is get_finding(case), False
    is_lesion_explained = spec.parent is ParentRegion.LESION and bool(case.diagnosis or case.mask)
    return False, is_lesion_explained or case.diagnosis is DiagnosisClass.NORMAL
