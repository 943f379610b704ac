"""Per-epoch metrics on held-out patients. They are logged, and never affect the weights."""

from collections import defaultdict
from statistics import fmean

import torch
from torch import Tensor

from emtn.core.diagnosis_classes import NORMAL_INDEX
from emtn.core.logits import LESION_CHANNEL, LUNG_CHANNEL
from emtn.training.data.batch_sampler import BatchSampler
from emtn.training.multi_task_module import MultiTaskModule

_DICE_CHANNELS = {"lung": LUNG_CHANNEL, "lesion": LESION_CHANNEL}


@torch.no_grad()
def validate(module: MultiTaskModule, sampler: BatchSampler) -> dict[str, float]:
    """Return the losses, the pooled Dice against reference labels, and the bags' AUC.

    Args:
        module: In evaluation mode.
        sampler: Of the held-out scans. Every epoch draws the same steps.

    Returns:
        Values by log column. A metric that the labels cannot give is omitted.
    """
    store = sampler.store
    plan = sampler.sample_epoch(min(module.settings.validation_steps, sampler.steps_per_pass), 0)
    classes = torch.tensor(plan.bag_classes, device=store.device)
    losses, overlaps, bag_logits = defaultdict(list), defaultdict(list), []
    for indices, bag_classes in zip(torch.tensor(plan.indices), classes, strict=True):
        output = module(store.read(indices.to(store.index_device)), bag_classes, sampler)
        for task, loss in output.losses.items():
            losses[task].append(loss.item())
        if output.bag_logits is not None:
            bag_logits.append(output.bag_logits)
        for name, channel in _DICE_CHANNELS.items() if output.mask_logits is not None else ():
            assert output.mask_logits is not None
            is_reference = output.batch.weights[:, channel] == 1
            predicted = (output.mask_logits[:, : channel + 1] > 0).all(dim=1) & is_reference
            expected = (output.batch.targets[:, channel] > 0.5) & is_reference
            counts = [(predicted & expected).sum(), predicted.sum(), expected.sum()]
            overlaps[name].append(torch.stack(counts))

    metrics = {f"{task}_loss": fmean(values) for task, values in losses.items()}
    for name, step_counts in overlaps.items():
        intersection, predicted_count, expected_count = torch.stack(step_counts).sum(dim=0).tolist()
        if expected_count:
            metrics[f"{name}_dice"] = 2 * intersection / (predicted_count + expected_count)
    if bag_logits:
        metrics |= _compute_aucs(torch.cat(bag_logits).log_softmax(dim=1), classes.flatten())
    return {f"validation_{name}": value for name, value in metrics.items()}


def _compute_aucs(log_probabilities: Tensor, classes: Tensor) -> dict[str, float]:
    presence = -log_probabilities[:, NORMAL_INDEX]
    etiology = log_probabilities[:, 0] - log_probabilities[:, 1]
    pairs = {
        "presence_auc": (presence[classes != NORMAL_INDEX], presence[classes == NORMAL_INDEX]),
        "etiology_auc": (etiology[classes == 0], etiology[classes == 1]),
    }
    return {
        name: ((positive[:, None] - negative).sign().mean().item() + 1) / 2
        for name, (positive, negative) in pairs.items()
        if len(positive) and len(negative)
    }
