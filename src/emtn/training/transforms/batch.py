"""A batch of slices with multi-label targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from emtn.core.findings import FINDINGS, ParentRegion
from emtn.core.logits import LESION_CHANNEL, LUNG_CHANNEL
from emtn.training.data.slice_store import SliceLabel

_TENSOR_FIELDS = (
    "images",
    "targets",
    "weights",
    "slice_labels",
    "extents",
    "rotations",
    "is_sharp",
)
NO_ROTATION_LABEL = -1


@dataclass
class SliceBatch:
    """`N` slices of size `S`. Transforms modify a batch in place.

    Each mask channel's target is a probability conditional on its parent region: lesion given
    lung, consolidation given lesion, and a finding given its `ParentRegion`.
    """

    channels: tuple[str, ...]
    images: Tensor  # [N, 1, S, S]; air 0, water 1
    targets: Tensor  # [N, C, S, S]
    weights: Tensor  # [N, C, S, S]: 1 for a reference label, less for a pseudo-label, 0 for none
    slice_labels: Tensor  # [N] of `SliceLabel`
    extents: Tensor  # [N]: a reader's estimate of the fraction infected, or NaN
    rotations: Tensor  # [N]: counterclockwise quarter turns, or NO_ROTATION_LABEL
    is_sharp: Tensor  # bool [N]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> SliceBatch:
        """Return a view for a slice, and a copy for indices."""
        return replace(self, **{name: getattr(self, name)[rows] for name in _TENSOR_FIELDS})

    @property
    def lung(self) -> Tensor:
        """bool `[N, 1, S, S]`: labelled as lung, with or without a lesion."""
        return self.targets[:, LUNG_CHANNEL, None] > 0.5

    @property
    def lesion(self) -> Tensor:
        """bool `[N, 1, S, S]`: labelled as lesion."""
        return self.lung & (self.targets[:, LESION_CHANNEL, None] > 0.5)

    def get_mask(self, channel: str) -> Tensor:
        """Return bool `[N, 1, S, S]`: where `channel`'s conditional target exceeds one half."""
        return self.targets[:, self.channels.index(channel), None] > 0.5

    def has_label(self, *labels: SliceLabel) -> Tensor:
        """Return bool `[N]`: whether each slice has one of `labels`."""
        return torch.stack([self.slice_labels == label for label in labels]).any(dim=0)

    def set_targets(self, region: Tensor, **values: float | Tensor | None) -> None:
        """Label a region with full weight.

        Args:
            region: bool `[N, 1, S, S]`.
            values: The target by channel name; None removes the label. Channels that the
                network lacks are skipped.
        """
        for name, value in values.items():
            if name in self.channels:
                index = self.channels.index(name)
                target = self.targets[:, index : index + 1]
                target.copy_(torch.where(region, 0.5 if value is None else value, target))
                self.weights[:, index : index + 1].masked_fill_(region, float(value is not None))

    def set_background(self, region: Tensor, **findings: float) -> None:
        """Label `region` as outside the lungs, with no finding but `findings`."""
        self.set_targets(region, **dict.fromkeys(self.channels, 0.0) | findings)

    def set_lesion(
        self, region: Tensor, consolidation: float | Tensor | None, **findings: float
    ) -> None:
        """Label `region` as lesion, with no finding but `findings`.

        `consolidation` is the target of the consolidation channel, as in `set_targets`.
        """
        nested = {key: 0.0 for key, spec in FINDINGS.items() if spec.parent is ParentRegion.LESION}
        self.set_targets(
            region, lung=1.0, lesion=1.0, consolidation=consolidation, **nested | findings
        )

    def relabel_slices(self, rows: Tensor, label: SliceLabel | Tensor) -> None:
        """Set the slice label of `rows` (bool, `N` values), whose extents no longer apply."""
        rows = rows.flatten()
        self.slice_labels.copy_(torch.where(rows, label, self.slice_labels))
        self.extents.masked_fill_(rows, torch.nan)

    def transform_rows(
        self,
        transform: Callable[[SliceBatch, Tensor], None],
        row_count: int,
        probability: float,
        is_eligible: Tensor | bool = True,
    ) -> None:
        """Transform random rows, with fixed shapes and no host synchronization.

        Args:
            transform: Called with `row_count` rows, and bool `[row_count, 1, 1, 1]` that marks
                the rows that it may change.
            row_count: The maximum number of rows to transform.
            probability: That an eligible row is transformed.
            is_eligible: bool `[N]`.
        """
        if not row_count:
            return
        draws = torch.rand(len(self), device=self.images.device)
        is_drawn = (draws < probability) & is_eligible
        rows = (is_drawn + draws).topk(row_count).indices
        subset = self[rows]
        transform(subset, is_drawn[rows].view(-1, 1, 1, 1))
        for name in _TENSOR_FIELDS:
            getattr(self, name).index_copy_(0, rows, getattr(subset, name))
