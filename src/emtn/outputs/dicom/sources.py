"""Valid references to the source images of a derived object."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.uid import CTImageStorage

from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.io.dicom.headers import DicomFile, Frame
from emtn.io.dicom.tags import get_number, get_text
from emtn.outputs.dicom.elements import Element, build_dataset
from emtn.outputs.dicom.patient_tags import copy_patient_tags

_VALID_UID = re.compile(r"(?=.{1,64}$)[0-2](\.(0|[1-9]\d*))+")


def derive_uid(*parts: object) -> str:
    """Return a deterministic UID from which the JSON-serializable `parts` cannot be recovered."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(parts, sort_keys=True)).int}"


@dataclass(frozen=True)
class InstanceReference:
    """The UIDs under which a DICOM instance is stored."""

    study_uid: str
    series_uid: str
    sop_class_uid: str
    instance_uid: str

    def build_item(self, *elements: Element, **values: object) -> Dataset:
        """Return a SOP Instance Reference item that also has `elements` and `values`."""
        return build_dataset(
            *elements,
            ReferencedSOPClassUID=self.sop_class_uid,
            ReferencedSOPInstanceUID=self.instance_uid,
            **values,
        )


@dataclass(frozen=True)
class SourceSlice:
    """One slice of the source: a single-frame image, or a frame of a multi-frame image."""

    instance: InstanceReference
    frame_number: int | None  # from 1; None for a single-frame image
    position: tuple[float, ...]  # ImagePositionPatient, in mm

    def build_item(self, *elements: Element, **values: object) -> Dataset:
        """Return an Image SOP Instance Reference item that also has `elements` and `values`."""
        frame = {"ReferencedFrameNumber": self.frame_number} if self.frame_number else {}
        return self.instance.build_item(*elements, **frame, **values)


@dataclass(frozen=True, eq=False, repr=False)
class SourceSeries:
    """What derived objects take from a DICOM scan, with substitutes for invalid UIDs."""

    slices: list[SourceSlice]  # in the order of the scan's voxel array
    frame_of_reference_uid: str
    patient_elements: list[Element]  # with the study's attributes and the character set
    notices: tuple[Notice, ...]

    @classmethod
    def from_scan(cls, scan: Scan) -> SourceSeries:
        """Collect the references of a scan that was read from DICOM."""
        assert scan.series is not None
        frames, header = scan.series.frames, scan.series.header
        substituted_keywords = set()

        def get_valid_uid(dataset: Dataset, keyword: str, *context: object) -> str:
            value = get_text(dataset, keyword)
            if _VALID_UID.fullmatch(value):
                return value
            substituted_keywords.add(keyword)
            return derive_uid(keyword, value, context)

        first_frames = {frame.file: frame for frame in reversed(frames)}
        # Some anonymizers blank the study UID, or give all images one SOP Instance UID.
        study_context = () if get_text(header, "StudyInstanceUID") else (scan.fingerprint,)
        instance_uids = {get_text(file.header, "SOPInstanceUID") for file in first_frames}
        has_unique_uids = len(instance_uids) == len(first_frames)

        def build_reference(file: DicomFile, first_frame: Frame) -> InstanceReference:
            study_uid = get_valid_uid(file.header, "StudyInstanceUID", *study_context)
            series_uid = get_valid_uid(file.header, "SeriesInstanceUID", study_uid)
            instance_uid = get_valid_uid(
                file.header if has_unique_uids else Dataset(),
                "SOPInstanceUID",
                series_uid,
                first_frame.position,
            )
            sop_class_uid = _get_sop_class_uid(file.header)
            return InstanceReference(study_uid, series_uid, sop_class_uid, instance_uid)

        references = {file: build_reference(file, frame) for file, frame in first_frames.items()}
        slices = [
            SourceSlice(
                references[frame.file],
                frame.index + 1 if get_number(frame.file.header, "NumberOfFrames") else None,
                frame.position or (),
            )
            for frame in frames
        ]
        frame_uid = get_valid_uid(header, "FrameOfReferenceUID", slices[0].instance.series_uid)
        patient_elements, notices = copy_patient_tags(header)
        if substituted_keywords:
            message = (
                f"The source has no valid {', '.join(sorted(substituted_keywords))}, so the DICOM "
                "outputs carry valid substitutes. A PACS may not link them to the images."
            )
            notices.insert(0, Notice("substituted_uids", message))
        return cls(slices, frame_uid, patient_elements, tuple(notices))

    @property
    def instances(self) -> list[InstanceReference]:
        return list(dict.fromkeys(source_slice.instance for source_slice in self.slices))

    @property
    def study_uid(self) -> str:
        return self.slices[0].instance.study_uid

    @property
    def series_uid(self) -> str:
        return self.slices[0].instance.series_uid


def group_references(
    references: Iterable[InstanceReference],
) -> dict[str, dict[str, list[InstanceReference]]]:
    """Group references by study UID, then by series UID."""
    studies: dict[str, dict[str, list[InstanceReference]]] = defaultdict(lambda: defaultdict(list))
    for reference in references:
        studies[reference.study_uid][reference.series_uid].append(reference)
    return studies


def _get_sop_class_uid(header: Dataset) -> str:
    file_meta = getattr(header, "file_meta", Dataset())
    candidates = (get_text(header, "SOPClassUID"), get_text(file_meta, "MediaStorageSOPClassUID"))
    return next(filter(_VALID_UID.fullmatch, candidates), CTImageStorage)
