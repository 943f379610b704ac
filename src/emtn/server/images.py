"""Received DICOM objects, and their assignment to worklist entries."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

from pydicom import Dataset, uid

from emtn.core.files import compute_digest
from emtn.io.dicom.tags import get_text
from emtn.io.identity import Identity, PatientMatch, is_same_study, match_patients, read_identity
from emtn.server.entry import Entry, Patient

_MAX_PREVIOUS_NAME_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class ReceivedImage:
    """A DICOM object. Its keys are digests, so they are safe as file names."""

    identity: Identity
    patient: Patient
    frame_key: str
    series_key: str
    instance_key: str
    is_ct: bool
    content: bytes = field(repr=False)

    @classmethod
    def from_header(cls, header: Dataset, content: bytes) -> ReceivedImage:
        """Describe the file `content`, given its header up to FrameOfReferenceUID."""
        position = [get_text(header, name) for name in ("InstanceNumber", "ImagePositionPatient")]
        series_key, frame_uid = compute_series_key(header), get_text(header, "FrameOfReferenceUID")
        return cls(
            identity=read_identity(header),
            patient=Patient.from_header(header),
            frame_key=compute_digest(frame_uid) if frame_uid else series_key,
            series_key=series_key,
            instance_key=compute_digest(
                _get_series_values(header), get_text(header, "SOPInstanceUID"), position
            ),
            is_ct=get_text(header, "Modality").upper() in ("CT", "")
            or get_text(header, "SOPClassUID") == uid.CTImageStorage,
            content=content,
        )


@dataclass(eq=False)
class Transfer:
    """The state of one inbound DICOM association."""

    current_scan_id: str | None = None  # the entry that it last stored to
    series_by_scan_id: dict[str, set[str]] = field(default_factory=dict)
    has_rejected_image: bool = False
    has_ended: bool = False


def compute_series_key(header: Dataset) -> str:
    """Return the key by which the worklist tracks the series of the image with `header`."""
    return compute_digest(_get_series_values(header))


def find_study_entry(
    entries: Iterable[Entry], image: ReceivedImage, transfer: Transfer
) -> Entry | None:
    """Return the entry to which an image belongs, or None if it starts a new one.

    Anonymized patients can share every identifying attribute. A CT image of an unidentified patient
    therefore joins only an entry that has its frame of reference, or that this transfer stores to.

    Args:
        entries: Newest first. One whose images were deleted never matches, and so keeps its result.
        image: The received object.
        transfer: Its association.
    """
    candidates = [
        entry
        for entry in entries
        if entry.source == "dicom"
        and entry.has_images
        and entry.identity
        and is_same_study(entry.identity, image.identity)
    ]
    candidates.sort(key=lambda entry: image.frame_key not in entry.frame_keys)
    for entry in candidates:
        assert entry.identity is not None
        if (
            match_patients(entry.identity, image.identity) is PatientMatch.SAME
            or not (image.is_ct and entry.frame_keys)
            or image.frame_key in entry.frame_keys
            or entry.id in transfer.series_by_scan_id
        ):
            return entry
    return None


def update_patient(entry: Entry, image: ReceivedImage) -> Entry:
    """Return `entry` with the image's non-empty attributes: a later value is a correction."""
    assert entry.identity is not None
    patient = _overlay_fields(entry.patient, image.patient)
    previous_names = entry.previous_names
    if entry.identity.name and not image.identity.name:  # A placeholder corrects nothing.
        patient = replace(patient, name=entry.patient.name)
    elif entry.patient.name and entry.identity.name != image.identity.name:
        names = dict.fromkeys((*previous_names, entry.patient.name))
        previous_names = tuple(name for name in names if name != patient.name)
    return replace(
        entry,
        patient=patient,
        identity=_overlay_fields(entry.identity, image.identity),
        previous_names=previous_names[-_MAX_PREVIOUS_NAME_COUNT:],
    )


def _overlay_fields[Record: (Patient, Identity)](old: Record, new: Record) -> Record:
    return replace(old, **{name: value for name, value in asdict(new).items() if value})


def _get_series_values(header: Dataset) -> list[str]:
    """Anonymizers blank or repeat UIDs, so the UID alone does not identify a series."""
    return [get_text(header, keyword) for keyword in ("SeriesInstanceUID", "SeriesNumber")]
