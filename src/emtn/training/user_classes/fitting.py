"""Fits the classifier of a user's classes, and calibrates it by cross-validation."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from emtn.core.parallel import ProgressCallback
from emtn.core.user_classes import UserClassifier, get_class_key
from emtn.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT, draw_bootstrap_weights
from emtn.evaluation.classification import compute_three_class_metrics
from emtn.networks.architecture import Architecture
from emtn.networks.user_classifier import (
    MEMBER_COUNT,
    BagClassifier,
    UserClassifierEnsemble,
)
from emtn.training.settings import Settings
from emtn.training.user_classes.cache import EmbeddedScan

_BATCH_SIZE = 16
_MIN_STEP_COUNT, _EPOCH_COUNT = 150, 20
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1
_LABEL_SMOOTHING = 0.1
_SLAB_DROPOUT = 0.25
_COVARIANCE_SHRINKAGE = 0.1
# Scans that the parent model trained on lie closer together than new ones, hence the margin.
_DISTANCE_QUANTILE, _DISTANCE_MARGIN = 0.99, 1.2


class _Bags(NamedTuple):
    """`N` scans, padded to `L` slabs."""

    embeddings: Tensor  # [N, L, D]
    mask: Tensor  # [N, L]: False on padding
    targets: Tensor  # [N]: class indices
    weights: Tensor  # [N]: they sum to 1 over the scans of one patient and class

    def select(self, indices: Tensor) -> _Bags:
        return _Bags(*(tensor[indices] for tensor in self))


def fit_classifier(
    scans: Sequence[EmbeddedScan],
    classes: tuple[str, ...],
    architecture: Architecture,
    settings: Settings,
    progress: ProgressCallback,
) -> tuple[UserClassifierEnsemble, UserClassifier]:
    """Train one member on each cross-validation split, and calibrate on their held-out logits.

    Args:
        scans: The training scans, with at least two patients in each class.
        classes: The class names, in the order of the outputs.
        architecture: Of the parent model.
        settings: Gives the seed and `min_class_probability`.
        progress: Called after each member.

    Returns:
        The ensemble in evaluation mode, and its description.
    """
    keys = [get_class_key(name) for name in classes]
    samples = [(scan.case.patient, keys.index(scan.reference_digest)) for scan in scans]
    bags = _stack_bags(scans, samples)
    torch.manual_seed(settings.seed)
    folds = _assign_folds(samples)
    ensemble = UserClassifierEnsemble(architecture, len(classes))
    means = bags.embeddings.sum(dim=1) / bags.mask.sum(dim=1, keepdim=True)
    scale = bags.embeddings[bags.mask].std(dim=0).clamp(min=1e-6)
    logits, distances = torch.zeros(len(scans), len(classes)), torch.zeros(len(scans))
    for fold, member in enumerate(ensemble.members):
        assert isinstance(member, BagClassifier)
        is_held_out = folds == fold
        member.mean, member.scale = means[~is_held_out].mean(dim=0), scale.clone()
        _fit_member(member, bags.select(~is_held_out))
        center, whitening = _fit_gaussian(means[~is_held_out], scale)
        if is_held_out.any():
            with torch.no_grad():
                logits[is_held_out] = member(*bags.select(is_held_out)[:2]).logits
            distances[is_held_out] = ((means[is_held_out] - center) @ whitening).norm(dim=1)
        progress("Training the classifier", fold + 1, MEMBER_COUNT)
    ensemble.center, ensemble.whitening = _fit_gaussian(means, scale)
    ensemble.logit_scale, ensemble.logit_bias = _fit_calibration(logits, bags)
    auc, *auc_interval = _estimate_auc(logits.softmax(dim=1).numpy(), samples)
    distance = float(distances.quantile(_DISTANCE_QUANTILE, interpolation="higher"))
    description = UserClassifier(
        classes=classes,
        min_probability=settings.min_class_probability,
        max_distance=round(_DISTANCE_MARGIN * distance, 3),
        patient_count=len({patient for patient, _ in samples}),
        auc=auc,
        auc_interval=(auc_interval[0], auc_interval[1]),
    )
    return ensemble.eval(), description


def _stack_bags(scans: Sequence[EmbeddedScan], samples: Sequence[tuple[str, int]]) -> _Bags:
    embeddings = [torch.from_numpy(scan.embeddings) for scan in scans]
    masks = [torch.ones(len(bag), dtype=torch.bool) for bag in embeddings]
    scan_counts = Counter(samples)
    return _Bags(
        pad_sequence(embeddings, batch_first=True),
        pad_sequence(masks, batch_first=True),
        torch.tensor([target for _, target in samples]),
        torch.tensor([1 / scan_counts[sample] for sample in samples]),
    )


def _assign_folds(samples: Sequence[tuple[str, int]]) -> Tensor:
    """Return each scan's fold, by patient and stratified by class."""
    targets = dict(sorted(samples))
    patients = list(targets)
    shuffled = [patients[index] for index in torch.randperm(len(patients))]
    ranks = {
        patient: rank for rank, patient in enumerate(sorted(shuffled, key=targets.__getitem__))
    }
    return torch.tensor([ranks[patient] % MEMBER_COUNT for patient, _ in samples])


def _fit_member(member: BagClassifier, bags: _Bags) -> None:
    """Train on class-balanced batches; the calibration restores the class frequencies."""
    sampling_weights = bags.weights / bags.targets.bincount(bags.weights)[bags.targets]
    step_count = max(_MIN_STEP_COUNT, _EPOCH_COUNT * len(bags.targets) // _BATCH_SIZE)
    optimizer = torch.optim.AdamW(
        member.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    member.train()
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / step_count)
        batch = bags.select(sampling_weights.multinomial(_BATCH_SIZE, replacement=True))
        mask = batch.mask & (torch.rand(batch.mask.shape) >= _SLAB_DROPOUT)
        mask = torch.where(mask.any(dim=1, keepdim=True), mask, batch.mask)
        logits = member(batch.embeddings, mask).logits
        optimizer.zero_grad()
        functional.cross_entropy(logits, batch.targets, label_smoothing=_LABEL_SMOOTHING).backward()
        optimizer.step()
    member.eval()


def _fit_gaussian(points: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of `points` `[N, D]`, and the whitening matrix of a shrunk covariance."""
    center = points.mean(dim=0)
    offsets = ((points - center) / scale).double()
    covariance = offsets.T @ offsets / len(points)
    ridge = _COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + 1e-6
    variances, axes = torch.linalg.eigh(covariance)
    return center, (axes / (variances + ridge).sqrt() / scale[:, None]).float()


def _fit_calibration(logits: Tensor, bags: _Bags) -> tuple[Tensor, Tensor]:
    """Return the scale and the class biases that minimize the cross-entropy of held-out `logits`.

    Targets are smoothed by Laplace's rule, so a few separable patients cannot give certainty.
    """
    class_count = logits.shape[1]
    patient_counts = bags.targets.bincount(bags.weights)[bags.targets, None]
    one_hot = functional.one_hot(bags.targets, class_count)
    targets = (one_hot * patient_counts + 1) / (patient_counts + class_count)
    raw_scale, bias = torch.zeros((), requires_grad=True), torch.zeros(class_count).requires_grad_()
    optimizer = torch.optim.LBFGS([raw_scale, bias], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        calibrated = logits * functional.softplus(raw_scale) + bias
        losses = functional.cross_entropy(calibrated, targets.float(), reduction="none")
        loss = losses @ bags.weights / bags.weights.sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return functional.softplus(raw_scale).detach(), bias.detach()


def _estimate_auc(probabilities: np.ndarray, samples: Sequence[tuple[str, int]]) -> list[float]:
    """Return the patient-level macro AUC, and the bounds of its 95% interval."""
    indices_by_sample: dict[tuple[str, int], list[int]] = {}
    for index, sample in enumerate(samples):
        indices_by_sample.setdefault(sample, []).append(index)
    targets = np.array([target for _, target in indices_by_sample])
    means = np.array([probabilities[rows].mean(axis=0) for rows in indices_by_sample.values()])
    weights = draw_bootstrap_weights(len(targets), DEFAULT_RESAMPLE_COUNT)
    estimate = compute_three_class_metrics(targets, means, weights)["auc",].to_estimate()
    return [round(value, 4) for value in (estimate["value"], estimate["low"], estimate["high"])]
