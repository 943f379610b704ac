"""Streaming of a multipart upload into one file. Client file names never become paths.

A single zip or NIfTI file is stored unchanged. Anything else is packed into a zip, which the
readers open in place: a directory keeps its layout, and a header cannot reference an outside file.
"""

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from emtn.core.errors import InputError
from emtn.io.formats import NIFTI_SUFFIXES
from emtn.io.limits import MAX_SCAN_FILES
from emtn.server.errors import UploadTooLargeError

_SELF_CONTAINED_SUFFIXES = (".zip", *NIFTI_SUFFIXES)
_MAX_BOUNDARY_LENGTH = 98
_MAX_HEADER_BYTES = 4096
_MAX_NAME_LENGTH = 200  # of each path component
_SYNC_INTERVAL_BYTES = 16 * 2**20  # bounds the flush that follows the last byte
_EXPECTED_BODY = "send the scan as multipart/form-data, in one or more parts named `file`"


class UploadWriter:
    """Pass the request body to `write` in chunks, then call `finish`, and always `close`.

    Args:
        directory: Created for the file.
        content_type: The request's Content-Type header.
        max_bytes: The limit of the body's size.

    Raises:
        InputError: If the request is not well-formed multipart/form-data.
        UploadTooLargeError: If it exceeds `max_bytes` or the file count limit.
    """

    def __init__(self, directory: Path, content_type: str, max_bytes: int) -> None:
        media_type, options = parse_options_header(content_type)
        boundary = options.get(b"boundary", b"")
        is_multipart = media_type.lower() == b"multipart/form-data"
        if not is_multipart or not 0 < len(boundary) <= _MAX_BOUNDARY_LENGTH:
            raise InputError(_EXPECTED_BODY)
        self._directory, self._max_bytes = directory, max_bytes
        self._names: list[str] = []
        self._byte_count = self._unsynced_byte_count = self._part_count = 0
        self._headers = bytearray()
        self._path: Path | None = None
        self._file: IO[bytes] | None = None
        self._archive: zipfile.ZipFile | None = None
        self._part: IO[bytes] | None = None
        self._is_complete = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": self._append_header,
                "on_header_value": self._append_header,
                "on_header_end": lambda: self._append_header(b"\n", 0, 1),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._write_part,
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "_is_complete", True),
            },
        )

    def check_size(self, byte_count: int) -> None:
        """Raise `UploadTooLargeError` if `byte_count` exceeds the limit."""
        if byte_count > self._max_bytes:
            limit_mb = self._max_bytes // 10**6
            raise UploadTooLargeError(f"the upload exceeds the limit of {limit_mb:,} MB")

    def write(self, chunk: bytes) -> None:
        """Parse and store the next chunk of the body."""
        self._byte_count += len(chunk)
        self._unsynced_byte_count += len(chunk)
        self.check_size(self._byte_count)
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise InputError(f"the request is malformed; {_EXPECTED_BODY}") from None
        if self._unsynced_byte_count > _SYNC_INTERVAL_BYTES:
            self._sync_file()

    def finish(self) -> tuple[Path, str]:
        """Flush the file to disk. Return its path, and a display name from the client's names."""
        if not self._is_complete:
            raise InputError("the upload ended before its closing boundary")
        if self._path is None:
            raise InputError(_EXPECTED_BODY)
        if self._archive:
            self._archive.close()
        self._sync_file()
        self.close()
        other_count = len({name.split("/")[0] for name in self._names}) - 1
        suffix = f" and {other_count:,} more" if other_count else ""
        return self._path, self._names[0].split("/")[0] + suffix

    def close(self) -> None:
        """Close all streams. Errors are suppressed so that they do not mask an earlier one."""
        for stream in (self._part, self._archive, self._file):
            with suppress(OSError, ValueError):
                if stream:
                    stream.close()

    def _append_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_HEADER_BYTES:
            raise InputError(f"a part's file name and headers exceed {_MAX_HEADER_BYTES} bytes")

    def _begin_part(self) -> None:
        self._part_count += 1
        if self._part_count > MAX_SCAN_FILES:
            raise UploadTooLargeError(f"the upload exceeds the limit of {MAX_SCAN_FILES:,} files")
        name = _parse_file_name(bytes(self._headers))
        if name is None:
            return
        self._names.append(name)
        suffix = next((s for s in _SELF_CONTAINED_SUFFIXES if name.lower().endswith(s)), None)
        if self._file is None and suffix:
            self._part = self._open_file(f"upload{suffix}")
            return
        archive = self._archive or self._create_archive()
        # Parts may have the same name, and each must be kept.
        member_name = f"{self._part_count}-{name}" if name in archive.NameToInfo else name
        self._part = archive.open(member_name, "w", force_zip64=True)

    def _create_archive(self) -> zipfile.ZipFile:
        first_path = self._path
        self.close()
        self._archive = zipfile.ZipFile(self._open_file("files.zip"), "w")
        if first_path:
            self._archive.write(first_path, self._names[0])
            first_path.unlink()
        return self._archive

    def _open_file(self, name: str) -> IO[bytes]:
        self._directory.mkdir(exist_ok=True)
        self._path = self._directory / name
        self._file = self._path.open("wb")
        return self._file

    def _write_part(self, data: bytes, start: int, end: int) -> None:
        if self._part:
            self._part.write(memoryview(data)[start:end])

    def _end_part(self) -> None:
        if self._part and self._archive:
            self._part.close()
        self._part = None

    def _sync_file(self) -> None:
        self._unsynced_byte_count = 0
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())


def _parse_file_name(headers: bytes) -> str | None:
    """Return a sanitized relative name for a part named `file`, and None for any other part."""
    field = b"content-disposition"
    line = next((line for line in headers.split(b"\n") if line.lower().startswith(field)), b"")
    options = parse_options_header(line[len(field) :])[1]
    if options.get(b"name") != b"file":
        return None
    name = options.get(b"filename", b"").decode(errors="replace").replace("\\", "/")
    components = "".join(filter(str.isprintable, name)).split("/")
    return "/".join(part[-_MAX_NAME_LENGTH:] for part in components if part.strip(". ")) or "scan"
