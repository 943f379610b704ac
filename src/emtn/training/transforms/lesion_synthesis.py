"""Synthetic lesions of rare types. Each function is a `SliceBatch.transform_rows` step."""

import math

import torch
from torch import Tensor

from emtn.core.findings import MASS
from emtn.core.logits import LESION_CHANNEL
from emtn.training.data.slice_store import SliceLabel
from emtn.training.transforms.batch import SliceBatch
from emtn.training.transforms.intensity import MUSCLE_INTENSITY
from emtn.training.transforms.operations import (
    compute_max,
    compute_mean,
    dilate_mask,
    get_coordinates,
    resample,
    sample_bernoulli,
    sample_field,
    sample_normal,
    sample_point,
    sample_uniform,
    smooth_box,
)

_MIN_LESION_AREA = 0.0005  # fraction of the slice
_MIN_MID_CHEST_LUNG_AREA = 0.2  # with less lung, an airless part looks like the diaphragm
_MIN_TRANSPLANTED_FRACTION = 0.6  # of a slice's lesions, to preserve their pattern
_MIN_MASS_FRACTION_IN_LUNG = 0.6
_MAX_PARENCHYMA_INTENSITY = 0.4  # -600 HU
_DIFFUSE_INTENSITY_RANGE = (0.4, 0.78)  # -600 to -220 HU


def _paste(host: SliceBatch, donor: SliceBatch, selection: Tensor, opacity: Tensor) -> Tensor:
    """Blend the donor's lesions in `selection` into the host's lung; return the pasted pixels."""
    healthy_lung = host.lung & ~host.lesion
    # The alpha is wider than the label, so that a lesion's faint margin is pasted too.
    lesion = donor.lesion & selection
    alpha = smooth_box(dilate_mask(lesion), 5) * smooth_box(dilate_mask(healthy_lung))
    host.images += alpha * opacity * (donor.images - host.images).relu()
    pasted = lesion & healthy_lung
    # The lung label stays the host's.
    for host_tensor, donor_tensor in ((host.targets, donor.targets), (host.weights, donor.weights)):
        host_channels = host_tensor[:, LESION_CHANNEL:]
        host_channels.copy_(torch.where(pasted, donor_tensor[:, LESION_CHANNEL:], host_channels))
    return pasted


def paste_lesions(batch: SliceBatch, is_enabled: Tensor, donors: SliceBatch) -> None:
    """Paste most of a donor's lesions, some of them fainter, into negative slices.

    Args:
        batch: The negative slices, modified in place.
        is_enabled: The rows to modify, boolean `[N, 1, 1, 1]`.
        donors: One slice with lesions for each row.
    """
    selection = (sample_field(batch.images, 4) > sample_uniform(batch.images, -2, 0.5)) & is_enabled
    opacity = sample_uniform(batch.images, 0.6, 1.6).clamp(max=1)
    pasted = _paste(batch, donors, selection, opacity)
    batch.set_targets(pasted & (opacity < 0.85), consolidation=None)
    area = compute_mean(pasted)
    batch.relabel_slices(area > 0, SliceLabel.UNKNOWN)
    batch.relabel_slices(area > _MIN_LESION_AREA, SliceLabel.POSITIVE)


def transplant_lesions(batch: SliceBatch, is_enabled: Tensor, hosts: SliceBatch) -> None:
    """Move lesions into another patient's lungs, so that the chest cannot reveal the etiology.

    Args:
        batch: The slices with lesions. A row is replaced if enough of its lesion fits the host.
        is_enabled: The rows to modify, boolean `[N, 1, 1, 1]`.
        hosts: One receiving slice for each row. It is modified too.
    """
    pasted = _paste(hosts, batch, is_enabled, torch.ones_like(is_enabled))
    is_moved = compute_mean(pasted) > _MIN_TRANSPLANTED_FRACTION * compute_mean(batch.lesion)
    for name in ("images", "targets", "weights"):
        tensor = getattr(batch, name)
        tensor.copy_(torch.where(is_moved, getattr(hosts, name), tensor))
    batch.is_sharp |= hosts.is_sharp & is_moved.flatten()
    batch.relabel_slices(is_moved, SliceLabel.POSITIVE)


def densify_lesions(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Raise existing lesions toward the density of the chest wall.

    In the rows of `batch` where `is_enabled` is True, strongly raised lesions are labelled as
    consolidation, and the class of the others becomes unknown.
    """
    lesion, strength = batch.lesion & is_enabled, sample_uniform(batch.images, 0.3, 1)
    # Dilation prevents a dark rim that would reveal the outline.
    alpha = smooth_box(dilate_mask(lesion)) * strength
    batch.images += alpha * (MUSCLE_INTENSITY - batch.images).relu()
    batch.set_targets(lesion & (strength <= 0.7), consolidation=None)
    batch.set_targets(lesion & (strength > 0.7), consolidation=1.0)


def add_diffuse_opacity(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Turn much or all of the lung into ground glass of an absolute density.

    With no healthy lung beside it, the lesion cannot be detected by contrast.
    `batch` is modified in place, in the rows where `is_enabled` is True.
    """
    images, healthy_lung = batch.images, batch.lung & ~batch.lesion
    baseline = compute_mean(images, healthy_lung & (images < _MAX_PARENCHYMA_INTENSITY))
    lobules = sample_field(images, 20)
    field = sample_field(images, 4) + lobules * sample_uniform(images, 0, 0.9)
    is_whole_lung = sample_bernoulli(images, 0.5)
    threshold = torch.where(is_whole_lung, -9.0, sample_uniform(images, -1.2, 0.6))
    alpha = ((field - threshold) * sample_uniform(images, 4, 14)).sigmoid()
    is_spared = (lobules > sample_uniform(images, 1.1, 2)) & sample_bernoulli(images, 0.5)
    alpha = alpha * (1 - smooth_box(is_spared)) * is_enabled

    level = sample_uniform(images, *_DIFFUSE_INTENSITY_RANGE)
    gradient = (get_coordinates(images)[0] - 0.5) * sample_uniform(images, 0, 0.25)
    variation = (sample_field(images, 8) / 16 + gradient) * sample_bernoulli(images, 0.7)
    opacity = ((level + variation - baseline) / (1 - baseline)).clamp(0.15, 0.85)
    septa = (sample_field(images, 36).abs() < 0.12) * sample_uniform(images, -0.3, 0.25).relu()
    texture = sample_field(images, images.shape[-1] // 2) * sample_uniform(images, 0, 0.05) + septa
    alpha_in_lung = alpha * smooth_box(dilate_mask(healthy_lung))
    images += alpha_in_lung * (opacity + texture) * (1 - images).relu()
    region = (alpha > 0.5) & healthy_lung
    batch.set_lesion(region, 0.0)
    batch.set_targets(region & (level > 0.7), consolidation=None)
    batch.relabel_slices(compute_mean(region) > 0, SliceLabel.UNKNOWN)
    batch.relabel_slices(compute_mean(region) > 10 * _MIN_LESION_AREA, SliceLabel.POSITIVE)


def add_airless_lung(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Consolidate a dependent part of one lung or both, with or without air bronchograms.

    It applies to the rows of `batch` where `is_enabled` is True and the lung area is that of the
    mid-chest.
    """
    images, lung = batch.images, batch.lung
    y, x = get_coordinates(images)
    border = sample_uniform(images, 0.3, 0.8) + sample_field(images, 5) * 0.05
    border = border + (x - 0.5) * sample_normal(images, 0, 0.4)
    is_side = ((x < 0.5) == sample_bernoulli(images, 0.5)) | sample_bernoulli(images, 0.3)
    is_enabled = is_enabled & (compute_mean(lung) > _MIN_MID_CHEST_LUNG_AREA)
    extent = (y > border) & is_side & is_enabled
    is_bronchus = (sample_field(images, 14).abs() < 0.09) & (sample_field(images, 9) > 0.2)
    air = smooth_box(is_bronchus & sample_bernoulli(images, 0.7)) * sample_uniform(images, 0.5, 1.3)
    texture = sample_field(images, images.shape[-1] // 2) * sample_uniform(images, 0.005, 0.03)
    level = sample_uniform(images, 0.96, 1.05) + texture - air * lung
    images += smooth_box(extent & dilate_mask(lung, 7)) * (level - images).relu()
    batch.set_lesion(extent & lung, 1.0)
    batch.relabel_slices(compute_mean(extent & lung) > _MIN_LESION_AREA, SliceLabel.POSITIVE)


def _insert_mass(batch: SliceBatch, mask: Tensor, values: Tensor) -> None:
    lung = batch.lung
    alpha = smooth_box(dilate_mask(mask)) * dilate_mask(lung, 5)
    batch.images += alpha * (values - batch.images).relu()
    batch.set_lesion(mask & lung, None, **{MASS.key: 1.0})
    is_inserted = (compute_mean(mask & lung) > 0).flatten()
    label = torch.where(batch.has_label(SliceLabel.NEGATIVE), SliceLabel.FOCAL, batch.slice_labels)
    batch.relabel_slices(is_inserted, label)


def paste_mass(batch: SliceBatch, is_enabled: Tensor, donors: SliceBatch) -> None:
    """Paste a donor's tumor, rotated and scaled, at a random point of the lung.

    Args:
        batch: The receiving slices, modified in place.
        is_enabled: The rows to modify, boolean `[N, 1, 1, 1]`.
        donors: One slice with a labelled mass for each row.
    """
    images, lung, mass = batch.images, batch.lung, donors.get_mask(MASS.key) & donors.lesion
    y, x = get_coordinates(images)
    center_y, center_x = sample_point(lung)
    angle, scale = sample_uniform(images, 0, 2 * math.pi), sample_uniform(images, -0.7, 0.6).exp()
    cosine, sine, dy, dx = angle.cos() * scale, angle.sin() * scale, y - center_y, x - center_x
    moved = resample(
        torch.cat([donors.images, mass], dim=1),
        compute_mean(y, mass) + sine * dx + cosine * dy,
        compute_mean(x, mass) + cosine * dx - sine * dy,
        padding="zeros",
    )
    mask = moved[:, 1:] > 0.5
    min_area = (_MIN_MASS_FRACTION_IN_LUNG * compute_mean(mask)).clamp(min=_MIN_LESION_AREA)
    _insert_mass(batch, mask & is_enabled & (compute_mean(mask & lung) > min_area), moved[:, :1])


def add_smooth_mass(batch: SliceBatch, is_enabled: Tensor) -> None:
    """Add a smooth or lobulated soft-tissue mass of 10 to 45 mm, in the lung or on the pleura.

    It applies to the rows of `batch` where `is_enabled` is True, except those with little lung.
    """
    images, lung = batch.images, batch.lung
    y, x = get_coordinates(images)
    lateral_distance = (x - 0.5).abs()
    # A smooth bulge on the mediastinal side or at the base would imitate the aorta or the dome.
    is_lateral = lateral_distance > 0.6 * compute_max(lateral_distance * lung)
    is_pleural = (smooth_box(lung, 15) < 0.9) & is_lateral & sample_bernoulli(images, 0.6)
    is_central = smooth_box(lung, 15) > 0.99
    center_y, center_x = sample_point(lung * (2.0 * is_pleural + is_central))
    radius = sample_uniform(images, math.log(0.017), math.log(0.075)).exp()
    aspect = sample_normal(images, 0, 0.15).exp()
    distance = torch.hypot((y - center_y) * aspect, (x - center_x) / aspect) / radius
    distance = distance + sample_field(images, 24) * sample_uniform(images, -0.05, 0.15).relu()
    is_enabled = is_enabled & (compute_mean(lung) > _MIN_MID_CHEST_LUNG_AREA / 2)
    texture = sample_field(images, images.shape[-1] // 2) * 0.012
    level = sample_uniform(images, 1, 1.07) + texture
    _insert_mass(batch, (distance < 1) & is_enabled, level * smooth_box(distance < 1).sqrt())
