"""The response bodies of the HTTP API."""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from emtn.server.entry import Entry, Stage

Status = Literal["queued", "running", "ok", "failed"]

_STATUSES: dict[Stage, Status] = {
    Stage.RECEIVING: "queued",
    Stage.QUEUED: "queued",
    Stage.ANALYSING: "running",
    Stage.DONE: "ok",
}


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause, in human-readable form.")


class Created(BaseModel):
    id: str


class Delivery(BaseModel):
    sent: list[str] = Field(description="The files that the PACS has stored.")
    unsent: list[str]
    rejected: list[str] = Field(description="The unsent files that are no longer retried.")
    error: str | None = Field(description="Why the last attempt failed.")


class ScanListing(BaseModel):
    id: str
    status: Status
    stage: Stage = Field(description="The status in more detail.")
    error: str | None = Field(description="Why there is no result, if `status` is `failed`.")
    source: Literal["upload", "dicom"]
    received: datetime
    file_name: str | None
    split_from: str | None = Field(description="The upload's ID, if it had several studies.")
    patient_name: str | None
    patient_id: str | None
    accession_number: str | None
    images_received: int | None = Field(description="By DICOM.")
    images_kept: bool
    delivery: Delivery | None = Field(description="Of a result that is sent to the PACS.")

    @classmethod
    def from_entry(cls, entry: Entry, **values: Any) -> Self:
        """Describe a worklist entry. `values` are the further fields of a subclass."""
        delivery = Delivery(
            sent=list(entry.sent),
            unsent=list(entry.unsent),
            rejected=list(entry.rejected),
            error=entry.send_error,
        )
        return cls(
            id=entry.id,
            status=_STATUSES.get(entry.stage, "failed"),
            stage=entry.stage,
            error=entry.error,
            source=entry.source,
            received=datetime.fromtimestamp(int(entry.first_received), UTC),
            file_name=entry.file_name,
            split_from=entry.split_from,
            patient_name=entry.patient.name,
            patient_id=entry.patient.patient_id,
            accession_number=entry.patient.accession_number,
            images_received=entry.image_count if entry.source == "dicom" else None,
            images_kept=entry.has_images,
            delivery=delivery if entry.sent or entry.unsent or entry.send_error else None,
            **values,
        )


class ScanDetail(ScanListing):
    files: list[str] = Field(description="The outputs that can be downloaded.")
    result: dict[str, Any] | None = Field(description="result.json, if `status` is `ok`.")
