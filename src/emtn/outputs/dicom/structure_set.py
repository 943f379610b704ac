"""rtstruct.dcm: an RT Structure Set, for treatment planning systems and radiomics tools."""

import numpy as np
from pydicom import Dataset
from pydicom.charset import default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from emtn.measurements.anatomy.records import VESSELS
from emtn.measurements.label_maps import EMPHYSEMA
from emtn.outputs.dicom import codes
from emtn.outputs.dicom.contours import trace_polygons
from emtn.outputs.dicom.elements import build_code_sequence, build_dataset, convert_to_ascii
from emtn.outputs.dicom.origin import MANUFACTURER, DerivedObjectContext
from emtn.outputs.dicom.segmentation import build_property_type_sequence
from emtn.outputs.dicom.sources import SourceSeries, SourceSlice
from emtn.outputs.structures import Structure

# Detached Study Management: retired, but expected by planning systems.
_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
# These would need tens of thousands of contours.
_FRAGMENTED_SEGMENTS = (VESSELS, EMPHYSEMA)


def build_structure_set(context: DerivedObjectContext, structures: list[Structure]) -> Dataset:
    """Build the RT Structure Set.

    Args:
        context: The result and its source series.
        structures: ROIs, numbered as in seg.dcm. Empty ones are omitted: many readers fail on them.
    """
    source = context.source
    structures = [
        s for s in structures if s.slice_indices and s.segment not in _FRAGMENTED_SEGMENTS
    ]
    return context.create_object(
        "rtstruct",
        **context.get_timestamp("StructureSet"),
        StructureSetLabel=MANUFACTURER,
        StructureSetDescription=context.headline,
        OperatorsName="",
        ApprovalStatus="UNAPPROVED",
        FrameOfReferenceUID=source.frame_of_reference_uid,
        PositionReferenceIndicator="",
        ReferencedFrameOfReferenceSequence=[_build_frame_of_reference(source)],
        StructureSetROISequence=[
            build_dataset(
                ROINumber=structure.number,
                ReferencedFrameOfReferenceUID=source.frame_of_reference_uid,
                ROIName=convert_to_ascii(structure.name),
                ROIGenerationAlgorithm=context.get_algorithm_type(structure.segment),
            )
            for structure in structures
        ],
        ROIContourSequence=[
            _build_implicit_dataset(
                ReferencedROINumber=structure.number,
                ROIDisplayColor=list(structure.segment.colour),
                ContourSequence=_build_contours(source, structure),
            )
            for structure in structures
        ],
        RTROIObservationsSequence=[_build_observation(structure) for structure in structures],
    )


def _build_observation(structure: Structure) -> Dataset:
    segment = structure.segment
    return build_dataset(
        ObservationNumber=structure.number,
        ReferencedROINumber=structure.number,
        SegmentedPropertyCategoryCodeSequence=build_code_sequence(codes.get_category_code(segment)),
        RTROIIdentificationCodeSequence=build_property_type_sequence(structure),
        RTROIInterpretedType="" if segment.is_abnormal else "ORGAN",
        ROIInterpreter="",
    )


def _build_frame_of_reference(source: SourceSeries) -> Dataset:
    studies: dict[str, dict[str, list[Dataset]]] = {}
    for source_slice in source.slices:
        series = studies.setdefault(source_slice.instance.study_uid, {})
        series.setdefault(source_slice.instance.series_uid, []).append(source_slice.build_item())
    return build_dataset(
        FrameOfReferenceUID=source.frame_of_reference_uid,
        RTReferencedStudySequence=[
            build_dataset(
                ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
                ReferencedSOPInstanceUID=study_uid,
                RTReferencedSeriesSequence=[
                    build_dataset(SeriesInstanceUID=series_uid, ContourImageSequence=images)
                    for series_uid, images in series.items()
                ],
            )
            for study_uid, series in studies.items()
        ],
    )


def _build_contours(source: SourceSeries, structure: Structure) -> list[Dataset]:
    pixel_to_patient = structure.label_map.grid.affine[:3, :2].T
    return [
        _build_contour(source.slices[index], vertices @ pixel_to_patient)
        for index in structure.slice_indices
        for vertices in trace_polygons(structure.get_slice_mask(index))
    ]


def _build_contour(source_slice: SourceSlice, offsets_mm: np.ndarray) -> Dataset:
    # ContourData is encoded here: pydicom would create and validate an object for each number.
    coordinates = (offsets_mm + source_slice.position).ravel().tolist()
    value = (b"%.8g\\" * len(coordinates) % tuple(coordinates))[:-1]
    value += b" " * (len(value) % 2)
    return _build_implicit_dataset(
        RawDataElement(Tag("ContourData"), "DS", len(value), value, 0, True, True),
        ContourImageSequence=[source_slice.build_item()],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(offsets_mm),
    )


def _build_implicit_dataset(*elements: RawDataElement, **values: object) -> Dataset:
    """Build a dataset whose raw elements pydicom writes unchanged in Implicit VR."""
    dataset = build_dataset(*elements, **values)
    dataset.set_original_encoding(True, True, default_encoding)
    return dataset
