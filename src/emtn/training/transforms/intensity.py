"""Intensity augmentation: other scanners, kernels, windows and depths of inspiration."""

import torch
from torch import Tensor

from emtn.preprocessing.intensity import MUSCLE_LEVEL, WATER_LEVEL
from emtn.training.settings import AugmentationSettings
from emtn.training.transforms.batch import SliceBatch
from emtn.training.transforms.operations import (
    get_coordinates,
    reduce_resolution,
    sample_bernoulli,
    sample_field,
    sample_normal,
    sample_uniform,
    smooth_box,
)

MUSCLE_INTENSITY = MUSCLE_LEVEL / WATER_LEVEL
MAX_INTENSITY = 255 / WATER_LEVEL
_LOW_RESOLUTION_RATIOS = (0.42, 0.6)


def augment_acquisition(images: Tensor, options: AugmentationSettings) -> Tensor:
    """Return the same anatomy at another resolution, kernel, dose and window.

    Args:
        images: `[N, 1, S, S]`, with air at 0 and water at 1.
        options: Probabilities and magnitudes.
    """
    size, draw = images.shape[-1], sample_uniform(images)
    for index, ratio in enumerate(_LOW_RESOLUTION_RATIOS):
        is_reduced = (
            draw * len(_LOW_RESOLUTION_RATIOS) // max(options.low_resolution, 1e-9)
        ) == index
        images = torch.where(is_reduced, reduce_resolution(images, round(ratio * size)), images)
    draw = draw - options.low_resolution
    is_blurred = (draw >= 0) & (draw < options.blur)
    is_sharpened = sample_bernoulli(images, options.sharpen) & ~is_blurred
    smoothed = smooth_box(images)
    radius = sample_uniform(images) * torch.where(is_blurred, 0.6, 1.0)
    smoothed = smoothed.lerp(smooth_box(smoothed, 5), radius)
    unsharp_gain = is_sharpened * sample_uniform(images, 0.2, 1.4) - is_blurred * sample_uniform(
        images, 0.5, 1
    )
    images = images + unsharp_gain * (images - smoothed)

    # An error in the estimated level of air shifts dark values most.
    air_offset = (sample_normal(images) + sample_field(images, 3) / 2) * options.air_offset_std
    images = images + air_offset * (1 - images)

    noise = torch.randn_like(images)
    noise = noise.lerp(smooth_box(noise) * 1.6, sample_uniform(images))
    noise_std = sample_uniform(images).square() * options.max_noise_std
    images = images + noise * (noise_std * sample_bernoulli(images, options.noise))

    gamma = sample_normal(images, 0, options.gamma_std).exp()
    images = images.clamp(min=0).pow(gamma) * sample_normal(images, 1, 0.018)
    # In a window that ends below soft tissue, preprocessing maps white to muscle.
    is_saturated = sample_bernoulli(images, options.saturated_window) & (
        images > sample_uniform(images, 0.78, 1.05)
    )
    return torch.where(is_saturated, MUSCLE_INTENSITY, images).clamp(max=MAX_INTENSITY)


def simulate_expiration(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Raise the lung's density by up to 70 HU, and by up to 110 HU more where it is dependent.

    Only `batch.images` changes, in the rows where `is_enabled` `[N, 1, 1, 1]` is True.
    """
    images = batch.images
    depth = get_coordinates(images)[0] ** sample_uniform(images, 1, 3)
    opacity = sample_uniform(images, 0, 0.08) + sample_uniform(images, 0, 0.13) * depth
    images += smooth_box(batch.lung) * (opacity * is_enabled) * (1 - images).relu()


def simulate_emphysema(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Lower patches of healthy parenchyma toward air. Vessels stay, unlike in a pneumothorax.

    Only `batch.images` changes, in the rows where `is_enabled` `[N, 1, 1, 1]` is True.
    """
    images = batch.images
    field = sample_field(images, 4) + sample_field(images, 28)
    is_destroyed = (field > sample_uniform(images, -1.5, 1.8)) & batch.lung & ~batch.lesion
    loss = sample_uniform(images, 0.06, 0.16) * is_enabled
    images.copy_((images - smooth_box(is_destroyed) * loss * (1 - images).relu()).relu())
