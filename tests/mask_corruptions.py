"""Typical segmentation errors, applied to a correct mask to test the quality flags.

Each corruption takes `labels` (uint8 `[slice, row, column]` in the axial view, values 0 to 3), the
pixel size in mm and a random generator. It returns a corrupted copy, or None if it does not apply.
"""

from unittest.mock import patch

import cv2
import numpy as np

from emtn.core.label_map import LabelMap
from emtn.core.tissues import TISSUES
from emtn.measurements.measurement import measure

MIN_ERASED_LESION_FRACTION = 0.1  # of the lung; erasing less is not counted as a gross error
MIN_VOLUME_SLICE_COUNT = 8


def measure_as_predicted(context, labels):
    """Measure axial `labels` as if the model had predicted them: a supplied mask is validated."""
    grid = context.scan.grid
    array = np.zeros(grid.shape, np.uint8)
    grid.to_axial(array)[...] = labels
    with patch.object(type(context.prediction), "label_map", LabelMap(array, grid, TISSUES)):
        return measure(context.scan, context.prediction)


def draw_disc(shape, row, column, radius):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return (rows - row) ** 2 + (columns - column) ** 2 <= radius**2


def erase_lung(labels, pixel_mm, rng):
    columns = np.flatnonzero(labels.any(axis=(0, 1)))
    is_left = np.arange(labels.shape[2]) > (columns.min() + columns.max()) / 2
    return labels * (is_left == rng.choice([False, True]))


def erase_region(labels, pixel_mm, rng):
    """Erase the anterior or posterior third of one lung, which is about the size of a lobe."""
    one_lung = erase_lung(labels, pixel_mm, rng) > 0
    if not one_lung.any():
        return None
    rows = np.arange(labels.shape[1])[:, None]
    first, last = np.quantile(np.nonzero(one_lung)[1], [1 / 3, 2 / 3])
    return labels * ~(one_lung & (rows < first if rng.random() < 0.5 else rows > last))


def erase_slices(labels, pixel_mm, rng):
    """Erase consecutive slices that hold 15% of the lung: the apex, the base or a gap."""
    if len(labels) < MIN_VOLUME_SLICE_COUNT:
        return None
    start = rng.choice([0, 0.4, 0.85])
    first, last = np.quantile(np.nonzero(labels)[0], [start, start + 0.15]).astype(int)
    corrupted = labels.copy()
    corrupted[first : last + 1] = 0
    return corrupted


def leak_into_soft_tissue(labels, pixel_mm, rng):
    """Extend one lung by 15 mm into the chest wall and the mediastinum."""
    one_lung = (erase_lung(labels, pixel_mm, rng) > 0).view(np.uint8)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(15 / pixel_mm) + 1,) * 2)
    return np.maximum(labels, np.stack([cv2.dilate(plane, kernel) for plane in one_lung]))


def shift_mask(labels, pixel_mm, rng):
    return np.roll(labels, rng.choice([-1, 1]) * round(15 / pixel_mm), axis=rng.choice([1, 2]))


def erase_lesions(labels, pixel_mm, rng):
    if np.count_nonzero(labels > 1) < MIN_ERASED_LESION_FRACTION * np.count_nonzero(labels):
        return None
    return labels.clip(max=1)


def add_false_lesion(labels, pixel_mm, rng):
    """Label healthy lung as GGO within 35 mm of an axis through the lung."""
    _, rows, columns = np.nonzero(labels == 1)
    index = rng.integers(len(rows))
    disc = draw_disc(labels.shape[1:], rows[index], columns[index], 35 / pixel_mm)
    return np.where(disc & (labels == 1), 2, labels).astype(np.uint8)


def label_vessel_as_lesion(labels, pixel_mm, rng):
    """Label a 28 mm tube as consolidation, where the ascending or descending aorta usually is."""
    slices, rows, columns = np.nonzero(labels)
    depth, offset_mm = (0.3, -5) if rng.random() < 0.5 else (0.65, 22)
    row = rows.min() + depth * np.ptp(rows)
    column = (columns.min() + columns.max()) / 2 + offset_mm / pixel_mm
    disc = draw_disc(labels.shape[1:], row, column, 14 / pixel_mm)
    first, last = np.quantile(slices, [0.35, 0.65]).astype(int)
    corrupted = labels.copy()
    corrupted[first : last + 1][disc & (labels[first : last + 1] == 0)] = 3
    return corrupted


CORRUPTIONS = (
    erase_lung,
    erase_region,
    erase_slices,
    leak_into_soft_tissue,
    shift_mask,
    erase_lesions,
    add_false_lesion,
    label_vessel_as_lesion,
)
