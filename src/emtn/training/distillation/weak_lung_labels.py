"""Weak lung labels from thresholds and contours, for use before any network can give labels.

Without them, a network trained from scratch learns to recognize the sources that lack masks, and
is unconstrained on their lungs.
"""

from pathlib import Path

import cv2
import numpy as np

from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO, LUNG_CHANNEL
from emtn.core.parallel import run_in_threads
from emtn.preprocessing.body_segmentation import segment_body_slice
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.training.data.slice_store import SliceLabel, SliceStore
from emtn.training.distillation.pseudo_labels import create_logit_file, save_slice_table

_TISSUE_LEVEL = 0.7 * WATER_LEVEL  # -300 HU
_GAS_LEVEL = 0.07 * WATER_LEVEL  # -930 HU: bowel gas and the trachea are darker than lung
_MIN_LUNG_FRACTION = 0.03  # of the slice
_WEAK_LOGIT = 4


def write_weak_lung_labels(store: SliceStore, path: Path) -> None:
    """Write pseudo-labels that hold only the lung channel.

    Args:
        store: The slices.
        path: The logit file to write.
    """
    logit_file = create_logit_file(path, store)
    logit_file[...] = LOGIT_ZERO

    def label_scan(scan_index: int) -> None:
        scan = store.scans[scan_index]
        for row, layers in enumerate(scan.layers, store.offsets[scan_index]):
            image = cv2.resize(layers[0], logit_file.shape[2:], interpolation=cv2.INTER_AREA)
            is_negative = store.reference_slice_labels[row] == SliceLabel.NEGATIVE
            signs = estimate_lung_labels(image, is_negative=is_negative)
            logit_file[row, LUNG_CHANNEL] = LOGIT_ZERO + _WEAK_LOGIT * LOGIT_SCALE * signs

    run_in_threads(label_scan, range(len(store.scans)))
    logit_file.flush()
    save_slice_table(path, store.reference_boxes, np.full(len(store), np.nan))


def estimate_lung_labels(image: np.ndarray, *, is_negative: bool) -> np.ndarray:
    """Label only the unambiguous pixels of a slice.

    Args:
        image: uint8 `[S, S]`.
        is_negative: Whether the slice has no lesion, so that soft tissue cannot be consolidation.

    Returns:
        `[S, S]`: 1 for lung, -1 for background and 0 for unknown.
    """
    labels = np.zeros(image.shape, np.int16)
    tissue, body, _ = (mask.view(np.uint8) for mask in segment_body_slice(image, _TISSUE_LEVEL))
    if not (contours := cv2.findContours(body, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]):
        return labels
    hull = cv2.fillConvexPoly(np.zeros_like(body), cv2.convexHull(np.concatenate(contours)), 1)
    kernel = np.ones((len(image) // 32 * 2 + 1,) * 2, np.uint8)
    is_subcutaneous = body > cv2.erode(body, kernel, iterations=2)
    labels[(hull == 0) | ((cv2.erode(tissue, kernel) > 0) & (is_subcutaneous | is_negative))] = -1

    cavities = cv2.erode((body > tissue).view(np.uint8), np.ones((3, 3), np.uint8))
    _, components, statistics, _ = cv2.connectedComponentsWithStats(cavities)
    is_large = statistics[1:, cv2.CC_STAT_AREA] > _MIN_LUNG_FRACTION * image.size
    for component in np.flatnonzero(is_large) + 1:
        mask = components == component
        if np.median(image[mask]) > _GAS_LEVEL:
            labels[mask & (cv2.blur(image, (3, 3)) > _GAS_LEVEL)] = 1
    return labels
