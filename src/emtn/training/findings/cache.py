"""Slabs as the parent model's analysis prepares them, with the user's reference masks."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from emtn.cohorts.cohort import Case
from emtn.cohorts.references import read_user_references
from emtn.core.errors import InputError
from emtn.core.files import compute_digest, write_atomically, write_json
from emtn.core.logits import LOGIT_ZERO, get_thoracic_channels
from emtn.core.partial_labels import FindingLabel
from emtn.inference.predictor import Predictor
from emtn.io.listing import get_input_signatures
from emtn.io.reader import read_scan
from emtn.preprocessing.hu_scale import correct_hu_scale
from emtn.preprocessing.slice_transform import SliceTransform
from emtn.version import __version__

_CACHE_FORMAT = 1


@dataclass(frozen=True)
class FindingScan:
    """One cohort row in the cache. It holds only the annotated slabs that show the lungs."""

    case: Case
    path: Path  # .npy, uint8 [slab, layer, S, S]: the image, then each finding's `FindingLabel`
    fingerprint: str
    reference_digest: str
    slab_count: int
    positive_slabs: list[list[int]]  # by finding
    reference_voxels: list[int]  # by finding
    covered_voxels: list[float]  # those of them that lie in the slabs


def cache_scan(case: Case, keys: Sequence[str], parent: Predictor, directory: Path) -> FindingScan:
    """Preprocess one row, unless it is in the cache.

    Args:
        case: A row with a `finding_mask`.
        keys: The findings, in channel order.
        parent: The frozen model, which orients and crops the scan.
        directory: The cache, which runs may share.

    Raises:
        InputError: The scan or its mask is unreadable, or the model rejects the scan.
    """
    inputs = [path for path in (case.scan, case.finding_mask) if path]
    signatures = [get_input_signatures(path) if path.exists() else str(path) for path in inputs]
    versions = [parent.info.id, __version__, _CACHE_FORMAT]
    key = compute_digest(signatures, case.series, case.finding_labels, list(keys), versions)
    path, index_path = directory / f"{key}.npy", directory / f"{key}.json"
    if not (index_path.exists() and path.exists()):
        write_json(index_path, _write_slabs(case, keys, parent, path))
    return FindingScan(case, path, **json.loads(index_path.read_text()))


def _write_slabs(
    case: Case, keys: Sequence[str], parent: Predictor, path: Path
) -> dict[str, object]:
    """Write the slabs to `path`, and return the other fields of their `FindingScan`."""
    original = read_scan(case.scan, series=case.series)
    references = read_user_references(case, original)
    scan = correct_hu_scale(original)
    try:
        prediction = parent.predict(scan, explain=False)
    except InputError as error:
        raise InputError(f"{case.listed_scan}: {error}") from error
    assert prediction.logits is not None
    transform, size = prediction.transform, parent.info.image_size
    thoracic_logits = prediction.logits[:, get_thoracic_channels(prediction.channels)]
    indices = np.flatnonzero(thoracic_logits.max(axis=(1, 2, 3)) >= LOGIT_ZERO)
    labels = np.full((len(indices), len(keys), size, size), FindingLabel.UNKNOWN, np.uint8)
    reference_voxels, covered_voxels = [0] * len(keys), [0.0] * len(keys)
    for channel, key in enumerate(keys):
        if key in references:
            axial = transform.grid.to_axial(references[key])
            reference_voxels[channel] = int(np.count_nonzero(axial == FindingLabel.PRESENT))
            for slab_labels, index in zip(labels[:, channel], indices, strict=True):
                planes = axial[transform.slab_indices == index]
                slab_labels[...], voxel_count = _transform_labels(planes, transform)
                covered_voxels[channel] += voxel_count
    layers = np.concatenate([transform.extract_slabs(scan, indices)[:, None], labels], axis=1)
    layers = layers[(labels != FindingLabel.UNKNOWN).any(axis=(1, 2, 3))]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, layers)
    is_positive = (layers[:, 1:] == FindingLabel.PRESENT).any(axis=(2, 3))
    return {
        "fingerprint": original.fingerprint,
        "reference_digest": compute_digest(zlib.crc32(layers[:, 1:].tobytes()), list(keys)),
        "slab_count": len(layers),
        "positive_slabs": [np.flatnonzero(column).tolist() for column in is_positive.T],
        "reference_voxels": reference_voxels,
        "covered_voxels": covered_voxels,
    }


def _transform_labels(planes: np.ndarray, transform: SliceTransform) -> tuple[np.ndarray, float]:
    """Return one slab's `FindingLabel`s, by majority, and the finding's voxels in the ROI."""
    crop = transform.crop_resize
    votes, voxel_counts = [], []
    for label in (FindingLabel.PRESENT, FindingLabel.ABSENT):
        masks = (planes == label).view(np.uint8)
        if crop.rotation:
            masks = np.stack([crop.rotation.to_canvas(mask) for mask in masks])
        voxel_counts.append(sum(np.count_nonzero(crop.box.crop(mask)) for mask in masks))
        votes.append(replace(crop, rotation=None).transform_labels(masks).sum(axis=0))
    present, absent = votes
    labels = np.where(present + absent, present >= absent, FindingLabel.UNKNOWN)
    return labels, float(voxel_counts[0])
