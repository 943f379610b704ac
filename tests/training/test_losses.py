import math

import pytest
import torch
from torch.nn import functional

from emtn.core.logits import NESTED_CHANNELS
from emtn.networks.architecture import PRESETS
from emtn.training.losses.joint_loss import JointLoss
from emtn.training.losses.mask_loss import (
    ExtentLoss,
    compute_class_probabilities,
    compute_mask_loss,
)
from emtn.training.settings import LossSettings

CHANNELS = PRESETS["extended"].mask_channels


def compute_constant_loss(predicted, expected):
    """The loss of constant slices. None in `expected` is a missing label."""
    logits = 40.0 * torch.tensor(predicted) - 20
    targets = torch.tensor([0.5 if value is None else float(value) for value in expected])
    weights = torch.tensor([float(value is not None) for value in expected])
    tensors = (
        tensor.view(1, -1, 1, 1).expand(-1, -1, 8, 8) for tensor in (logits, targets, weights)
    )
    return compute_mask_loss(*tensors, CHANNELS, LossSettings())


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        ((1, 1, 0, 0, 0, 0), (1, 1, None, 0, 0, 0)),  # a lesion of either type
        ((1, 1, 1, 0, 0, 0), (1, 1, None, 0, 0, 0)),
        ((0, 1, 1, 1, 0, 0), (None, 0, 0, 0, 0, 0)),  # no lesion: background or healthy lung
        ((1, 0, 1, 1, 1, 1), (None, 0, 0, 0, 0, 0)),
        ((0, 0, 0, 0, 1, 1), (0, 0, 0, 0, 1, None)),  # findings are independent of each other
    ],
)
def test_consistent_prediction_has_no_loss(predicted, expected):
    assert compute_constant_loss(predicted, expected) < 0.01


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        ((1, 0, 0, 0, 0, 0), (1, 1, None, 0, 0, 0)),
        ((1, 1, 0, 0, 0, 0), (None, 0, 0, 0, 0, 0)),
        ((1, 1, 1, 0, 0, 0), (1, 1, 0, 0, 0, 0)),
        ((1, 1, 0, 0, 0, 0), (1, 1, None, 1, 0, 0)),
        ((0, 0, 0, 0, 0, 1), (0, 0, 0, 0, 0, 0)),
    ],
)
def test_contradicting_prediction_has_a_large_loss(predicted, expected):
    assert compute_constant_loss(predicted, expected) > 10


def test_paper_mask_loss_is_categorical_cross_entropy_plus_mean_dice():
    torch.manual_seed(0)
    logits, classes = torch.randn(2, 3, 64, 64), torch.randint(4, (2, 64, 64))
    joint = compute_class_probabilities(
        dict(zip(NESTED_CHANNELS, logits.sigmoid().unbind(1), strict=True))
    )
    names = ("background", "healthy_lung", "ggo", "consolidation")
    probabilities = torch.stack([joint[name] for name in names], dim=1)
    one_hot = functional.one_hot(classes).permute(0, 3, 1, 2)
    axes = (0, 2, 3)
    dice = 2 * (probabilities * one_hot).sum(axes) / (probabilities + one_hot).sum(axes)
    expected = functional.nll_loss(probabilities.log(), classes) + 1 - dice.mean()
    targets = (classes[:, None] > torch.arange(3).view(1, 3, 1, 1)).float()
    actual = compute_mask_loss(logits, targets, torch.ones_like(targets), NESTED_CHANNELS, None)
    assert actual.item() == pytest.approx(expected.item(), abs=0.005)


def test_joint_loss_is_equation_3():
    losses = {"diagnosis": torch.tensor(1.0), "segmentation": torch.tensor(4.0)}
    expected = 2 + math.log(1.25) + 0.5 + math.log(5)
    assert JointLoss((0.5, 2.0))(losses).item() == pytest.approx(expected)


@pytest.fixture(scope="module")
def adapted_extent_loss():
    fractions = torch.tensor([0.0, 0.1, 0.3, 0.5])
    logits = torch.full((4, 2, 10, 10), 9.0)
    logits[:, 1] = torch.where(torch.arange(100) < 100 * fractions[:, None], 9, -9).view(4, 10, 10)
    loss = ExtentLoss()
    for _ in range(800):
        loss(logits, 1.5 * fractions)
    return lambda estimates: loss.eval()(logits, torch.tensor(estimates))


def test_extent_loss_ignores_the_readers_scale(adapted_extent_loss):
    assert adapted_extent_loss([0, 0.15, 0.45, 0.75]) < 1e-4


def test_extent_loss_ignores_missing_estimates(adapted_extent_loss):
    assert adapted_extent_loss([0, 0.15, math.nan, 0.75]) < 1e-4


def test_extent_loss_penalizes_the_wrong_order(adapted_extent_loss):
    assert adapted_extent_loss([0.75, 0.45, 0.15, 0]) > 0.1
