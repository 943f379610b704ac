"""Reference labels, which may be partial: each voxel holds the set of tissues that it can be."""

from enum import IntEnum, IntFlag

import numpy as np


class PartialLabel(IntFlag):
    """A set of the four exclusive tissue classes. Arrays of these are uint8.

    Findings are not tissue classes: each has a `FindingLabel` mask of its own.
    """

    BACKGROUND = 1
    LUNG = 2  # without a lesion
    GGO = 4
    CONSOLIDATION = 8

    LESION = GGO | CONSOLIDATION
    INSIDE = LUNG | LESION
    NO_LESION = BACKGROUND | LUNG
    UNKNOWN = INSIDE | BACKGROUND

    def is_subset(self, labels: np.ndarray) -> np.ndarray:
        """Return True where a voxel is certainly one of these tissues.

        Args:
            labels: A uint8 array or tensor of `PartialLabel` values.
        """
        return labels & (~self).value == 0

    def intersects(self, labels: np.ndarray) -> np.ndarray:
        """Return True where a voxel can be one of these tissues.

        Args:
            labels: A uint8 array or tensor of `PartialLabel` values.
        """
        return labels & self.value != 0


class FindingLabel(IntEnum):
    """The values of a finding's reference mask."""

    ABSENT = 0
    PRESENT = 1
    UNKNOWN = 2


class MaskValue(IntEnum):
    """The values of a reference mask file."""

    BACKGROUND = 0
    LUNG = 1
    GGO = 2
    CONSOLIDATION = 3
    ANY_LESION = 4
    NO_LESION = 5
    UNKNOWN = 6  # not annotated, as is a slice that has no image in a directory of masks


MASK_VALUE_LABELS = {
    MaskValue.BACKGROUND: PartialLabel.BACKGROUND,
    MaskValue.LUNG: PartialLabel.LUNG,
    MaskValue.GGO: PartialLabel.GGO,
    MaskValue.CONSOLIDATION: PartialLabel.CONSOLIDATION,
    MaskValue.ANY_LESION: PartialLabel.LESION,
    MaskValue.NO_LESION: PartialLabel.NO_LESION,
    MaskValue.UNKNOWN: PartialLabel.UNKNOWN,
}
