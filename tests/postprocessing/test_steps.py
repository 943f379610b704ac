import numpy as np
import pytest

from emtn.core.logits import quantize_logit
from emtn.postprocessing.context import PostprocessingContext
from emtn.postprocessing.registry import Stage, get_default_steps, run_steps
from emtn.postprocessing.steps import fill_air_holes

CHANNELS = ("lung", "lesion", "consolidation", "mass", "effusion", "pneumothorax")
LUNG, LESION, CONSOLIDATION, MASS, EFFUSION, PNEUMOTHORAX = range(len(CHANNELS))
WITHOUT_SHAPE_STEPS = ("smooth_logits", "merge_bullae_into_lung")  # a rectangle would be a bulla
both_directions = pytest.mark.parametrize("direction", [1, -1])


@pytest.fixture
def logits():
    """A block of lung from slab 4 upward."""
    logits = np.zeros((20, len(CHANNELS), 64, 64), np.uint8)
    logits[4:, LUNG, 10:50, 10:50] = 255
    return logits


def run_stage(logits, spacing_mm=5, *, without=("smooth_logits",)):
    """Run the default steps on a copy of `logits`."""
    context = PostprocessingContext(
        logits=logits.copy(),
        channels=CHANNELS,
        pixel_mm2=4,
        positions_mm=np.arange(len(logits)) * spacing_mm,
    )
    steps = [step for step in get_default_steps(CHANNELS, 1.25) if step.name not in without]
    run_steps(steps, Stage.VOLUME, context)
    return context


def compute_masks(logits, spacing_mm=5, **options):
    return run_stage(logits, spacing_mm, **options).logits >= 128


def find_lesion_slabs(masks):
    return masks[:, LESION].any(axis=(1, 2)).nonzero()[0].tolist()


def test_only_gas_and_small_lesions_are_removed_beside_subpleural_consolidation(logits):
    logits[5:8, 1:3, 40:50, 10:30] = 255
    expected = logits >= 128
    logits[:2, LUNG, 21:28, 51:58] = 255  # gas below the lung
    logits[10, LESION, 20:22, 20:22] = 255
    np.testing.assert_array_equal(compute_masks(logits), expected)


@both_directions
def test_only_thin_lesions_on_the_surface_are_partial_volume_artifacts(logits, direction):
    logits[4, [LESION, MASS], 20:30, 20:30] = logits[12, LESION, 20:30, 20:30] = 255
    logits[4:8, LESION, 40:50, 40:50] = 255  # on the surface, but thick
    lesion = compute_masks(logits[::direction])[::direction, LESION]
    assert lesion[:, 25, 25].nonzero()[0].tolist() == [12]
    assert lesion[4:8, 45, 45].all()


@pytest.mark.parametrize(("mass_logit", "is_kept"), [(3, False), (6, True)])
def test_a_thin_pleural_mass_is_no_partial_volume_artifact(logits, mass_logit, is_kept):
    logits[4, LESION, 20:30, 10:20] = 255
    logits[4, MASS, 20:30, 10:20] = quantize_logit(mass_logit)
    assert compute_masks(logits, 10)[:, LESION].any() == is_kept


@pytest.fixture
def dome_logits(logits):
    """A diaphragm dome on slab 6, and three similar lesions."""
    for index in (6, 10, 14):  # each has no lung below it
        logits[index - 1, LUNG, 20:30, 10:30] = 0
        logits[index, LESION, 20:30, 20:30] = 255
    logits[10, LESION, 20:30, 10:20] = 255  # touches the chest wall
    logits[14, MASS, 20:30, 20:30] = 255
    logits[4, LESION, 35:45, 35:45] = 255  # on the last slab with lung
    return logits


@both_directions
def test_only_the_dome_is_removed_from_distant_slabs(dome_logits, direction):
    masks = compute_masks(dome_logits[::direction], 18)[::direction]
    assert find_lesion_slabs(masks) == [4, 10, 14]


def test_the_dome_stays_when_its_step_is_ablated(dome_logits):
    masks = compute_masks(dome_logits, 18, without=["remove_diaphragm_false_positives"])
    assert find_lesion_slabs(masks) == [4, 6, 10, 14]


@pytest.mark.parametrize("channel", [EFFUSION, PNEUMOTHORAX])
@pytest.mark.parametrize(("peak_logit", "is_kept"), [(4, False), (6, True)])
def test_a_pleural_finding_requires_one_confident_component(logits, channel, peak_logit, is_kept):
    logits[8:12, channel, 50:58, 10:26] = quantize_logit(peak_logit)
    logits[8:12, channel, 50:58, 34:50] = quantize_logit(2)
    mask = compute_masks(logits, without=WITHOUT_SHAPE_STEPS)[:, channel]
    assert mask[10, 54, 40] == mask.any() == is_kept


@pytest.mark.parametrize("peak_logit", [4, 6])
def test_isolated_effusion_pixels_are_removed(logits, peak_logit):
    logits[8:12, EFFUSION, 50:58, 10:26] = quantize_logit(peak_logit)
    logits[15, EFFUSION, 55, 55] = 255  # invisible at half resolution
    assert not compute_masks(logits)[15, EFFUSION].any()


@pytest.mark.parametrize("channel", [EFFUSION, PNEUMOTHORAX])
def test_a_pleural_finding_must_adjoin_the_lung(logits, channel):
    logits[2:8, channel, 50:60, 10:50] = logits[0, channel, 0:8, 54:64] = 255
    mask = compute_masks(logits, without=WITHOUT_SHAPE_STEPS)[:, channel]
    assert mask[2:8, 51:59, 11:49].all()
    assert not mask[0].any()


def test_subthreshold_logits_alone_are_no_effusion(logits):
    logits[2:12, EFFUSION, 50:62, 10:50] = quantize_logit(-1)
    assert not compute_masks(logits)[:, EFFUSION].any()


def test_an_effusion_extends_to_connected_subthreshold_logits(logits):
    logits[2:12, EFFUSION, 50:62, 10:50] = logits[15:, EFFUSION, 50:60, 10:50] = quantize_logit(-1)
    logits[5:8, EFFUSION, 50:56, 20:40] = 255
    expected = logits[:, EFFUSION] > 0
    expected[15:] = False
    np.testing.assert_array_equal(compute_masks(logits)[:, EFFUSION], expected)


@both_directions
def test_a_hole_capped_by_a_mass_is_filled(logits, direction):
    logits[9:13, LUNG, 20:32, 20:32] = 0
    logits[13, [LESION, MASS], 20:32, 20:32] = 255
    masks = compute_masks(logits[::direction])[::direction]
    assert masks[9:14, [LUNG, LESION, MASS], 21:31, 21:31].all()


def test_only_air_holes_without_a_wall_are_filled(logits):
    slab_logits, image = logits[10], np.full((64, 64), 20, np.uint8)
    slab_logits[LUNG, 30:46, 30:46] = 0
    image[30:46, 30:46], image[31:45, 31:45] = 222, 0  # gastric wall and gas
    expected = slab_logits.copy()
    slab_logits[LUNG, 14:24, 14:28], slab_logits[LESION, 14:24, 14:28] = 0, 255
    image[20, 20:24] = 222  # a vessel
    fill_air_holes(slab_logits, image)
    np.testing.assert_array_equal(slab_logits, expected)


@pytest.mark.parametrize(
    ("spacing_mm", "expected"), [(2, range(12, 18)), (12, [7, 12, 13, 15, 16, 17])]
)
def test_smoothing_affects_only_thin_slabs(logits, spacing_mm, expected):
    logits[[7, 12, 13, 15, 16, 17], LESION, 20:40, 20:40] = 255
    without = ["shift_lesion_logits", "filter_lesions"]
    lesion = compute_masks(logits, spacing_mm, without=without)[:, LESION, 30, 30]
    assert lesion.nonzero()[0].tolist() == list(expected)


def test_only_a_thin_rim_of_ground_glass_joins_the_consolidation(logits):
    logits[8:12, LESION, 12:28, 12:28] = logits[8:12, LESION, 30:48, 30:48] = 255
    logits[8:12, LESION, 32:46, 14:16] = 255  # thin, but apart from any consolidation
    logits[8:12, CONSOLIDATION, 13:27, 13:27] = logits[8:12, CONSOLIDATION, 36:42, 36:42] = 255
    expected = logits >= 128
    expected[8:12, CONSOLIDATION, 12:28, 12:28] = True
    np.testing.assert_array_equal(compute_masks(logits), expected)


@pytest.mark.parametrize(("peak_logit", "is_kept"), [(1.5, False), (2.5, True)])
def test_a_confident_lesion_includes_its_subthreshold_margin(logits, peak_logit, is_kept):
    logits[8:12, LESION, 20:40, 20:40] = quantize_logit(-1)
    logits[8:12, LESION, 28:32, 28:32] = quantize_logit(peak_logit)
    assert compute_masks(logits)[:, LESION].sum() == is_kept * 4 * 20 * 20


def test_a_small_pneumothorax_is_lung_unless_it_is_bowel_gas(logits):
    logits[10:12, PNEUMOTHORAX, 50:56, 20:30] = logits[0, PNEUMOTHORAX, 54:60, 54:60] = 255
    expected = logits >= 128
    expected[10:12, LUNG, 50:56, 20:30], expected[:, PNEUMOTHORAX] = True, False
    np.testing.assert_array_equal(compute_masks(logits), expected)


@pytest.mark.parametrize(("is_crescent", "channel"), [(True, PNEUMOTHORAX), (False, LUNG)])
def test_free_air_is_a_pneumothorax_only_if_it_is_a_crescent(logits, is_crescent, channel):
    air = np.zeros(logits[:, LUNG].shape, bool)
    air[8:14, 10:30, 10:30] = True
    air[:, 16:, 16:] &= not is_crescent
    logits[:, LUNG][air], logits[:, PNEUMOTHORAX][air] = 0, 255
    masks = compute_masks(logits)
    assert masks[:, channel][air].all() and masks[:, PNEUMOTHORAX].any() == is_crescent


@pytest.mark.parametrize("channel", [EFFUSION, PNEUMOTHORAX])
def test_a_massive_pleural_finding_need_not_adjoin_the_lung(logits, channel):
    logits[:, LUNG, :, 24:] = 0
    logits[4:, channel, 10:50, 40:60] = 255
    assert compute_masks(logits)[4:, channel, 10:50, 40:60].all()


def test_an_effusion_that_is_confident_only_below_the_lungs_is_removed(logits):
    logits[:4, EFFUSION, 50:60, 10:50] = 255
    logits[4:6, EFFUSION, 50:60, 10:50] = quantize_logit(2)
    assert not compute_masks(logits)[:, EFFUSION].any()


@pytest.mark.parametrize(
    ("hole", "is_filled"),
    [
        (np.s_[9:14, 20:40, 20:40], True),
        (np.s_[:9, 20:40, 20:40], False),  # the diaphragm dome has no lung below it
        (np.s_[9:14, 10:50, 36:50], False),  # the heart has lung on one side only
        (np.s_[9:14, 20:26, 20:26], False),  # a hilar vessel
    ],
)
def test_only_a_wide_hole_that_lung_surrounds_is_a_mass(logits, hole, is_filled):
    logits[:, LUNG][hole] = 0
    mass = compute_masks(logits)[:, [LUNG, LESION, MASS]].all(axis=1)
    assert mass[hole][:, 1:-1, 1:-1].all() == mass.any() == is_filled
