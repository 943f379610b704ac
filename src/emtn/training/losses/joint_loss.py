"""The weight-adaptive joint loss (paper, equation 3)."""

from typing import Literal

import torch
from torch import Tensor, nn

TASKS = ("diagnosis", "segmentation")


class JointLoss(nn.Module):
    """Combines the task losses with learned or fixed trade-off factors."""

    def __init__(self, factors: Literal["learned"] | tuple[float, float]) -> None:
        super().__init__()
        initial = (1.0, 1.0) if factors == "learned" else factors
        self.factors = nn.Parameter(torch.tensor(initial), requires_grad=factors == "learned")

    def forward(self, losses: dict[str, Tensor]) -> Tensor:
        """Return the total of `losses`, by task name. An absent task's factor gets no gradient."""
        squares = torch.stack([self.factors[TASKS.index(task)] for task in losses]).square()
        return (torch.stack(list(losses.values())) / (2 * squares) + squares.log1p()).sum()
