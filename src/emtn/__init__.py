"""Diagnosis, lesion masks and severity from a chest CT."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from emtn.core.errors import DifferentPatientsError, EmtnError, InputError, NoLungsError
from emtn.core.notices import EmtnWarning, Notice
from emtn.version import __version__

if TYPE_CHECKING:
    from emtn.api.analysis import Analysis, analyze, load
    from emtn.api.follow_up import FollowUp, compare, load_comparison
    from emtn.batches.runner import batch
    from emtn.batches.summary import Summary
    from emtn.core.label_map import LabelMap
    from emtn.longitudinal.comparison import Comparison
    from emtn.measurements.result import Result
    from emtn.pipeline.summary_row import Row

# ONNX Runtime reads this once, on import, so it must be set before any submodule is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Imported on first access, so that `emtn --help` does not import NumPy.
_MODULE_BY_NAME = {
    "Analysis": "api.analysis",
    "Comparison": "longitudinal.comparison",
    "FollowUp": "api.follow_up",
    "LabelMap": "core.label_map",
    "Result": "measurements.result",
    "Row": "pipeline.summary_row",
    "Summary": "batches.summary",
    "analyze": "api.analysis",
    "batch": "batches.runner",
    "compare": "api.follow_up",
    "load": "api.analysis",
    "load_comparison": "api.follow_up",
}

__all__ = [
    "Analysis",
    "Comparison",
    "DifferentPatientsError",
    "EmtnError",
    "EmtnWarning",
    "FollowUp",
    "InputError",
    "LabelMap",
    "NoLungsError",
    "Notice",
    "Result",
    "Row",
    "Summary",
    "__version__",
    "analyze",
    "batch",
    "compare",
    "load",
    "load_comparison",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'emtn' has no attribute {name!r}")
    return getattr(import_module(f"emtn.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
