"""The ONNX Runtime back end: executes a model's graphs on arrays."""

from functools import cached_property
from typing import Any

import numpy as np

from emtn.core.errors import InputError
from emtn.core.parallel import map_in_threads
from emtn.inference.model_bundle import (
    BAG_GRAPH,
    GRADIENT_GRAPH,
    INFO_FILE,
    INT8_SLICES_GRAPH,
    SLICES_GRAPH,
    ModelBundle,
)
from emtn.inference.sessions import open_session

_CPU_BATCH_SIZE = 2  # the activations fit in the CPU's cache
_CUDA_BATCH_SIZE = 16  # concurrent calls are merged into larger batches


class OnnxBackend:
    """The inference sessions of one model on one device. Thread-safe.

    In array shapes, S is the model's image size and D its embedding size.

    Raises:
        InputError: If a graph is damaged or contradicts model.json, or `device` is unavailable.
    """

    def __init__(self, bundle: ModelBundle, device: str) -> None:
        self._bundle = bundle
        self.batch_size = _CUDA_BATCH_SIZE if device == "cuda" else _CPU_BATCH_SIZE
        graph = INT8_SLICES_GRAPH if device == "cpu" else SLICES_GRAPH
        self._slice_session: Any
        if device == "cuda":
            from emtn.inference.gpu_server import open_gpu_session

            self._slice_session = open_gpu_session(bundle.path / graph)
        else:
            self._slice_session = open_session(bundle.path / graph)
        self._bag_session = open_session(bundle.path / BAG_GRAPH)
        self.embedding_size: int = self._bag_session.get_inputs()[0].shape[1]
        shape = {node.name: node.shape for node in self._slice_session.get_outputs()}["logits"][1:]
        expected_shape = [len(bundle.info.channels), *[bundle.info.image_size] * 2]
        if shape != expected_shape:
            raise InputError(
                f"{bundle.path} is damaged: the logits of {graph} have shape {shape}, but the "
                f"channels and image size in {INFO_FILE} require {expected_shape}"
            )

    def segment_slabs(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map uint8 `images` `[N, S, S]` to logits `[N, channel, S, S]` and embeddings `[N, D]`."""
        logits, embeddings = self._slice_session.run(["logits", "embeddings"], {"images": images})
        return logits, embeddings

    def predict_masks_and_rotation(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run uint8 `images`, `[N, S, S]`, in parallel batches.

        Returns:
            Logits `[N, channel, S, S]`, and log-probabilities `[N, 4]` of 0 to 3 quarter turns.
        """
        batches = np.array_split(images, -(-len(images) // self.batch_size))
        outputs = map_in_threads(
            lambda batch: self._slice_session.run(["logits", "turns"], {"images": batch}), batches
        )
        logits, rotation_scores = map(np.concatenate, zip(*outputs, strict=True))
        return logits, rotation_scores

    def classify_bag(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map `embeddings` `[N, D]` to uncalibrated class logits `[3]` and attention `[N]`."""
        logits, attention = self._bag_session.run(
            ["logits", "attention"], {"embeddings": embeddings}
        )
        return logits, attention

    def compute_features_and_gradient(
        self, image: np.ndarray, embeddings: np.ndarray, bag_index: int, class_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Differentiate one class logit with respect to one slab's feature map.

        Args:
            image: The slab, uint8 `[S, S]`.
            embeddings: The whole bag, `[N, D]`.
            bag_index: The slab's row in `embeddings`.
            class_index: An index into the model's classes.

        Returns:
            The feature map and the gradient, both `[C, H, W]`.
        """
        features, regions = self._slice_session.run(
            ["features", "regions"], {"images": image[None]}
        )
        available = {
            "features": features,
            "regions": regions,
            "embeddings": embeddings,
            "position": (np.arange(len(embeddings)) == bag_index).astype(np.float32)[:, None],
            "target": np.eye(len(self._bundle.info.classes), dtype=np.float32)[class_index],
        }
        inputs = {node.name: available[node.name] for node in self._gradient_session.get_inputs()}
        return features[0], self._gradient_session.run(None, inputs)[0][0]

    @cached_property
    def _gradient_session(self) -> Any:
        return open_session(self._bundle.path / GRADIENT_GRAPH)
