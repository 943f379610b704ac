"""Finds the scans in a directory tree or a zip."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from emtn.core.errors import InputError, summarize_error
from emtn.io.archive import Archive, InputPath, is_zip
from emtn.io.formats import (
    IMAGE_SUFFIXES,
    OTHER_ARCHIVE_SUFFIXES,
    VOLUME_SUFFIXES,
    ZIP_SUFFIXES,
    exclude_masks,
    has_suffix,
    is_dicom,
)
from emtn.io.identity import Identity, group_studies
from emtn.io.listing import contains_only_outputs, list_entries, list_files_recursively
from emtn.io.reader import describe_unreadable_files
from emtn.storage.output_directory import MANIFEST_FILE_NAME

_SAMPLED_FILE_COUNT = 5
# A directory with this many subdirectories that contain scans is taken to be a list of patients.
_MIN_PATIENT_DIRECTORY_COUNT = 3


@dataclass(frozen=True)
class DicomStudy:
    """A DICOM study, as described by a sample of its headers.

    Attributes:
        name: The value of `--series` that selects it.
        identity: The identifiers in its first header.
        images: (series UID, position) pairs, which distinguish copies from parts of one study.
    """

    name: str
    identity: Identity
    images: frozenset[tuple[str, str]]


@dataclass(frozen=True)
class ScanLocation:
    """The location of a scan or, with `error`, a location where one was expected.

    Attributes:
        path: May lead into a zip.
        series: Selects the study, if the directory contains several.
        study: Set for DICOM.
        is_image_stack: Whether `path` is a directory of PNG, JPEG or similar slices.
        error: Why there is no scan.
    """

    path: Path
    series: str | None = None
    study: DicomStudy | None = None
    is_image_stack: bool = False
    error: str | None = None


def find_scans(root: Path, *, skip: Path | None = None) -> list[ScanLocation]:
    """Find every volume file, image stack and DICOM study below `root`.

    Args:
        root: A directory or a zip.
        skip: A directory to exclude.
    """
    excluded = frozenset([skip.resolve()] if skip else [])
    return _search_zip(root) if is_zip(root) else _search_directory(root, excluded, is_root=True)


def _get_path(entry: InputPath) -> Path:
    return Path(str(entry))


def _search_zip(file: InputPath) -> list[ScanLocation]:
    """Return the scans in the zip if there are several, and otherwise the zip itself."""
    if isinstance(file, Path):
        try:
            with Archive(file) as root:
                if len(locations := _search_directory(root, frozenset(), is_root=True)) > 1:
                    return locations
        except InputError, OSError:
            pass  # the scan reader reports the cause
    return [ScanLocation(_get_path(file))]


def _search_directory(
    directory: InputPath, excluded: frozenset[InputPath], *, is_root: bool = False
) -> list[ScanLocation]:
    """Search recursively. `excluded` accumulates the ancestors, so symlink loops terminate."""
    path = _get_path(directory)
    try:
        entries = exclude_masks(list_entries(directory))
        files = [entry for entry in entries if not entry.is_dir()]
        suffixes = VOLUME_SUFFIXES + ZIP_SUFFIXES + IMAGE_SUFFIXES
        studies = _find_studies(path, [file for file in files if not has_suffix(file, suffixes)])
    except (InputError, OSError) as error:
        return [ScanLocation(path, error=f"{directory}: {summarize_error(error)}")]
    excluded |= {directory.resolve()}
    by_subdirectory = {
        entry: _search_directory(entry, excluded)
        for entry in entries
        if entry.is_dir() and entry.resolve() not in excluded and not contains_only_outputs(entry)
    }
    is_dicom_media = any(file.name.upper() == "DICOMDIR" for file in files)
    if is_dicom_media:  # images and zips on such media belong to the bundled viewer
        by_subdirectory = {
            subdirectory: [location for location in locations if location.study]
            for subdirectory, locations in by_subdirectory.items()
        }
    nested = [location for locations in by_subdirectory.values() for location in locations]
    volumes = [location for file in files for location in _search_file(file)]
    images = [file for file in files if has_suffix(file, IMAGE_SUFFIXES)]

    scans = volumes + studies + nested
    if not scans:
        if images:
            return [ScanLocation(path, is_image_stack=True)]
        if not is_root:
            return []
    if len(scans) > 1:
        if study := _merge_study_parts(scans):
            return [ScanLocation(path, study=study)]
        studies = [
            replace(location, series=location.study.name if location.study else None)
            for location in studies
        ]
    # Images beside DICOM files or volumes are previews of them. Otherwise each is a scan.
    are_previews = studies or volumes or any(location.study for location in nested)
    single_images = [] if are_previews else [ScanLocation(_get_path(image)) for image in images]
    if not is_dicom_media:
        by_subdirectory |= _find_patients_without_scans(by_subdirectory, is_root)
        nested = [location for locations in by_subdirectory.values() for location in locations]
    if is_root or len(scans) > 1:
        unsupported_archives = [file for file in files if has_suffix(file, OTHER_ARCHIVE_SUFFIXES)]
        volumes += map(_describe_missing_scan, unsupported_archives)
    return [*volumes, *studies, *single_images, *nested]


def _search_file(file: InputPath) -> list[ScanLocation]:
    if has_suffix(file, ZIP_SUFFIXES):
        return _search_zip(file)
    return [ScanLocation(_get_path(file))] if has_suffix(file, VOLUME_SUFFIXES) else []


def _find_patients_without_scans(
    by_subdirectory: dict[InputPath, list[ScanLocation]], is_root: bool
) -> dict[InputPath, list[ScanLocation]]:
    """Return an error location for each patient directory that contains no scan.

    Every subdirectory of a list of patients is a patient directory. Elsewhere, one is if its name
    differs only in digits from that of a sibling with a scan.
    """

    def get_name_pattern(directory: InputPath) -> str:
        return re.sub(r"\d+", "0", directory.name.lower())

    patterns = [get_name_pattern(entry) for entry, scans in by_subdirectory.items() if scans]
    is_patient_list = is_root or len(patterns) >= _MIN_PATIENT_DIRECTORY_COUNT
    return {
        directory: [_describe_missing_scan(directory)]
        for directory, scans in by_subdirectory.items()
        if not scans
        and (is_patient_list or get_name_pattern(directory) in patterns)
        and not _contains_manifest(directory)
    }


def _contains_manifest(directory: InputPath) -> bool:
    subdirectories = [entry for entry in list_entries(directory) if entry.is_dir()]
    return any((entry / MANIFEST_FILE_NAME).is_file() for entry in (directory, *subdirectories))


def _describe_missing_scan(entry: InputPath) -> ScanLocation:
    files = list_files_recursively(entry)
    reason = describe_unreadable_files(files)
    if any(has_suffix(file, VOLUME_SUFFIXES + IMAGE_SUFFIXES) for file in files):
        reason = "the directory contains only files that are named as masks"
    elif any(map(is_dicom, files)):
        reason = "the DICOM files contain no images"
    return ScanLocation(_get_path(entry), error=f"{entry}: {reason}")


def _merge_study_parts(locations: list[ScanLocation]) -> DicomStudy | None:
    """Return the study of which all `locations` are disjoint parts, or None."""
    parts = [location.study for location in locations if location.study]
    # Without a study UID, nothing links the files of two directories.
    if len(parts) < len(locations) or not parts[0].identity.study_uid:
        return None
    images = [image for part in parts for image in part.images]
    is_one_study = len(set(group_studies([part.identity for part in parts]))) == 1
    is_disjoint = len(set(images)) == len(images)
    return replace(parts[0], images=frozenset(images)) if is_one_study and is_disjoint else None


def _find_studies(directory: Path, files: list[InputPath]) -> list[ScanLocation]:
    """Return one location for each DICOM study among `files`.

    All headers are read only if a sample shows several series. If the sample misses a study, the
    scan reader rejects the directory; it never merges studies.
    """
    candidates = [file for file in files if has_suffix(file, (".dcm",)) or is_dicom(file)]
    if not candidates:
        return []
    from emtn.io.dicom.headers import read_headers
    from emtn.io.dicom.tags import get_text

    step = max(1, len(candidates) // _SAMPLED_FILE_COUNT)
    contents = read_headers([*candidates[:2], *candidates[::step], candidates[-1]])
    image_files = list(dict.fromkeys(frame.file for frame in contents.frames))
    if len({(file.study, get_text(file.header, "SeriesInstanceUID")) for file in image_files}) != 1:
        contents = read_headers(candidates)
        image_files = list(dict.fromkeys(frame.file for frame in contents.frames))
    if not image_files:
        is_unreadable = contents.damaged or contents.not_dicom
        return [ScanLocation(directory)] if is_unreadable else []  # the reader reports the cause
    ct_files = [
        file for file in image_files if get_text(file.header, "Modality").upper() in ("CT", "")
    ]
    # Some anonymisers give every slice a study UID of its own.
    has_uid_per_slice = 1 < len(ct_files) == len({file.study for file in ct_files}) and all(
        file.shape[0] == 1 for file in ct_files
    )
    if has_uid_per_slice and len({file.patient for file in ct_files}) == 1:
        return [ScanLocation(directory)]
    files_by_study = defaultdict(list)
    for file in ct_files or image_files:
        files_by_study[file.study].append(file)
    locations = []
    for name, study_files in files_by_study.items():
        images = frozenset(
            (get_text(header, "SeriesInstanceUID"), get_text(header, "ImagePositionPatient"))
            for header in (file.header for file in study_files)
        )
        study = DicomStudy(name, study_files[0].identity, images)
        locations.append(ScanLocation(directory, study=study))
    return locations
