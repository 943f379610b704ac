"""Cross-entropy over bags (paper, equation 1), and the losses on labelled slices."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, NORMAL_INDEX, DiagnosisClass
from emtn.networks.pooling import TransformerPooling, compute_masked_softmax
from emtn.training.data.slice_store import SliceLabel
from emtn.training.losses.mask_loss import compute_weighted_mean
from emtn.training.settings import Settings

_MEMORY_SIZE = 128
_MEAN_MERGED_BAGS = 2  # of the same class, for the half of the bags that are merged


class DiagnosisLoss(nn.Module):
    """Pads bags with negative slices, because most slices of a real scan are negative.

    The padding comes from a memory of recent embeddings, so it costs no forward pass.
    """

    def __init__(self, settings: Settings, embedding_width: int, *, learns_etiology: bool) -> None:
        """Without `learns_etiology`, a bag of either pneumonia supervises only its presence."""
        super().__init__()
        self.settings, self.learns_etiology = settings, learns_etiology
        self.memory: Tensor
        self.is_stored: Tensor
        self.register_buffer("memory", torch.zeros(_MEMORY_SIZE, embedding_width))
        self.register_buffer("is_stored", torch.zeros(_MEMORY_SIZE, dtype=torch.bool))

    def forward(
        self, pooling: nn.Module, embeddings: Tensor, slice_labels: Tensor, bag_classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and the bags' logits `[B, 3]`.

        Args:
            pooling: The network's bag classifier.
            embeddings: `[N, D]`: the bags' slices in order, followed by slices of no bag.
            slice_labels: `[N]` of `SliceLabel`.
            bag_classes: `[B]`, indices into DIAGNOSIS_CLASSES.
        """
        rows = torch.arange(len(embeddings), device=embeddings.device)
        bags = torch.arange(len(bag_classes), device=embeddings.device)
        membership = rows // self.settings.bag_size == bags[:, None]  # [B, N]
        is_negative = torch.cat([slice_labels == SliceLabel.NEGATIVE, self.is_stored])
        newest = (~is_negative).byte().argsort(stable=True)[:_MEMORY_SIZE]
        padding = torch.cat([embeddings, self.memory]).index_select(0, newest)
        is_padding = is_negative[newest]
        if self.training:
            self.memory.copy_(padding.detach())
            self.is_stored.copy_(is_padding)
        loss, logits = self._compute_bag_loss(
            pooling, embeddings, slice_labels, bag_classes, membership, padding, is_padding
        )
        if self.settings.slice_supervision:
            slice_logits = self._merge_etiologies(pooling(embeddings[:, None]).logits)
            slice_loss = self._compute_slice_loss(
                slice_logits, slice_labels, bag_classes, membership
            )
            loss = (loss + slice_loss) / 2
        return loss, logits

    def _merge_etiologies(self, logits: Tensor) -> Tensor:
        if self.learns_etiology:
            return logits
        pneumonia = logits[:, :NORMAL_INDEX].logsumexp(dim=1, keepdim=True) - math.log(2)
        return torch.cat([pneumonia, pneumonia, logits[:, NORMAL_INDEX:]], dim=1)

    def _compute_bag_loss(
        self,
        pooling: nn.Module,
        embeddings: Tensor,
        slice_labels: Tensor,
        bag_classes: Tensor,
        membership: Tensor,
        padding: Tensor,
        is_padding: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Every bag is a mask over the same instances, so all are pooled in one call."""
        settings, count, device = self.settings, len(bag_classes), embeddings.device
        is_labelled = membership & (slice_labels != SliceLabel.UNKNOWN)
        if settings.slice_supervision and self.training:
            # Merging labelled slices of one class trains the pooling to combine evidence.
            is_same_class = bag_classes == bag_classes[:, None]
            draws = torch.rand(count, count, device=device) * is_same_class.sum(dim=1)
            is_merged = is_same_class & (draws < _MEAN_MERGED_BAGS)
            is_merged &= torch.rand(count, 1, device=device) < 0.5
            is_labelled = is_labelled | (is_merged[:, :, None] & is_labelled).any(dim=1)
            membership = membership | is_labelled
        max_padding = settings.clear_padding * is_labelled.sum(dim=1)
        padding_counts = (torch.rand(count, device=device) * (max_padding + 1)).long()
        ranks = torch.rand(count, len(padding), device=device).argsort(dim=1)
        mask = torch.cat([membership, (ranks < padding_counts[:, None]) & is_padding], dim=1)
        logits, attention = pooling(torch.cat([embeddings, padding]).expand(count, -1, -1), mask)
        loss = functional.cross_entropy(
            self._merge_etiologies(logits), bag_classes, label_smoothing=settings.label_smoothing
        )
        if settings.slice_supervision and isinstance(pooling, TransformerPooling):
            # Attention is guided to the positive slices, in proportion to their priors.
            is_positive = membership & (slice_labels == SliceLabel.POSITIVE)
            prior = pooling.get_log_prior(embeddings).detach()
            expected = compute_masked_softmax(prior, is_positive) * is_positive
            log_attention = (attention[:, : len(embeddings)] + 1e-6).log()
            guidance = functional.kl_div(log_attention, expected, reduction="batchmean")
            loss = loss + settings.loss.attention_guidance * guidance
        return loss, logits

    def _compute_slice_loss(
        self, logits: Tensor, slice_labels: Tensor, bag_classes: Tensor, membership: Tensor
    ) -> Tensor:
        """Classify each labelled slice as a bag of one, against the set of classes it allows."""
        classes = torch.arange(len(DIAGNOSIS_CLASSES), device=logits.device)
        is_normal, is_in_bag, labels = (
            classes == NORMAL_INDEX,
            membership.any(dim=0),
            slice_labels[:, None],
        )
        is_bag_class = (membership[:, :, None] & (bag_classes[:, None, None] == classes)).any(dim=0)
        is_allowed = torch.where(is_in_bag[:, None], is_bag_class, ~is_normal)
        has_no_pneumonia = (labels == SliceLabel.NEGATIVE) | (labels == SliceLabel.FOCAL)
        is_allowed = torch.where(has_no_pneumonia, is_normal, is_allowed)
        is_not_covid = classes != DIAGNOSIS_CLASSES.index(DiagnosisClass.COVID19)
        is_allowed = torch.where(labels == SliceLabel.NOT_COVID, is_not_covid, is_allowed)
        log_probabilities = logits.log_softmax(dim=1)
        losses = -log_probabilities.masked_fill(~is_allowed, -1e4).logsumexp(dim=1)
        losses = losses - self.settings.label_smoothing * log_probabilities.mean(dim=1)
        # Unconstrained, a negative slice's etiology log-odds would follow the scanner.
        etiology = log_probabilities[:, :NORMAL_INDEX].diff(dim=1)[:, 0]
        neutrality = etiology.square() * (slice_labels == SliceLabel.NEGATIVE)
        losses = losses + self.settings.loss.etiology_neutrality * neutrality
        # Only bag slices supervise the etiology, which is the harder task, so they count twice.
        return compute_weighted_mean(losses, (slice_labels != SliceLabel.UNKNOWN) * (1 + is_in_bag))
