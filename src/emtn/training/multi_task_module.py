"""The loss of one step, from stored slices, with fixed shapes and no host synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from emtn.core.diagnosis_classes import NORMAL_INDEX
from emtn.networks.base import Network, SliceOutput
from emtn.training.data.batch_sampler import BatchSampler
from emtn.training.data.slice_store import SliceLabel, StoredSlices
from emtn.training.losses.diagnosis_loss import DiagnosisLoss
from emtn.training.losses.joint_loss import JointLoss
from emtn.training.losses.mask_loss import (
    ExtentLoss,
    compute_mask_loss,
    compute_presence_loss,
    compute_weighted_mean,
)
from emtn.training.precision import autocast
from emtn.training.transforms.batch import NO_ROTATION_LABEL, SliceBatch
from emtn.training.transforms.pipeline import transform_slices


class StepOutput(NamedTuple):
    losses: dict[str, Tensor]  # by task
    batch: SliceBatch
    mask_logits: Tensor | None
    bag_logits: Tensor | None


class MultiTaskModule(nn.Module):
    """A network with its losses. The state dict is what a checkpoint stores."""

    def __init__(self, network: Network, sampler: BatchSampler) -> None:
        super().__init__()
        self.network, self.settings = network, sampler.settings
        self.joint_loss = JointLoss(self.settings.task_weights)
        self.extent_loss = ExtentLoss()
        self.diagnosis_loss = None
        if sampler.bag_count:
            with torch.no_grad():
                probe = torch.zeros(1, 1, self.settings.image_size, self.settings.image_size)
                embedding_width = network.eval()(probe).embeddings.shape[1]
            # Fine-tuning on one etiology must not erase the other.
            has_both_etiologies = sampler.scans_by_class.keys() >= set(range(NORMAL_INDEX))
            self.diagnosis_loss = DiagnosisLoss(
                self.settings,
                embedding_width,
                learns_etiology=has_both_etiologies or not self.settings.start_from,
            )

    def forward(
        self, stored: StoredSlices, bag_classes: Tensor, sampler: BatchSampler
    ) -> StepOutput:
        """Transform the slices, run the network and compute each task's loss.

        Args:
            stored: The rows of `sampler.layout`.
            bag_classes: `[B]`, indices into DIAGNOSIS_CLASSES.
            sampler: The sampler that drew the rows; its settings select the transforms.
        """
        with torch.no_grad():
            batch = transform_slices(
                stored, sampler.layout, tuple(sampler.store.channels), sampler.settings
            )
        with autocast(batch.images.device):
            output: SliceOutput = self.network(batch.images)
        losses, bag_logits, mask_logits = {}, None, None
        if self.diagnosis_loss and output.embeddings is not None and len(bag_classes):
            losses["diagnosis"], bag_logits = self.diagnosis_loss(
                self.network.pooling, output.embeddings.float(), batch.slice_labels, bag_classes
            )
        if output.mask_logits is not None:
            mask_logits = output.mask_logits.to(
                torch.float32, memory_format=torch.contiguous_format
            )
            losses["segmentation"] = self._compute_segmentation_loss(
                mask_logits, output.rotation_logits, batch
            )
        return StepOutput(losses, batch, mask_logits, bag_logits)

    def _compute_segmentation_loss(
        self, logits: Tensor, rotation_logits: Tensor | None, batch: SliceBatch
    ) -> Tensor:
        factors = self.settings.loss
        options = None if self.settings.mask_loss == "paper" else factors
        loss = compute_mask_loss(logits, batch.targets, batch.weights, batch.channels, options)
        if rotation_logits is not None:
            errors = functional.cross_entropy(
                rotation_logits.float(), batch.rotations.clamp(min=0), reduction="none"
            )
            has_rotation = batch.rotations != NO_ROTATION_LABEL
            loss = loss + factors.rotation * compute_weighted_mean(errors, has_rotation)
        if self.settings.slice_supervision:
            sampled = logits[:, :2, ::2, ::2]
            is_positive = batch.has_label(SliceLabel.POSITIVE)
            is_known = is_positive | batch.has_label(SliceLabel.NEGATIVE)
            loss = loss + factors.presence * compute_presence_loss(sampled, is_positive, is_known)
            loss = loss + factors.extent * self.extent_loss(sampled, batch.extents)
        return loss
