"""Migrations of a worklist's `entry` files. `MIGRATIONS[0]` converts format 1 to format 2."""

from typing import Any

_RENAMED_SUMMARY_KEYS = {"pictures": "thumbnails", "figures": "columns", "doubts": "qc_flags"}


def _migrate_format_1(entry: dict[str, Any]) -> dict[str, Any]:
    """Rename keys. Format 1 has only a digest of the patient ID, and no opacity percentage."""
    entry = entry | {"unconfirmed_series": entry.get("unconfirmed", [])}
    if patient := entry.get("patient"):
        entry["patient"] = patient | {"id_digest": patient.get("key")}
    if summary := entry.get("summary"):
        summary = {_RENAMED_SUMMARY_KEYS.get(key, key): value for key, value in summary.items()}
        columns = summary["columns"]
        summary["columns"] = columns | {"opacity_percent": columns.get("infection_rate_percent")}
        entry["summary"] = summary
    if error := entry.get("error"):
        entry["error"] = error.removeprefix("passed over: ")
    return entry


MIGRATIONS = (_migrate_format_1,)
