"""Assembly of a scan from DICOM files."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path

import numpy as np

from emtn.core.errors import InputError
from emtn.core.notices import Notice
from emtn.core.parallel import run_in_threads
from emtn.core.scan import Scan
from emtn.io.archive import InputPath
from emtn.io.dicom.geometry import SliceStack
from emtn.io.dicom.headers import DicomListing, create_damaged_file_error, read_headers
from emtn.io.dicom.pixels import decode_frames
from emtn.io.dicom.position_repair import repair_positions
from emtn.io.dicom.series import Series, group_series
from emtn.io.dicom.series_merging import merge_adjacent_series
from emtn.io.dicom.series_selection import select_series
from emtn.io.dicom.tags import get_text
from emtn.io.errors import NotAxialCtError
from emtn.io.identity import Identity
from emtn.io.intensity_scale import build_scan
from emtn.io.public_names import get_public_file_name, is_generic_name

_FRAMES_PER_TASK = 16
_SAMPLED_HEADER_COUNT = 4


def read_dicom(paths: Sequence[InputPath], selector: str | None) -> Scan:
    """Read one series.

    Args:
        paths: Candidate files. Those that are not DICOM images are skipped.
        selector: The value of `--series`, or None for the best chest series.

    Raises:
        InputError: As listed for `select_series`, or if a file of the series is damaged.
    """
    listing = read_headers(paths)
    series, reason = _select_from_listing(listing, selector)
    stack = SliceStack.from_series(series)
    notices = (*stack.notices, *_check_unreadable_files(listing, series, stack))
    slice_names = tuple(frame.file.path.name for frame in stack.series.frames)
    scan = build_scan(_decode_volume(stack), stack.geometry, slice_names).with_notices(*notices)
    return replace(scan, series=stack.series, series_choice=reason, acquisition=series.acquisition)


def read_dicom_identity(paths: Sequence[InputPath], selector: str | None) -> Identity:
    """Return the identity of the series that `read_dicom` selects from `paths` by `selector`."""
    if selector is None:
        # `read_dicom` accepts one study only, so a sample of headers that agree is sufficient.
        sample = read_headers(paths[:: ceil(len(paths) / _SAMPLED_HEADER_COUNT)])
        if len(identities := {frame.file.identity for frame in sample.frames}) == 1:
            return identities.pop()
    return _select_from_listing(read_headers(paths), selector)[0].file.identity


def _select_from_listing(listing: DicomListing, selector: str | None) -> tuple[Series, str | None]:
    if listing.frames:
        all_series = list(map(repair_positions, group_series(listing.frames)))
        return select_series(merge_adjacent_series(all_series), selector)
    if listing.damaged:
        raise create_damaged_file_error(listing.damaged[0].path)
    if listing.not_dicom:
        name = get_public_file_name(listing.not_dicom[0])
        raise InputError(f"{name} is damaged, or is not a DICOM file")
    raise NotAxialCtError("its DICOM files contain no images")


def _decode_volume(stack: SliceStack) -> np.ndarray:
    voxels, frames = np.empty(stack.geometry.shape, np.int16), stack.series.frames

    def decode_slices(indices: list[int]) -> None:
        for index, hu in zip(indices, decode_frames([frames[i] for i in indices]), strict=True):
            voxels[index] = stack.resample_slice(index, hu)

    order = sorted(range(len(frames)), key=lambda i: (id(frames[i].file), frames[i].index))
    # A deflated or zipped multi-frame file is decompressed once, by one thread.
    file = frames[0].file
    is_sequential = file.shape[0] > 1 and (file.is_deflated or not isinstance(file.path, Path))
    size = len(frames) if is_sequential else _FRAMES_PER_TASK
    run_in_threads(decode_slices, [order[i : i + size] for i in range(0, len(order), size)])
    return voxels


def _check_unreadable_files(
    listing: DicomListing, series: Series, stack: SliceStack
) -> list[Notice]:
    """Raise `InputError` if an unreadable file may be a slice of `series`, else report it."""
    series_uids = series.get_distinct_values("SeriesInstanceUID")
    directories = {frame.file.path.parent for frame in series.frames}
    for file in listing.damaged:
        uid = get_text(file.header, "SeriesInstanceUID")
        is_truncated_uid = any(series_uid.startswith(uid) for series_uid in series_uids)
        if uid in series_uids or (is_truncated_uid and file.path.parent in directories):
            raise create_damaged_file_error(file.path)
    paths = [file.path for file in listing.damaged] + listing.not_dicom
    has_gap = any(notice.code == "missing_slices" for notice in stack.notices)
    if has_gap and (siblings := [path for path in paths if path.parent in directories]):
        raise create_damaged_file_error(siblings[0])
    if not paths:
        return []
    name = paths[0].name
    subject = name if is_generic_name(name, series.file.identity) else "A file"
    subject += f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    message = f"{subject} could not be read, and did not appear to belong to this series."
    return [Notice("unreadable_files", message)]
