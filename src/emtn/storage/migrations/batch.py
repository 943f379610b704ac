"""Migrates the cache record in the manifest of a batch's scan directory."""

from typing import Any

FORMAT_VERSION = 3

# Records before format 3 have no `format_version`. Those of format 1 also lack most keys.
_RENAMED_KEYS = {
    "signature": "signature",
    "place": "scan_path_digest",
    "fingerprint": "scan_fingerprint",
    "corrected": "corrected_outputs",
    "cells": "columns",
    "doubts": "qc_flags",
    "messages": "messages",
    "pictures": "thumbnail_names",
    "lacking": "unavailable_files",
}


def migrate_cache_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a stored cache record with the keys of `FORMAT_VERSION`."""
    if "format_version" in record:
        return record
    renamed = {new: record[old] for old, new in _RENAMED_KEYS.items() if old in record}
    return renamed | {"format_version": 3}
