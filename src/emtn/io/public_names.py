"""Forms of file names that may appear in outputs and messages.

Exporters put the patient's name, ID and dates in file names, also where the headers are
anonymised, so the identifiers cannot be looked up and removed. A name is therefore used only if it
consists of known generic words and short numbers.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from emtn.core.scan import Scan
from emtn.io.archive import InputPath
from emtn.io.identity import Identity, get_scan_identity

_SUFFIXES = frozenset(
    re.findall(
        r"\w+",
        """dcm dicom ima img nii hdr nrrd nhdr mha mhd raw zraw png jpg jpeg tif tiff bmp gif webp
        heic jxl npy npz mat mgz zip gz tar tgz rar iso xz zst""",
    )
)
# No word here is a common personal name.
_GENERIC_WORDS = _SUFFIXES | frozenset(
    re.findall(
        r"\w+",
        """ct cta ctpa hrct ldct scan scans volume vol image images im imagestr imagests picture
        pictures slice slices frame series ser se study exam case patient pat pt subject subj sub
        ses session visit run acq rec sample example demo test train val input data dataset export
        upload files file disc copy original resampled cropped anon anonymous anonymized anonymised
        dicomdir nifti stack chest thorax lung lungs abdomen head whole body left right axial thin
        thick mm sharp soft contrast noisy clear inspiration expiration insp exp baseline follow
        followup up earlier later before after pre post prior current first second admission
        discharge day week month normal healthy control covid ncp cap pneumonia nodule tumour tumor
        emphysema effusion mask masks label labels seg segmentation lobes report phantom synthetic
        with without and for routine plain native arterial venous portal angio bone tissue standard
        mediastinum pelvis neck low dose high res scout topogram localizer mip minip mpr cor sag
        coronal sagittal prone supine helical spiral monitoring bolus screen save protocol
        lidc idri luna coronacases radiopaedia ricord""",
    )
)
_MAX_NUMBER_COUNT = 2  # three numbers may be a date
_MAX_SIGNIFICANT_DIGITS = 4  # a longer number may be a date or a patient ID
_YEARS = range(1900, 2100)
_MAX_PATTERN_DIGITS = 5
_MAX_ABBREVIATION_LENGTH = 2  # as in the kernel name Br40
_FINGERPRINT_LENGTH = 8


def is_generic_name(name: str, identity: Identity | None = None) -> bool:
    """Return True if a file or directory name cannot identify a patient.

    Args:
        name: A name such as `ct.nii.gz`, `case_017` or `IM-0001-0042.dcm`.
        identity: The scan's identity. A name that contains its patient ID, accession number or a
            word of its patient name is not generic.
    """
    text = name.casefold()
    words, numbers = re.findall(r"[^\W\d_]+", text), re.findall(r"\d+", text)
    other_words = [word for word in words if word not in _GENERIC_WORDS]
    # One letter is a prefix or an index, as in `P002`; two may be initials.
    if len("".join(other_words)) > 1 or not text.isascii() or len(numbers) > _MAX_NUMBER_COUNT:
        return False
    if any(len(number.lstrip("0")) > _MAX_SIGNIFICANT_DIGITS for number in numbers):
        return False
    if len(numbers) > 1 and any(int(number) in _YEARS for number in numbers):
        return False
    if identity is None:
        return True
    alphanumeric = re.sub(r"[\W_]", "", text)
    identifiers = (
        value.replace("-", "") for value in (identity.patient_id, identity.accession_number)
    )
    return not (
        any(len(value) > 2 and value in alphanumeric for value in identifiers)
        or any(len(word) > 1 and word in identity.name.split() for word in words)
    )


def redact_text(text: str) -> str:
    """Replace each word that is not generic, each long number and each date in `text` with `*`."""

    def redact_word(match: re.Match[str]) -> str:
        is_abbreviation = len(match[0]) <= _MAX_ABBREVIATION_LENGTH and match[0].isascii()
        return match[0] if is_abbreviation or match[0].casefold() in _GENERIC_WORDS else "*"

    return re.sub(r"[^\W\d_]+", redact_word, re.sub(r"\d+([./-])\d+\1\d+|\d{4,}", "*", text))


def get_public_scan_name(name: str, scan: Scan) -> str:
    """Return `name` if it is generic, else `scan-` and a digest of the voxels of `scan`."""
    if is_generic_name(name, get_scan_identity(scan)):
        return name
    return f"scan-{scan.fingerprint[:_FINGERPRINT_LENGTH]}"


def get_public_slice_name(scan: Scan, index: int) -> str | None:
    """Identify the file of a slice without identifying the patient.

    Args:
        scan: A scan as it was read.
        index: The slice's index k.

    Returns:
        The file name if it is generic. Otherwise a glob pattern such as `*.0017.*.IMA`, which
        matches no other file of the scan. None if there is no such pattern or no file.
    """
    if not scan.slice_names:
        return None
    name = scan.slice_names[index]
    if is_generic_name(name, get_scan_identity(scan)):
        return name
    return _find_unique_pattern(name, scan.slice_names)


def get_instance_number(scan: Scan, index: int) -> int | None:
    """Return the InstanceNumber of slice `index`, or None unless `scan` is single-frame DICOM."""
    if scan.series is None or (file := scan.series.frames[index].file).shape[0] > 1:
        return None
    from emtn.io.dicom.tags import get_number

    number = get_number(file.header, "InstanceNumber")
    return None if number is None else int(number)


def get_public_file_name(file: InputPath) -> str:
    """Return the name of `file` for a message: as it is if generic, else as a glob pattern."""
    if is_generic_name(file.name):
        return file.name
    sibling_names = []
    with suppress(OSError, KeyError):  # the directory may not exist, on disk or in an archive
        sibling_names = [sibling.name for sibling in file.parent.iterdir()]
    return _find_unique_pattern(file.name, sibling_names) or f"*{_get_known_suffix(file.name)}"


def _get_known_suffix(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return (
        dot + suffix if dot and suffix.casefold() in (*_SUFFIXES, "7z", "bz2", "jp2", "h5") else ""
    )


def _find_unique_pattern(name: str, all_names: Sequence[str]) -> str | None:
    """Keep only a number that distinguishes `name` from the other files of its series.

    Identifiers are constant within a series, so such a number is not one.
    """
    other_names = [other for other in all_names if other != name]
    template = re.sub(r"\d+", "0", name)
    if not any(re.sub(r"\d+", "0", other) == template for other in other_names):
        return None
    suffix = _get_known_suffix(name)
    for pattern in _generate_patterns(name.removesuffix(suffix)):
        if not any(fnmatchcase(other, pattern + suffix) for other in other_names):
            return pattern + suffix
    return None


def _generate_patterns(stem: str) -> Iterator[str]:
    """Yield patterns that contain one number of `stem`, or the last digits of a long one."""
    matches = re.finditer(r"[0-9]+", stem)
    for match in sorted(matches, key=lambda match: len(match[0]) > _MAX_PATTERN_DIGITS):
        before, after = stem[: match.start()], stem[match.end() :]
        head = f"*{match[0][-_MAX_PATTERN_DIGITS:]}"
        if len(match[0]) <= _MAX_PATTERN_DIGITS:
            head = f"*{_get_delimiter_pattern(before[-1])}{match[0]}" if before else match[0]
        if not after:
            yield head
            continue
        yield f"{head}{_get_delimiter_pattern(after[0])}*"
        # The slice number may equal another number in the name, such as the series number.
        yield f"{head}{_get_delimiter_pattern(after[0])}{'?' * (len(after) - 1)}"


def _get_delimiter_pattern(character: str) -> str:
    return character if character in "._- " else "[!0-9]"
