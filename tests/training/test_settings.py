import numpy as np
import pytest
from toy_training import TOY

from emtn import InputError
from emtn.training.data.batch_sampler import select_slices
from emtn.training.optimizers import compute_schedule_factor
from emtn.training.settings import RECIPE_DIRECTORY, load_settings


@pytest.mark.parametrize(("key", "value"), [("bag_sise", 3), ("synthesis.gas", 2), ("loss.x", 1)])
def test_invalid_setting_is_quoted(key, value):
    with pytest.raises(InputError, match=f"{key} = {value}"):
        TOY.with_changes(**{key: value})


def test_changing_one_key_of_a_table_keeps_the_others():
    settings = TOY.with_changes(loss={"extent": 3}).with_changes(**{"loss.presence": 0})
    assert (settings.loss.extent, settings.loss.presence) == (3, 0)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml")))
def test_saved_settings_load_unchanged(recipe, tmp_path):
    (path := tmp_path / "settings.toml").write_text(load_settings(recipe).to_toml())
    assert load_settings(path).model_dump() == load_settings(recipe).model_dump()


def test_paper_recipe_follows_section_4_3():
    paper = load_settings("paper")
    assert (paper.optimizer, paper.epochs, paper.bag_size) == ("sgd", 100, 100)
    assert (paper.learning_rate, paper.weight_decay) == (1e-4, 1e-4)
    assert (paper.mask_loss, paper.label_smoothing, paper.clear_padding) == ("paper", 0, 0)
    assert not (paper.augment or paper.balanced or paper.slice_supervision or paper.relabel_at)
    factors = [compute_schedule_factor(10 * epoch, 10, paper) for epoch in (19, 20, 40)]
    assert factors == [1, 0.65, 0.65**2]


@pytest.mark.parametrize(("selection", "start"), [("front", 0), ("middle", 3), ("back", 6)])
def test_consecutive_bag_selection(selection, start):
    indices = select_slices(10, 4, selection, np.random.default_rng(0))
    assert indices.tolist() == list(range(start, start + 4))


def test_bag_larger_than_its_scan_takes_every_slice():
    assert select_slices(3, 100, "random", np.random.default_rng(0)).tolist() == [0, 1, 2]


def test_random_selection_follows_the_weights():
    rng, weights = np.random.default_rng(0), np.array([1, 3, 6])
    draws = [select_slices(3, 1, "random", rng, weights)[0] for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(draws) / 2000, weights / 10, atol=0.03)
