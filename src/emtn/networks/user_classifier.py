"""The classifier of a user's diagnosis classes, on a frozen model's slab embeddings."""

import torch
from torch import Tensor, nn

from emtn.networks.architecture import Architecture
from emtn.networks.pooling import BagOutput, TransformerPooling

MEMBER_COUNT = 5
_WIDTH, _HEAD_COUNT = 32, 4
_INPUT_DROPOUT = 0.2
_UNIFORM_BAG_SIZE = 8  # copies of one slab; in a bag of one, the class token outweighs it


def get_input_width(architecture: Architecture) -> int:
    """Return how many leading values of an embedding the bag classifier of `architecture` reads."""
    return architecture.embedding_width + architecture.lesion_guided


class BagClassifier(nn.Module):
    """The model's Transformer MIL pooling, narrowed for cohorts of tens of patients.

    Args:
        architecture: Of the parent model.
        class_count: Output classes.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        input_width = get_input_width(architecture)
        self.register_buffer("mean", torch.zeros(input_width))
        self.register_buffer("scale", torch.ones(input_width))
        self.project = nn.Sequential(nn.Dropout(_INPUT_DROPOUT), nn.Linear(input_width, _WIDTH))
        self.pooling = TransformerPooling(
            _WIDTH, _HEAD_COUNT, with_prior=architecture.lesion_guided, class_count=class_count
        )

    def forward(self, embeddings: Tensor, mask: Tensor | None = None) -> BagOutput:
        """Classify bags.

        Args:
            embeddings: `[B, L, D]`, where D is `get_input_width`.
            mask: `[B, L]`, True on each bag's instances. None means all.
        """
        instances = self.project((embeddings - self.mean) / self.scale)
        return self.pooling(torch.cat([instances, embeddings[..., -1:]], dim=-1), mask)


class UserClassifierEnsemble(nn.Module):
    """One `BagClassifier` for each cross-validation fold, with the calibration.

    Args:
        architecture: Of the parent model.
        class_count: Output classes.
    """

    logit_scale: Tensor
    logit_bias: Tensor
    center: Tensor
    whitening: Tensor

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        input_width = get_input_width(architecture)
        self.members = nn.ModuleList(
            BagClassifier(architecture, class_count) for _ in range(MEMBER_COUNT)
        )
        self.register_buffer("logit_scale", torch.ones(()))
        self.register_buffer("logit_bias", torch.zeros(class_count))
        self.register_buffer("center", torch.zeros(input_width))
        self.register_buffer("whitening", torch.eye(input_width))

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return one bag's probabilities `[class]`, slab weights `[L]` and Mahalanobis distance.

        A slab's weight is its attention times its own probability of the bag's most probable
        class. Attention alone also favors slabs that contradict that class.

        Args:
            embeddings: The parent model's, `[L, D]`.
        """
        probabilities, attention = (part[0] for part in self._classify_bags(embeddings[None]))
        by_slab, _ = self._classify_bags(embeddings[:, None].expand(-1, _UNIFORM_BAG_SIZE, -1))
        weights = attention * (by_slab * (probabilities == probabilities.max())).sum(dim=1)
        offset = (embeddings.mean(dim=0) - self.center) @ self.whitening
        return probabilities, weights, offset.square().sum().sqrt()

    def _classify_bags(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [member(embeddings) for member in self.members]
        logits, attention = (torch.stack(parts) for parts in zip(*outputs, strict=True))
        # Averaging probabilities lowers the confidence where the members disagree.
        probabilities = (logits * self.logit_scale + self.logit_bias).softmax(dim=2)
        return probabilities.mean(dim=0), attention.mean(dim=0)
