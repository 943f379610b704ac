"""Errors that the server reports to its clients, and the text that it shows for them."""

import errno
import re

from emtn.core.errors import EmtnError

_CLI_REFERENCE = r"(?:(?<![\w-])--[a-z]{2}|`emtn )"
_CLI_CLAUSE = re.compile(rf";[^;]*{_CLI_REFERENCE}.*?(?=\.?$)")
_SENTENCE_BOUNDARY = re.compile(r"(?<=\.) (?=[A-Z`-])")


class DiskFullError(EmtnError):
    """The worklist's file system has less free space than the configured minimum."""

    def __init__(self) -> None:
        super().__init__("emtn's disk is full; delete some scans, or send again later")


class QueueFullError(EmtnError):
    """The configured maximum number of scans is pending."""

    def __init__(self) -> None:
        super().__init__("emtn's queue is full; send again later")


class NotFoundError(EmtnError):
    """The scan or file does not exist."""


class ConflictError(EmtnError):
    """The scan's current state does not allow the operation."""


class UploadTooLargeError(EmtnError):
    """An upload exceeds a size or file count limit."""


def is_disk_full(error: BaseException) -> bool:
    """Return True if `error` reports exhausted disk space, quota or file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def remove_cli_advice(message: str) -> str:
    """Return `message` without advice that names a command-line option or command.

    The advice is a clause after a semicolon, or a whole sentence other than the first.
    """
    first, *others = (_CLI_CLAUSE.sub("", text) for text in _SENTENCE_BOUNDARY.split(message))
    return " ".join([first, *(text for text in others if not re.search(_CLI_REFERENCE, text))])
