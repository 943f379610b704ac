"""Reader errors that callers distinguish by type."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from emtn.core.errors import InputError, summarize_error


class PathNotFoundError(InputError):
    """A path that does not exist, on disk or in a zip archive."""


class NotAxialCtError(InputError):
    """Readable DICOM that is another modality, a localizer, a reformat or a report."""


class MultipleStudiesError(InputError):
    """DICOM input with more than one study or patient.

    Attributes:
        study_files: The paths of each study's image files, keyed by a value of `series` that
            selects the study. A path into a zip archive has the form `export.zip/member`.
    """

    def __init__(self, message: str, study_files: Mapping[str, list[str]] | None = None) -> None:
        super().__init__(message)
        self.study_files = dict(study_files or {})


def summarize_read_error(error: Exception) -> str:
    """Return a library's error message, without the file name that an `OSError` appends."""
    return (
        error.strerror if isinstance(error, OSError) and error.strerror else summarize_error(error)
    )


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of an `InputError`, and preserve its type and attributes."""
    try:
        yield
    except InputError as error:
        error.args = (f"{prefix}{error}",)
        raise
