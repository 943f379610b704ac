"""The stored state of one scan in the worklist. Unlike a result, it identifies the patient."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from pydicom import Dataset

from emtn.core.files import compute_digest, encode_json
from emtn.io.dicom.tags import get_decoded_text
from emtn.io.identity import Identity, PatientMatch, match_patients
from emtn.storage.migrations.worklist import MIGRATIONS
from emtn.storage.serialization import NOT_STORED, read_record, to_json

FORMAT_VERSION = len(MIGRATIONS) + 1
# The columns of summary.csv that the worklist page can show.
SUMMARY_COLUMNS = (
    *("headline", "infection_rate_percent", "severity", "ct_severity_score"),
    *("opacity_percent", "emphysema_percent", "lung_ml"),
)
_MAX_TEXT_LENGTH = 128  # A header value can have any length.


class Stage(StrEnum):
    """The processing stage of a scan, as the HTTP API reports it."""

    RECEIVING = "receiving"
    QUEUED = "queued"
    ANALYSING = "analysing"
    DONE = "done"
    INCOMPLETE = "incomplete"
    SKIPPED = "passed_over"
    FAILED = "failed"

    @property
    def is_pending(self) -> bool:
        return self in (Stage.RECEIVING, Stage.QUEUED, Stage.ANALYSING)


@dataclass(frozen=True)
class Patient:
    """Patient and study attributes for display. `Identity` has the normalized forms."""

    name: str | None = field(default=None, repr=False)  # "Family, Given"
    patient_id: str | None = field(default=None, repr=False)
    accession_number: str | None = field(default=None, repr=False)
    study_date: str | None = field(default=None, repr=False)  # YYYYMMDD
    id_digest: str | None = None  # all that a format-1 entry has of the patient ID

    @classmethod
    def from_header(cls, header: Dataset) -> Patient:
        """Read the attributes of a DICOM header. Those that are absent or empty are None."""
        # A name has up to three component groups (scripts), each Family^Given^Middle.
        groups = get_decoded_text(header, "PatientName").split("=")
        names = (group.strip("^ ").replace("^", ", ", 1) for group in groups)
        name = " ".join(" = ".join(filter(None, names)).replace("^", " ").split())
        patient_id, accession_number, study_date = (
            get_decoded_text(header, keyword)[:_MAX_TEXT_LENGTH] or None
            for keyword in ("PatientID", "AccessionNumber", "StudyDate")
        )
        id_digest = patient_id and compute_digest(patient_id)
        return cls(
            name[:_MAX_TEXT_LENGTH] or None, patient_id, accession_number, study_date, id_digest
        )


@dataclass(frozen=True)
class Summary:
    """The part of a result that the worklist keeps in memory."""

    seed: str  # of its DICOM UIDs; equal for equal images, model, settings and version
    outputs: tuple[str, ...]  # names of the files that exist or can be rendered
    thumbnails: tuple[str, ...]
    columns: dict[str, Any]  # by the keys in SUMMARY_COLUMNS
    qc_flags: tuple[str, ...]
    messages: tuple[str, ...]
    source_series: tuple[str, ...] = ()  # keys of the DICOM series that were analysed
    # The settings of the analysis, which outputs rendered later must repeat.
    diagnosis: bool = True
    trust_header: bool = False
    emphysema_threshold: int = -950
    laa_thresholds: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One row of the worklist."""

    id: str
    source: Literal["upload", "dicom"]
    stage: Stage
    first_received: float  # Unix time
    last_received: float
    file_name: str | None = field(default=None, repr=False)
    split_from: str | None = None  # the ID of the upload, if that contained several studies
    patient: Patient = Patient()
    previous_names: tuple[str, ...] = field(default=(), repr=False)  # before corrections
    identity: Identity | None = None  # None without a DICOM header, and in format 1
    frame_keys: tuple[str, ...] = ()  # the frames of reference of its CT images
    image_count: int = 0
    has_images: bool = True
    # Keys of the series whose last transfer is still open, or was aborted, rejected or killed.
    unconfirmed_series: tuple[str, ...] = ()
    modified_series: tuple[str, ...] = ()  # keys of the series received since `summary`
    accepted: bool = False  # whether a user has confirmed that no more images will arrive
    error: str | None = field(default=None, repr=False)
    late_error: str | None = field(default=None, repr=False)  # why later images gave no result
    summary: Summary | None = None  # of the last result, which is valid only at stage DONE
    sent: tuple[str, ...] = ()
    unsent: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()  # the unsent files that are no longer retried
    send_error: str | None = None

    revision: int = field(default=0, metadata=NOT_STORED)
    last_activity_time: float = field(default=0, metadata=NOT_STORED)  # time.monotonic()
    uses_extended_timeout: bool = field(default=False, metadata=NOT_STORED)

    @property
    def seed(self) -> str | None:
        return self.summary.seed if self.summary else None

    @property
    def files_to_send(self) -> tuple[str, ...]:
        """The files that the sender should try now."""
        is_done = self.stage is Stage.DONE
        return tuple(name for name in self.unsent if is_done and name not in self.rejected)

    @classmethod
    def read(cls, path: Path) -> Entry:
        """Read the entry at `path`, migrating older formats. Raises `InputError` if damaged."""
        return read_record(cls, path, MIGRATIONS)

    def to_bytes(self) -> bytes:
        """Return the content of the `entry` file."""
        return encode_json({"format_version": FORMAT_VERSION} | to_json(self))

    def is_other_patient(self, other: Entry) -> bool:
        """Return True if, by the DICOM headers, a comparison with `other` needs confirmation.

        Different real patient IDs are a reason even under one name, as a PACS lists two patients.
        """
        if not (self.identity and other.identity):
            return len({self.patient.id_digest, other.patient.id_digest} - {None}) > 1
        match = match_patients(self.identity, other.identity)
        if match is PatientMatch.UNKNOWN:
            return len({self.identity.patient_id, other.identity.patient_id} - {""}) > 1
        return match is PatientMatch.DIFFERENT
