"""Evaluation of one cohort row with the same analysis pipeline that users run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from emtn.cohorts.cohort import Case
from emtn.cohorts.references import (
    get_finding,
    read_extents,
    read_reference_mask,
    read_user_references,
)
from emtn.core.errors import InputError
from emtn.core.findings import FINDINGS
from emtn.core.label_map import LabelMap
from emtn.core.scan import Scan
from emtn.core.user_classes import UserClassOutput
from emtn.diagnosis.rules import LesionSummary
from emtn.evaluation.segmentation import (
    FINDING_BIT,
    MaskComparison,
    compare_masks,
    compare_user_finding,
)
from emtn.inference.calibration import CalibrationFeatures
from emtn.inference.model_bundle import ModelInfo
from emtn.inference.predictor import Predictor
from emtn.io.reader import read_scan
from emtn.measurements.measurement import measure
from emtn.measurements.severity import Severity


@dataclass(frozen=True)
class CaseEvaluation:
    """A model's output for one scan, with its comparison to the references.

    Attributes:
        case: The cohort row.
        features: None if the scan was rejected, or the network has no classification head.
        mask_comparison: None without a reference mask.
        finding_comparisons: One for each of the user's findings in both the row and the model.
        user_class_output: None unless the model has diagnosis classes of the user's own.
        lesion_summary: The input of the diagnosis rules.
        rate_percent: The infection rate.
        severity: The severity grade.
        detected_findings: Keys of the findings whose predicted mask is not empty.
        extents_percent: Predicted and reference infection rate of each slice that has a reference.
        model: None in an experiment.
        rejection_reason: The `InputError` message, if the model rejected the scan.
        is_held_out: False if the model trained on the scan.
    """

    case: Case
    features: CalibrationFeatures | None = None
    mask_comparison: MaskComparison | None = None
    lesion_summary: LesionSummary | None = None
    rate_percent: float | None = None
    severity: Severity | None = None
    detected_findings: frozenset[str] = frozenset()
    extents_percent: list[tuple[float, float]] = field(default_factory=list)
    model: ModelInfo | None = None
    rejection_reason: str | None = None
    finding_comparisons: Sequence[MaskComparison] = ()
    user_class_output: UserClassOutput | None = None
    is_held_out: bool = True


def group_cases_by_patient(cases: Iterable[Case]) -> list[list[Case]]:
    """Group `cases` by patient id, in order of first occurrence."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.patient].append(case)
    return list(groups.values())


def read_scans(cases: Sequence[Case]) -> list[Scan]:
    """Read the scan of each of `cases`.

    Raises:
        InputError: If a scan is unreadable.
    """
    return [read_scan(case.scan, series=case.series) for case in cases]


def find_held_out_model(models: Sequence[Predictor], scans: Sequence[Scan]) -> Predictor | None:
    """Return the first of `models` whose training set contains none of `scans`, or None."""
    fingerprints = {scan.fingerprint for scan in scans}
    return next((model for model in models if fingerprints.isdisjoint(model.info.trained_on)), None)


def evaluate_case(
    case: Case, scan: Scan, model: Predictor, *, embed_lesions: bool | None = None
) -> CaseEvaluation:
    """Analyse `scan` with `model` and compare the result with the references of `case`.

    A rejected scan gets no diagnosis and an empty mask, so rejections lower the metrics.
    `embed_lesions` is passed to `Predictor.predict`.

    Raises:
        InputError: If the reference mask or the extent table is invalid.
    """
    reference, reference_extents = read_reference_mask(case, scan), read_extents(case, scan)
    finding, is_held_out = get_finding(case), scan.fingerprint not in model.info.trained_on
    user_references = read_user_references(case, scan) if model.info.findings else {}

    def compare_user_findings(label_maps: Mapping[str, LabelMap]) -> list[MaskComparison]:
        grid, comparisons = scan.grid, []
        for key, labels in user_references.items():
            if key in model.info.channels:
                predicted = label_maps[key].array if label_maps else np.zeros_like(labels)
                pair = grid.to_axial(labels), grid.to_axial(predicted)
                comparisons.append(compare_user_finding(key, *pair, grid))
        return comparisons

    def compare_with_reference(predicted: np.ndarray) -> MaskComparison | None:
        if reference is None:
            return None
        labels = reference.tissues if reference.finding is None else reference.finding
        grid = scan.grid
        return compare_masks(grid.to_axial(labels), grid.to_axial(predicted), grid, finding)

    try:
        prediction = model.predict(scan, explain=False, embed_lesions=embed_lesions)
    except InputError as error:
        comparison = compare_with_reference(np.zeros(scan.grid.shape, np.uint8))
        return CaseEvaluation(
            case,
            mask_comparison=comparison,
            model=model.info,
            rejection_reason=str(error),
            is_held_out=is_held_out,
            finding_comparisons=compare_user_findings({}),
        )
    result = measure(scan, prediction)
    predicted = result.label_maps["mask"].array
    if finding and (finding_map := result.label_maps.get(finding.key)):
        predicted = predicted + finding_map.array * np.uint8(FINDING_BIT)
    context = result.require_context()
    pixel_counts = context.slice_pixel_counts
    slice_rates = 100 * pixel_counts[:, 1:].sum(axis=1) / np.maximum(pixel_counts.sum(axis=1), 1)
    extents = zip(slice_rates, reference_extents, strict=True)
    return CaseEvaluation(
        case,
        features=prediction.calibration_features,
        mask_comparison=compare_with_reference(predicted),
        finding_comparisons=compare_user_findings(result.label_maps),
        user_class_output=prediction.user_class_output,
        lesion_summary=context.lesion_summary,
        rate_percent=result.infection_rate_percent,
        severity=result.severity,
        detected_findings=frozenset(
            key
            for key, spec in FINDINGS.items()
            if spec.has_volume and prediction.has_finding(spec)
        ),
        extents_percent=[pair for pair in extents if not np.isnan(pair[1])],
        model=model.info,
        is_held_out=is_held_out,
    )
