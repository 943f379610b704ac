"""File format detection, by suffix or by magic bytes."""

import re
from collections.abc import Sequence

from emtn.io.archive import InputPath

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
NRRD_SUFFIXES = (".nrrd", ".nhdr")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + NRRD_SUFFIXES + METAIMAGE_SUFFIXES
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
ZIP_SUFFIXES = (".zip",)
DATA_SUFFIXES = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")  # data files of detached headers
OTHER_ARCHIVE_SUFFIXES = (".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".iso")
DICOM_PREFIX_BYTES = 132  # the 128-byte preamble and "DICM"

_MASK_WORD = r"(?:lung|lesion|infection|lobe)?s?[_. -]?(?:masks?|segs?|segmentations?|labels?)"
_MASK_NAME = re.compile(
    rf"(?:(.*?)[_. -])??{_MASK_WORD}(?:Tr|Ts)?|{_MASK_WORD}[_. -](.*)", re.IGNORECASE
)
_LAST_TOKEN, _FIRST_TOKEN = r"[_. -][^_. -]*$", r"^[^_. -]*[_. -]"


def has_suffix(file: InputPath, suffixes: tuple[str, ...]) -> bool:
    """Return True if the name of `file` ends with one of `suffixes`, in any letter case."""
    return file.name.lower().endswith(suffixes)


def get_stem(file: InputPath) -> str:
    """Return the name of `file` without its suffix, if that is of a supported format."""
    for suffix in (*VOLUME_SUFFIXES, *IMAGE_SUFFIXES, *ZIP_SUFFIXES, ".dcm"):
        if has_suffix(file, (suffix,)):
            return file.name[: -len(suffix)]
    return file.name


def is_dicom(file: InputPath) -> bool:
    """Detect DICOM by content, because exported files often have no suffix."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return find_first_element_offset(stream.read(DICOM_PREFIX_BYTES)) is not None


def find_first_element_offset(prefix: bytes) -> int | None:
    """Return the byte offset of the first DICOM element, or None if the file is not DICOM.

    Args:
        prefix: The first `DICOM_PREFIX_BYTES` bytes of the file.
    """
    if prefix[128:] == b"DICM":
        return DICOM_PREFIX_BYTES
    # Legacy files have no preamble, and start with a low element of group 0002 or 0008.
    if len(prefix) == DICOM_PREFIX_BYTES and prefix[:2] in (b"\2\0", b"\x08\0") and prefix[3] == 0:
        return 0
    return None


def parse_mask_name(file: InputPath) -> str | None:
    """Return the scan stem of a mask `file`: "a" for `a_mask.nii`, "" for `masks`, else None."""
    match = _MASK_NAME.fullmatch(get_stem(file))
    return match and (match[1] or match[2] or "")


def exclude_masks(entries: Sequence[InputPath]) -> list[InputPath]:
    """Remove the entries that are named as masks.

    Args:
        entries: Files or directories.

    Returns:
        `entries` without `mask`, `labels` and similar names, and without `a_mask` if there is
        also an `a` or an `a_ct`.
    """
    mask_targets = [parse_mask_name(entry) for entry in entries]
    if all(target is None for target in mask_targets):
        return list(entries)
    pairs = list(zip(entries, mask_targets, strict=True))
    scan_stems = [get_stem(entry) for entry, target in pairs if target is None]
    exact_targets = {*scan_stems, ""}
    partial_targets = {
        re.sub(pattern, "", stem) for stem in scan_stems for pattern in (_LAST_TOKEN, _FIRST_TOKEN)
    }

    def is_mask(entry: InputPath, target: str | None) -> bool:
        if target is None or not entry.is_dir():
            return target in exact_targets or target in partial_targets
        # A directory named `segmentation` that has subdirectories is more likely a dataset.
        is_dataset = "seg" in entry.name.lower() and any(e.is_dir() for e in entry.iterdir())
        return target in exact_targets and not is_dataset

    return [entry for entry, target in pairs if not is_mask(entry, target)]
