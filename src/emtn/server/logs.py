"""Logging without client-supplied text: a scan appears only by its ID."""

import logging
import traceback
import warnings
from typing import Any

# These libraries log header values, UIDs and file names.
_SUPPRESSED_LOGGERS = ("pydicom", "pynetdicom", "highdicom", "python_multipart", "nibabel")

logger = logging.getLogger("emtn.server")


class _RedactingFormatter(logging.Formatter):
    """Formats a traceback without the exception's message."""

    def formatException(self, exc_info: Any) -> str:
        return "".join(traceback.format_tb(exc_info[2])) + exc_info[0].__name__


def configure_logging() -> None:
    """Configure logging and warnings for the server or its worker process."""
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logger.setLevel(logging.INFO)
    for name in _SUPPRESSED_LOGGERS:
        library_logger = logging.getLogger(name)
        library_logger.handlers, library_logger.propagate = [logging.NullHandler()], False
    warnings.simplefilter("ignore")
