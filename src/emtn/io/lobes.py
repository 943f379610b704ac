"""Reading of lobe labels that lungmask or TotalSegmentator wrote."""

from pathlib import Path
from typing import Any

import numpy as np

from emtn.core.errors import InputError
from emtn.core.lobes import LOBES
from emtn.core.scan import Scan
from emtn.io.masks import convert_to_mask, read_mask

_FIRST_TOTALSEGMENTATOR_VALUE = 10  # in version 2; the other four follow in the order of `LOBES`


def read_lobes(source: Any, scan: Scan) -> np.ndarray:
    """Read lobe labels onto the grid of `scan`.

    Args:
        source: The path of a label volume or of a TotalSegmentator output directory, or a volume
            in memory.
        scan: The scan that the labels describe.

    Returns:
        uint8 labels in the scan's voxel order, numbered as `LOBES`.

    Raises:
        InputError: `source` is unreadable, is on another grid, or has an unknown numbering.
    """
    if not (isinstance(source, Path) and source.is_dir()):
        return _renumber_lobes(_read_labels(source, scan))
    lobes = np.zeros(scan.grid.shape, np.uint8)
    for lobe, file in zip(LOBES, list_lobe_files(source), strict=True):
        np.copyto(lobes, lobe.value, where=_read_labels(file, scan) > 0)
    return lobes


def list_lobe_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, or a directory's five lobe files in the order of `LOBES`.

    Raises:
        InputError: The directory lacks one of TotalSegmentator's files.
    """
    if not path.is_dir():
        return [path]
    files = []
    for side, level in (lobe.key.split("_") for lobe in LOBES):
        name = f"lung_{level}_lobe_{side}"
        matches = [
            file for suffix in (".nii.gz", ".nii") if (file := path / (name + suffix)).is_file()
        ]
        if not matches:
            raise InputError(f"lobes {path}: TotalSegmentator's {name}.nii.gz is missing")
        files.append(matches[0])
    return files


def _read_labels(source: Any, scan: Scan) -> np.ndarray:
    if isinstance(source, Path):
        return read_mask(source, scan, partial=False, input_name="lobes")
    return convert_to_mask(source, scan, input_name="lobes")


def _renumber_lobes(values: np.ndarray) -> np.ndarray:
    if (max_value := int(values.max())) <= len(LOBES):
        return values
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[_FIRST_TOTALSEGMENTATOR_VALUE:][: len(LOBES)] = [lobe.value for lobe in LOBES]
    lobes = lookup_table[values]
    if not lobes.any():
        raise InputError(
            f"lobes: expected lungmask's values 1 to 5 or TotalSegmentator's 10 to 14, got values "
            f"up to {max_value}"
        )
    return lobes
