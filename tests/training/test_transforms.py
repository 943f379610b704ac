"""Each transform must keep images and labels consistent. Seeded, on the phantom."""

from functools import partial

import pytest
import torch
from toy_training import TOY

from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO
from emtn.core.partial_labels import FindingLabel, PartialLabel
from emtn.networks.architecture import PRESETS
from emtn.training.data.batch_sampler import BatchSampler
from emtn.training.data.cache import cache_cohort
from emtn.training.data.slice_store import SliceLabel, SliceStore
from emtn.training.transforms import extrapulmonary_synthesis, intensity, lesion_synthesis, spatial
from emtn.training.transforms.pipeline import transform_slices

CHANNELS = PRESETS["extended"].mask_channels
SETTINGS = TOY.with_changes(image_size=128, region="predicted")
ROW_COUNT = 16
ENABLED = torch.ones(ROW_COUNT, 1, 1, 1, dtype=torch.bool)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def store(cases, tmp_path_factory):
    scans = cache_cohort(cases[:6], SETTINGS, tmp_path_factory.mktemp("cache"))
    return SliceStore(list(scans.values()), SETTINGS, CHANNELS, torch.device("cpu"))


@pytest.fixture
def stored(store):
    """A mid-chest slice with outlined lesions, repeated."""
    return store.read(torch.full((ROW_COUNT,), 2))


def crop(stored):
    return spatial.build_batch(
        stored, spatial.build_box_grid(stored.boxes, 128), CHANNELS, SETTINGS
    )


def make_healthy(stored):
    batch = crop(stored)
    batch.images[batch.lesion] = 0.15
    batch.set_targets(batch.lesion, lesion=0.0)
    batch.slice_labels[:] = SliceLabel.NEGATIVE
    return batch


def make_tumors(stored):
    batch = crop(stored)
    batch.set_targets(batch.lesion, mass=1.0)
    batch.images[batch.lesion] = 1.03
    return batch


def test_random_grid_moves_images_and_labels_together(stored):
    settings = SETTINGS.with_changes(augmentation={"roll": 0.5, "body_view": 0.3})
    grid = spatial.sample_random_grid(stored.boxes, settings, ENABLED.flatten())
    batch = spatial.build_batch(stored, grid, CHANNELS, settings)
    assert batch.images[batch.lung & ~batch.lesion].median() == pytest.approx(0.15, abs=0.05)
    vessel_fractions = [
        (result.images[result.lung & ~result.lesion] > 0.7).numpy().mean()
        for result in (batch, crop(stored))
    ]
    assert vessel_fractions[0] == pytest.approx(vessel_fractions[1], abs=0.01)
    assert batch.lung.sum(dim=(1, 2, 3)).unique().numel() == ROW_COUNT


@pytest.mark.parametrize(
    ("label", "expected"),  # lung, lesion, consolidation; None is no label
    [
        (PartialLabel.BACKGROUND, (0, 0, 0)),
        (PartialLabel.LUNG, (1, 0, 0)),
        (PartialLabel.GGO, (1, 1, 0)),
        (PartialLabel.CONSOLIDATION, (1, 1, 1)),
        (PartialLabel.LESION, (1, 1, None)),
        (PartialLabel.NO_LESION, (None, 0, 0)),
        (PartialLabel.UNKNOWN, (None, None, None)),
    ],
)
def test_partial_label_supervises_only_the_channels_it_determines(stored, label, expected):
    stored.layers[:, 1] = label.value
    batch = crop(stored)
    pairs = zip(batch.targets[0, :3, 64, 64], batch.weights[0, :3, 64, 64], strict=True)
    assert tuple(int(target) if weight else None for target, weight in pairs) == expected


def test_pseudo_labels_fill_in_only_what_the_reference_leaves_unknown(stored):
    stored.layers[:, 1] = PartialLabel.NO_LESION.value
    stored.pseudo_logits[:] = LOGIT_ZERO + 2 * LOGIT_SCALE
    batch = crop(stored)
    assert batch.targets[0, :2, 64, 64].tolist() == pytest.approx([0.8808, 0], abs=1e-4)
    assert batch.weights[0, :2, 64, 64].tolist() == [SETTINGS.loss.pseudo_label, 1]


def test_pseudo_labels_never_assert_a_finding(stored):
    stored.pseudo_logits[:] = 255
    assert not crop(stored).targets[:, 3:].any()


def test_finding_mask_supervises_its_own_channel(stored):
    stored.layers[:, 2] = FindingLabel.PRESENT
    stored.annotated_channels[:, CHANNELS.index("effusion")] = True
    assert crop(stored).targets[0, 3:, 64, 64].tolist() == [0, 1, 0]


def test_quarter_turns_match_their_label(stored):
    batch, original = crop(stored), crop(stored)
    spatial.rotate_quarter_turns(batch, ENABLED)
    assert set(batch.rotations.tolist()) == {1, 2, 3}
    for row, turns in enumerate(batch.rotations.tolist()):
        assert torch.equal(batch.images[row], original.images[row].rot90(turns, (1, 2)))
        assert torch.equal(batch.targets[row], original.targets[row].rot90(turns, (1, 2)))


def get_finding(batch, name):
    return batch.get_mask(name) & (batch.lesion if name == "mass" else ~batch.lung)


@pytest.mark.parametrize(
    ("transform", "get_region", "min_hu", "max_hu"),
    [
        (lesion_synthesis.add_diffuse_opacity, lambda batch: batch.lesion, -620, -200),
        (lesion_synthesis.add_airless_lung, lambda batch: batch.lesion, -80, 80),
        (lesion_synthesis.add_smooth_mass, partial(get_finding, name="mass"), -100, 80),
        (extrapulmonary_synthesis.add_effusion, partial(get_finding, name="effusion"), -30, 40),
        (
            extrapulmonary_synthesis.add_pneumothorax,
            partial(get_finding, name="pneumothorax"),
            -1000,
            -960,
        ),
    ],
)
def test_synthetic_finding_has_the_density_of_its_label(
    stored, transform, get_region, min_hu, max_hu
):
    batch = make_healthy(stored)
    lung = batch.lung
    transform(batch, ENABLED)
    region = get_region(batch)
    assert region.any(dim=(1, 2, 3)).sum() >= ROW_COUNT // 2
    assert not (region & ~lung).any()
    assert min_hu <= 1000 * (batch.images[region].median() - 1) <= max_hu


def test_diffuse_opacity_can_leave_no_healthy_lung(stored):
    batch = make_healthy(stored)
    lesion_synthesis.add_diffuse_opacity(batch, ENABLED)
    assert (batch.lesion == batch.lung).all(dim=(1, 2, 3)).any()
    assert batch.has_label(SliceLabel.POSITIVE).all()


def test_expiration_stays_below_ground_glass(stored):
    batch = make_healthy(stored)
    before = batch.images[batch.lung].median()
    intensity.simulate_expiration(batch, ENABLED)
    medians = [image[lung].median() for image, lung in zip(batch.images, batch.lung, strict=True)]
    assert before < min(medians) and max(medians) < 0.32  # -680 HU


def test_pasted_lesions_are_labelled_where_they_land(stored):
    batch, donors = make_healthy(stored), crop(stored)
    lesion_synthesis.paste_lesions(batch, ENABLED, donors)
    assert batch.lesion.any() and not (batch.lesion & ~donors.lesion).any()
    assert batch.images[batch.lesion].median() > 0.35


def test_transplanted_lesions_keep_the_hosts_chest(stored):
    batch, hosts = crop(stored), make_healthy(stored)
    lesion = batch.lesion
    hosts.images[..., :4, :4] = 0.77
    lesion_synthesis.transplant_lesions(batch, ENABLED, hosts)
    assert (batch.images[..., :4, :4] == 0.77).all() and torch.equal(batch.lesion, lesion)


def test_gas_in_the_chest_wall_is_background(stored):
    batch, original = make_healthy(stored), make_healthy(stored)
    extrapulmonary_synthesis.add_gas(batch, ENABLED)
    is_gas = original.images - batch.images > 0.6
    assert is_gas.any() and not batch.lung[is_gas].any()


def test_non_chest_image_has_no_lung_and_no_rotation(stored):
    batch = make_healthy(stored)
    extrapulmonary_synthesis.replace_with_non_chest(batch, ENABLED)
    assert not batch.targets.any() and (batch.weights == 1).all() and (batch.rotations == -1).all()


@pytest.mark.parametrize(
    "transform",
    [
        *(lesion_synthesis.add_diffuse_opacity, lesion_synthesis.add_airless_lung),
        *(lesion_synthesis.add_smooth_mass, lesion_synthesis.densify_lesions),
        *(extrapulmonary_synthesis.add_effusion, extrapulmonary_synthesis.add_pneumothorax),
        *(extrapulmonary_synthesis.add_gas, extrapulmonary_synthesis.replace_with_non_chest),
        *(intensity.simulate_expiration, intensity.simulate_emphysema),
        *(spatial.rotate_quarter_turns, lesion_synthesis.paste_lesions),
        *(lesion_synthesis.paste_mass, lesion_synthesis.transplant_lesions),
    ],
)
def test_disabled_rows_are_unchanged(stored, transform):
    batch, expected = crop(stored), crop(stored)
    donors = [make_tumors(stored)] * (transform.__code__.co_argcount - 2)
    transform(batch, ~ENABLED, *donors)
    for name in ("images", "targets", "weights", "slice_labels", "rotations"):
        assert torch.equal(getattr(batch, name), getattr(expected, name)), name


def test_acquisition_augmentation_preserves_mean_lung_density(stored):
    batch = make_healthy(stored)
    augmented = intensity.augment_acquisition(batch.images, SETTINGS.augmentation)
    assert augmented.min() >= 0 and augmented.max() <= intensity.MAX_INTENSITY
    assert (augmented - batch.images)[batch.lung].mean().abs() < 0.03
    assert not torch.equal(augmented[0], augmented[1])


def test_pipeline_gives_finite_values_of_a_fixed_shape(store):
    sampler = BatchSampler(store, draws_masks=True, draws_bags=True)
    for indices in torch.tensor(sampler.sample_epoch(6, 0).indices):
        batch = transform_slices(store.read(indices), sampler.layout, CHANNELS, SETTINGS)
        assert batch.targets.shape == batch.weights.shape == (6, len(CHANNELS), 128, 128)
        assert batch.images.isfinite().all() and batch.targets.isfinite().all()


def test_single_task_samplers_draw_the_slices_of_the_multi_task_sampler(store):
    bags, masks, both = (
        BatchSampler(store, draws_masks=draws_masks, draws_bags=draws_bags)
        .sample_epoch(3, 5)
        .indices
        for draws_masks, draws_bags in ((False, True), (True, False), (True, True))
    )
    assert (both[:, :4] == bags).all() and (both[:, 4:6] == masks[:, :2]).all()
