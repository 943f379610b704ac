"""The lesion embedding: the mean, under the lesions, of frozen DINOv2-small patch features.

The encoder is not trained, and all models share it. A probe that was fitted with one model's masks
therefore applies to another's. A stored probe is valid only for this graph.
"""

from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from emtn.core.parallel import map_in_threads
from emtn.core.scan import Scan
from emtn.inference.sessions import open_session
from emtn.preprocessing.slice_transform import SliceTransform

GRAPH_PATH = Path(__file__).parents[1] / "models" / "lesion_encoder" / "dinov2-small-int8.onnx"
IMAGE_SIZE, GRID_SIZE = 224, 16
MIN_LESION_PERCENT = 1  # of the lung; below it no etiology is named, so no embedding is needed
_SLAB_COUNT = 4
# The coarsest training source has about 104 pixels across the lungs. Sharper scans are reduced to
# that, or sharpness would reveal the source.
_COARSE_SIZE = 104
MIN_COARSENING_RATIO = 1.2  # a slice that is less sharp than this multiple is left unchanged


def compute_lesion_embedding(
    scan: Scan, transform: SliceTransform, lesion_mask: np.ndarray
) -> np.ndarray:
    """Return the embedding `[F]`, estimated from a systematic sample of slabs.

    Args:
        scan: The scan of `transform`.
        transform: Maps the scan to slabs.
        lesion_mask: Boolean `[slab, H, H]` at any resolution, and not empty.
    """
    cumulative_areas = lesion_mask.sum(axis=(1, 2)).cumsum()
    quantiles = (np.arange(_SLAB_COUNT) + 0.5) / _SLAB_COUNT
    sample = np.searchsorted(cumulative_areas, quantiles * cumulative_areas[-1])
    indices, counts = np.unique(sample, return_counts=True)
    source_size = np.prod(transform.crop_resize.box.shape) ** 0.5
    session = _open_encoder_session()

    def embed_slab(index: int) -> np.ndarray:
        (image,) = transform.extract_slabs(scan, [index])
        if source_size > MIN_COARSENING_RATIO * _COARSE_SIZE:
            image = _resize_by_area(image, _COARSE_SIZE)
        image = cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE))
        (features,) = session.run(None, {"image": image})
        weights = _resize_by_area(lesion_mask[index].astype(np.float32), GRID_SIZE)
        return np.average(features, axis=0, weights=weights.ravel())

    return np.average(list(map_in_threads(embed_slab, indices)), axis=0, weights=counts)


@cache
def _open_encoder_session() -> Any:
    return open_session(GRAPH_PATH)


def _resize_by_area(image: np.ndarray, size: int) -> np.ndarray:
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
