"""The messages between the server and its worker process."""

from dataclasses import dataclass, field
from pathlib import Path

from emtn.io.identity import Identity
from emtn.pipeline.settings import AnalysisSettings
from emtn.server.entry import Entry, Patient, Stage, Summary


@dataclass(frozen=True, kw_only=True)
class Job:
    """One scan for the worker."""

    entry: Entry
    image_directory: Path
    result_directory: Path
    settings: AnalysisSettings
    sends_to_pacs: bool
    extended_timeout_elapsed: bool  # since the last image


@dataclass(frozen=True)
class UploadPart:
    """One study of an upload that contains several."""

    path: Path  # a zip file in the scratch directory
    patient: Patient
    identity: Identity


@dataclass(frozen=True)
class ServerJobResult:
    """The outcome of an analysis.

    Attributes:
        stage: The scan's next stage. RECEIVING means that completeness is still undecided.
        error: Why there is no result.
        summary: Of the result, at stage DONE.
        patient: For an upload with DICOM headers.
        identity: Likewise.
        files_to_send: Names of the files for the PACS, in the order of sending.
        send_error: Why there are no files for the PACS.
        parts: At stage QUEUED, the studies into which an upload was split.
    """

    stage: Stage
    error: str | None = field(default=None, repr=False)
    summary: Summary | None = None
    patient: Patient | None = None
    identity: Identity | None = None
    files_to_send: tuple[str, ...] = ()
    send_error: str | None = None
    parts: tuple[UploadPart, ...] = ()
