"""Enumeration of a scan's files, on disk or in a zip archive."""

import re
from pathlib import Path
from typing import Any

from emtn.core.files import path_exists
from emtn.io.archive import ArchiveMember, InputPath, resolve_input_path
from emtn.io.formats import DATA_SUFFIXES, IMAGE_SUFFIXES, VOLUME_SUFFIXES, has_suffix, is_dicom
from emtn.storage.output_directory import MANIFEST_FILE_NAME, read_manifest

_SYSTEM_PREFIXES = (
    *(".emtn", ".Trash", ".Spotlight", ".DocumentRevisions", ".nfs", ".fuse_hidden", ".~lock"),
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
)
_HEADER_SUFFIXES = (".hdr", ".HDR", ".hdr.gz", ".mhd", ".nhdr")

FileSignature = tuple[str, int, int, int]  # resolved path, size, mtime_ns, ctime_ns


def get_natural_sort_key(path: InputPath | str) -> list[tuple[int, str]]:
    """Return a case-insensitive key for `path` that sorts `2.png` before `10.png`."""
    tokens = re.split(r"(\d{1,99})", str(path).lower())
    return [(int(token), "") if token.isdecimal() else (-1, token) for token in tokens]


def list_entries[AnyPath: (Path, ArchiveMember, InputPath)](directory: AnyPath) -> list[AnyPath]:
    """Return the entries of `directory` in natural order, without system and hidden files.

    Raises:
        OSError: If an entry is inaccessible, so that no slice is skipped silently.
    """
    entries = [e for e in directory.iterdir() if not e.name.startswith(_SYSTEM_PREFIXES)]
    visible_suffixes = {e.name.rpartition(".")[2] for e in entries if not e.name.startswith(".")}

    def is_scan_data(entry: InputPath) -> bool:
        # Exporters prefix file names with PatientName, so an empty name leaves a leading dot.
        is_numbered = bool(re.search(r"\d|\.\.", entry.name)) and not entry.name.startswith("._")
        if entry.is_dir():
            return is_numbered
        if has_suffix(entry, IMAGE_SUFFIXES + VOLUME_SUFFIXES):
            return is_numbered and entry.name.rpartition(".")[2] not in visible_suffixes
        return is_dicom(entry)

    entries = [entry for entry in entries if not entry.name.startswith(".") or is_scan_data(entry)]
    for entry in entries:
        if isinstance(entry, Path):
            path_exists(entry)  # raises if the entry is inaccessible
    return sorted(entries, key=lambda entry: (get_natural_sort_key(entry.name), entry.name))


def contains_only_outputs(directory: InputPath) -> bool:
    """Return True if `directory` is an emtn output directory with no other files in it."""
    if not (directory / MANIFEST_FILE_NAME).is_file():
        return False
    path_like: Any = directory  # ArchiveMember implements the methods that read_manifest calls
    manifest = read_manifest(path_like)
    entries = list_entries(directory)
    if manifest["purpose"] == "batch" or "summary.csv" in manifest["files"]:
        entries = [e for e in entries if not e.is_dir() or not contains_only_outputs(e)]
    return all(entry.name in manifest["files"] for entry in entries)


def list_files_recursively(root: InputPath) -> list[InputPath]:
    """Return the files at or below `root` in natural order, without hidden files and outputs."""
    if not root.is_dir():
        return [root]
    files: list[InputPath] = []
    visited_directories, stack = set(), [root]
    while stack:
        entry = stack.pop()
        if not entry.is_dir():
            files.append(entry)
        elif (resolved := entry.resolve()) not in visited_directories:  # symlinks may form a cycle
            visited_directories.add(resolved)
            if entry is root or not contains_only_outputs(entry):
                stack += reversed(list_entries(entry))
    return files


def list_image_files(root: InputPath) -> list[InputPath]:
    """Return the PNG, JPEG, TIFF and BMP files at or below `root`, in natural order."""
    return [file for file in list_files_recursively(root) if has_suffix(file, IMAGE_SUFFIXES)]


def resolve_scan_root(file: InputPath) -> InputPath:
    """Return the directory of a DICOMDIR, the header of a data file, or else `file` itself."""
    if file.name.upper() == "DICOMDIR" and file.is_file():
        return file.parent
    if not has_suffix(file, DATA_SUFFIXES):
        return file
    stem = file.name.removesuffix(".gz").rpartition(".")[0]
    headers = [file.parent / (stem + suffix) for suffix in _HEADER_SUFFIXES]
    return next((header for header in headers if header.is_file()), file)


def get_input_signatures(path: Path) -> list[FileSignature]:
    """Return signatures that change when any file of a scan changes.

    Args:
        path: A scan, on disk or in a zip archive. The data files of a detached header count.

    Raises:
        PathNotFoundError: If `path` does not exist.
    """
    with resolve_input_path(path) as file:
        if isinstance(file, ArchiveMember):
            archive = next(parent for parent in path.parents if parent.is_file())
            return [(str(path.resolve()), *get_file_signatures([archive])[0][1:])]
    files = list_files_recursively(root := resolve_scan_root(path))
    if root.is_file() and has_suffix(root, _HEADER_SUFFIXES):
        from emtn.io.volumes import list_detached_data_files

        files += list_detached_data_files(root)
    return get_file_signatures([file for file in files if isinstance(file, Path) and file.exists()])


def get_file_signatures(paths: list[Path]) -> list[FileSignature]:
    """Return a signature for each of `paths`. The ctime detects an edit that restores the mtime."""
    return [
        (str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path in paths
    ]
