"""Detection of a path's format, and dispatch to its reader.

Each reader is imported on demand, so that a run imports only the library that it needs.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from emtn.core.errors import InputError
from emtn.core.scan import Scan
from emtn.io.archive import (
    Archive,
    ArchiveMember,
    InputPath,
    get_file_size,
    is_zip,
    resolve_input_path,
)
from emtn.io.errors import PathNotFoundError, summarize_read_error
from emtn.io.formats import (
    DATA_SUFFIXES,
    IMAGE_SUFFIXES,
    OTHER_ARCHIVE_SUFFIXES,
    VOLUME_SUFFIXES,
    exclude_masks,
    has_suffix,
    is_dicom,
)
from emtn.io.identity import Identity
from emtn.io.limits import MAX_SCAN_FILES, MAX_UNPACKED_BYTES
from emtn.io.listing import list_files_recursively, resolve_scan_root
from emtn.io.public_names import get_public_file_name, get_public_scan_name

_MAX_ZIP_DEPTH = 2
_NON_DICOM_SUFFIXES = VOLUME_SUFFIXES + IMAGE_SUFFIXES
_UNREADABLE_FORMATS = (
    (DATA_SUFFIXES, "contains only voxels; its header (.hdr, .mhd or .nhdr) is missing"),
    (
        (*OTHER_ARCHIVE_SUFFIXES, ".gz", ".bz2", ".xz", ".zst"),
        "is in an archive format that is not supported; extract it first",
    ),
    (
        (".gif", ".webp", ".heic", ".jxl", ".jp2", ".npy", ".npz", ".h5", ".mat", ".mgz"),
        "is in a format that is not supported; save it as NIfTI or PNG",
    ),
)
_MULTIPLE_SCANS_MESSAGE = "it contains several scans; specify one, or use `emtn batch`"


@dataclass(frozen=True)
class _ScanFiles:
    """The files of one input: either DICOM candidates, or volumes and images."""

    name: str
    dicom_files: list[InputPath]
    other_files: list[InputPath]


def read_scan(
    path: Path, *, spacing: Sequence[float] | None = None, series: str | None = None
) -> Scan:
    """Read one CT scan in any supported format.

    Args:
        path: A file, a directory, a zip archive, or a path into one such as `export.zip/patient1`.
        spacing: Voxel spacing (x, y, z) in mm, for input that has none or an implausible one.
        series: A DICOM series number or UID, or a name that an error message lists. By default,
            the best chest series is selected.

    Returns:
        The scan. Its `name` and notices contain no identifier; its `path` and `slice_names` may.

    Raises:
        PathNotFoundError: If `path` does not exist.
        NotAxialCtError: If the input is DICOM without an axial CT series.
        MultipleStudiesError: If the input is DICOM with several studies or patients.
        InputError: If the input cannot be read as one CT scan for any other reason.
    """
    with _open_scan_files(path) as files:
        if files.dicom_files:
            from emtn.io.dicom.reader import read_dicom

            scan = read_dicom(files.dicom_files, series).with_spacing(spacing)
        elif series is not None:
            raise InputError(f"--series {series} applies to DICOM only")
        else:
            scan = _read_non_dicom(files.other_files, spacing)
        return replace(scan, name=get_public_scan_name(files.name, scan), path=path)


def read_scan_identity(path: Path, *, series: str | None = None) -> Identity:
    """Read the identity of the scan that `read_scan` would return, without reading the volume.

    Args:
        path: As for `read_scan`.
        series: As for `read_scan`.

    Returns:
        The identity, which is empty for formats other than DICOM.
    """
    with _open_scan_files(path) as files:
        if not files.dicom_files:
            return Identity()
        from emtn.io.dicom.reader import read_dicom_identity

        return read_dicom_identity(files.dicom_files, series)


@contextmanager
def _open_scan_files(path: Path) -> Iterator[_ScanFiles]:
    """List the scan's files with their archives open, and prefix errors with `path`."""
    try:
        with resolve_input_path(path) as file, ExitStack() as archives:
            root = resolve_scan_root(file)
            name = Path(str(root)).resolve().name
            yield _ScanFiles(name, *_list_scan_files(root, archives, zip_depth=0))
    except PathNotFoundError:
        raise
    except InputError as error:
        error.args = (f"{path}: {error}",)  # preserves the type and attributes
        raise
    except OSError as error:
        raise InputError(f"{path}: {summarize_read_error(error)}") from error


def _list_scan_files(
    root: InputPath, archives: ExitStack, zip_depth: int
) -> tuple[list[InputPath], list[InputPath]]:
    """Return the DICOM candidates, and the volumes and images. Exactly one list is empty."""
    if is_zip(root):
        if zip_depth == _MAX_ZIP_DEPTH:
            raise InputError(
                f"its zip archives are nested more than {_MAX_ZIP_DEPTH} deep; extract it first"
            )
        return _list_scan_files(archives.enter_context(Archive(root)), archives, zip_depth + 1)
    files = list_files_recursively(root)
    _check_file_limits(files)
    candidates = [file for file in files if not has_suffix(file, _NON_DICOM_SUFFIXES)]
    if any(has_suffix(file, (".dcm",)) or is_dicom(file) for file in candidates):
        return candidates, []
    if images := _list_non_mask_images(files, root):
        return [], images
    zip_files = list(filter(is_zip, files))
    if len(zip_files) == 1:
        return _list_scan_files(zip_files[0], archives, zip_depth)
    raise InputError(_MULTIPLE_SCANS_MESSAGE if zip_files else describe_unreadable_files(files))


def _read_non_dicom(files: list[InputPath], spacing: Sequence[float] | None) -> Scan:
    if not any(has_suffix(file, VOLUME_SUFFIXES) for file in files):
        if len({file.parent for file in files}) > 1:
            raise InputError(_MULTIPLE_SCANS_MESSAGE)
        from emtn.io.image_stack import read_image_scan

        return read_image_scan(files).with_spacing(spacing)
    if len(files) > 1:
        raise InputError(_MULTIPLE_SCANS_MESSAGE)
    from emtn.io.volumes import build_volume_scan, read_volume

    return build_volume_scan(*read_volume(files[0]), spacing)


def _list_non_mask_images(files: list[InputPath], root: InputPath) -> list[InputPath]:
    """Exclude files and directories that are named as masks, unless no image would remain."""
    images = [file for file in files if has_suffix(file, _NON_DICOM_SUFFIXES)]
    directories = {root, *exclude_masks(list({file.parent for file in images}))}
    return [file for file in exclude_masks(images) if file.parent in directories] or images


def _check_file_limits(files: list[InputPath]) -> None:
    byte_count = sum(get_file_size(file) for file in files if isinstance(file, ArchiveMember))
    if len(files) > MAX_SCAN_FILES or byte_count > MAX_UNPACKED_BYTES:
        size_text = f" and {byte_count / 2**30:.1f} GiB uncompressed" if byte_count else ""
        raise InputError(
            f"it has {len(files):,} files{size_text}, which exceeds the limit of "
            f"{MAX_SCAN_FILES:,} files or {MAX_UNPACKED_BYTES >> 30} GiB per scan; use "
            "`emtn batch` for many scans"
        )


def describe_unreadable_files(files: Sequence[InputPath]) -> str:
    """Return an error message for `files`, none of which is in a supported format."""
    for file in files:
        for suffixes, problem in _UNREADABLE_FORMATS:
            if has_suffix(file, suffixes):
                return f"{get_public_file_name(file)} {problem}"
    if not files:
        return "the directory is empty"
    return "no readable DICOM, NIfTI, NRRD, MetaImage or image file was found"
