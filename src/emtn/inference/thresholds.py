"""A model's settings by stage. Post-processing parameters are in its step list."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.inference.calibration import Calibration
from emtn.postprocessing.registry import StepConfig


@dataclass(frozen=True, kw_only=True)
class PreprocessingSettings:
    """`preprocessing` in model.json."""

    slab_mm: float  # thin slices are averaged up to this thickness; 0 disables averaging


@dataclass(frozen=True, kw_only=True)
class DiagnosisThresholds:
    """`thresholds` in model.json. A new field's default must leave stored models unchanged."""

    min_probability: float  # of pneumonia, to report it as present
    max_normal_rate_percent: float  # a higher lesion percentage contradicts a normal class
    min_kind_rate_percent: float  # below this lesion percentage, the etiology is indeterminate
    min_bag_lung_share: float  # lung fraction of a slab, for the classifier to receive it
    min_illness_rate_percent: float = 2  # below this lesion percentage, pneumonia is uncertain
    min_normal_probability: float = 0.65
    min_covid19_probability: float = 0.65
    min_other_probability: float = 0.65
    kind_fade_rate_percent: float = 0  # below this lesion percentage, etiology log-odds shrink

    def with_calibration(self, calibration: Calibration | None) -> DiagnosisThresholds:
        """Return a copy with the thresholds that were fitted with `calibration`."""
        fitted = calibration.thresholds if calibration else {}
        return replace(self, **{name: fitted[name] for name in FITTED_THRESHOLDS if name in fitted})

    def select_etiology(self, probabilities: Mapping[str, float]) -> tuple[DiagnosisClass, float]:
        """Return the top etiology in `probabilities`, and the probability that it requires."""
        required = {
            DiagnosisClass.COVID19: self.min_covid19_probability,
            DiagnosisClass.PNEUMONIA: self.min_other_probability,
        }
        return max(required.items(), key=lambda item: probabilities[item[0]])


FITTED_THRESHOLDS = (
    "min_normal_probability",
    "min_covid19_probability",
    "min_other_probability",
    "min_kind_rate_percent",
    "kind_fade_rate_percent",
)

# The settings of a new export. Thicker slabs are faster, but blur lesions.
DEFAULT_PREPROCESSING = PreprocessingSettings(slab_mm=3.2)
DEFAULT_THRESHOLDS = DiagnosisThresholds(
    min_probability=0.65,
    max_normal_rate_percent=0.3,  # a few small COVID-19 lesions occupy 0.45%
    min_kind_rate_percent=2.0,  # training cohorts have few patients below it
    min_bag_lung_share=0.002,  # about 1.5 cm²
    min_illness_rate_percent=0.7,
)


@dataclass(frozen=True, kw_only=True)
class ReportedThresholds(DiagnosisThresholds):
    """`model.thresholds` in result.json: the settings of all stages under their documented keys.

    A parameter of a step that the model does not list is 0 where that value disables the step,
    and None otherwise.
    """

    slab_mm: float = 0
    smoothing_mm: float = 0
    main_lung_share: float | None = None
    sure_lung_logit: float | None = None
    sure_lesion_logit: float | None = None
    blur_mm: float = 0
    dome_step_mm: float = 0
    sure_mass_logit: float | None = None
    sure_effusion_logit: float | None = None
    effusion_edge_logit: float = 0

    @classmethod
    def from_stages(
        cls,
        preprocessing: PreprocessingSettings,
        postprocessing: Iterable[StepConfig],
        diagnosis: DiagnosisThresholds,
    ) -> ReportedThresholds:
        """Flatten a model's `preprocessing`, `postprocessing` and `diagnosis` settings."""
        values = vars(diagnosis) | vars(preprocessing)
        for step in postprocessing:
            for parameter, value in step.parameters.items():
                key = _REPORTED_KEYS.get((step.name, parameter), "").format(finding=step.finding)
                if key in cls.__dataclass_fields__:
                    values[key] = value
        return cls(**values)


_REPORTED_KEYS = {
    ("smooth_logits", "sigma_mm"): "smoothing_mm",
    ("remove_extrapulmonary_components", "min_size_fraction"): "main_lung_share",
    ("remove_extrapulmonary_components", "min_mean_logit"): "sure_lung_logit",
    ("filter_lesions", "min_peak_logit"): "sure_lesion_logit",
    ("remove_partial_volume_artifacts", "max_thickness_mm"): "blur_mm",
    ("remove_diaphragm_false_positives", "max_spacing_mm"): "dome_step_mm",
    ("filter_finding_components", "min_peak_logit"): "sure_{finding}_logit",
    ("filter_pleural_finding", "min_peak_logit"): "sure_{finding}_logit",
    ("extend_finding", "edge_logit"): "{finding}_edge_logit",
}
