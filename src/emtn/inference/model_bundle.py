"""A model directory: its ONNX graphs and model.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, DiagnosisClass
from emtn.core.errors import InputError
from emtn.core.logits import NESTED_CHANNELS
from emtn.core.user_classes import UserClassifier
from emtn.core.user_findings import UserFinding, is_valid_finding_key
from emtn.inference.calibration import Calibration
from emtn.inference.embedding_model import EmbeddingModel
from emtn.inference.lesion_features import FEATURE_NAMES
from emtn.inference.thresholds import (
    FITTED_THRESHOLDS,
    DiagnosisThresholds,
    PreprocessingSettings,
    ReportedThresholds,
)
from emtn.postprocessing.registry import StepConfig, validate_steps
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.preprocessing.roi import RoiMode
from emtn.storage.migrations.model import (
    MODEL_MIGRATIONS,
    normalize_legacy_model,
)
from emtn.storage.output_directory import lock_directory
from emtn.storage.serialization import Document, read_record, to_json

FORMAT_VERSION = len(MODEL_MIGRATIONS) + 1
BUNDLED_MODEL_DIRECTORY = Path(__file__).parents[1] / "models/bundled"

INFO_FILE = "model.json"
SLICES_GRAPH = "slices.onnx"
INT8_SLICES_GRAPH = "slices-int8.onnx"
BAG_GRAPH = "bag.onnx"
GRADIENT_GRAPH = "gradient.onnx"
USER_CLASSIFIER_GRAPH = "user-classifier.onnx"
WEIGHTS_FILE = "weights.safetensors"


@dataclass(frozen=True)
class IntensityScale:
    """The uint8 levels at which the network expects air and water."""

    air: int
    water: int


INTENSITY_SCALE = IntensityScale(air=0, water=WATER_LEVEL)


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The content of model.json."""

    name: str
    id: str  # digest of the weights and the calibration
    classes: tuple[DiagnosisClass, ...]  # in the order of the bag classifier's logits
    channels: tuple[str, ...]  # in the order of the mask logits
    preset: str
    architecture: dict[str, Any]
    image_size: int
    region: RoiMode
    intensity: IntensityScale
    preprocessing: PreprocessingSettings
    postprocessing: tuple[StepConfig, ...]
    thresholds: DiagnosisThresholds
    temperatures: tuple[float, ...] | None  # for presence and etiology; None if uncalibrated
    cue_weights: dict[str, dict[str, float]] = field(default_factory=dict)  # see `Calibration`
    embedding_model: EmbeddingModel | None = None  # likewise
    usual_lung_logit: float  # median positive lung logit on training slices
    trained_on: list[str]  # scan fingerprints
    parent_name: str | None = None  # of the model that a fine-tune started from
    fine_tuned_on: list[str] | None = None  # the part of `trained_on` that the fine-tune itself saw
    findings: tuple[UserFinding, ...] = ()  # the last channels
    user_classifier: UserClassifier | None = None

    @property
    def calibration(self) -> Calibration | None:
        if not self.temperatures:
            return None
        fitted = {name: getattr(self.thresholds, name) for name in FITTED_THRESHOLDS}
        return Calibration(self.temperatures, self.cue_weights, fitted, self.embedding_model)

    @property
    def weighted_feature_names(self) -> set[str]:
        return {name for weights in self.cue_weights.values() for name in weights}

    @property
    def lesion_logit_offset(self) -> float:
        """The `offset` of the step `shift_lesion_logits`, or 0 without it."""
        shifts = (step for step in self.postprocessing if step.name == "shift_lesion_logits")
        return sum(step.parameters["offset"] for step in shifts)

    @property
    def reported_thresholds(self) -> ReportedThresholds:
        return ReportedThresholds.from_stages(
            self.preprocessing, self.postprocessing, self.thresholds
        )

    def to_dict(self) -> Document:
        """Return the content of model.json in the current format."""
        return {"format_version": FORMAT_VERSION} | to_json(self)


@dataclass(frozen=True)
class ModelBundle:
    """A validated model directory."""

    path: Path
    info: ModelInfo
    # The settings for cache digests. For an unchanged model.json they are equal across releases.
    signature: Document = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def open(cls, location: str | Path | None) -> ModelBundle:
        """Read and validate model.json, migrating an older format in memory.

        Args:
            location: A model directory, or None for the bundled model.

        Raises:
            InputError: If a file is missing or damaged, or a setting is unsupported.
        """
        path = BUNDLED_MODEL_DIRECTORY if location is None else Path(location)
        if (path / "run.json").exists():
            raise InputError(f"{path} is a training run; create a model from it with `emtn export`")
        with lock_directory(path):
            for name in (INFO_FILE, SLICES_GRAPH, INT8_SLICES_GRAPH, BAG_GRAPH, GRADIENT_GRAPH):
                if not (path / name).is_file():
                    raise InputError(f"{path} is not a model directory: {name} is missing")
            info = read_record(ModelInfo, path / INFO_FILE, MODEL_MIGRATIONS)
            document = json.loads((path / INFO_FILE).read_bytes())
        try:
            _validate_info(info)
        except InputError as error:
            raise InputError(f"{path / INFO_FILE}: {error}") from error
        is_legacy = document["format_version"] <= 2
        return cls(path, info, normalize_legacy_model(document) if is_legacy else document)

    def read_files(self) -> dict[str, bytes]:
        """Return the content of the model's files, by name."""
        graphs = (SLICES_GRAPH, INT8_SLICES_GRAPH, BAG_GRAPH, GRADIENT_GRAPH, USER_CLASSIFIER_GRAPH)
        with lock_directory(self.path):
            paths = [self.path / name for name in (*graphs, WEIGHTS_FILE, INFO_FILE)]
            return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _validate_info(info: ModelInfo) -> None:
    keys = [finding.key for finding in info.findings]
    for name, is_supported in (
        ("classes", info.classes == DIAGNOSIS_CLASSES),
        ("channels", info.channels[: len(NESTED_CHANNELS)] == NESTED_CHANNELS),
        ("findings", all(is_valid_finding_key(key) and key in info.channels for key in keys)),
        ("intensity", info.intensity == INTENSITY_SCALE),
        ("cue_weights", info.weighted_feature_names <= FEATURE_NAMES),
        ("temperatures", not info.temperatures or _are_valid_temperatures(info.temperatures)),
    ):
        if not is_supported:
            raise InputError(f"unsupported value for {name}: {json.dumps(info.to_dict()[name])}")
    validate_steps(info.postprocessing, info.channels)


def _are_valid_temperatures(values: Sequence[float]) -> bool:
    return len(values) == 2 and min(values) > 0
