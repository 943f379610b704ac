"""Warm start of a network that has more channels than its parent."""

from collections.abc import Mapping

from torch import Tensor, nn


def load_parent_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load `weights` into the leading channels of each layer of `network`.

    The parent's outputs are unchanged, because they give zero weight to the added channels. Added
    kernels are random, at the scale of the parent's: a new mask channel whose weights are much
    smaller than the others' gets too little of the gradient to learn.

    Raises:
        RuntimeError: The layers differ, or one is narrower than the parent's.
    """
    state = dict(weights)
    for name, initial in network.state_dict().items():
        parent = weights.get(name)
        if parent is None or parent.ndim != initial.ndim or parent.shape == initial.shape:
            continue
        grown = initial.clone()
        if grown.ndim > 1:
            grown *= parent.float().std() / grown.std()
            grown[: len(parent)] = 0
        grown[*map(slice, parent.shape)] = parent
        state[name] = grown
    network.load_state_dict(state)
