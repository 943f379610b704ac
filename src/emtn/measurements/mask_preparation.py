"""Merges the model's masks with the supplied ones, before any measurement."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from emtn.core.findings import MASS
from emtn.core.label_map import LabelMap
from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.inference.prediction import Prediction
from emtn.measurements.anatomy.central_airways import CentralAirways, detect_central_airways
from emtn.measurements.external_mask import interpret_mask
from emtn.measurements.findings import FindingMask, collect_findings, reconcile_masks
from emtn.measurements.supplied_maps import (
    apply_lesion_map,
    clip_to_lung,
    convert_supplied_maps,
    describe_mask_changes,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedMasks:
    """Mutually consistent masks on the scan's grid."""

    labels: LabelMap  # the tissue mask
    mass: FindingMask | None
    findings: dict[str, FindingMask]  # all but the mass, by key
    supplied: dict[str, LabelMap]  # all but the mask and the lobes, by the name of their writer
    central_airways: CentralAirways | None
    notices: tuple[Notice, ...]
    is_edited: bool  # the supplied tissue mask differs from the model's
    has_external_lesions: bool


def prepare_masks(
    scan: Scan,
    prediction: Prediction,
    mask: np.ndarray | None,
    label_maps: Mapping[str, np.ndarray],
) -> PreparedMasks:
    """Render the masks of `prediction` on `scan`, replaced by `mask` and `label_maps` if given.

    Raises:
        InputError: If a supplied mask does not fit the scan.
    """
    transform, model_labels = prediction.transform, prediction.label_map
    if central_airways := detect_central_airways(scan, model_labels, transform.midline):
        central_airways.remove_from(model_labels)
    interpreted = interpret_mask(mask, scan, model_labels)
    is_edited = mask is not None and not np.array_equal(mask, model_labels.array)
    del model_labels  # with a supplied mask, this frees a volume
    supplied = convert_supplied_maps(scan, label_maps, prediction.findings)
    findings = collect_findings(prediction, supplied)
    labels, mass = interpreted.labels, findings.get(MASS.key)
    if lesion_map := supplied.get("lesions"):
        labels = apply_lesion_map(scan, labels, lesion_map, mass, transform.slice_pixel_mm2)
    has_lesion_edits = labels is not interpreted.labels
    labels = reconcile_masks(scan, labels, list(findings.values()))
    findings.pop(MASS.key, None)
    notices = clip_to_lung(supplied, labels)
    if is_edited:
        notices += describe_mask_changes(interpreted.labels, labels)
    return PreparedMasks(
        labels=labels,
        mass=mass,
        findings=findings,
        supplied=supplied,
        central_airways=central_airways,
        notices=(*interpreted.notices, *notices),
        is_edited=is_edited,
        has_external_lesions=has_lesion_edits or (is_edited and interpreted.has_external_lesions),
    )
