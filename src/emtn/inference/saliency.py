"""Explanation of a diagnosis: attention weights and Grad-CAM++ (paper, sections 3.3 and 5.2.4)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # loading a stored result must not import ONNX Runtime
    from emtn.inference.backend import OnnxBackend

MIN_KEY_SLICE_WEIGHT = 0.5
_SEPARATION_DIVISOR = 25  # selected slices are more than slice_count / 25 apart


@dataclass(frozen=True, eq=False)
class Attention:
    """The classifier's input and attention. Its bag is the slabs that contain lung."""

    bag: np.ndarray  # slab indices
    embeddings: np.ndarray  # [bag, D]
    scores: np.ndarray  # [bag], of the class token

    def compute_weights(self, slab_count: int) -> np.ndarray:
        """Return `[slab_count]` scores, min-max scaled over the bag and 0 outside it."""
        weights = np.zeros(slab_count)
        score_range = np.ptp(self.scores)
        weights[self.bag] = (self.scores - self.scores.min()) / score_range if score_range else 1
        return weights


def select_non_adjacent_slices(ranked: Iterable[int], count: int, slice_count: int) -> list[int]:
    """Select slices by non-maximum suppression along z.

    Args:
        ranked: Slice indices in descending priority.
        count: The maximum number to select.
        slice_count: The number of slices with lung, which sets the minimum separation.
    """
    selected: list[int] = []
    min_distance = slice_count / _SEPARATION_DIVISOR
    for index in ranked:
        if len(selected) < count and all(abs(index - other) > min_distance for other in selected):
            selected.append(index)
    return selected


def compute_saliency_map(
    backend: OnnxBackend, image: np.ndarray, attention: Attention, slab_index: int, class_index: int
) -> np.ndarray:
    """Return one slab's gradient-weighted Grad-CAM++, float32 `[H, W]` in [0, 1].

    Args:
        backend: The back end that produced `attention`.
        image: The slab, uint8 `[S, S]`.
        attention: The scan's bag.
        slab_index: An element of `attention.bag`.
        class_index: The class to explain.
    """
    features, gradient = backend.compute_features_and_gradient(
        image, attention.embeddings, attention.bag.tolist().index(slab_index), class_index
    )
    # Grad-CAM++ assumes uniform spatial pooling. With masked pooling it would highlight locations
    # that do not affect the logit, so each location is weighted by its gradient norm.
    saliency = compute_grad_cam_plus_plus(features, gradient) * np.linalg.norm(gradient, axis=0)
    return (saliency / (saliency.max() or 1)).astype(np.float32)


def compute_grad_cam_plus_plus(features: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return Grad-CAM++ `[H, W]` (Chattopadhay et al., WACV 2018).

    Args:
        features: The feature maps, `[C, H, W]`.
        gradient: The gradient of the class score with respect to `features`, `[C, H, W]`.
    """
    gradient = gradient.astype(float)
    positive = gradient.clip(0)
    third_order = (features * gradient * np.square(gradient)).sum(axis=(1, 2), keepdims=True)
    denominator = 2 * positive**2 + third_order
    alpha = np.divide(positive**2, denominator, np.zeros_like(positive), where=denominator != 0)
    return np.tensordot((alpha * positive).sum(axis=(1, 2)), features, axes=1).clip(0)
