"""The registry of post-processing steps, and the execution of a model's step list."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from emtn.core.components import MIN_LESION_MM2
from emtn.core.errors import InputError
from emtn.core.findings import select_findings
from emtn.core.logits import NESTED_CHANNELS
from emtn.postprocessing import enclosed_masses, steps


class Stage(Enum):
    """When a step runs. Within a stage, steps run in the order of model.json."""

    SLAB = auto()  # on each slab after the network; called with its logits and its image
    VOLUME = auto()  # on all slabs, before classification; called with a `PostprocessingContext`


@dataclass(frozen=True)
class StepConfig:
    """One entry of `postprocessing` in model.json."""

    name: str  # a key of `STEPS`
    finding: str | None = None  # the channel that the step applies to, if it takes one
    parameters: dict[str, float] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of the step's function."""
        return {**self.parameters, **({} if self.finding is None else {"finding": self.finding})}


@dataclass(frozen=True)
class Step:
    """A registered step. A new export lists it if it has `defaults`, or a finding names it."""

    function: Callable[..., None]
    stage: Stage = Stage.VOLUME
    defaults: Mapping[str, float] | None = None


# In the order in which a new export lists them.
STEPS = {
    step.function.__name__: step
    for step in (
        Step(steps.fill_air_holes, Stage.SLAB, {}),
        Step(steps.smooth_logits, defaults={"sigma_mm": 2.5}),
        Step(steps.shift_lesion_logits),
        Step(steps.merge_bullae_into_lung),
        Step(
            steps.remove_extrapulmonary_components,
            defaults={"min_size_fraction": 0.1, "min_mean_logit": 2.5},
        ),
        Step(enclosed_masses.fill_enclosed_finding),
        Step(enclosed_masses.fill_round_holes),
        Step(steps.remove_diaphragm_false_positives),
        Step(
            steps.filter_lesions, defaults={"min_area_mm2": MIN_LESION_MM2, "min_peak_logit": 2.0}
        ),
        Step(
            steps.remove_partial_volume_artifacts,
            defaults={"max_thickness_mm": 7.0, "keep_mass_logit": 4.0},
        ),
        Step(steps.merge_consolidation_rims, defaults={}),
        Step(steps.filter_finding_components),
        Step(steps.filter_pleural_finding),
        Step(steps.extend_finding),
    )
}


def get_default_steps(
    channels: tuple[str, ...], lesion_logit_offset: float = 0
) -> tuple[StepConfig, ...]:
    """Return the step list of a new export: the common steps, and those of its findings.

    Args:
        channels: The names of the model's mask channels.
        lesion_logit_offset: Widens the lesions. Their minimum peak logit rises with it.
    """
    configs = []
    for name, step in STEPS.items():
        if step.function is steps.shift_lesion_logits and lesion_logit_offset:
            configs.append(StepConfig(name, parameters={"offset": lesion_logit_offset}))
        if step.defaults is not None:
            parameters = dict(step.defaults)
            if step.function is steps.filter_lesions:
                parameters["min_peak_logit"] += lesion_logit_offset
            configs.append(StepConfig(name, parameters=parameters))
        configs += [
            StepConfig(name, spec.key, dict(spec.postprocessing[name]))
            for spec in select_findings(channels)
            if name in spec.postprocessing
        ]
    return tuple(configs)


def validate_steps(configs: Iterable[StepConfig], channels: tuple[str, ...]) -> None:
    """Check the steps `configs` against the registry and against a model's `channels`.

    Raises:
        InputError: For an unknown step or finding, or a missing or unknown parameter.
    """
    findings = list(channels[len(NESTED_CHANNELS) :])
    for config in configs:
        if config.name not in STEPS:
            raise InputError(
                f"unknown postprocessing step {config.name!r}; expected one of {', '.join(STEPS)}"
            )
        parameters = inspect.signature(STEPS[config.name].function).parameters.values()
        expected = sorted(
            item.name
            for item in parameters
            if item.kind is item.KEYWORD_ONLY
            and (item.default is item.empty or item.name in config.arguments)
        )
        if (actual := sorted(config.arguments)) != expected:
            raise InputError(
                f"postprocessing step {config.name!r} takes the parameters {expected}, got {actual}"
            )
        if "finding" in expected and config.arguments["finding"] not in findings:
            raise InputError(
                f"postprocessing step {config.name!r} has finding={config.arguments['finding']!r}, "
                f"but the model's findings are {findings}"
            )


def run_steps(configs: Iterable[StepConfig], stage: Stage, *inputs: object) -> None:
    """Run the steps of `configs` that belong to `stage`, in order and in place on `inputs`."""
    for config in configs:
        step = STEPS[config.name]
        if step.stage is stage:
            step.function(*inputs, **config.arguments)
