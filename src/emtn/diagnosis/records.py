"""The input and the output of the diagnosis rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, DiagnosisClass
from emtn.core.findings import FindingSpec, select_findings


class Pneumonia(StrEnum):
    """The outcome of the presence task."""

    PRESENT = "present"
    ABSENT = "absent"
    UNCERTAIN = "uncertain"


class ReasonCode(StrEnum):
    """Why a label is indeterminate. The values are stable between releases."""

    LOW_PRESENCE_CONFIDENCE = "low_presence_confidence"
    LESIONS_WITHOUT_PNEUMONIA = "lesions_without_pneumonia"
    PNEUMONIA_WITHOUT_LESIONS = "pneumonia_without_lesions"
    PARTIAL_COVERAGE = "partial_coverage"
    AIRLESS_LUNG = "airless_lung"
    LOW_EXTENT_FOR_PRESENCE = "low_extent_for_presence"
    FOCAL_LESION = "focal_lesion"
    OTHER_FINDING = "other_finding"
    LOW_EXTENT_FOR_ETIOLOGY = "low_extent_for_etiology"
    ATYPICAL_LESIONS = "atypical_lesions"
    LOW_ETIOLOGY_CONFIDENCE = "low_etiology_confidence"


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """`diagnosis` in result.json."""

    headline: str  # the impression that every output starts with
    pneumonia: Pneumonia
    label: DiagnosisClass
    probabilities: dict[str, float]
    reason: str | None  # why the label is indeterminate
    reason_code: ReasonCode | None = None

    @property
    def most_likely(self) -> DiagnosisClass:
        """The class with the highest probability, even if `label` is indeterminate."""
        return max(DIAGNOSIS_CLASSES, key=lambda label: self.probabilities[label])


@dataclass(frozen=True)
class LesionSummary:
    """The measurements that the diagnosis rules use."""

    rate_percent: float  # of the lung, excluding focal lesions
    lesion_count: int  # excluding focal lesions
    focal_diameters_mm: Sequence[float | None] = ()  # one per focal lesion; None if unknown
    is_partly_covered: bool = False  # the scan has geometry, and covers only part of the lungs
    findings: Sequence[str] = ()  # keys of the detected findings outside the lung
    has_airless_lung: bool = False  # part of a lung is airless and missing from the mask
    has_atypical_lesions: bool = False  # the lesion embedding is out of distribution

    @property
    def abnormal_findings(self) -> list[FindingSpec]:
        """The entries of `findings` that rule out the label `normal`."""
        return [spec for spec in select_findings(self.findings) if spec.excludes_normal]
