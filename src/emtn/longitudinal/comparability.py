"""Whether two scans are of one patient, and which confounders may explain a change."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from emtn.core.notices import Notice
from emtn.core.tissues import LUNG
from emtn.io.identity import Identity, PatientMatch, get_scan_identity, match_patients
from emtn.longitudinal.matching import Matching
from emtn.longitudinal.registration import Registration
from emtn.measurements.result import Result

# benchmarks/compare.py measures how well these four thresholds separate patients.
_SAME_PATIENT_CORRELATION, _OTHER_PATIENT_CORRELATION = 0.5, 0.35
_OTHER_PATIENT_DISTANCE_MM, _ATYPICAL_DISTANCE_MM = 4.0, 3.0

_MAX_LUNG_VOLUME_RATIO = 1.1
_MIN_EXPLAINED_CHANGE_POINTS = 0.5
_EXPLAINED_CHANGE_RATIO_RANGE = (0.5, 2)
_MIN_REPORTED_EFFECT_POINTS = 0.1
_MIN_COVERED_FRACTION = 0.95
_MAX_SLICE_SPACING_RATIO = 1.9

MatchMethod = Literal["dicom", "vessels", "shape"]


class PatientMatchResult(NamedTuple):
    method: MatchMethod
    mismatch_reason: str | None = None  # None if the scans are of one patient


def match_by_identity(earlier: Result, later: Result) -> PatientMatchResult | None:
    """Compare the DICOM identities of `earlier` and `later`.

    Return None if they are absent, anonymized or contradictory.
    """
    match = match_patients(_get_identity(earlier), _get_identity(later))
    if match is PatientMatch.UNKNOWN:
        return None
    reason = None if match is PatientMatch.SAME else "their DICOM headers name different patients"
    return PatientMatchResult("dicom", reason)


def match_by_anatomy(registration: Registration) -> PatientMatchResult:
    """Match the patients by the vessel correlation of `registration`, or else by lung shape.

    Shape is the weaker evidence, because it varies with inspiration and disease.
    """
    correlation, distance_mm = registration.vessel_correlation, registration.shape_gap_mm
    if correlation is not None and correlation >= _SAME_PATIENT_CORRELATION:
        return PatientMatchResult("vessels")
    if (
        correlation is not None
        and correlation < _OTHER_PATIENT_CORRELATION
        and distance_mm > _ATYPICAL_DISTANCE_MM
    ):
        reason = (
            f"neither their vessels (correlation {correlation:.2f}) nor their lung surfaces (mean "
            f"distance {distance_mm:.1f} mm) match"
        )
        return PatientMatchResult("vessels", reason)
    reason = (
        f"the mean distance between their lung surfaces is {distance_mm:.1f} mm, which in one "
        "patient implies surgery, collapse or a large effusion"
    )
    return PatientMatchResult("shape", reason if distance_mm > _OTHER_PATIENT_DISTANCE_MM else None)


def check_anatomy(registration: Registration) -> Iterator[Notice]:
    """Yield a notice if `registration.shape_gap_mm` is high for one patient.

    Matching vessel patterns suppress it.
    """
    vessels_match = (registration.vessel_correlation or 0) >= _SAME_PATIENT_CORRELATION
    if registration.shape_gap_mm > _ATYPICAL_DISTANCE_MM and not vessels_match:
        yield Notice(
            "anatomy_differs",
            f"The mean distance between the lung surfaces is {registration.shape_gap_mm:.1f} mm, "
            "which is high for one patient. Check that the scans belong together.",
        )


def compute_interval_days(earlier: Result, later: Result) -> int | None:
    """Return the days from the study date of `earlier` to that of `later`, or None if unknown."""
    with suppress(ValueError):
        first, second = (_get_identity(result).study_date for result in (earlier, later))
        return (datetime.strptime(second, "%Y%m%d") - datetime.strptime(first, "%Y%m%d")).days
    return None


def find_confounders(earlier: Result, later: Result, matching: Matching | None) -> Iterator[Notice]:
    """Yield a notice for each difference, other than disease, that could explain a change.

    Args:
        earlier: The baseline result.
        later: The follow-up result.
        matching: Their registration, or None if they could not be registered.
    """
    if (days := compute_interval_days(earlier, later)) is not None and days < 0:
        yield Notice(
            "order_reversed",
            "By their DICOM dates, the scan given as the later one came first. Every change is "
            "stated in the order given, so swap them.",
        )
    if _compute_signature(earlier) == _compute_signature(later):
        yield Notice("same_scan", "The two results seem to be of the same scan.")
    yield from _check_lung_volumes(earlier, later, matching)

    if _are_known_and_different(*(kernels := (get_kernel(earlier), get_kernel(later)))):
        yield Notice(
            "kernel_differs",
            f"The reconstruction kernels differ ({' and '.join(map(str, kernels))}). That alone "
            "changes density, and how much is marked as GGO.",
        )
    scans = earlier.scan, later.scan
    spacings = [scan.spacing_mm[scan.slice_axis] for scan in scans if scan.spacing_mm]
    if spacings and max(spacings) > _MAX_SLICE_SPACING_RATIO * min(spacings):
        yield Notice(
            "slices_differ",
            f"The slice spacing is {spacings[0]:.3g} mm in the earlier scan and {spacings[1]:.3g} "
            "mm in the later, so small lesions may falsely appear new or resolved.",
        )
    if (earlier.mean_hu[LUNG.key] is None) != (later.mean_hu[LUNG.key] is None):
        yield Notice("scale_differs", "One scan is in HU and the other in grey levels.")
    if earlier.model.id != later.model.id:
        yield Notice(
            "model_differs",
            "Two different models made the results, which may account for any change. Analyse "
            "both scans with one model.",
        )
    if earlier.mask_source != later.mask_source:
        yield Notice("mask_source_differs", "One mask was supplied, and the other is the model's.")
    if _are_known_and_different(earlier.lobe_source, later.lobe_source):
        yield Notice("lobe_source_differs", "One scan's lobes were supplied, and the other's not.")


def get_kernel(result: Result) -> str | None:
    """Return the reconstruction kernel, if the result records one."""
    return result.density.kernel if result.density else None


def _are_known_and_different(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second


def _check_lung_volumes(
    earlier: Result, later: Result, matching: Matching | None
) -> Iterator[Notice]:
    """Yield notices for differences in coverage and in inspiration."""
    earlier_ml, later_ml = earlier.volumes_ml[LUNG.key], later.volumes_ml[LUNG.key]
    if matching:
        earlier_ml, later_ml = matching.earlier.covered_lung_ml, matching.later.covered_lung_ml
        fraction = min(matching.earlier.covered_fraction, matching.later.covered_fraction)
        if fraction < _MIN_COVERED_FRACTION:
            yield Notice(
                "coverage_differs",
                f"One scan covers only {fraction:.0%} of the lung in the other. Rates and volumes "
                "describe each whole scan; new and resolved lesion, the common field of view.",
            )
    elif earlier.scan.partly_covered or later.scan.partly_covered:
        yield Notice("coverage_differs", "The scans may not cover the same part of the lungs.")
    if not earlier_ml or not later_ml:
        return
    # The change in rate that the change in lung volume would cause for a constant lesion volume.
    volume_effect = earlier.infection_rate_percent * (earlier_ml / later_ml - 1)
    change = later.infection_rate_percent - earlier.infection_rate_percent
    low, high = _EXPLAINED_CHANGE_RATIO_RANGE
    is_explained = (
        abs(change) >= _MIN_EXPLAINED_CHANGE_POINTS and low <= volume_effect / change <= high
    )
    smaller_ml, larger_ml = sorted((earlier_ml, later_ml))
    if is_explained or larger_ml > _MAX_LUNG_VOLUME_RATIO * smaller_ml:
        effect = ""
        if abs(volume_effect) >= _MIN_REPORTED_EFFECT_POINTS:
            effect = f" That alone would move the rate by {volume_effect:+.1f} points."
        direction = "larger" if later_ml > earlier_ml else "smaller"
        yield Notice(
            "breath_differs",
            f"The lungs are {abs(later_ml / earlier_ml - 1):.0%} {direction} in the later scan, as "
            f"with another depth of inspiration.{effect} A shallow inspiration also makes healthy "
            "lung look like GGO.",
        )


def _compute_signature(result: Result) -> tuple[object, ...]:
    """Return values that identify the scan, rounded as result.json stores them."""
    weights = [round(weight, 4) for weight in result.slice_weights]
    return result.scan.size, result.mask_voxels, round(result.opacity_percent, 4), weights


def _get_identity(result: Result) -> Identity:
    return get_scan_identity(result.context.scan) if result.context else Identity()
