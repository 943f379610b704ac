"""The purpose of an output directory of format 1, whose manifest did not record it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_PURPOSE_BY_MARKER_FILE = {".emtn-run": "training run", ".emtn-study": "study"}
_PURPOSE_BY_LISTED_FILE = {
    "summary.csv": "batch",
    "model.json": "model",
    "metrics.json": "evaluation",
    "results.json": "study tables",
    **dict.fromkeys(("result.json", "mask.nii.gz", "report.html", "seg.dcm", "sr.dcm"), "result"),
}
_BATCH_JOB_MANIFEST_PATTERN = f"*_{'[0-9a-f]' * 8}/.emtn-files.json"


def infer_format_1_purpose(
    directory: Path, read_manifest: Callable[[Path], Mapping[str, Any]]
) -> str | None:
    """Return the purpose of `directory`, or None if emtn did not write it.

    Args:
        directory: A non-empty directory whose manifest has no purpose, or that has no manifest.
        read_manifest: Returns the manifest of a directory.
    """
    for marker_name, purpose in _PURPOSE_BY_MARKER_FILE.items():
        if (directory / marker_name).exists():
            return purpose
    if listed_names := read_manifest(directory)["files"]:
        purposes = (p for name, p in _PURPOSE_BY_LISTED_FILE.items() if name in listed_names)
        return next(purposes, "cohort masks")
    # An interrupted batch has no manifest of its own, only those of its jobs.
    job_manifests = directory.glob(_BATCH_JOB_MANIFEST_PATTERN)
    return "batch" if any(read_manifest(path.parent)["note"] for path in job_manifests) else None
