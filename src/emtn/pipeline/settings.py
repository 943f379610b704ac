"""The settings of a scan job. Parent processes import this module, so it has no heavy imports."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class AnalysisSettings:
    """Everything besides the input files that determines a result.

    Attributes:
        model: A model directory, or None for the bundled model.
        device: "cpu" (int8), "cpu-float" or "cuda".
        diagnosis: If False, results have no diagnosis or severity.
        trust_header: If True, the orientation in the header is never corrected.
        emphysema_threshold: The upper limit of emphysema, in HU.
        laa_thresholds: Limits in HU of further low-attenuation areas to report.
    """

    model: Path | None = None
    device: str = "cpu"
    diagnosis: bool = True
    trust_header: bool = False
    emphysema_threshold: int = -950
    laa_thresholds: tuple[int, ...] = ()
