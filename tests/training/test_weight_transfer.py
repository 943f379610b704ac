import pytest
import torch

from emtn.networks.architecture import PRESETS
from emtn.networks.emtn import EMTN
from emtn.training.weight_transfer import load_parent_weights


def test_a_wider_network_starts_with_its_parents_outputs():
    torch.manual_seed(0)
    parent, child = EMTN(PRESETS["standard"]).eval(), EMTN(PRESETS["extended"]).eval()
    load_parent_weights(child, parent.state_dict())
    images = torch.rand(2, 1, 64, 64)
    expected, actual = parent(images), child(images)
    torch.testing.assert_close(actual.mask_logits[:, :-1], expected.mask_logits)
    torch.testing.assert_close(actual.embeddings, expected.embeddings)
    assert actual.mask_logits[:, -1].max() < 0 < actual.mask_logits[:, -1].std()


@pytest.mark.parametrize(("parent", "child"), [("extended", "standard"), ("compact", "extended")])
def test_a_narrower_network_or_other_layers_are_rejected(parent, child):
    with pytest.raises(RuntimeError):
        load_parent_weights(EMTN(PRESETS[child]), EMTN(PRESETS[parent]).state_dict())
