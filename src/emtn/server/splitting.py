"""Division of an upload that contains several DICOM studies, such as a patient's CD."""

import shutil
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from emtn.core.files import sync_path
from emtn.io.archive import Archive, InputPath, get_file_size, is_zip
from emtn.io.dicom.headers import DicomFile, read_headers
from emtn.io.limits import MAX_SCAN_FILES, MAX_UNPACKED_BYTES
from emtn.io.listing import list_files_recursively
from emtn.server.entry import Patient
from emtn.server.jobs import UploadPart

_MAX_STUDY_COUNT = 100


def split_upload(path: Path, output_directory: Path) -> tuple[UploadPart, ...]:
    """Write one zip file for each study, so that each can be analysed and deleted separately.

    Args:
        path: The upload. It is not modified.
        output_directory: Created for the zip files.

    Returns:
        The parts in order of study date. Empty unless `path` is a zip with several DICOM studies,
        within the limits of one scan.

    Raises:
        InputError: If the archive is damaged.
    """
    if not is_zip(path):
        return ()
    with ExitStack() as stack:
        files = list_files_recursively(stack.enter_context(Archive(path)))
        for inner_zip in list(filter(is_zip, files))[:_MAX_STUDY_COUNT]:
            files.remove(inner_zip)
            files += list_files_recursively(stack.enter_context(Archive(inner_zip)))
        if len(files) > MAX_SCAN_FILES or sum(map(get_file_size, files)) > MAX_UNPACKED_BYTES:
            return ()
        contents = read_headers(files)
        studies: dict[str, list[DicomFile]] = defaultdict(list)
        for file in dict.fromkeys(frame.file for frame in contents.frames):
            studies[file.study].append(file)
        if not 1 < len(studies) <= _MAX_STUDY_COUNT:
            return ()

        parts = []
        for index, study in enumerate(studies.values()):
            # A damaged file may be a slice of the study, so it is kept for the reader to report.
            directories = {file.path.parent for file in study}
            damaged = [
                file
                for file in contents.damaged
                if file.study == study[0].study
                or (file.study not in studies and file.path.parent in directories)
            ]
            part_path = output_directory / str(index) / "files.zip"
            _write_archive(part_path, [file.path for file in study + damaged])
            patient = Patient.from_header(study[0].header)
            parts.append(UploadPart(part_path, patient, study[0].identity))
    return tuple(sorted(parts, key=lambda part: part.identity.study_date))


def _write_archive(path: Path, files: list[InputPath]) -> None:
    """Copy `files` into a zip, with one numbered directory for each source directory."""
    path.parent.mkdir(parents=True)
    directory_indices = {
        parent: i for i, parent in enumerate(dict.fromkeys(f.parent for f in files))
    }
    with zipfile.ZipFile(path, "w") as archive:
        for file in files:
            name = f"{directory_indices[file.parent]}/{file.name}"
            with file.open("rb") as source, archive.open(name, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
    sync_path(path)
