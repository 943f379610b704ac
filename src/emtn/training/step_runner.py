"""Execution of optimizer steps: eagerly, or by replaying a CUDA graph."""

import torch
from lightning_fabric import Fabric
from torch import Tensor

from emtn.training.data.batch_sampler import BatchSampler
from emtn.training.data.slice_store import StoredSlices
from emtn.training.losses.joint_loss import TASKS
from emtn.training.multi_task_module import MultiTaskModule

_WARMUP_STEPS = 3  # eager steps, which allocate the optimizer's state and select cuDNN's kernels


class StepRunner:
    """Runs training steps, and accumulates their metrics on the device.

    On one GPU the transforms, the forward and backward passes and the optimizer update are
    captured once as a CUDA graph, which removes the launch cost of thousands of small kernels.
    """

    def __init__(
        self,
        module: MultiTaskModule,
        optimizer: torch.optim.Optimizer,
        sampler: BatchSampler,
        fabric: Fabric,
    ) -> None:
        self.module, self.optimizer, self.sampler, self.fabric = module, optimizer, sampler, fabric
        is_capturable = optimizer.defaults.get("capturable", False) and fabric.world_size == 1
        self._stream = torch.cuda.Stream() if is_capturable else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_inputs: list[Tensor] = []
        self._totals: dict[str, Tensor] = {}
        self._eager_step_count = self._step_count = 0

    def run_step(self, stored: StoredSlices, bag_classes: Tensor) -> None:
        """Update the weights once, without waiting for the device.

        Args:
            stored: The rows of the sampler's layout.
            bag_classes: `[B]`, on the training device.
        """
        self._step_count += 1
        if self._stream is None:
            self._update_weights(stored, bag_classes)
        elif self._eager_step_count < _WARMUP_STEPS:
            self._eager_step_count += 1
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._update_weights(stored, bag_classes)
            torch.cuda.synchronize()
        else:
            if self._graph is None:
                self._graph_inputs = [tensor.clone() for tensor in (*stored, bag_classes)]
                *static_stored, static_classes = self._graph_inputs
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._update_weights(StoredSlices(*static_stored), static_classes)
            for static, tensor in zip(self._graph_inputs, (*stored, bag_classes), strict=True):
                static.copy_(tensor)
            self._graph.replay()

    def pop_metrics(self) -> dict[str, float]:
        """Return the mean of each metric since the previous call."""
        means = {name: total.item() / self._step_count for name, total in self._totals.items()}
        for total in self._totals.values():
            total.zero_()
        self._step_count = 0
        return means

    def _update_weights(self, stored: StoredSlices, bag_classes: Tensor) -> None:
        self.optimizer.zero_grad()
        output = self.module(stored, bag_classes, self.sampler)
        self.module.joint_loss(output.losses).backward()
        metrics = {f"{task}_loss": loss for task, loss in output.losses.items()}
        for task, factor in zip(TASKS, self.module.joint_loss.factors.detach(), strict=True):
            metrics[f"{task}_factor"] = factor
        for name, value in metrics.items():
            if name not in self._totals:
                self._totals[name] = torch.zeros_like(value)
            self._totals[name] += value.detach()
        if self.fabric.world_size > 1:
            self._average_gradients()
        self.optimizer.step()

    def _average_gradients(self) -> None:
        gradients = [weight.grad for weight in self.module.parameters() if weight.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        torch.distributed.all_reduce(flat)
        means = (flat / self.fabric.world_size).split([part.numel() for part in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view(gradient.shape))
