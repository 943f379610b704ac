"""The registry of findings: classes that have a mask of their own beside mask.nii.gz.

A finding is one output channel of the network, conditional on its parent region. Findings are
multi-label: they may overlap each other and the classes of the tissue mask. Training,
post-processing, measurements and writers iterate over this registry.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from emtn.core.label_map import CodedConcept, SegmentDescription


class ParentRegion(StrEnum):
    """The region within which a finding's channel is defined."""

    LESION = "lesion"  # inside a lesion of the tissue mask
    OUTSIDE_LUNG = "outside_lung"
    ANYWHERE = "anywhere"  # independent of the tissue mask, as a user's finding is


@dataclass(frozen=True, kw_only=True, eq=False)
class FindingSpec:
    """Everything that emtn needs to know about one finding.

    Attributes:
        segment: Key, display name, color and DICOM code. Its label value is 1.
        parent: The region that contains the finding.
        site: DICOM code of the anatomic site, or None for the lung.
        cohort_name: The value in a cohort's `finding` column that supervises this channel.
        prior_logit: Initial bias of the network's output channel.
        loss_weight: Weight of the finding's Dice term in the mask loss.
        postprocessing: Steps that a new export lists in model.json: parameters by step name.
        has_volume: Whether results report `<key>_ml`, in total and by side, and whether
            `--write <key>` gives the mask.
        excludes_normal: Whether a scan with this finding is never labelled `normal`.
    """

    segment: SegmentDescription
    parent: ParentRegion
    site: CodedConcept | None = None
    cohort_name: str
    prior_logit: float = -4.0
    loss_weight: float = 0.3
    postprocessing: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    has_volume: bool = True
    excludes_normal: bool = False

    @property
    def key(self) -> str:
        """The name of the finding's channel, label map and writer."""
        return self.segment.key


_PLEURAL_CAVITY = CodedConcept("91381003", "SCT", "Pleural cavity")

MASS = FindingSpec(
    segment=SegmentDescription(
        "mass", "Nodule or mass", 1, (204, 121, 167), CodedConcept("4147007", "SCT", "Mass"), True
    ),
    parent=ParentRegion.LESION,
    cohort_name="tumour",
    prior_logit=-2.5,
    postprocessing={
        "fill_enclosed_finding": {},
        "fill_round_holes": {"min_diameter_mm": 20.0, "min_lung_border": 0.6},
        "remove_diaphragm_false_positives": {"max_spacing_mm": 20.0, "keep_peak_logit": 4.0},
        "filter_finding_components": {"min_peak_logit": 4.0},
    },
    has_volume=False,  # reported as the focal rows of the lesion table
    excludes_normal=True,
)
EFFUSION = FindingSpec(
    segment=SegmentDescription(
        "effusion",
        "Effusion",
        1,
        (0, 158, 115),
        CodedConcept("60046008", "SCT", "Pleural effusion"),
        True,
    ),
    parent=ParentRegion.OUTSIDE_LUNG,
    site=_PLEURAL_CAVITY,
    cohort_name="effusion",
    postprocessing={
        "filter_pleural_finding": {"min_area_mm2": 150.0, "min_peak_logit": 5.0},
        "extend_finding": {"edge_logit": -2.0},
    },
)
PNEUMOTHORAX = FindingSpec(
    segment=SegmentDescription(
        "pneumothorax",
        "Pneumothorax",
        1,
        (0, 114, 178),
        CodedConcept("36118008", "SCT", "Pneumothorax"),
        True,
    ),
    parent=ParentRegion.OUTSIDE_LUNG,
    site=_PLEURAL_CAVITY,
    cohort_name="pneumothorax",
    postprocessing={
        "merge_bullae_into_lung": {"min_lung_fraction": 0.01, "max_solidity": 0.8},
        "filter_pleural_finding": {"min_area_mm2": 150.0, "min_peak_logit": 5.0},
    },
    excludes_normal=True,
)

FINDINGS: dict[str, FindingSpec] = {spec.key: spec for spec in (MASS, EFFUSION, PNEUMOTHORAX)}


def select_findings(channels: Iterable[str]) -> tuple[FindingSpec, ...]:
    """Return the built-in findings among a model's mask channels, in channel order.

    Args:
        channels: Channel names, as in model.json. Tissues and a user's findings are skipped.
    """
    return tuple(FINDINGS[name] for name in channels if name in FINDINGS)
