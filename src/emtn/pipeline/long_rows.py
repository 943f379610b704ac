"""A result as rows of lobes.csv and lesions.csv. docs/batch.md describes each column."""

from dataclasses import fields
from typing import Any

from emtn.core.lobes import LOBES, get_lobe_side
from emtn.measurements.lesions import Lesion
from emtn.pipeline.summary_row import extract_optional_columns, get_field

_DENSITY_FIELDS = (
    *("emphysema_percent", "laa950_percent", "laa910_percent", "laa856_percent", "perc15_hu"),
    *("well_aerated_percent", "haa_percent", "mass_g", "skewness", "kurtosis"),
)
# By column, the path of the field in result.json. `{}` stands for the lobe's key.
_LOBE_FIELD_PATHS = {
    "lung_ml": "lobes.{}.volumes_ml.lung",
    "ggo_ml": "lobes.{}.volumes_ml.ggo",
    "consolidation_ml": "lobes.{}.volumes_ml.consolidation",
    "ggo_percent": "lobes.{}.percent_of_lung.ggo",
    "consolidation_percent": "lobes.{}.percent_of_lung.consolidation",
    "opacity_percent": "lobes.{}.opacity_percent",
    "infection_rate_percent": "lobes.{}.infection_rate_percent",
    "score": "lobes.{}.score",
    "mean_hu": "lobes.{}.mean_hu.lung",
    "ggo_mean_hu": "lobes.{}.mean_hu.ggo",
    "consolidation_mean_hu": "lobes.{}.mean_hu.consolidation",
    **{name: f"density.lobes.{{}}.{name}" for name in _DENSITY_FIELDS},
    "vessel_ml": "vessels.lobes.{}.volume_ml",
    "bv5_percent": "vessels.lobes.{}.bv5_percent",
}
_CENTRE_COLUMNS = ("centre_x", "centre_y", "centre_z")

LOBE_COLUMNS = ("lobe", "side", *_LOBE_FIELD_PATHS)
LESION_COLUMNS = (
    "lesion",
    *(field.name for field in fields(Lesion) if field.name != "centre_voxel"),
    *_CENTRE_COLUMNS,
)


def extract_lobe_rows(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one row for each lobe measured in `document`, the content of a result.json."""
    return [
        {"lobe": lobe.key, "side": get_lobe_side(lobe)}
        | {
            column: get_field(document, path.format(lobe.key).split("."))
            for column, path in _LOBE_FIELD_PATHS.items()
        }
        | extract_optional_columns(document, ("lobes", lobe.key))
        for lobe in LOBES
        if get_field(document, ("lobes", lobe.key))
    ]


def extract_lesion_rows(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one row for each lesion in `document`, a parsed result.json, numbered from 1."""
    return [
        {"lesion": number}
        | {name: value for name, value in lesion.items() if name in LESION_COLUMNS}
        | dict(zip(_CENTRE_COLUMNS, lesion["centre_voxel"], strict=True))
        for number, lesion in enumerate(document["lesions"] or (), 1)
    ]
