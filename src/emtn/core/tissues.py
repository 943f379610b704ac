"""The classes of the tissue mask. `partial_labels` has the reference labels used in training."""

from typing import TYPE_CHECKING

from emtn.core.label_map import CodedConcept, SegmentDescription

if TYPE_CHECKING:
    import numpy as np

# The colours are from Okabe and Ito's palette for colour-blind readers, and differ in lightness.
LUNG = SegmentDescription(
    "lung", "Lung", 1, (86, 180, 233), CodedConcept("39607008", "SCT", "Lung")
)
GGO = SegmentDescription(
    "ggo", "GGO", 2, (240, 228, 66), CodedConcept("112120", "DCM", "Ground glass opacity"), True
)
CONSOLIDATION = SegmentDescription(
    "consolidation",
    "Consolidation",
    3,
    (213, 94, 0),
    CodedConcept("95436008", "SCT", "Lung consolidation"),
    True,
)

# The classes of mask.nii.gz. There LUNG excludes lesions; in measurements it includes them.
TISSUES = (LUNG, GGO, CONSOLIDATION)
LESIONS = (GGO, CONSOLIDATION)


def get_lung_mask(mask: np.ndarray) -> np.ndarray:
    """Return where the tissue mask `mask` is lung, including lesions."""
    return mask >= LUNG.value


def get_lesion_mask(mask: np.ndarray) -> np.ndarray:
    """Return where the tissue mask `mask` is GGO or consolidation."""
    return mask >= GGO.value
