from dataclasses import replace

import pytest
import torch
from torch import nn

from emtn.networks.architecture import PRESETS
from emtn.networks.decoder import shuffle_pixels
from emtn.networks.encoder import downsample_and_clip
from emtn.networks.pooling import TransformerPooling
from emtn.networks.registry import build_network


def get_widths(module):
    return [layer.out_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def test_paper_preset_has_the_papers_widths():
    network = build_network("em-seg", PRESETS["paper"])
    encoder, decoder = (
        list(map(get_widths, part.blocks)) for part in (network.encoder, network.decoder)
    )
    assert encoder == [[64, 64], [64, 64], [128, 128], [128, 256]]
    assert decoder == [[128, 128], [64, 64], [64, 64]]
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(1.87e6, rel=0.06)


@pytest.mark.parametrize("size", [64, 192])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", ["emtn", "em-seg", "em-cls"])
def test_each_variant_has_its_branches(name, preset, size):
    with torch.no_grad():
        logits, embeddings, *_ = build_network(name, PRESETS[preset]).eval()(
            torch.rand(1, 1, size, size)
        )
    assert (logits is None, embeddings is None) == (name == "em-cls", name == "em-seg")
    assert logits is None or logits.shape == (1, len(PRESETS[preset].mask_channels), size, size)


def test_em_cls_is_a_subnetwork_of_emtn_without_lesion_guidance():
    architecture = replace(PRESETS["compact"], lesion_guided=False)
    part, whole = (build_network(name, architecture).state_dict() for name in ("em-cls", "emtn"))
    assert all(whole[name].shape == weight.shape for name, weight in part.items())


@pytest.fixture
def pooling_and_bag():
    torch.manual_seed(0)
    return TransformerPooling(16, 4).eval(), torch.randn(1, 9, 16)


def test_pooling_equals_a_full_transformer_layer(pooling_and_bag):
    pooling, bag = pooling_and_bag
    full = nn.MultiheadAttention(16, 4, batch_first=True)
    projections = (pooling.query, pooling.key, pooling.value)
    full.in_proj_weight.data = torch.cat([layer.weight for layer in projections])
    full.in_proj_bias.data = torch.cat([layer.bias for layer in projections])
    full.out_proj = pooling.merge
    sequence = torch.cat([pooling.class_token, bag], dim=1)
    attended, attention = full(*[pooling.attention_norm(sequence)] * 3)
    sequence = sequence + attended
    expected = pooling.classify(sequence + pooling.mlp(sequence))[:, 0]
    torch.testing.assert_close(tuple(pooling(bag)), (expected, attention[:, 0, 1:]))


def test_pooling_ignores_the_order_of_slices(pooling_and_bag):
    pooling, bag = pooling_and_bag
    torch.testing.assert_close(pooling(bag.flip(1)).logits, pooling(bag).logits)


def test_pooling_ignores_masked_padding(pooling_and_bag):
    pooling, bag = pooling_and_bag
    padded, mask = torch.cat([bag, torch.randn(1, 3, 16)], dim=1), torch.arange(12)[None] < 9
    torch.testing.assert_close(pooling(padded, mask).logits, pooling(bag).logits)


def test_shared_encoder_is_invariant_to_the_top_of_the_window():
    images = torch.rand(1, 1, 64, 64) * 1.15
    torch.testing.assert_close(
        downsample_and_clip(images), downsample_and_clip(images.clamp(max=0.8))
    )


def test_shuffle_pixels_equals_pixel_shuffle():
    patches = torch.rand(2, 5, 5, 3, 4, 4)
    expected = nn.functional.pixel_shuffle(patches.flatten(3).permute(0, 3, 1, 2), 4)
    assert torch.equal(shuffle_pixels(patches), expected)
