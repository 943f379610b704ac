"""seg.dcm: a binary Segmentation, with one frame for each segment on each slice that has it."""

from itertools import batched, pairwise
from typing import Any

import cv2
import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag

from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice
from emtn.io.dicom.tags import get_number, get_text
from emtn.outputs.dicom import codes
from emtn.outputs.dicom.elements import (
    MAX_LONG_STRING_LENGTH,
    build_code_sequence,
    build_dataset,
    convert_to_ascii,
    encode_sequence,
    format_decimals,
)
from emtn.outputs.dicom.origin import MANUFACTURER, DerivedObjectContext
from emtn.outputs.dicom.sources import SourceSeries, group_references
from emtn.outputs.structures import Structure
from emtn.version import __version__

# Both are fractions of the mean slice spacing.
_UNIFORM_POSITION_TOLERANCE = 1 / 4
_MIN_DECLARED_SPACING = 1 / 8

_Frames = list[tuple[Structure, int]]  # each frame's structure and slice index


def build_segmentation(context: DerivedObjectContext, structures: list[Structure]) -> Dataset:
    """Build the Segmentation on the source's own planes.

    Args:
        context: The result and its source series.
        structures: Segments in the order of their numbers.
    """
    scan = context.result.require_context().scan
    assert scan.series is not None
    header, first_frame = scan.series.header, scan.series.frames[0]
    frames = [(structure, index) for structure in structures for index in structure.slice_indices]
    is_lossy = get_text(header, "LossyImageCompression") == "01"
    is_resampled = any(notice.code == "resampled_slices" for notice in scan.notices)
    spacing_mm = _compute_slice_spacing(scan.grid) or get_number(header, "SliceThickness") or 1
    pixel_measures = build_dataset(
        PixelSpacing=format_decimals(first_frame.pixel_spacing or ()),
        SliceThickness=format_decimals([spacing_mm]),
        SpacingBetweenSlices=format_decimals([spacing_mm]),
    )
    orientation = build_dataset(
        ImageOrientationPatient=format_decimals(first_frame.orientation or ())
    )
    return context.create_object(
        "seg",
        **context.get_timestamp("Content"),
        **_build_instance_references(context.source),
        **_build_dimension_organization(context.derive_uid("dimensions")),
        ImageType=["DERIVED", "PRIMARY"],
        FrameOfReferenceUID=context.source.frame_of_reference_uid,
        PositionReferenceIndicator="",
        ContentLabel=MANUFACTURER.upper(),
        ContentDescription=context.headline[:MAX_LONG_STRING_LENGTH],
        ContentCreatorName="",
        SegmentationType="BINARY",
        SegmentsOverlap="YES" if any(s.overlaps for s in structures) else "NO",
        SegmentSequence=[_build_segment(context, structure) for structure in structures],
        SharedFunctionalGroupsSequence=[
            build_dataset(
                PixelMeasuresSequence=[pixel_measures], PlaneOrientationSequence=[orientation]
            )
        ],
        PerFrameFunctionalGroupsSequence=_build_frame_groups(context.source, frames, is_resampled),
        LossyImageCompression="01" if is_lossy else "00",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=len(frames),
        Rows=scan.grid.shape[1],
        Columns=scan.grid.shape[2],
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
        PixelData=_pack_frames(frames),
    )


def check_empty_segments(structures: list[Structure]) -> list[Notice]:
    """Return a notice if 3D Slicer would mislabel one of `structures` that follows an empty one.

    Slicer loads disjoint segments as one label image, and assigns names to its values in order.
    """
    disjoint = [structure for structure in structures if not structure.overlaps]
    for previous, current in pairwise(disjoint):
        if current.slice_indices and not previous.slice_indices:
            message = (
                f"The segment '{previous.name}' of seg.dcm is empty. 3D Slicer skips it, and may "
                f"show '{current.name}' under an earlier segment's name; use rtstruct or slicer "
                "there."
            )
            return [Notice("empty_segment", message)]
    return []


def build_property_type_sequence(structure: Structure) -> list[Dataset]:
    """Return the code sequence of a structure's type, with its laterality as a modifier."""
    if structure.side is None:
        return build_code_sequence(structure.segment.code)
    modifier = build_code_sequence(codes.LATERALITIES[structure.side])
    return build_code_sequence(
        structure.segment.code, SegmentedPropertyTypeModifierCodeSequence=modifier
    )


def _compute_slice_spacing(grid: ImageGeometry) -> float | None:
    """Return the spacing in mm at which readers can place each slice at a distinct index."""
    if grid.positions is None or len(grid.positions) < 2:
        return None
    spacings = np.diff(grid.positions)
    mean = spacings.mean()
    deviation = np.ptp(grid.positions - mean * np.arange(len(grid.positions)))
    is_uniform = deviation < _UNIFORM_POSITION_TOLERANCE * mean
    return round(
        float(mean if is_uniform else max(spacings.min(), _MIN_DECLARED_SPACING * mean)), 9
    )


def _build_segment(context: DerivedObjectContext, structure: Structure) -> Dataset:
    segment, name = structure.segment, convert_to_ascii(structure.name)[:MAX_LONG_STRING_LENGTH]
    algorithm = build_dataset(
        AlgorithmFamilyCodeSequence=build_code_sequence(codes.ARTIFICIAL_INTELLIGENCE),
        AlgorithmName=MANUFACTURER,
        AlgorithmVersion=__version__,
    )
    return build_dataset(
        SegmentNumber=structure.number,
        SegmentLabel=name,
        SegmentDescription=name,
        SegmentedPropertyCategoryCodeSequence=build_code_sequence(codes.get_category_code(segment)),
        SegmentedPropertyTypeCodeSequence=build_property_type_sequence(structure),
        SegmentAlgorithmType=context.get_algorithm_type(segment),
        SegmentAlgorithmName=MANUFACTURER,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
        RecommendedDisplayCIELabValue=_convert_to_cielab(segment.colour),
        TrackingID=name,
        TrackingUID=context.derive_uid("tracking", segment.key),
    )


def _convert_to_cielab(rgb: tuple[int, int, int]) -> list[int]:
    """Convert 8-bit sRGB to DICOM's unsigned 16-bit CIELab encoding."""
    lab = cv2.cvtColor(np.array([[rgb]], np.float32) / 255, cv2.COLOR_RGB2Lab)[0, 0]
    return np.rint(np.add(lab, (0, 128, 128)) / (100, 255, 255) * 0xFFFF).astype(int).tolist()


def _build_instance_references(source: SourceSeries) -> dict[str, list[Dataset]]:
    """Return the Common Instance Reference module by keyword."""
    studies = {
        study_uid: [
            build_dataset(
                SeriesInstanceUID=series_uid,
                ReferencedInstanceSequence=[reference.build_item() for reference in references],
            )
            for series_uid, references in series.items()
        ]
        for study_uid, series in group_references(source.instances).items()
    }
    module = {"ReferencedSeriesSequence": studies.pop(source.study_uid)}
    if studies:
        module["StudiesContainingOtherReferencedInstancesSequence"] = [
            build_dataset(StudyInstanceUID=study_uid, ReferencedSeriesSequence=series)
            for study_uid, series in studies.items()
        ]
    return module


def _build_dimension_organization(organization_uid: str) -> dict[str, Any]:
    """Return the Multi-frame Dimension module by keyword."""
    functional_groups = {
        "ReferencedSegmentNumber": "SegmentIdentificationSequence",
        "ImagePositionPatient": "PlanePositionSequence",
    }
    return {
        "DimensionOrganizationSequence": [build_dataset(DimensionOrganizationUID=organization_uid)],
        "DimensionIndexSequence": [
            build_dataset(
                DimensionOrganizationUID=organization_uid,
                DimensionIndexPointer=Tag(keyword),
                FunctionalGroupPointer=Tag(group_keyword),
                DimensionDescriptionLabel=keyword,
            )
            for keyword, group_keyword in functional_groups.items()
        ],
    }


def _build_frame_groups(source: SourceSeries, frames: _Frames, is_resampled: bool) -> list[Dataset]:
    derivation = encode_sequence("DerivationCodeSequence", *build_code_sequence(codes.SEGMENTATION))
    purpose = encode_sequence(
        "PurposeOfReferenceCodeSequence", *build_code_sequence(codes.SOURCE_IMAGE)
    )
    ranks = {index: rank for rank, index in enumerate(sorted({k for _, k in frames}), 1)}
    slice_groups = {}
    for index in ranks:
        source_slice = source.slices[index]
        image = source_slice.build_item(
            purpose, SpatialLocationsPreserved="NO" if is_resampled else "YES"
        )
        position = build_dataset(ImagePositionPatient=format_decimals(source_slice.position))
        slice_groups[index] = (
            encode_sequence(
                "DerivationImageSequence", build_dataset(derivation, SourceImageSequence=[image])
            ),
            encode_sequence("PlanePositionSequence", position),
        )
    segment_groups = {
        number: encode_sequence(
            "SegmentIdentificationSequence", build_dataset(ReferencedSegmentNumber=number)
        )
        for number in {structure.number for structure, _ in frames}
    }
    return [
        build_dataset(
            *slice_groups[index],
            segment_groups[structure.number],
            FrameContentSequence=[
                build_dataset(DimensionIndexValues=[structure.number, ranks[index]])
            ],
        )
        for structure, index in frames
    ]


def _pack_frames(frames: _Frames) -> bytes:
    """Pack 1-bit frames without padding. Eight frames of any size fill a whole number of bytes."""
    return b"".join(
        np.packbits([s.get_slice_mask(index) for s, index in batch], bitorder="little").tobytes()
        for batch in batched(frames, 8, strict=False)
    )
