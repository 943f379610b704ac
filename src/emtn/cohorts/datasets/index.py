"""The result of indexing a data set."""

from dataclasses import dataclass, field
from pathlib import Path

from emtn.cohorts.cohort import Case
from emtn.core.user_findings import UserFinding


@dataclass
class DatasetIndex:
    """The cases found in a data set's directory.

    Attributes:
        layout: The name of the detected directory layout.
        cases: The usable scans.
        dropped: Each excluded path, with the reason.
        masks: Converted masks by file name, to be written beside the cohort file.
        findings: The labels that are findings of the user's own.
    """

    layout: str
    cases: list[Case] = field(default_factory=list)
    dropped: list[tuple[Path, str]] = field(default_factory=list)
    masks: dict[str, bytes] = field(default_factory=dict)
    findings: tuple[UserFinding, ...] = ()
