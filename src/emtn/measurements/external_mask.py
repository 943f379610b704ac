"""Infers the label convention of an external mask by comparing it with the model's mask.

A corrected tissue mask is measured unchanged. Other programs use the same values differently, such
as 1 for the right lung and 2 for the left, which read as tissues would mean severe disease.
"""

from dataclasses import dataclass

import numpy as np

from emtn.core.errors import InputError
from emtn.core.label_map import LabelMap
from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.core.tissues import CONSOLIDATION, GGO, LUNG, TISSUES, get_lesion_mask, get_lung_mask
from emtn.measurements.mask_comparison import MIN_WHOLE_LUNG_COVERAGE, MaskComparison, select_labels

_MIN_CONSOLIDATION_HU = -300
# Fractions of the predicted lung.
_MIN_DIFFUSE_LESION_COVERAGE = 0.9  # above it, lesion labels alone are a complete tissue mask
_MIN_PARTIAL_LUNG_COVERAGE = 0.2  # below it, a binary mask is not a lung mask
_MIN_ERASED_LESION_FRACTION = 0.001  # above it, a mask without lesions gets a notice
_MAX_LISTED_VALUES = 6
_TISSUE_VALUES = [tissue.value for tissue in TISSUES]
_LABEL_CONVENTION = "emtn reads 1 as lung, 2 as ground-glass opacity and 3 as consolidation"


@dataclass(frozen=True)
class InterpretedMask:
    """The tissue mask to measure, with notices about how it was derived."""

    labels: LabelMap
    notices: tuple[Notice, ...] = ()
    has_external_lesions: bool = True  # False if the lesions are the model's


def interpret_mask(mask: np.ndarray | None, scan: Scan, predicted: LabelMap) -> InterpretedMask:
    """Convert an external mask to tissue labels, taking what it lacks from the prediction.

    Args:
        mask: uint8, in the voxel order of `scan`. If None, `predicted` is used.
        scan: The scan that the mask segments.
        predicted: The model's tissue mask of that scan.

    Raises:
        InputError: If `mask` is empty or misaligned, or its label convention is ambiguous.
    """
    if mask is None:
        return InterpretedMask(predicted, has_external_lesions=False)
    if not mask.any():
        raise InputError("the mask is empty: every voxel is 0")
    comparison = MaskComparison(scan.grid.to_axial(mask), predicted.axial)
    values = comparison.values

    if lung_values := comparison.find_lung_region_labels():
        lesion_values = []
        if values == _TISSUE_VALUES and CONSOLIDATION.value not in lung_values:
            lesion_values = [CONSOLIDATION.value]
        comparison.validate_alignment(lung_values + lesion_values)
        structures = "the two lungs" if len(lung_values) == 2 else "the lobes"
        description = f"values {_format_values(lung_values)} mark {structures}"
        return _complete_mask(mask, scan, predicted, lung_values, lesion_values, description)
    if LUNG.value not in values and max(values) <= CONSOLIDATION.value:
        comparison.validate_alignment(values, are_lesions=True)
        if comparison.compute_lung_coverage(values) > _MIN_DIFFUSE_LESION_COVERAGE:
            return InterpretedMask(LabelMap(mask, scan.grid, TISSUES))
        labels = np.where(mask > 0, mask, get_lung_mask(predicted.array))
        message = "The mask marks only lesions, so the model supplied the lungs."
        notices = (Notice("mask_completed", message),)
        return InterpretedMask(LabelMap(labels, scan.grid, TISSUES), notices)
    if len(values) == 1:
        return _interpret_binary_mask(comparison, mask, scan, predicted)
    if max(values) > CONSOLIDATION.value:
        comparison.validate_orientation(values)
        unknown_values = _format_values([value for value in values if value not in _TISSUE_VALUES])
        raise InputError(
            f"the mask holds values other than 0 to 3: {unknown_values}, and they are not lobe "
            f"labels; {_LABEL_CONVENTION}"
        )
    if (
        not comparison.is_edited_prediction
        and comparison.matches_lesions([LUNG.value])
        and comparison.compute_lung_coverage(values) < MIN_WHOLE_LUNG_COVERAGE
    ):
        raise InputError(
            "the mask's value 1 lies on lesions, and no value marks the lungs; " + _LABEL_CONVENTION
        )
    comparison.validate_alignment(values)
    return InterpretedMask(LabelMap(mask, scan.grid, TISSUES), _check_coverage(comparison))


def classify_lesion_voxels(intensities: np.ndarray, in_hu: bool) -> np.ndarray:
    """Return the GGO or consolidation label for each of `intensities`; all GGO if not `in_hu`."""
    return np.where(in_hu & (intensities > _MIN_CONSOLIDATION_HU), CONSOLIDATION.value, GGO.value)


def _interpret_binary_mask(
    comparison: MaskComparison, mask: np.ndarray, scan: Scan, predicted: LabelMap
) -> InterpretedMask:
    values = comparison.values
    coverage = comparison.compute_lung_coverage(values)
    if comparison.matches_lesions(values) and coverage < MIN_WHOLE_LUNG_COVERAGE:
        comparison.validate_alignment(values, are_lesions=True)
        return _complete_mask(mask, scan, predicted, [], values, f"value {values[0]} marks lesions")
    if coverage < _MIN_PARTIAL_LUNG_COVERAGE and not comparison.is_edited_prediction:
        comparison.validate_alignment(values, are_lesions=True)
        raise InputError(
            f"the mask's only value, {values[0]}, matches neither the lungs nor the predicted "
            f"lesions; {_LABEL_CONVENTION}"
        )
    comparison.validate_alignment(values)
    notices = _check_coverage(comparison)
    if values != [LUNG.value] or not comparison.is_edited_prediction:
        description = f"value {values[0]} marks the lungs"
        completed = _complete_mask(mask, scan, predicted, values, [], description)
        notices = completed.notices + notices
        return InterpretedMask(completed.labels, notices, has_external_lesions=False)
    if (fraction := comparison.compute_lesion_fraction(values)) > _MIN_ERASED_LESION_FRACTION:
        message = (
            "The mask marks no lesion, and was measured unchanged. The model predicts lesions in "
            f"{fraction:.1%} of its lung."
        )
        notices += (Notice("mask_without_lesions", message),)
    return InterpretedMask(LabelMap(mask, scan.grid, TISSUES), notices)


def _complete_mask(
    mask: np.ndarray,
    scan: Scan,
    predicted: LabelMap,
    lung_values: list[int],
    lesion_values: list[int],
    description: str,
) -> InterpretedMask:
    """Build tissue labels from `lung_values` and `lesion_values`; predict what either lacks."""
    if not lung_values:
        labels = get_lung_mask(predicted.array).astype(np.uint8)
        predicted_parts = "the lungs and the lesion classes"
    elif lesion_values:
        labels = select_labels(mask, lung_values).astype(np.uint8)
        predicted_parts = "the lesion classes"
        description += f", and {lesion_values[0]} lesions"
    else:
        labels = predicted.array.clip(LUNG.value) * select_labels(mask, lung_values)
        predicted_parts = "the lesions"
    if lesion_values:
        lesion = select_labels(mask, lesion_values)
        density_classes = classify_lesion_voxels(scan.voxels[lesion], scan.in_hu)
        classes = predicted.array[lesion]
        labels[lesion] = np.where(get_lesion_mask(classes), classes, density_classes)
    message = f"The mask's {description}, so the model supplied {predicted_parts}."
    notices = (Notice("mask_completed", message),)
    return InterpretedMask(LabelMap(labels, scan.grid, TISSUES), notices, bool(lesion_values))


def _check_coverage(comparison: MaskComparison) -> tuple[Notice, ...]:
    """Return a notice if the mask covers only part of the predicted lungs."""
    coverage = comparison.compute_lung_coverage(comparison.values)
    if coverage >= MIN_WHOLE_LUNG_COVERAGE:
        return ()
    message = (
        f"The mask covers {coverage:.0%} of the model's lungs. Measurements describe that part."
    )
    return (Notice("mask_partial", message),)


def _format_values(values: list[int]) -> str:
    ellipsis = ", ..." if len(values) > _MAX_LISTED_VALUES else ""
    return ", ".join(map(str, values[:_MAX_LISTED_VALUES])) + ellipsis
