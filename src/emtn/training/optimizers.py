"""Optimizers and learning-rate schedules."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from emtn.training.precision import has_fast_bfloat16
from emtn.training.settings import Settings

_PAPER_DECAY, _PAPER_DECAY_EPOCHS = 0.65, 20
_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
_ADAMW_UPDATE_RMS = 0.2


class ConvMuon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups marked `muon`, and AdamW for the others.

    PyTorch's Muon accepts only matrices, not convolution kernels.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if group.get("muon") else ():
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update_kernels(weights, group["lr"], group["weight_decay"])
        super().step()

    def _update_kernels(self, weights: list[Tensor], rate: Any, weight_decay: float) -> None:
        """Update kernels of one shape together, and clear their gradients so AdamW skips them."""
        directions = []
        for weight in weights:
            state = self.state[weight]
            if "momentum" not in state:  # AdamW expects `step` when it loads the state
                state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
            assert weight.grad is not None
            state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            directions.append(weight.grad.lerp(state["momentum"], _MOMENTUM))
            weight.grad = None
        matrices = torch.stack(directions).flatten(2)
        # Scaled to the size of an AdamW update, so that one learning rate serves both.
        scale = _ADAMW_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
        updates = _orthogonalize(matrices) * (rate * scale)
        decay = 1 - rate * weight_decay
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(decay).sub_(update.view(weight.shape))


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Apply Newton-Schulz iterations to `[B, rows, columns]`."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if has_fast_bfloat16(matrices.device.type):
        matrices = matrices.bfloat16()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices.float()


def build_optimizer(
    module: nn.Module, settings: Settings, encoder_weights: Collection[Tensor] = ()
) -> torch.optim.Optimizer:
    """Build the optimizer. On a GPU, Muon and AdamW can be captured in a CUDA graph.

    Args:
        module: Holds the parameters, on their final device.
        settings: Gives the optimizer, the learning rate and the weight decay.
        encoder_weights: The parameters that `encoder_learning_rate_factor` applies to.
    """
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    factor, encoder_ids = settings.encoder_learning_rate_factor, set(map(id, encoder_weights))
    groups: list[dict[str, Any]] = []
    for rate_factor in dict.fromkeys((1.0, factor)):
        kernels: list[Tensor] = []
        matrices: list[Tensor] = []
        vectors: list[Tensor] = []
        for weight in weights:
            if rate_factor == (factor if id(weight) in encoder_ids else 1):
                is_kernel = weight.shape[2:] == (3, 3) and weight.shape[1] > 1
                (kernels if is_kernel else matrices if weight.ndim > 1 else vectors).append(weight)
        # The paper's SGD decays every parameter.
        exemption = {} if settings.optimizer == "sgd" else {"weight_decay": 0.0}
        groups += [
            {"params": kernels, "muon": True, "rate_factor": rate_factor},
            {"params": matrices, "rate_factor": rate_factor},
            {"params": vectors, "rate_factor": rate_factor, **exemption},
        ]
    rate, decay, is_gpu = settings.learning_rate, settings.weight_decay, weights[0].is_cuda
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, rate, momentum=_MOMENTUM, weight_decay=decay)
    for group in groups if is_gpu else ():
        group["lr"] = torch.tensor(rate, device=weights[0].device)
    optimizer_class = ConvMuon if settings.optimizer == "muon" else torch.optim.AdamW
    return optimizer_class(
        groups, rate, betas=(0.9, 0.99), weight_decay=decay, fused=True, capturable=is_gpu
    )


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Set every group's learning rate, in place where a CUDA graph reads it from a tensor.

    Args:
        optimizer: From `build_optimizer`.
        rate: Before each group's factor.
    """
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate * group["rate_factor"])
        else:
            group["lr"] = rate * group["rate_factor"]


def compute_schedule_factor(step: int, steps_per_epoch: int, settings: Settings) -> float:
    """Return the factor of the learning rate at a step.

    Args:
        step: Counted from 0 over the whole run.
        steps_per_epoch: The run's.
        settings: Gives the schedule and the number of epochs.
    """
    if settings.schedule == "step":
        return _PAPER_DECAY ** (step // steps_per_epoch // _PAPER_DECAY_EPOCHS)
    total = steps_per_epoch * settings.epochs
    return min((step + 1) / (settings.warmup_fraction * total), max(1 - step / total, 0))
