"""Cached soft targets: a teacher labels clean slices once, and a student learns augmented ones.

The teacher is another run, or the network itself in self-training. Its labels carry masks over to
sources that have none.
"""

from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from emtn.core.files import write_atomically
from emtn.core.findings import ParentRegion, select_findings
from emtn.core.logits import LESION_CHANNEL, LOGIT_SCALE, LOGIT_ZERO, LUNG_CHANNEL
from emtn.core.parallel import ProgressCallback
from emtn.networks.base import Network
from emtn.preprocessing.body_segmentation import BoundingBox
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.preprocessing.roi import compute_lung_box
from emtn.training.data.slice_store import PseudoLabels, SliceStore
from emtn.training.precision import autocast
from emtn.training.transforms.operations import get_coordinates, resample
from emtn.training.transforms.spatial import build_box_grid

_BATCH_SIZES = {"cpu": 8, "cuda": 64}
_LOCALIZATION_SLICES = 8
_LOCALIZATION_SIZE = 64
_MIN_LUNG_AREA = 0.02  # fraction of the crop; less lung would inflate a slice's lesion fraction


def create_logit_file(path: Path, store: SliceStore) -> np.memmap:
    """Create the file of `PseudoLabels.logits`, as a writable memory map.

    Args:
        path: An .npy file.
        store: Gives the shape.
    """
    shape = (len(store), len(store.channels), store.size // 2, store.size // 2)
    return np.lib.format.open_memmap(path, "w+", np.uint8, shape)


def save_slice_table(path: Path, boxes: np.ndarray, lesion_fractions: np.ndarray) -> None:
    """Write the `boxes` and `lesion_fractions` of `PseudoLabels` beside the logit file `path`."""
    with write_atomically(path.with_suffix(".npz")) as temporary_path:
        np.savez(temporary_path, boxes=boxes, lesion_fractions=lesion_fractions)


def load_pseudo_labels(path: Path) -> PseudoLabels | None:
    """Open cached pseudo-labels, or return None if they are missing or incomplete.

    Args:
        path: The logit file.
    """
    if not path.with_suffix(".npz").exists():
        return None
    with np.load(path.with_suffix(".npz")) as table:
        return PseudoLabels(np.load(path, mmap_mode="r"), table["boxes"], table["lesion_fractions"])


@torch.no_grad()
def write_pseudo_labels(
    teacher: Network, store: SliceStore, path: Path, progress: ProgressCallback
) -> None:
    """Label every slice, averaging the logits of the slice and of its mirror image.

    Args:
        teacher: In evaluation mode, on the store's device, with the store's channels.
        store: The slices.
        path: The logit file to write.
        progress: Called after each batch.
    """
    boxes = locate_lungs(teacher, store)
    logit_file, lesion_fractions = create_logit_file(path, store), np.empty(len(store))
    y, x = get_coordinates(torch.empty(0, *logit_file.shape[1:], device=store.device))
    for indices in torch.arange(len(store)).split(_BATCH_SIZES[store.device.type]):
        rows = indices.numpy()
        crop = torch.tensor(boxes[rows], dtype=torch.float32, device=store.device)
        images = _crop_images(store, indices, crop)
        logits = (_predict(teacher, images) + _predict(teacher, images.flip(3)).flip(3)) / 2
        lung = logits[:, LUNG_CHANNEL] > 0
        lesion_area = (lung & (logits[:, LESION_CHANNEL] > 0)).float().mean(dim=(1, 2))
        lung_area = lung.float().mean(dim=(1, 2)).clamp(min=_MIN_LUNG_AREA)
        lesion_fractions[rows] = (lesion_area / lung_area).cpu().numpy()
        codes = (logits * LOGIT_SCALE + LOGIT_ZERO).clamp(0, 255)
        top, bottom, left, right = crop[:, :, None, None].split(1, dim=1)
        # Code 0, outside the crop, is a confident negative.
        codes = resample(
            codes, (y - top) / (bottom - top), (x - left) / (right - left), padding="zeros"
        )
        logit_file[rows] = codes.round().byte().cpu().numpy()
        progress("Labelling slices", int(rows[-1]) + 1, len(store))
    logit_file.flush()
    save_slice_table(path, boxes, lesion_fractions)


@torch.no_grad()
def locate_lungs(network: Network, store: SliceStore) -> np.ndarray:
    """Return each slice's crop `[M, 4]`: the reference's lung box, or else the predicted one.

    Args:
        network: In evaluation mode, on the store's device.
        store: The slices.
    """
    boxes = store.reference_boxes.copy()
    sampled = [
        index
        for scan, start, stop in zip(store.scans, store.offsets, store.offsets[1:], strict=False)
        if store.settings.region == "predicted" and scan.lung_box is None
        for index in range(start, stop, -(-scan.slice_count // _LOCALIZATION_SLICES))
    ]
    if not sampled:
        return boxes
    findings = select_findings(store.channels)
    pleural = [spec.key for spec in findings if spec.parent is ParentRegion.OUTSIDE_LUNG]
    chest_channels = [LUNG_CHANNEL, *map(store.channels.index, pleural)]
    chests = np.zeros((len(store.scans), _LOCALIZATION_SIZE, _LOCALIZATION_SIZE), bool)
    for indices in torch.tensor(sampled).split(_BATCH_SIZES[store.device.type]):
        crop = torch.tensor(boxes[indices.numpy()], dtype=torch.float32, device=store.device)
        logits = _predict(network, _crop_images(store, indices, crop))
        is_chest = (logits[:, chest_channels] > 0).any(dim=1, keepdim=True).float()
        coverage = functional.adaptive_avg_pool2d(is_chest, _LOCALIZATION_SIZE)[:, 0]
        np.logical_or.at(
            chests, store.scan_indices[indices.numpy()], (coverage > 0.6).cpu().numpy()
        )
    body = BoundingBox(0, _LOCALIZATION_SIZE, 0, _LOCALIZATION_SIZE)
    for index in np.unique(store.scan_indices[sampled]):
        box = np.array(astuple(compute_lung_box(chests[index], body))) / _LOCALIZATION_SIZE
        boxes[store.offsets[index] : store.offsets[index + 1]] = box
    return boxes


def _crop_images(store: SliceStore, indices: Tensor, boxes: Tensor) -> Tensor:
    grid = build_box_grid(boxes, store.settings.image_size)
    images = store.read_layers(indices)[:, :1].to(store.device)
    return resample(images, grid.y, grid.x) / WATER_LEVEL


def _predict(network: Network, images: Tensor) -> Tensor:
    with autocast(images.device):
        return network(images).mask_logits.float()
