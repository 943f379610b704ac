"""Exceptions whose message is intended for the user."""

_MAX_SUMMARY_LENGTH = 200


class EmtnError(Exception):
    """Base class of emtn's errors. The message states the cause in one or two lines."""


class InputError(EmtnError, ValueError):
    """A scan, cohort, mask, model or option is invalid."""


class NoLungsError(InputError):
    """The image is readable but contains no lungs."""


class DifferentPatientsError(InputError):
    """Two scans passed to `compare` belong to different patients."""


def summarize_error(error: BaseException) -> str:
    """Return the truncated first line of `error`'s message, or its type name if that is empty."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_SUMMARY_LENGTH] if lines else type(error).__name__
