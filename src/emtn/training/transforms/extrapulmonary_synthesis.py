"""Synthetic findings outside the lung. Each function is a `SliceBatch.transform_rows` step."""

import math

import torch
from torch import Tensor

from emtn.core.findings import EFFUSION, PNEUMOTHORAX
from emtn.training.data.slice_store import SliceLabel
from emtn.training.transforms.batch import NO_ROTATION_LABEL, SliceBatch
from emtn.training.transforms.intensity import MAX_INTENSITY
from emtn.training.transforms.operations import (
    compute_max,
    compute_mean,
    dilate_mask,
    get_coordinates,
    merge_sides,
    resample,
    sample_bernoulli,
    sample_field,
    sample_normal,
    sample_uniform,
    smooth_box,
    split_sides,
)

_MIN_LUNG_AREA = 0.15  # of one side of the slice; less is the apex or the base
_MIN_SOFT_TISSUE_INTENSITY = 0.72
_FAT_INTENSITY, _MUSCLE_INTENSITY = 0.9, 1.045


def _forget_lesion_label(batch: SliceBatch, region: Tensor) -> None:
    """Mark slices as unknown where `region` may have covered their only lesion."""
    is_covered = (compute_mean(region) > 0).flatten() & ~batch.has_label(SliceLabel.NEGATIVE)
    batch.relabel_slices(is_covered, SliceLabel.UNKNOWN)


def add_effusion(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Fill the dependent part of one pleural cavity or both with fluid, with a meniscus.

    `batch` is modified in place, in the rows where `is_enabled` `[N, 1, 1, 1]` is True.
    """
    images, lung = batch.images, split_sides(batch.lung)
    y, x = get_coordinates(lung)
    bottom = compute_max(y * lung)
    lung_height, height = bottom - (1 - compute_max((1 - y) * lung)), bottom - y
    center = compute_mean(x, lung & (height < lung_height / 5)) + sample_normal(lung, 0, 0.05)
    depth = lung_height * (0.03 + 0.45 * sample_uniform(lung).square())
    is_pool = height < depth + lung_height * sample_uniform(lung, 0.1, 1) * (x - center).square()
    meniscus_height = depth + lung_height * sample_uniform(lung, 0.1, 0.4)
    wall_distance = smooth_box(lung, images.shape[-1] // 16 * 2 + 1) - 0.5
    is_meniscus = wall_distance < sample_uniform(lung, 0.1, 0.5) * (
        1 - height / (meniscus_height + 1e-3)
    )
    # At the base, the recess behind the diaphragm fills entirely.
    is_recess = (compute_mean(y, lung) > 0.65) & (height < 0.45)
    is_filled = torch.where(
        compute_mean(lung) > _MIN_LUNG_AREA,
        is_pool | (is_meniscus & (height < meniscus_height)),
        is_recess,
    )
    fluid = merge_sides(lung & is_filled & sample_bernoulli(lung, 0.65)) & is_enabled
    texture = sample_field(images, images.shape[-1] // 2) * sample_uniform(images, 0.003, 0.015)
    level = sample_uniform(images, 0.995, 1.025) + texture
    # The fluid extends into the wall, or a dark rim would reveal the former outline.
    alpha = smooth_box(fluid | (dilate_mask(fluid, 7) & ~batch.lung))
    images += alpha * (level - images).relu()
    _forget_lesion_label(batch, fluid)
    batch.set_background(fluid, **{EFFUSION.key: 1.0})


def add_pneumothorax(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Retract one lung from the anterior and lateral wall, and fill the space with plain air.

    `batch` is modified in place, in the rows where `is_enabled` `[N, 1, 1, 1]` is True.
    """
    images, lung = batch.images, split_sides(batch.lung)
    y, x = get_coordinates(lung)
    anchor_y, anchor_x = sample_uniform(lung, 0.55, 1), sample_uniform(lung, 0.7, 1)
    severity = sample_uniform(lung).square() * 0.8 + 0.07
    y_scale, x_scale = (1 + severity * sample_uniform(lung, low, 1) for low in (0.4, 0))
    y_shift, x_shift = (sample_uniform(lung, -0.15, 0.15).relu() for _ in range(2))
    is_retracted = (
        resample(
            smooth_box(dilate_mask(lung, 5), 9),
            anchor_y + (y - anchor_y) * y_scale - y_shift,
            anchor_x + (x - anchor_x) * x_scale - x_shift,
            padding="zeros",
        )
        > 0.5
    )
    is_first_side = sample_bernoulli(images, 0.5)
    is_side = torch.cat([is_first_side, ~is_first_side]) & (compute_mean(lung) > _MIN_LUNG_AREA / 2)
    air = merge_sides(lung & ~is_retracted & is_side) & is_enabled
    air = dilate_mask(smooth_box(air, 5) > 0.9, 5) & air  # an opening removes slivers
    remaining_lung = batch.lung & ~air
    compression = sample_uniform(images, -0.1, 0.15).relu() * is_enabled
    images += merge_sides(lung & is_side) * compression * (1 - images).relu()
    pleural_line = dilate_mask(air) & remaining_lung
    images += smooth_box(pleural_line) * sample_uniform(images, -0.3, 0.8).relu() * (1 - images)
    noise = torch.randn_like(images) * sample_uniform(images, 0, 0.02)
    level = (sample_uniform(images, -0.01, 0.03) + noise).relu()
    alpha = torch.where(air, smooth_box(~remaining_lung), 0.0)
    images.lerp_(level + (images - 0.45).relu() * dilate_mask(~batch.lung), alpha)
    _forget_lesion_label(batch, air)
    batch.set_background(air, **{PNEUMOTHORAX.key: 1.0})


def add_gas(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Add gas to soft tissue: subcutaneous emphysema, and bowel gas on slices with little lung.

    In the rows of `batch` where `is_enabled` is True, the gas is labelled as background.
    """
    images, lung = batch.images, batch.lung
    size = images.shape[-1]
    is_tissue = (images > _MIN_SOFT_TISSUE_INTENSITY) & ~dilate_mask(lung, 7)
    is_tissue &= smooth_box(images, 5) > _MIN_SOFT_TISSUE_INTENSITY
    is_bowel = (compute_mean(lung) < 0.1) & sample_bernoulli(images, 0.8)
    bowel = sample_field(images, 12) + sample_field(images, 3) > sample_uniform(images, 0.8, 2)
    bowel &= smooth_box(is_tissue, size // 24 * 2 + 1) > 0.97
    pockets = sample_field(images, 24).lerp(sample_field(images, 56), sample_uniform(images))
    pockets = pockets + sample_field(images, 3) / 2 > sample_uniform(images, -0.4, 0.9)
    pockets &= smooth_box(images) < sample_uniform(images, 0.97, 1.1)  # fat first
    y, x = get_coordinates(images)
    pockets &= torch.hypot(y - 0.5, x - 0.5) > sample_uniform(images, 0.1, 0.6).clamp(max=0.4)
    gas = torch.where(is_bowel, bowel, pockets) & is_tissue & is_enabled
    alpha = smooth_box(gas).lerp(gas.float(), sample_uniform(images))
    images.lerp_(sample_uniform(images, 0, 0.08).expand_as(images), alpha)
    batch.set_background(gas)


def replace_with_non_chest(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Replace slices with out-of-distribution images: a head and limbs, or an abstract texture.

    The rows of `batch` where `is_enabled` is True become negative, with no rotation label.
    """
    images = batch.images
    y, x = get_coordinates(images)

    def sample_ellipse(center_x: float, low: float, high: float) -> Tensor:
        """Return the distance from a random center, where 1 is the ellipse's boundary."""
        radius = sample_uniform(images, low, high)
        return torch.hypot(
            (y - sample_normal(images, 0.5, 0.07)) / (radius * sample_uniform(images, 0.8, 1.2)),
            (x - sample_normal(images, center_x, 0.07)) / radius,
        )

    body = (sample_field(images, 4) > 0) * sample_uniform(images, 0, 0.16)  # cushions
    body = body * (1 + 0.3 * sample_field(images, 40))
    body = torch.where((sample_ellipse(0.5, 0.35, 0.7) - 1).abs() < 0.012, 0.8, body)  # table
    for center_x, low, high in ((0.14, -0.05, 0.2), (0.86, -0.05, 0.2), (0.5, 0.15, 0.45)):
        distance = sample_ellipse(center_x, max(low, 0.01), high)
        is_bone = (distance - sample_uniform(images, 0.2, 0.9)).abs() < 0.05
        body = torch.where(distance < 1, _FAT_INTENSITY, body)
        body = torch.where(distance < sample_uniform(images, 0.7, 0.95), _MUSCLE_INTENSITY, body)
        body = torch.where(is_bone, MAX_INTENSITY, body)
    is_sinus = sample_field(images, 12) + sample_field(images, 3) > sample_uniform(images, 0.8, 2.5)
    body = smooth_box(body * ~(is_sinus & (distance < 0.8)))

    roughness = sample_uniform(images, -1.2, 0.3)
    resolutions = (3, 8, 24, images.shape[-1] // 2)
    texture = torch.stack(
        [
            sample_field(images, count) * (math.log(count / 3) * roughness).exp()
            for count in resolutions
        ]
    ).sum(dim=0)
    texture = texture / compute_mean(texture.square()).sqrt() * sample_uniform(images, 0.02, 0.55)
    texture = texture + sample_uniform(images)
    for _ in range(2):
        is_shape = sample_ellipse(0.5, 0.02, 0.45) < 1
        is_shape &= sample_bernoulli(images, 0.6)
        texture = torch.where(is_shape, sample_uniform(images, -0.3, 1.4), texture)

    replacement = torch.where(sample_bernoulli(images, 0.6), body, texture).clamp(0, MAX_INTENSITY)
    images.copy_(torch.where(is_enabled, replacement, images))
    batch.set_background(is_enabled)
    batch.relabel_slices(is_enabled, SliceLabel.NEGATIVE)
    batch.rotations.masked_fill_(is_enabled.flatten(), NO_ROTATION_LABEL)
