"""The numbered segments of a DICOM Segmentation or RT Structure Set."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from emtn.core.findings import FINDINGS, FindingSpec
from emtn.core.label_map import CodedConcept, LabelMap, SegmentDescription
from emtn.core.lobes import LOBES, get_lobe_side
from emtn.core.tissues import LESIONS, LUNG, TISSUES
from emtn.measurements.anatomy.records import AIRWAYS, VESSELS
from emtn.measurements.label_maps import EMPHYSEMA
from emtn.measurements.lesions import Lesion
from emtn.measurements.result import Result
from emtn.outputs.text import get_finding_ml


@dataclass(frozen=True, eq=False)
class Structure:
    """One class of one label map, with its DICOM segment number.

    Attributes:
        segment: Name, label value, color and code of the class.
        label_map: The label map that contains the class.
        slice_indices: Indices along the array's first axis at which the class is present.
        site: Anatomic site of the class.
        side: "left" or "right" for a class that is on one known side.
        volume_ml: None without spacing.
        overlaps: Whether it overlaps the tissues, or a class that is disjoint from them.
        number: Segment number, from 1.
    """

    segment: SegmentDescription
    label_map: LabelMap
    slice_indices: list[int]
    site: CodedConcept
    side: str | None
    volume_ml: float | None
    overlaps: bool = False
    number: int = 0

    @property
    def name(self) -> str:
        return get_segment_name(self.segment)

    def get_slice_mask(self, slice_index: int) -> np.ndarray:
        """Return the boolean `[row, column]` mask of the class on slice `slice_index`."""
        return self.label_map.array[slice_index] == self.segment.value


def get_segment_name(segment: SegmentDescription) -> str:
    """Return the display name of `segment`. In the mask, the lung class excludes lesions."""
    return "Lung without lesion" if segment == LUNG else segment.name


def list_structures(result: Result) -> list[Structure]:
    """List the segments of a result, which must have its analysis context.

    Returns:
        The tissues under their mask values, even if empty; then every other non-empty class.
        Those that overlap no earlier class precede the others, because 3D Slicer loads them first.
    """
    disjoint: list[Structure] = []
    overlapping: list[Structure] = []
    for label_map, segment, site, side, volume_ml in _list_classes(result):
        indices = [k for k, plane in enumerate(label_map.array) if segment.value in plane]
        structure = Structure(segment, label_map, indices, site, side, volume_ml)
        if segment in TISSUES:
            disjoint.append(structure)
        elif indices and any(_have_overlap(structure, other) for other in disjoint):
            overlapping.append(replace(structure, overlaps=True))
        elif indices:
            disjoint.append(structure)
    return [replace(item, number=number) for number, item in enumerate(disjoint + overlapping, 1)]


def list_finding_specs(result: Result) -> list[FindingSpec]:
    """Return the built-in findings, then those that the result's model was trained to add."""
    model_specs = {spec.key: spec for spec in result.require_context().prediction.findings}
    return list((FINDINGS | model_specs).values())


def _list_classes(
    result: Result,
) -> Iterator[tuple[LabelMap, SegmentDescription, CodedConcept, str | None, float | None]]:
    """Yield the label map, description, site, side and volume in mL of each candidate segment."""
    maps, lung_ml = result.label_maps, result.volumes_ml[LUNG.key]
    lesion_ml = sum(result.volumes_ml[lesion.key] or 0 for lesion in LESIONS)
    tissue_ml = result.volumes_ml | {LUNG.key: lung_ml and lung_ml - lesion_ml}
    for tissue in TISSUES:
        yield maps["mask"], tissue, LUNG.code, None, tissue_ml[tissue.key]

    for spec in list_finding_specs(result):
        if spec.key in maps:
            user_finding = result.findings.get(spec.key)
            volume_ml = user_finding.volume_ml if user_finding else get_finding_ml(result, spec)
            yield maps[spec.key], spec.segment, spec.site or LUNG.code, None, volume_ml

    for lobe in LOBES:
        if measurements := (result.lobes or {}).get(lobe.key):
            volume_ml = measurements.volumes_ml[LUNG.key]
            yield maps["lobes"], lobe, lobe.code, get_lobe_side(lobe), volume_ml

    for index, lesion in enumerate(result.lesions or ()):
        if lesion.focal:
            segment = maps["lesions"].classes[index]
            yield maps["lesions"], segment, get_lesion_site(lesion), lesion.side, lesion.ml

    for segment, record in ((AIRWAYS, result.airways), (VESSELS, result.vessels)):
        if record and segment.key in maps:
            site = segment.code if segment == AIRWAYS else LUNG.code
            yield maps[segment.key], segment, site, None, record.volume_ml

    if result.density and EMPHYSEMA.key in maps:
        volume_ml = lung_ml and lung_ml * (result.density.emphysema_percent or 0) / 100
        yield maps[EMPHYSEMA.key], EMPHYSEMA, LUNG.code, None, volume_ml


def get_lesion_site(lesion: Lesion) -> CodedConcept:
    """Return the code of the lobe that contains most of a lesion or, without lobes, of the lung."""
    return next((lobe.code for lobe in LOBES if lobe.key == lesion.lobe), LUNG.code)


def _have_overlap(first: Structure, second: Structure) -> bool:
    indices = set(first.slice_indices) & set(second.slice_indices)
    return any((first.get_slice_mask(k) & second.get_slice_mask(k)).any() for k in indices)
