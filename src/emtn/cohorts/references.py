"""The reference labels of a cohort row, for training and evaluation."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from emtn.cohorts.cohort import Case
from emtn.cohorts.table import read_table
from emtn.core.errors import InputError
from emtn.core.findings import FINDINGS, FindingSpec, ParentRegion
from emtn.core.partial_labels import MASK_VALUE_LABELS, FindingLabel, MaskValue, PartialLabel
from emtn.core.scan import Scan
from emtn.core.user_findings import get_finding_key
from emtn.io.errors import prefix_errors
from emtn.io.masks import UNANNOTATED_VALUE, read_annotations, read_mask

IGNORE_LABEL = "ignore"  # nnU-Net's name for voxels that were not annotated
_PARENT_TISSUES = {
    ParentRegion.LESION: PartialLabel.LESION,
    ParentRegion.OUTSIDE_LUNG: PartialLabel.BACKGROUND,
}


class ReferenceMask(NamedTuple):
    """uint8 arrays in the scan's voxel order."""

    tissues: np.ndarray  # `PartialLabel` values
    finding: np.ndarray | None = None  # `FindingLabel` values, if the row has a finding


def get_finding(case: Case) -> FindingSpec | None:
    """Return the finding that the row's mask marks, if any.

    Args:
        case: A cohort row.
    """
    return next((spec for spec in FINDINGS.values() if spec.cohort_name == case.finding), None)


def read_reference_mask(case: Case, scan: Scan) -> ReferenceMask | None:
    """Read the row's mask, or return None if it has none.

    Args:
        case: A cohort row.
        scan: The row's scan.

    Raises:
        InputError: The mask is unreadable, does not fit the scan, or has invalid values.
    """
    if case.mask is None:
        return None
    values = read_mask(case.mask, scan, partial=True)
    present = {value for plane in values for value in np.flatnonzero(np.bincount(plane.ravel()))}
    if finding := get_finding(case):
        if invalid := sorted(map(int, present - {0, 1, MaskValue.UNKNOWN})):
            raise InputError(
                f"mask {case.mask}: the mask of a {case.finding} holds only 0 and 1, got {invalid}"
            )
        tissues = np.full(len(MaskValue), PartialLabel.UNKNOWN, np.uint8)
        tissues[FindingLabel.PRESENT] = _PARENT_TISSUES[finding.parent]
        return ReferenceMask(tissues[values], np.minimum(values, np.uint8(FindingLabel.UNKNOWN)))
    tissues = np.array(list(MASK_VALUE_LABELS.values()), np.uint8)
    if not present & {MaskValue.LUNG, MaskValue.NO_LESION}:
        # The mask marks only lesions, so its background includes the healthy lung.
        tissues[MaskValue.BACKGROUND] = PartialLabel.NO_LESION
    return ReferenceMask(tissues[values])


def parse_labels(text: str) -> list[tuple[int, str]]:
    """Return the (label value, name) pairs of `text`, such as `1=honeycombing,2=tree-in-bud`.

    A value or a name may occur in several pairs.

    Raises:
        InputError: A pair is malformed, or its value exceeds 254.
    """
    pairs = []
    for item in re.split(r",(?=[^,=]*=)", text):
        match = re.fullmatch(r"\s*([0-9]{1,3})\s*=\s*(\S.*?)[\s,]*", item, re.DOTALL)
        if not match or int(match[1]) >= UNANNOTATED_VALUE:
            raise InputError(
                f"label {item!r} is not VALUE=NAME with a value from 0 to {UNANNOTATED_VALUE - 1}"
            )
        pairs.append((int(match[1]), match[2]))
    return pairs


def parse_finding_labels(case: Case) -> list[tuple[int, str]]:
    """Return the (label value, name) pairs of the user's findings in the row's `finding_mask`.

    Raises:
        InputError: The row's `finding_labels` is missing or malformed, or names no finding.
    """
    with prefix_errors(f"finding_labels of {case.listed_scan}: "):
        pairs = [pair for pair in parse_labels(case.finding_labels) if pair[1] != IGNORE_LABEL]
        if not pairs:
            raise InputError(f"{case.finding_labels!r} names no finding")
    return pairs


def read_user_references(case: Case, scan: Scan) -> dict[str, np.ndarray]:
    """Return the `FindingLabel` mask of each of the user's findings in the row, by key.

    Args:
        case: A cohort row.
        scan: The row's scan. The masks are in its voxel order.

    Raises:
        InputError: The labels are malformed, or the mask is unreadable or does not fit the scan.
    """
    if case.finding_mask is None:
        return {}
    tables: dict[str, np.ndarray] = {}
    for value, name in parse_finding_labels(case):
        table = tables.setdefault(get_finding_key(name), np.zeros(256, np.uint8))
        table[value] = FindingLabel.PRESENT
    ignored = [value for value, name in parse_labels(case.finding_labels) if name == IGNORE_LABEL]
    for table in tables.values():
        table[[*ignored, UNANNOTATED_VALUE]] = FindingLabel.UNKNOWN
    values = read_annotations(case.finding_mask, scan, "finding_mask")
    return {key: table[values] for key, table in tables.items()}


def read_extents(case: Case, scan: Scan) -> np.ndarray:
    """Return a reader's estimate of the percentage infected per axial slice; NaN where missing.

    Args:
        case: A cohort row, whose `extent` names the table.
        scan: The row's scan.

    Raises:
        InputError: A table row names an unknown slice or holds no percentage.
    """
    extents = np.full(len(scan.axial), np.nan)
    for row in read_table(case.extent, "percent", ("scan", "file")) if case.extent else ():
        scan_parts = PurePosixPath(row["scan"].replace("\\", "/")).parts
        if scan_parts and case.scan.parts[-len(scan_parts) :] != scan_parts:
            continue
        location = f"{case.extent}: {row['scan']} {row['file']}"
        if row["file"] not in scan.slice_names:
            raise InputError(f"{location} is not a slice of {case.listed_scan}")
        number = re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*%?", row["percent"])
        if not number or (percent := float(number[1].replace(",", "."))) > 100:
            raise InputError(f"{location}: {row['percent']!r} is not a percentage")
        extents[scan.slice_names.index(row["file"])] = percent
    return extents[scan.grid.input_indices]
