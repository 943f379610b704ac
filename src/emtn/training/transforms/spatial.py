"""Cropping and spatial augmentation: from stored slices to a batch with multi-label targets."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO, NESTED_CHANNELS
from emtn.core.partial_labels import FindingLabel, PartialLabel
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.training.data.slice_store import SliceLabel, StoredSlices
from emtn.training.settings import Settings
from emtn.training.transforms.batch import SliceBatch
from emtn.training.transforms.operations import (
    compute_mean,
    get_coordinates,
    resample,
    sample_bernoulli,
    sample_field,
    sample_normal,
    sample_uniform,
    smooth_box,
)

# The tissues for which each of NESTED_CHANNELS has a positive target.
_NESTED_TISSUES = (PartialLabel.INSIDE, PartialLabel.LESION, PartialLabel.CONSOLIDATION)
_MIN_PSEUDO_LOGIT = 0.2  # in magnitude; a smaller one is no label
_CONFIDENT_FINDING_LOGIT = 1.0  # above it, an unannotated finding is not used as a negative
_MAX_BODY_MARGINS = (0.2, 0.3, 0.4, 0.4)  # top, bottom, left, right: arms or a table add these
_ELASTIC_GRID_SIZE = 5
_MAX_NEIGHBOR_DIFFERENCE = 12 / WATER_LEVEL  # mean; more distant slices would give ghost images
_MIP_PROBABILITY = 0.15  # of a simulated slab: crowded vessels are not a lesion either
_MAX_CERTAIN_DIFFERENCE = 0.25  # a larger change in a slab makes a pixel's lung label unknown


class SamplingGrid(NamedTuple):
    """Where each output pixel lies in the stored slice, from 0 to 1, as `[N, 1, S, S]`."""

    y: Tensor
    x: Tensor
    is_padding: Tensor  # bool: filled with air
    is_truncated: Tensor  # bool [N]: part of the lungs is cut off


def build_box_grid(boxes: Tensor, size: int) -> SamplingGrid:
    """Return the grid that resizes each box to a square, as the analysis does.

    Args:
        boxes: `[N, 4]`: top, bottom, left, right, from 0 to 1.
        size: Side of the output.
    """
    top, bottom, left, right = boxes[:, :, None, None].split(1, dim=1)
    y, x = get_coordinates(boxes.new_empty(0, 1, size, size))
    no_rows = torch.zeros_like(top, dtype=torch.bool)
    return SamplingGrid(top.lerp(bottom, y), left.lerp(right, x), no_rows, no_rows.flatten())


def sample_random_grid(boxes: Tensor, settings: Settings, is_for_mask: Tensor) -> SamplingGrid:
    """Return a grid of jittered, mirrored, rotated and elastically deformed boxes.

    Args:
        boxes: `[N, 4]`: top, bottom, left, right, from 0 to 1.
        settings: Gives the output size and the augmentation.
        is_for_mask: bool `[N]`: rows that may also get an unusual field of view.
    """
    options, size = settings.augmentation, settings.image_size
    is_for_mask = is_for_mask.view(-1, 1, 1, 1)
    top, bottom, left, right = boxes[:, :, None, None].split(1, dim=1)
    edges = []
    for start, stop in ((top, bottom), (left, right)):
        for edge, bias in ((start, -0.005), (stop, 0.005)):
            jitter = (stop - start) * sample_normal(boxes, bias, options.crop_std)
            edges.append((edge + jitter).clamp(0, 1))

    # One draw selects among the three views, which apply only to the `predicted` region.
    view = torch.where(is_for_mask & (settings.region == "predicted"), sample_uniform(boxes), 1.0)
    is_body_view = view < options.body_view
    view = view - options.body_view
    is_single_lung = (view >= 0) & (view < options.single_lung)
    view = view - options.single_lung
    is_small_field = (view >= 0) & (view < options.small_field_of_view)
    for index, max_margin in enumerate(_MAX_BODY_MARGINS):
        margin = sample_uniform(boxes).square() * max_margin
        edges[index] = torch.where(is_body_view, 1 + margin if index % 2 else -margin, edges[index])
    top, bottom, left, right = edges

    like = boxes.new_empty(len(boxes), 1, 1, 1).expand(-1, -1, size, size)
    y, x = (axis - 0.5 for axis in get_coordinates(like))
    is_padding = is_small_field & (torch.hypot(y, x) > sample_uniform(boxes, 0.5, 0.62))
    zoom = torch.where(is_small_field, sample_uniform(boxes, 0.6, 1), 1.0)
    x_zoom = torch.where(is_single_lung, sample_uniform(boxes, 0.45, 0.62), zoom)
    x_offset = sample_uniform(boxes, -0.5, 0.5)
    x_offset = torch.where(is_single_lung, x_offset.sign() / 2, x_offset) * (1 - x_zoom)
    displacement = sample_field(like, _ELASTIC_GRID_SIZE, 2) * options.elastic_std
    y = y * zoom + sample_uniform(boxes, -0.5, 0.5) * (1 - zoom) + displacement[:, :1]
    x = (x * x_zoom + x_offset + displacement[:, 1:]) * sample_normal(boxes).sign()

    is_rolled = is_for_mask & sample_bernoulli(boxes, options.roll)
    tilt = sample_normal(boxes, 0, math.radians(options.rotation_std_degrees))
    angle = torch.where(is_rolled, sample_uniform(boxes, -math.pi / 4, math.pi / 4), tilt)
    scale = 1 + is_rolled * angle.abs() / 4  # the box of rolled lungs is larger
    cosine, sine = angle.cos() * scale, angle.sin() * scale
    y, x = (
        (top + bottom) / 2 + (bottom - top) * (sine * x + cosine * y),
        (left + right) / 2 + (right - left) * (cosine * x - sine * y),
    )
    is_outside = torch.maximum((y - 0.5).abs(), (x - 0.5).abs()) > 0.5
    is_padding = is_padding | (is_outside & (is_body_view | is_rolled))
    return SamplingGrid(y, x, is_padding, (is_single_lung | is_small_field).flatten())


def simulate_thick_slabs(layers: Tensor, neighbor_layers: Tensor) -> None:
    """Mix negative slices with their neighbors in place, so that partial volume is no lesion.

    Args:
        layers: `StoredSlices.layers`, `[N, 3, P, P]`.
        neighbor_layers: The same of the adjacent slices.
    """
    images, neighbors = layers[:, :1].float(), neighbor_layers[:, :1].float()
    is_adjacent = compute_mean((images - neighbors).abs()) < _MAX_NEIGHBOR_DIFFERENCE * WATER_LEVEL
    slabs = torch.where(
        sample_bernoulli(images, _MIP_PROBABILITY),
        torch.maximum(images, neighbors),
        images.lerp(neighbors, sample_uniform(images, 0.2, 0.5)),
    )
    layers[:, :1] = torch.where(is_adjacent, slabs, images).round()
    is_changed = smooth_box((images - neighbors).abs(), 5) > _MAX_CERTAIN_DIFFERENCE * WATER_LEVEL
    layers[:, 1:2].masked_fill_(is_adjacent & is_changed, PartialLabel.NO_LESION.value)


def build_batch(
    stored: StoredSlices, grid: SamplingGrid, channels: tuple[str, ...], settings: Settings
) -> SliceBatch:
    """Resample stored slices, and derive a target and a weight for each channel and pixel.

    A reference label has precedence; pseudo-labels fill in what it leaves unknown.

    Args:
        stored: The slices.
        grid: Where to sample them.
        channels: The network's mask channels.
        settings: Gives the weights of pseudo-labels and of unannotated findings.
    """
    images = resample(stored.layers[:, :1], grid.y, grid.x) / WATER_LEVEL
    labels = resample(stored.layers[:, 1:], grid.y, grid.x, "nearest").to(torch.uint8)
    tissues, finding = labels.split(1, dim=1)
    is_negative = stored.slice_labels == SliceLabel.NEGATIVE
    tissues = torch.where(
        is_negative.view(-1, 1, 1, 1), tissues & PartialLabel.NO_LESION.value, tissues
    )
    logits = resample(stored.pseudo_logits, grid.y, grid.x).sub_(LOGIT_ZERO).div_(LOGIT_SCALE)
    nested_logits, finding_logits = logits.tensor_split([len(NESTED_CHANNELS)], dim=1)

    is_positive = torch.cat(
        [tissues & (~tissue_set).value == 0 for tissue_set in _NESTED_TISSUES], dim=1
    )
    is_known = is_positive | torch.cat(
        [tissues & tissue_set.value == 0 for tissue_set in _NESTED_TISSUES], dim=1
    )
    pseudo_weights = (nested_logits.abs() > _MIN_PSEUDO_LOGIT) * settings.loss.pseudo_label

    is_annotated, is_absent = (
        flags[:, len(NESTED_CHANNELS) :, None, None]
        for flags in (stored.annotated_channels, stored.absent_channels)
    )
    is_finding = is_annotated & (finding == FindingLabel.PRESENT)
    is_finding_known = is_absent | (is_annotated & (finding != FindingLabel.UNKNOWN))
    # A pseudo-label never asserts a finding, or an early error would reinforce itself.
    unannotated_weights = (finding_logits < _CONFIDENT_FINDING_LOGIT) * (
        settings.loss.unannotated_finding
    )

    # In place, because allocating arrays of this size takes most of the time on a CPU.
    weights = torch.cat([pseudo_weights, unannotated_weights], dim=1)
    weights[:, : len(NESTED_CHANNELS)].masked_fill_(is_known, 1.0)
    weights[:, len(NESTED_CHANNELS) :].masked_fill_(is_finding_known, 1.0)
    nested_logits.sigmoid_().masked_fill_(is_known, 0.0).masked_fill_(is_positive, 1.0)
    finding_logits.copy_(is_finding)
    batch = SliceBatch(
        channels,
        images * ~grid.is_padding,
        logits,
        weights,
        stored.slice_labels.clone(),
        stored.extents.clone(),
        torch.zeros_like(stored.slice_labels),
        stored.is_sharp.clone(),
    )
    batch.set_targets(grid.is_padding, lung=0.0)
    batch.relabel_slices(grid.is_truncated & ~is_negative, SliceLabel.UNKNOWN)
    return batch


def rotate_quarter_turns(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Rotate rows where `is_enabled` by 1 to 3 quarter turns, adding these to `batch.rotations`."""
    turns = torch.randint(1, 4, is_enabled.shape, device=is_enabled.device) * is_enabled
    for tensor in (batch.images, batch.targets, batch.weights):
        rotated = torch.where(turns % 2 == 1, tensor.rot90(1, (2, 3)), tensor)
        tensor.copy_(torch.where(turns >= 2, rotated.flip(2, 3), rotated))
    batch.rotations += turns.flatten()
