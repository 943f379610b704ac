"""Converts a scan job's exception to a message for its row."""

from emtn.core.errors import EmtnError, summarize_error


def describe_failure(error: Exception) -> str:
    """Return the cause of `error` in one line. An unexpected one is prefixed with its type."""
    if isinstance(error, EmtnError):
        return str(error)
    if isinstance(error, MemoryError):
        return "this machine has too little memory for the scan"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'error'}: {error.strerror}"
    return f"{type(error).__name__}: {summarize_error(error)}"
