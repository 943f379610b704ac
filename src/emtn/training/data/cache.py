"""The slice cache: preprocessed slices on disk, so that a cohort need not fit in memory."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from emtn.cohorts.cohort import Case, raise_validation_errors
from emtn.cohorts.references import read_extents, read_reference_mask
from emtn.cohorts.splits import find_fold_conflicts
from emtn.core.errors import InputError
from emtn.core.files import compute_digest, write_atomically, write_json
from emtn.core.parallel import ProgressCallback, ignore_progress, map_in_threads
from emtn.core.partial_labels import FindingLabel, PartialLabel
from emtn.io.listing import get_input_signatures
from emtn.io.reader import read_scan
from emtn.preprocessing.body_segmentation import BoundingBox, segment_body
from emtn.preprocessing.crop_resize import CropResize
from emtn.preprocessing.roi import compute_lung_box
from emtn.training.settings import Settings
from emtn.version import __version__

_CACHE_FORMAT = 4
_BODY_TO_CROP_RATIO = 1.5  # the `predicted` region is cropped from a larger slice during training


class PreparedScan(Protocol):
    """What every cache records about a cohort row."""

    @property
    def case(self) -> Case: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def reference_digest(self) -> str: ...


@dataclass(frozen=True)
class CachedScan:
    """One cohort row in the cache. Slice indices are axial."""

    case: Case
    path: Path  # raw uint8 of `shape`
    shape: list[int]  # [slice, layer, size, size]; layers: image, then any `ReferenceMask`
    fingerprint: str
    reference_digest: str
    source_pixels: float  # side of the cached region in the scan's own pixels
    lung_box: list[int] | None  # top, bottom, left, right; None unless the reference marks lung
    positive_slices: list[int]  # the reference marks pneumonia
    negative_slices: list[int]  # the reference excludes any lesion
    finding_slices: list[int]  # the reference marks the row's finding
    annotated_slices: list[int]
    extents: list[float | None]  # a reader's estimate of the percentage infected

    @property
    def slice_count(self) -> int:
        return self.shape[0]

    @property
    def layers(self) -> np.ndarray:
        """A read-only memory map of `shape`."""
        return np.memmap(self.path, np.uint8, "r", shape=tuple(self.shape))

    def read_slice(self, index: int) -> np.ndarray:
        """Return the layers of one slice, uint8 `[layer, size, size]`.

        Args:
            index: The axial slice index.
        """
        length = math.prod(self.shape[1:])
        values = np.fromfile(self.path, np.uint8, length, offset=index * length)
        return values.reshape(self.shape[1:])


def get_cached_size(settings: Settings) -> int:
    """Return the side of a cached slice in pixels.

    Args:
        settings: Gives the network's input size and the ROI mode.
    """
    ratio = _BODY_TO_CROP_RATIO if settings.region == "predicted" else 1
    return round(ratio * settings.image_size)


def cache_cohort(
    cases: Sequence[Case],
    settings: Settings,
    directory: Path,
    progress: ProgressCallback = ignore_progress,
) -> dict[Case, CachedScan]:
    """Preprocess every scan and mask that is not yet in the cache.

    Args:
        cases: The cohort's rows.
        settings: Gives the slice size and the ROI mode.
        directory: The cache, which runs may share.
        progress: Called after each scan.

    Raises:
        InputError: Lists every unreadable file, fold conflict and duplicated scan.
    """
    return prepare_scans(cases, lambda case: _cache_scan(case, settings, directory), progress)


def prepare_scans[Prepared: PreparedScan](
    cases: Sequence[Case], prepare_scan: Callable[[Case], Prepared], progress: ProgressCallback
) -> dict[Case, Prepared]:
    """Call `prepare_scan` on each of `cases` in threads, and validate as `cache_cohort` does."""

    def try_cache_scan(case: Case) -> Prepared | InputError:
        try:
            return prepare_scan(case)
        except InputError as error:
            return error

    problems, scans = find_fold_conflicts(cases), {}
    for count, scan in enumerate(map_in_threads(try_cache_scan, cases), 1):
        if isinstance(scan, InputError):
            problems.append(str(scan))
        else:
            scans[scan.case] = scan
        progress("Preparing scans", count, len(cases))

    patients_by_fingerprint = defaultdict(set)
    for case, scan in scans.items():
        patients_by_fingerprint[scan.fingerprint].add(case.patient)
    problems += [
        f"patients {' and '.join(map(repr, sorted(patients)))} have an identical scan"
        for patients in patients_by_fingerprint.values()
        if len(patients) > 1
    ]
    raise_validation_errors("the cohort", problems)
    return scans


def _cache_scan(case: Case, settings: Settings, directory: Path) -> CachedScan:
    inputs = [path for path in (case.scan, case.mask, case.extent) if path]
    signatures = [get_input_signatures(path) if path.exists() else str(path) for path in inputs]
    key = compute_digest(
        signatures,
        case.series,
        str(case.finding),
        settings.image_size,
        settings.region,
        __version__,
        _CACHE_FORMAT,
    )
    path, index_path = directory / f"{key}.bin", directory / f"{key}.json"
    if not (index_path.exists() and path.exists()):
        write_json(index_path, _write_slices(case, settings, path))
    return CachedScan(case, path, **json.loads(index_path.read_text()))


def _write_slices(case: Case, settings: Settings, path: Path) -> dict[str, object]:
    """Write the slices to `path`, and return the other fields of their `CachedScan`."""
    scan, size = read_scan(case.scan, series=case.series), get_cached_size(settings)
    crop = CropResize.from_scan(scan, segment_body(scan), size=size, region=settings.region)
    images = crop.transform_images(scan.axial)
    reference = read_reference_mask(case, scan)
    masks = [] if reference is None else [mask for mask in reference if mask is not None]
    labels = [crop.transform_labels(scan.grid.to_axial(mask)) for mask in masks]
    stack = np.stack([images, *labels], axis=1)
    with write_atomically(path) as temporary_path:
        stack.tofile(temporary_path)
    extents = [None if np.isnan(value) else float(value) for value in read_extents(case, scan)]
    tissues, finding, *_ = *labels, images[:0], images[:0]
    lung_box = None
    if settings.region == "predicted" and PartialLabel.LUNG.is_subset(tissues).any():
        lungs = PartialLabel.INSIDE.is_subset(tissues).max(axis=0)
        lung_box = astuple(compute_lung_box(lungs, BoundingBox(0, size, 0, size)))

    def find_slices(mask: np.ndarray) -> set[int]:
        return set(np.flatnonzero(mask.any(axis=(1, 2))).tolist())

    annotated_slices = find_slices(tissues != PartialLabel.UNKNOWN.value) | find_slices(
        finding != FindingLabel.UNKNOWN
    )
    return {
        "fingerprint": scan.fingerprint,
        "reference_digest": compute_digest([mask.tobytes() for mask in labels], extents),
        "shape": stack.shape,
        "source_pixels": float(np.sqrt(np.prod(crop.box.shape))),
        "lung_box": lung_box,
        "positive_slices": sorted(
            find_slices(PartialLabel.LESION.is_subset(tissues)) if not case.finding else ()
        ),
        "negative_slices": sorted(
            {*range(len(tissues))} - find_slices(PartialLabel.LESION.intersects(tissues))
        ),
        "finding_slices": sorted(find_slices(finding == FindingLabel.PRESENT)),
        "annotated_slices": sorted(annotated_slices),
        "extents": extents,
    }
