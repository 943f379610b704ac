"""The order of the transforms, and the rows that each applies to."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from emtn.core.findings import EFFUSION, MASS, PNEUMOTHORAX
from emtn.training.data.batch_sampler import BatchLayout, count_transformed_rows
from emtn.training.data.slice_store import SliceLabel, StoredSlices
from emtn.training.settings import Settings
from emtn.training.transforms import extrapulmonary_synthesis, intensity, lesion_synthesis, spatial
from emtn.training.transforms.batch import SliceBatch
from emtn.training.transforms.operations import reduce_resolution, sample_bernoulli


def transform_slices(
    stored: StoredSlices, layout: BatchLayout, channels: tuple[str, ...], settings: Settings
) -> SliceBatch:
    """Crop, augment and synthesize one step's slices.

    Args:
        stored: The rows of `layout`. Their layers are modified.
        layout: Row counts of each section.
        channels: The network's mask channels.
        settings: Gives the augmentation and the synthesis.

    Returns:
        The bag slices followed by the mask slices.
    """
    bags, masks, neighbors, lesion_donors, focal_donors, hosts = (
        slice(*bounds) for bounds in pairwise(accumulate(layout, initial=0))
    )
    if settings.augment:
        if layout.neighbors:
            spatial.simulate_thick_slabs(
                stored.layers[masks][: layout.neighbors], stored.layers[neighbors]
            )
        rows = torch.arange(sum(layout), device=stored.boxes.device)
        is_for_mask = (rows >= masks.start) & (rows < masks.stop)
        grid = spatial.sample_random_grid(stored.boxes, settings, is_for_mask)
    else:
        grid = spatial.build_box_grid(stored.boxes, settings.image_size)
    all_rows = spatial.build_batch(stored, grid, channels, settings)
    batch = all_rows[: masks.stop]
    if settings.augment:
        _vary_lung_density(batch, settings)
        all_rows[bags].transform_rows(
            partial(lesion_synthesis.transplant_lesions, hosts=all_rows[hosts]),
            layout.hosts,
            settings.transplant_lesions,
            all_rows[bags].has_label(SliceLabel.POSITIVE),
        )
        _synthesize(all_rows[masks], all_rows[lesion_donors], all_rows[focal_donors], settings)
    if settings.diagnosis_pixels and layout.bag_slices:
        # The sharpness of a source must not reveal its diagnoses.
        images = batch.images[bags]
        is_coarsened = batch.is_sharp[bags].view(-1, 1, 1, 1)
        is_coarsened = is_coarsened & sample_bernoulli(images, settings.augmentation.coarsen_bags)
        coarse_images = reduce_resolution(images, settings.diagnosis_pixels)
        images.copy_(torch.where(is_coarsened, coarse_images, images))
    if settings.augment:
        batch.images = intensity.augment_acquisition(batch.images, settings.augmentation)
    return batch


def _apply(
    batch: SliceBatch,
    transform: Callable[[SliceBatch, Tensor], None],
    probability: float,
    is_eligible: Tensor | bool = True,
) -> None:
    row_count = count_transformed_rows(probability, len(batch))
    batch.transform_rows(transform, row_count, probability, is_eligible)


def _vary_lung_density(batch: SliceBatch, settings: Settings) -> None:
    options = settings.augmentation
    is_not_positive = ~batch.has_label(SliceLabel.POSITIVE)
    _apply(batch, intensity.simulate_expiration, options.expiration, is_not_positive)
    _apply(batch, intensity.simulate_emphysema, options.emphysema)


def _synthesize(
    batch: SliceBatch, lesion_donors: SliceBatch, focal_donors: SliceBatch, settings: Settings
) -> None:
    options = settings.synthesis

    def is_negative() -> Tensor:
        return batch.has_label(SliceLabel.NEGATIVE)

    def has_known_lesions() -> Tensor:
        return batch.has_label(SliceLabel.NEGATIVE, SliceLabel.POSITIVE)

    _apply(batch, extrapulmonary_synthesis.add_gas, options.gas)
    paste_lesions = partial(lesion_synthesis.paste_lesions, donors=lesion_donors)
    batch.transform_rows(paste_lesions, len(lesion_donors), settings.paste_lesions, is_negative())
    is_positive = batch.has_label(SliceLabel.POSITIVE)
    _apply(batch, lesion_synthesis.densify_lesions, options.dense_lesions, is_positive)
    _apply(
        batch, lesion_synthesis.add_diffuse_opacity, options.diffuse_opacity, has_known_lesions()
    )
    _apply(batch, lesion_synthesis.add_airless_lung, options.airless_lung, has_known_lesions())
    if MASS.key in batch.channels:
        paste_mass = partial(lesion_synthesis.paste_mass, donors=focal_donors)
        batch.transform_rows(paste_mass, len(focal_donors), options.pasted_mass, is_negative())
        _apply(batch, lesion_synthesis.add_smooth_mass, options.smooth_mass, is_negative())
    if EFFUSION.key in batch.channels:
        _apply(batch, extrapulmonary_synthesis.add_effusion, options.effusion)
    if PNEUMOTHORAX.key in batch.channels:
        _apply(batch, extrapulmonary_synthesis.add_pneumothorax, options.pneumothorax)
    _apply(batch, spatial.rotate_quarter_turns, settings.augmentation.quarter_turn)
    _apply(batch, extrapulmonary_synthesis.replace_with_non_chest, options.non_chest, is_negative())
