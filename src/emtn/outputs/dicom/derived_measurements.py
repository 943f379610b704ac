"""The Derived Imaging Measurements section of sr.dcm: measurements by finding site."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydicom import Dataset

from emtn.core.label_map import CodedConcept
from emtn.core.lobes import LOBES, get_lobe_side
from emtn.core.tissues import LUNG, TISSUES
from emtn.measurements.anatomy.records import AIRWAYS, VESSELS
from emtn.measurements.label_maps import EMPHYSEMA
from emtn.measurements.result import Result
from emtn.outputs.dicom import codes
from emtn.outputs.dicom.content_items import (
    HAS_CONTEXT,
    HAS_MODIFIER,
    build_code_item,
    build_numeric_item,
    build_site_item,
    build_text_item,
)
from emtn.outputs.structures import get_lesion_site, list_finding_specs
from emtn.outputs.text import get_finding_ml

_Values = Mapping[CodedConcept, float | None]


class _Site(NamedTuple):
    code: CodedConcept
    side: str | None = None


def build_derived_measurements(result: Result) -> Iterator[Dataset]:
    """Yield a NUM item for each known measurement of `result`, which needs its context."""
    for site, region in _list_regions(result):
        extent = {codes.INFECTION_RATE: region.infection_rate_percent} if result.diagnosis else {}
        yield from _build_items(extent | {codes.OPACITY: region.opacity_percent}, site)
        for tissue in TISSUES:
            yield from _build_items(
                {codes.VOLUME: region.volumes_ml[tissue.key]}, site, tissue.code
            )
        yield from _build_items({codes.MEAN_ATTENUATION: region.mean_hu[LUNG.key]}, site)
    yield from _build_finding_items(result)
    yield from _build_lesion_items(result)
    yield from _build_density_items(result)
    yield from _build_anatomy_items(result)
    if result.diagnosis:
        yield from _build_items({codes.SCORE: result.ct_severity_score}, _Site(LUNG.code))
        for label, name in codes.PROBABILITIES.items():
            yield build_numeric_item(name, 100 * result.diagnosis.probabilities[label])


def _build_finding_items(result: Result) -> Iterator[Dataset]:
    for spec in list_finding_specs(result):
        for site, region in _list_regions(result.findings.get(spec.key, result)):
            values = {codes.VOLUME: get_finding_ml(region, spec)}
            if spec.key in result.findings:
                values = {
                    codes.VOLUME: region.volume_ml,
                    codes.LUNG_FRACTION: region.percent_of_lung,
                }
            if spec.site and site.code == LUNG.code:
                site = _Site(spec.site, site.side)
            yield from _build_items(values, site, spec.segment.code)


def _build_lesion_items(result: Result) -> Iterator[Dataset]:
    for index, lesion in enumerate(result.lesions or ()):
        if lesion.focal:
            segment = result.label_maps["lesions"].classes[index]
            values = {
                codes.VOLUME: lesion.ml,
                codes.LONG_AXIS: lesion.diameter_mm,
                codes.SOLID_LONG_AXIS: lesion.solid_diameter_mm,
            }
            name = build_text_item(codes.TRACKING_NAME, segment.name, HAS_CONTEXT)
            site = _Site(get_lesion_site(lesion), lesion.side)
            yield from _build_items(values, site, segment.code, name)


def _build_density_items(result: Result) -> Iterator[Dataset]:
    if result.density is None:
        return
    threshold = {codes.ATTENUATION_THRESHOLD: result.density.emphysema_threshold_hu}
    yield from _build_items(threshold, _Site(LUNG.code), EMPHYSEMA.code)
    for site, density in _list_regions(result.density):
        values = {
            codes.EMPHYSEMA_EXTENT: density.emphysema_percent,
            codes.get_laa_code(-950): density.laa950_percent,
            codes.get_laa_code(-910): density.laa910_percent,
            codes.get_laa_code(-856): density.laa856_percent,
            **{codes.get_laa_code(hu): percent for hu, percent in density.laa_percent.items()},
            codes.PERCENTILE_15: density.perc15_hu,
            codes.LUNG_MASS: density.mass_g,
            codes.SKEWNESS: density.skewness,
            codes.KURTOSIS: density.kurtosis,
        }
        yield from _build_items(values, site)


def _build_anatomy_items(result: Result) -> Iterator[Dataset]:
    if airways := result.airways:
        values = {codes.VOLUME: airways.volume_ml, codes.BRANCH_COUNT: airways.branch_count}
        yield from _build_items(values, _Site(AIRWAYS.code))
        yield from _build_items({codes.DIAMETER: airways.trachea_diameter_mm}, _Site(codes.TRACHEA))
    for site, vessels in _list_regions(result.vessels):
        values = {codes.VOLUME: vessels.volume_ml, codes.BV5: vessels.bv5_percent}
        yield from _build_items(values, site, VESSELS.code)
    for key, fissure in (result.fissures or {}).items():
        if fissure:
            site = _Site(codes.FISSURE, key.partition("_")[0])
            yield from _build_items({codes.get_fissure_code(key): fissure.visible_percent}, site)


def _list_regions(record: Any) -> list[tuple[_Site, Any]]:
    """Return the site and record of both lungs, each side and each lobe, omitting unknown ones."""
    sides, lobes = (getattr(record, name, None) or {} for name in ("sides", "lobes"))
    regions = [
        (_Site(LUNG.code), record),
        *((_Site(LUNG.code, side), region) for side, region in sides.items()),
        *((_Site(lobe.code, get_lobe_side(lobe)), lobes.get(lobe.key)) for lobe in LOBES),
    ]
    return [(site, region) for site, region in regions if region is not None]


def _build_items(
    values: _Values, site: _Site, finding: CodedConcept | None = None, *context: Dataset
) -> Iterator[Dataset]:
    """Yield an item for each value that is not None."""
    modifiers = [build_code_item(codes.FINDING, finding, HAS_MODIFIER)] if finding else []
    children = (*context, *modifiers, build_site_item(*site))
    for name, value in values.items():
        if value is not None:
            yield build_numeric_item(name, value, *children)
