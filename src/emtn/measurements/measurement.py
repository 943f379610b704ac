"""Builds a `Result` from a scan and a prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from emtn.core.findings import FINDINGS, ParentRegion
from emtn.core.label_map import LabelMap
from emtn.core.lobes import LOBES, get_lobe_side
from emtn.core.notices import Notice
from emtn.core.parallel import run_concurrently
from emtn.core.scan import Scan
from emtn.core.tissues import TISSUES
from emtn.diagnosis.records import Diagnosis, LesionSummary, Pneumonia
from emtn.diagnosis.rules import derive_diagnosis
from emtn.inference.prediction import Prediction
from emtn.io.uniform_grid import get_nonuniform_positions
from emtn.measurements.anatomy.analysis import AnatomyAnalysis, analyze_anatomy
from emtn.measurements.anatomy.lobes import (
    LobeMeasurements,
    apply_supplied_lobes,
    compute_ct_severity_score,
    measure_lobes,
    segment_lobes,
)
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.custom_diagnosis import derive_custom_diagnosis
from emtn.measurements.density import DEFAULT_DENSITY_SETTINGS, DensitySettings, measure_density
from emtn.measurements.distribution import Distribution, measure_distribution
from emtn.measurements.emphysema import EmphysemaMask, segment_emphysema
from emtn.measurements.findings import (
    FindingMask,
    get_volume_fields,
    measure_user_finding,
    sum_finding,
)
from emtn.measurements.label_maps import EMPHYSEMA, FOCAL, build_region_maps, defer_label_map
from emtn.measurements.lesion_labeling import LesionLabels, label_lesions, label_supplied_lesions
from emtn.measurements.lesion_statistics import LesionStatistics
from emtn.measurements.lesions import Lesion, describe_lesions, measure_lesions
from emtn.measurements.mask_preparation import prepare_masks
from emtn.measurements.quality.flags import compute_qc_flags
from emtn.measurements.quantification import SideMeasurements, TissueHistogram, compute_histogram
from emtn.measurements.regions import ALL_LOBES, SIDE_VALUES, Regions
from emtn.measurements.result import AnalysisContext, Result, ScanRecord, remove_diagnosis
from emtn.measurements.severity import NO_PNEUMONIA_RULE, ONLY_FOCAL_RULE, Severity, grade_severity
from emtn.preprocessing.airless_lung import AIRLESS_LUNG_CODE
from emtn.preprocessing.input_validation import is_partly_covered
from emtn.version import __version__

_MAX_SLICE_SPACING_MM = 12  # above it, the result has the notice `coarse_slices`


def measure(
    scan: Scan,
    prediction: Prediction,
    mask: np.ndarray | None = None,
    lobes: np.ndarray | None = None,
    *,
    label_maps: Mapping[str, np.ndarray] | None = None,
    diagnosis: bool = True,
    density: DensitySettings = DEFAULT_DENSITY_SETTINGS,
    keep_logits: bool = True,
) -> Result:
    """Compute every measurement and the diagnosis, without running the main network.

    Args:
        scan: The result references it, without a copy, for the writers.
        prediction: The model's output for `scan`.
        mask: uint8 tissue labels in the scan's voxel order, to measure instead of the model's
            mask. The class probabilities still come from the image.
        lobes: uint8 lobe labels, 0 to 5, in the same order, to use instead of the lobe model's.
        label_maps: Further labels in the same order, by the name of their writer, to use instead
            of the computed ones.
        diagnosis: If False, there is no diagnosis, severity, CT severity score or key slice.
        density: The thresholds of the densitometry.
        keep_logits: If False, the logits of `prediction` are released once the masks are rendered.

    Raises:
        InputError: If a supplied mask does not fit the scan, or the spacing is implausible.

    Example:
        prediction = load_model().predict(scan)
        first, corrected = measure(scan, prediction), measure(scan, prediction, edited)
    """
    transform = prediction.transform
    scan = replace(scan, grid=transform.grid)  # with the orientation correction, if any
    masks = prepare_masks(scan, prediction, mask, label_maps or {})
    geometry, labels, mass, finding_masks = scan.grid, masks.labels, masks.mass, masks.findings
    supplied, central_airways = masks.supplied, masks.central_airways
    if not keep_logits:
        prediction.release_logits()
    coarse_grid = CoarseGrid.from_mask(labels, transform.slice_pixel_mm2)
    areas = np.array([np.count_nonzero(plane) for plane in coarse_grid.box.crop(labels.axial)])
    partly_covered = prediction.is_cut_by_padding or is_partly_covered(
        labels.axial, areas, transform.midline
    )
    geometry.check_lung_size(areas, is_whole=not partly_covered)

    midline = transform.compute_midline_columns(np.arange(labels.axial.shape[1]))
    sides = Regions.from_sides(coarse_grid, midline, has_orientation=geometry.has_orientation)

    slice_ml = (areas * geometry.voxel_ml)[coarse_grid.slices]

    def partition_lungs() -> AnatomyAnalysis:
        if lobes is None:
            prior = segment_lobes(geometry, sides, partly_covered=partly_covered)
        else:
            prior = apply_supplied_lobes(lobes, geometry, sides, partly_covered=partly_covered)
        return analyze_anatomy(scan, labels, prior, central_airways, supplied)

    def find_emphysema() -> EmphysemaMask | None:
        if not scan.in_hu:
            return None
        if marked := supplied.get(EMPHYSEMA.key):
            return EmphysemaMask.from_planes(coarse_grid.crop(marked.axial))
        return segment_emphysema(scan, labels, coarse_grid, density.emphysema_threshold_hu)

    anatomy, lesion_labels, emphysema = run_concurrently(
        partition_lungs,
        lambda: _find_lesions(scan, labels, coarse_grid, mass, supplied.get("lesions")),
        find_emphysema,
    )
    segmentation, regions = anatomy.lobes, anatomy.lobes.regions
    maps = {"mask": labels} | build_region_maps(regions, labels) | anatomy.label_maps
    maps |= {key: finding.label_map for key, finding in finding_masks.items()}
    finding_ml = {key: sum_finding(finding, regions) for key, finding in finding_masks.items()}

    focal_ml = np.zeros(len(LOBES))
    if lesion_labels:
        focal_ml = regions.sum_by_lobe(
            lesion_labels.get_focal_plane, lesion_labels.focal_slices, geometry
        )

    def describe_opacity() -> tuple[list[Lesion], Distribution | None]:
        if not lesion_labels:
            return [], None
        distribution = measure_distribution(
            geometry, coarse_grid, lesion_labels.statistics, slice_ml, partly_covered=partly_covered
        )
        return measure_lesions(scan, regions, lesion_labels, float(slice_ml.sum())), distribution

    (lesions, distribution), histogram = run_concurrently(
        describe_opacity, lambda: compute_histogram(scan, labels, regions, focal_ml)
    )
    maps["lesions"] = defer_label_map(
        lesion_labels.get_plane if lesions else None,
        coarse_grid,
        geometry,
        describe_lesions(lesions),
    )
    if mass:
        get_focal_plane = (
            lesion_labels.get_focal_plane if lesion_labels and focal_ml.any() else None
        )
        maps[FOCAL.key] = defer_label_map(get_focal_plane, coarse_grid, geometry, (FOCAL,))
    total, pixel_counts = histogram.measure_region(), histogram.slice_pixel_counts
    by_lobe = measure_lobes(histogram) if regions.has_lobes else None

    densitometry = None
    if emphysema:
        emphysema_ml = regions.sum_by_lobe(emphysema.get_plane, emphysema.packed_planes, geometry)
        densitometry = measure_density(histogram, regions, emphysema_ml, density)
        maps[EMPHYSEMA.key] = defer_label_map(
            emphysema.get_plane, coarse_grid, geometry, (EMPHYSEMA,)
        )

    # Airless lung is missing from the model's mask, not from an edited one.
    model_notices = [
        notice
        for notice in prediction.notices
        if not masks.is_edited or notice.code != AIRLESS_LUNG_CODE
    ]
    summary = LesionSummary(
        rate_percent=total.infection_rate_percent,
        lesion_count=sum(not lesion.focal for lesion in lesions),
        focal_diameters_mm=[lesion.diameter_mm for lesion in lesions if lesion.focal],
        is_partly_covered=partly_covered and geometry.has_spacing,
        findings=[
            key
            for key, finding in finding_masks.items()
            if finding.spec.parent is ParentRegion.OUTSIDE_LUNG and finding_ml[key].any()
        ],
        has_airless_lung=any(notice.code == AIRLESS_LUNG_CODE for notice in model_notices),
        has_atypical_lesions=prediction.has_atypical_lesions,
    )
    thresholds = prediction.model.thresholds
    derived = derive_diagnosis(prediction.class_probabilities, summary, thresholds)
    severity, severity_rule = _grade_lesions(
        total.infection_rate_percent, lesions, derived, masks.has_external_lesions
    )

    mass_map = mass.label_map if mass and summary.focal_diameters_mm else None
    context = AnalysisContext(
        scan,
        prediction,
        labels,
        pixel_counts,
        coarse_grid.box,
        summary,
        regions,
        mass_map,
        central_airways,
    )
    tissue_counts = zip(TISSUES, pixel_counts.sum(axis=0).tolist(), strict=True)
    result = Result(
        emtn_version=__version__,
        model=prediction.model,
        scan=_build_scan_record(scan, partly_covered),
        diagnosis=derived,
        custom_diagnosis=derive_custom_diagnosis(context) if diagnosis else None,
        **vars(total),
        sides=_measure_sides(histogram, finding_ml) if regions.has_sides else None,
        lesion_count=len(lesions),
        ggo_lesion_count=sum(lesion.is_mostly_ggo for lesion in lesions),
        severity=severity,
        severity_rule=severity_rule,
        ct_severity_score=None if partly_covered else compute_ct_severity_score(by_lobe),
        lobes=None if by_lobe is None else _nullify_absent_lung(by_lobe, histogram),
        lobe_source=segmentation.source,
        lobe_note=segmentation.note,
        fissures=anatomy.fissures,
        airways=anatomy.airways,
        vessels=anatomy.vessels,
        **get_volume_fields(finding_ml, ALL_LOBES, has_spacing=geometry.has_spacing),
        findings={
            key: measure_user_finding(finding, finding_ml[key], labels, histogram, regions)
            for key, finding in finding_masks.items()
            if key not in FINDINGS
        },
        density=densitometry,
        distribution=distribution,
        lesions=lesions,
        mask_source="model" if mask is None else "supplied",
        supplied_maps=[
            *(name for name, values in (("mask", mask), ("lobes", lobes)) if values is not None),
            *sorted(supplied),
        ],
        mask_voxels={tissue.key: count for tissue, count in tissue_counts},
        notices=(
            *scan.notices,
            *masks.notices,
            *_check_geometry(scan, partly_covered),
            *model_notices,
            *segmentation.notices,
        ),
        key_slices=[context.describe_slice(index) for index in prediction.key_slices],
        slice_weights=prediction.slice_weights[geometry.input_indices].tolist(),
        label_maps=maps,
        context=context,
        inputs=(scan.path.absolute(),) if scan.path else (),
    )
    if not diagnosis:
        result = remove_diagnosis(result)
    return replace(result, qc_flags=compute_qc_flags(result))


def _find_lesions(
    scan: Scan,
    mask: LabelMap,
    coarse_grid: CoarseGrid,
    mass: FindingMask | None,
    lesion_map: LabelMap | None,
) -> LesionLabels | None:
    """Return the numbered lesions of `mask`, or None if it has no lesion voxel."""
    mass_map = mass.label_map if mass else None
    is_mass_supplied = mass is not None and mass.is_supplied
    if is_mass_supplied or lesion_map:
        return label_supplied_lesions(
            scan, mask, coarse_grid, mass_map, is_mass_supplied=is_mass_supplied, lesions=lesion_map
        )
    if (statistics := LesionStatistics.from_mask(scan, mask, coarse_grid, mass_map)) is None:
        return None
    return label_lesions(mask, coarse_grid, statistics)


def _measure_sides(
    histogram: TissueHistogram, finding_ml: Mapping[str, np.ndarray]
) -> dict[str, SideMeasurements | None]:
    def measure_side(region: Sequence[int]) -> SideMeasurements:
        return SideMeasurements(
            **vars(histogram.measure_region(region)),
            **get_volume_fields(finding_ml, region, has_spacing=histogram.scan.grid.has_spacing),
        )

    return histogram.map_regions(measure_side, SIDE_VALUES)


def _nullify_absent_lung(
    lobes: Mapping[str, LobeMeasurements], histogram: TissueHistogram
) -> dict[str, LobeMeasurements | None]:
    has_lung = {side: histogram.get_histogram(region).any() for side, region in SIDE_VALUES.items()}
    return {lobe.key: lobes[lobe.key] if has_lung[get_lobe_side(lobe)] else None for lobe in LOBES}


def _grade_lesions(
    rate_percent: float, lesions: list[Lesion], diagnosis: Diagnosis, has_external_lesions: bool
) -> tuple[Severity, str]:
    """Return the severity of the lesions that are not focal, and its rule."""
    graded = [lesion for lesion in lesions if not lesion.focal]
    if diagnosis.pneumonia is Pneumonia.ABSENT and lesions and not has_external_lesions:
        return Severity.NONE, NO_PNEUMONIA_RULE
    ggo_count = sum(lesion.is_mostly_ggo for lesion in graded)
    severity, rule = grade_severity(rate_percent, len(graded), ggo_count)
    return severity, ONLY_FOCAL_RULE if severity is Severity.NONE and lesions else rule


def _build_scan_record(scan: Scan, partly_covered: bool) -> ScanRecord:
    geometry = scan.grid
    return ScanRecord(
        name=scan.name,
        synthetic=scan.is_synthetic,
        size=geometry.shape[::-1],
        spacing_mm=tuple(geometry.spacing.tolist()) if geometry.has_spacing else None,
        slice_positions_mm=get_nonuniform_positions(geometry),
        slice_axis=2 - geometry.axial_axis,
        series_choice=scan.series_choice,
        partly_covered=partly_covered,
    )


def _check_geometry(scan: Scan, partly_covered: bool) -> list[Notice]:
    """Return notices about the scan's coverage and spacing."""
    messages = {}
    if partly_covered:
        messages["partly_covered"] = (
            "The scan covers only part of the lungs. All results describe that part."
        )
    if not scan.grid.has_spacing:
        messages["no_spacing"] = (
            "The spacing is unknown, so there are no volumes; --spacing supplies it."
        )
    elif scan.grid.has_default_spacing:
        messages["default_spacing"] = (
            "The spacing is exactly 1 mm, which often means that it was lost. If so, the volumes "
            "are wrong; --spacing replaces it."
        )
    elif (spacing_mm := scan.grid.axial_spacing[0]) > _MAX_SLICE_SPACING_MM:
        messages["coarse_slices"] = (
            f"Slices are {spacing_mm:.0f} mm apart, so small lesions can be missed."
        )
    return [Notice(code, message) for code, message in messages.items()]
