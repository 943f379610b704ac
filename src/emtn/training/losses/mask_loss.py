"""Mask losses for multi-label targets that may be partial or soft."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.core.findings import ParentRegion, select_findings
from emtn.core.logits import LESION_CHANNEL, LUNG_CHANNEL
from emtn.training.settings import LossSettings

_DICE_SMOOTHING = 0.003  # fraction of one slice
_LESION_CORE_FRACTION = 0.002  # of a positive slice that must have high lesion logits
_EXTENT_OFFSET = 0.02
_EXTENT_MOMENTUM = 0.01


def compute_class_probabilities(conditional: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Multiply conditional probabilities by those of their parent regions.

    Args:
        conditional: `[N, S, S]` by mask channel.

    Returns:
        `[N, S, S]` for each channel, and for `background`, `healthy_lung` and `ggo`.
    """
    lung = conditional["lung"]
    lesion = lung * conditional["lesion"]
    consolidation = lesion * conditional["consolidation"]
    joint = {
        "lung": lung,
        "lesion": lesion,
        "consolidation": consolidation,
        "background": 1 - lung,
        "healthy_lung": lung - lesion,
        "ggo": lesion - consolidation,
    }
    for name, parent in _get_parents(tuple(conditional)).items():
        if name not in joint:
            joint[name] = joint[parent] * conditional[name]
    return joint


def _get_parents(channels: Sequence[str]) -> dict[str, str]:
    """Return the class that each channel but the first is conditional on."""
    classes = {ParentRegion.LESION: "lesion", ParentRegion.OUTSIDE_LUNG: "background"}
    findings = {spec.key: classes[spec.parent] for spec in select_findings(channels)}
    return {"lesion": "lung", "consolidation": "lesion"} | findings


def compute_mask_loss(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    channels: Sequence[str],
    options: LossSettings | None,
) -> Tensor:
    """Return cross-entropy plus Dice loss, both over the whole batch.

    Each channel's binary cross-entropy is weighted by the probability of its parent region, so
    for complete labels their sum equals the categorical cross-entropy.

    Args:
        logits: float32 `[N, C, S, S]`.
        targets: Conditional probabilities of the same shape.
        weights: Of the same shape; 0 where a label is missing.
        channels: The names of the `C` channels.
        options: The terms' weights. None selects the paper's equation 2.
    """

    def split_channels(tensor: Tensor) -> dict[str, Tensor]:
        return dict(zip(channels, tensor.unbind(dim=1), strict=True))

    probabilities = logits.sigmoid()
    predicted = compute_class_probabilities(split_channels(probabilities))
    # Where a parent's label is missing, its predicted probability is used instead.
    completed = torch.where(weights > 0, targets, probabilities.detach())
    expected = compute_class_probabilities(split_channels(completed))
    parents = _get_parents(channels)
    parent_mass = [expected[parents[name]] for name in channels[1:]]
    entropy_weights = weights * torch.stack([torch.ones_like(parent_mass[0]), *parent_mass], dim=1)
    entropy = functional.binary_cross_entropy_with_logits(
        logits, targets, entropy_weights, reduction="sum"
    ) / weights[:, : LESION_CHANNEL + 1].amax(dim=1).sum().clamp(min=1)

    label_weights = split_channels(weights)
    label_weights["background"] = label_weights["lung"]
    label_weights["healthy_lung"] = torch.minimum(label_weights["lung"], label_weights["lesion"])
    label_weights["ggo"] = label_weights["consolidation"]
    smoothing = _DICE_SMOOTHING * logits[0, 0].numel()

    def compute_dice_loss(name: str) -> Tensor:
        weighted = expected[name] * label_weights[name]
        overlap = 2 * (predicted[name] * weighted).sum() + smoothing
        total = (predicted[name] * label_weights[name]).sum() + weighted.sum() + smoothing
        return 1 - overlap / total

    if options is None:
        entropy_factor = 1.0
        dice_factors = dict.fromkeys(("background", "healthy_lung", "ggo", "consolidation"), 0.25)
    else:
        entropy_factor = options.cross_entropy
        dice_factors = {
            "lung": options.lung_dice,
            "lesion": options.lesion_dice,
            "ggo": options.lesion_type_dice,
            "consolidation": options.lesion_type_dice,
        } | {spec.key: spec.loss_weight for spec in select_findings(channels)}
    return entropy_factor * entropy + sum(
        factor * compute_dice_loss(name) for name, factor in dice_factors.items()
    )


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of `values` `[N]`, or 0 if all `weights` `[N]` are 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


def compute_presence_loss(logits: Tensor, is_positive: Tensor, is_known: Tensor) -> Tensor:
    """Require a lesion somewhere on a positive slice, and none on a negative slice.

    Args:
        logits: `[N, C, S, S]`.
        is_positive: bool `[N]`.
        is_known: bool `[N]`: the slices that count.
    """
    lesion = logits[:, LESION_CHANNEL].flatten(1)
    lesion = lesion - 20.0 * (logits[:, LUNG_CHANNEL].flatten(1) < 0)
    core = lesion.topk(max(1, round(_LESION_CORE_FRACTION * lesion.shape[1]))).values
    # The squared error is bounded, because some slice labels are wrong.
    errors = (core.sigmoid().mean(dim=1) - is_positive.float()).square()
    return compute_weighted_mean(errors, is_known)


class ExtentLoss(nn.Module):
    """Makes the slices' lesion fractions proportional to a reader's estimates.

    Visual estimates are biased upward, so the ratio of the two is tracked and not imposed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.totals: Tensor
        self.register_buffer("totals", torch.full((2,), 0.1))

    def forward(self, logits: Tensor, estimates: Tensor) -> Tensor:
        """Compare `logits` `[N, C, S, S]` with `estimates` `[N]` from 0 to 1, NaN where missing."""
        lung = logits[:, LUNG_CHANNEL] > 0
        lesion = (2 * logits[:, LESION_CHANNEL]).sigmoid() * lung
        fractions = lesion.sum(dim=(1, 2)) / lung.sum(dim=(1, 2)).clamp(min=1)
        is_known, estimates = ~estimates.isnan(), estimates.nan_to_num()
        if self.training:
            means = [
                compute_weighted_mean(values, is_known)
                for values in (fractions.detach(), estimates)
            ]
            self.totals.lerp_(torch.stack(means), _EXTENT_MOMENTUM * is_known.any())
        expected = estimates * self.totals[0] / self.totals[1].clamp(min=1e-6)
        errors = (fractions + _EXTENT_OFFSET).sqrt() - (expected + _EXTENT_OFFSET).sqrt()
        return compute_weighted_mean(errors.square(), is_known)
