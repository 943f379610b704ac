"""Training settings: one typed TOML file, saved with the run. See docs/training.md."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from emtn.cohorts.cohort import raise_validation_errors
from emtn.core.errors import InputError
from emtn.networks.architecture import PresetName
from emtn.networks.registry import NetworkName
from emtn.preprocessing.roi import RoiMode

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")

Selection = Literal["random", "front", "middle", "back"]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class AugmentationSettings(_Table):
    """A `Fraction` is a probability per slice. Intensities are in units of 1,000 HU."""

    crop_std: NonNegative = 0.035  # of each box edge, as a fraction of the box
    rotation_std_degrees: NonNegative = 6
    elastic_std: NonNegative = 0.012  # as a fraction of the box
    roll: Fraction = 0.06  # rotation by up to 45 degrees
    quarter_turn: Fraction = 0.07
    body_view: Fraction = 0.12  # the view on which the lungs are localized
    single_lung: Fraction = 0.03
    small_field_of_view: Fraction = 0.03
    thick_slab: Fraction = 0.3  # a negative slice averaged with its neighbor
    expiration: Fraction = 0.2
    emphysema: Fraction = 0.08
    coarsen_bags: Fraction = 0.85  # to `diagnosis_pixels`
    low_resolution: Fraction = 0.15
    blur: Fraction = 0.15
    sharpen: Fraction = 0.38
    noise: Fraction = 0.6
    max_noise_std: NonNegative = 0.11
    air_offset_std: NonNegative = 0.02
    gamma_std: NonNegative = 0.06
    saturated_window: Fraction = 0.22


class SynthesisSettings(_Table):
    """Probability of each synthetic finding, per eligible slice that is drawn for its mask."""

    diffuse_opacity: Fraction = 0.1
    airless_lung: Fraction = 0.04
    dense_lesions: Fraction = 0.1
    pasted_mass: Fraction = 0.15
    smooth_mass: Fraction = 0.06
    effusion: Fraction = 0.07
    pneumothorax: Fraction = 0.06
    gas: Fraction = 0.1
    non_chest: Fraction = 0.04


class LossSettings(_Table):
    """Weights of the loss terms. Each finding's Dice weight is in its `FindingSpec`."""

    cross_entropy: NonNegative = 2
    lung_dice: NonNegative = 0.5
    lesion_dice: NonNegative = 0.7
    lesion_type_dice: NonNegative = 0.15  # for GGO and for consolidation
    presence: NonNegative = 0.1
    extent: NonNegative = 2
    rotation: NonNegative = 0.05
    attention_guidance: NonNegative = 0.2
    etiology_neutrality: NonNegative = 0.05
    pseudo_label: Fraction = 0.5  # relative to a reference label
    unannotated_finding: Fraction = 0.3  # as a negative, where no reference covers a finding


class Settings(_Table):
    """The settings of one run. Field names are stored keys."""

    network: NetworkName = "emtn"
    preset: PresetName = "compact"
    image_size: Annotated[int, Field(ge=64, multiple_of=64)] = 256
    region: RoiMode = "body"
    lesion_guided: bool = True
    start_from: str = ""
    encoder: str = ""
    encoder_weights: str = ""
    teacher: str = ""
    lesion_logit_offset: NonNegative = 0
    learn_findings: bool = True
    min_class_probability: Fraction = 0.8

    hold_out: NonNegativeInt | Literal["7:2:1", "none"] = 0
    seed: NonNegativeInt = 0

    bags_per_step: NonNegativeInt = 3
    bag_size: PositiveInt = 12
    selection: Selection = "random"
    mask_slices_per_step: NonNegativeInt = 12
    mask_source_weights: dict[str, Positive] = {}
    diagnosis_sources: list[str] = []
    diagnosis_source_weights: dict[str, Positive] = {}
    diagnosis_pixels: NonNegativeInt = 0
    lesion_only_sources: list[str] = []
    clear_padding: NonNegativeInt = 15
    balanced: bool = True
    augment: bool = True
    paste_lesions: Fraction = 0.3
    transplant_lesions: Fraction = 0
    relabel_at: list[Fraction] = []

    epochs: PositiveInt = 20
    steps_per_epoch: NonNegativeInt = 200
    validation_steps: NonNegativeInt = 20
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    learning_rate: Positive = 2e-3
    finding_learning_rate: Positive = 4e-3
    encoder_learning_rate_factor: Positive = 1
    weight_decay: NonNegative = 0.05
    schedule: Literal["linear", "step"] = "linear"
    warmup_fraction: Annotated[float, Field(gt=0, le=1)] = 0.03
    task_weights: Literal["learned"] | tuple[Positive, Positive] = "learned"
    slice_supervision: bool = True
    label_smoothing: Fraction = 0.03
    mask_loss: Literal["weighted", "paper"] = "weighted"

    augmentation: AugmentationSettings = AugmentationSettings()
    synthesis: SynthesisSettings = SynthesisSettings()
    loss: LossSettings = LossSettings()

    def with_changes(self, **changes: Any) -> Settings:
        """Return a validated copy.

        Args:
            changes: Values by key. A key of a table is written `table.key`, or given as a dict.

        Raises:
            InputError: A key is unknown or a value is invalid.
        """
        values = self.model_dump(exclude_unset=True)
        for key, value in changes.items():
            name, _, table_key = key.partition(".")
            value = {table_key: value} if table_key else value
            if isinstance(getattr(self, name, None), _Table) and isinstance(value, dict):
                value = values.get(name, {}) | value
            values[name] = value
        try:
            return Settings.model_validate(values)
        except ValidationError as error:
            messages = {}
            for problem in reversed(error.errors()):
                is_in_table = isinstance(getattr(self, str(problem["loc"][0]), None), _Table)
                key = ".".join(map(str, problem["loc"][: 1 + is_in_table]))
                messages[key] = f"{key} = {problem['input']!r}: {problem['msg'].lower()}"
            raise_validation_errors("settings", list(messages.values()))
            raise

    def to_toml(self) -> str:
        """Return every setting as TOML."""
        return tomli_w.dumps(self.model_dump())


def load_settings(
    recipe: str | Path, released_recipes: Mapping[str, dict[str, Any]] | None = None
) -> Settings:
    """Load a recipe.

    Args:
        recipe: The name of a built-in recipe, or a TOML file. A file's `recipe` key names a
            built-in recipe to start from.
        released_recipes: Values that replace built-in recipes, by name, when resuming a run of
            an earlier release.

    Raises:
        InputError: The recipe does not exist or is invalid.
    """
    if released_recipes and recipe in released_recipes:
        return Settings().with_changes(**released_recipes[str(recipe)])
    names = sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))
    path = RECIPE_DIRECTORY / f"{recipe}.toml" if recipe in names else Path(recipe)
    if not path.is_file():
        raise InputError(f"{str(recipe)!r} is neither a file nor a recipe ({', '.join(names)})")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    base_name = values.pop("recipe", None)
    if base_name is not None and base_name not in names:
        raise InputError(f"{path}: recipe = {base_name!r} is not one of {', '.join(names)}")
    base = load_settings(base_name, released_recipes) if base_name else Settings()
    return base.with_changes(**values)
