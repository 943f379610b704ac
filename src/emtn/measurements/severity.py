"""The severity levels of the paper's figure 9, extended to cover every input."""

from enum import StrEnum

# The rule that applies when the diagnosis is negative, whatever the mask contains.
NO_PNEUMONIA_RULE = "no pneumonia was found"
ONLY_FOCAL_RULE = "focal lesions are not graded, and there is no other lesion"

_SEVERE_PERCENT = 40
_INTERMEDIATE_PERCENT = 5
_MULTIFOCAL_PERCENT = 3
_MULTIFOCAL_GGO_COUNT = 3


class Severity(StrEnum):
    NONE = "none"
    MILD = "mild"
    INTERMEDIATE = "intermediate"
    SEVERE = "severe"


def grade_severity(
    rate_percent: float, lesion_count: int, ggo_lesion_count: int
) -> tuple[Severity, str]:
    """Return the severity level and a description of the rule that gave it.

    Args:
        rate_percent: The infection rate of both lungs, from 0 to 100.
        lesion_count: The number of lesions that are not focal.
        ggo_lesion_count: The number of those that are more than half GGO.
    """
    if rate_percent > _SEVERE_PERCENT:
        return Severity.SEVERE, "more than 40% of the lung is affected"
    if rate_percent >= _INTERMEDIATE_PERCENT:
        return Severity.INTERMEDIATE, "from 5% to 40% of the lung is affected"
    if ggo_lesion_count >= _MULTIFOCAL_GGO_COUNT and rate_percent >= _MULTIFOCAL_PERCENT:
        return Severity.INTERMEDIATE, "from 3% to 5% is affected, in three or more GGO lesions"
    if lesion_count and rate_percent < _MULTIFOCAL_PERCENT:
        return Severity.MILD, "under 3% of the lung is affected"
    if lesion_count:
        return Severity.MILD, "under 5% is affected, in fewer than three GGO lesions"
    return Severity.NONE, "no lesion reaches about 6 mm across"
