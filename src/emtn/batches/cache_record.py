"""What a scan's directory stores so that a rerun can reuse its result."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from emtn.storage.migrations.batch import FORMAT_VERSION, migrate_cache_record
from emtn.storage.output_directory import read_manifest


@dataclass(frozen=True, kw_only=True)
class JobCacheRecord:
    """The record in the manifest of a scan's directory.

    Attributes:
        signature: Digest of everything that the result depends on.
        scan_path_digest: Digest of the scan's resolved path.
        source_digest: Digest of the series and the resolved paths of the scan and listed masks.
        scan_fingerprint: Of the voxels that any corrected output was drawn on.
        corrected_outputs: Names of the outputs in this directory that are the user's work.
        columns: The result's values in summary.csv, by column name.
        lobe_rows: Its rows in lobes.csv.
        lesion_rows: Its rows in lesions.csv.
        qc_flags: One sentence for each failed quality check.
        messages: The reason for an indeterminate diagnosis, and the other notices.
        thumbnail_names: File names, the axial thumbnail first.
        unavailable_files: Requested files that this scan cannot give, such as the lobes of a
            single slice.
    """

    signature: str = ""
    scan_path_digest: str | None = None
    source_digest: str | None = None
    scan_fingerprint: str | None = None
    corrected_outputs: list[str] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    lobe_rows: list[dict[str, Any]] = field(default_factory=list)
    lesion_rows: list[dict[str, Any]] = field(default_factory=list)
    qc_flags: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    thumbnail_names: list[str] = field(default_factory=list)
    unavailable_files: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return the record of `directory`, or None if no batch has written there."""
        if not (stored := read_manifest(directory)["note"]):
            return None
        record = migrate_cache_record(stored)
        return cls(**{item.name: record[item.name] for item in fields(cls) if item.name in record})

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON to store."""
        return {"format_version": FORMAT_VERSION} | asdict(self)
