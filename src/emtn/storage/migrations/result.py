"""Migrations of result.json."""

from emtn.storage.migrations.model import FORMAT_1_THRESHOLD_VALUES
from emtn.storage.serialization import Document

# The code of each format 1 warning, by the start of its message.
_FORMAT_1_NOTICE_CODES = {
    "This is a synthetic": "synthetic",
    "The values are grey": "grey_levels",
    "The values were read as": "offset_values",
    "Slices are missing": "missing_slices",
    "The slice steps are uneven": "uneven_steps",
    "The given spacing": "spacing_ignored",
    "The scan covers only": "partly_covered",
    "The spacing is unknown": "no_spacing",
    "The spacing is exactly": "default_spacing",
    "Slices are ": "coarse_slices",
    "This model's probabilities": "uncalibrated",
    "The source has no valid": "substituted_uids",
}
# Format 1 did not store its thresholds. These are its values, under the keys of format 2.
FORMAT_1_THRESHOLDS = {key: float(value) for key, value in FORMAT_1_THRESHOLD_VALUES.items()}
_FORMAT_2_ETIOLOGY_HEADLINES = {
    "covid19": "Pneumonia, most like COVID-19",
    "pneumonia": "Pneumonia, most like a kind other than COVID-19",
}
_FORMAT_2_PRESENCE_HEADLINES = {
    "present": "Pneumonia, kind undetermined",
    "absent": "No pneumonia found",
    "uncertain": "Uncertain whether there is pneumonia",
}


def _migrate_format_1(result: Document) -> Document:
    """Add the thresholds, the presence of pneumonia, the headline and the notice codes."""
    diagnosis, presence = result["diagnosis"], _classify_format_1_presence(result)
    headline = _FORMAT_2_ETIOLOGY_HEADLINES.get(
        diagnosis["label"], _FORMAT_2_PRESENCE_HEADLINES[presence]
    )
    return result | {
        "model": result["model"] | {"thresholds": dict(FORMAT_1_THRESHOLDS)},
        "diagnosis": diagnosis | {"pneumonia": presence, "headline": headline},
        "notices": [
            {"code": _get_format_1_notice_code(message), "message": message}
            for message in result["warnings"]
        ],
    }


def _classify_format_1_presence(result: Document) -> str:
    """Apply the presence rule of format 2 with the thresholds of format 1."""
    thresholds = FORMAT_1_THRESHOLDS
    normal_probability = result["diagnosis"]["probabilities"]["normal"]
    lesion_percent = result["infection_rate_percent"] if result["lesion_count"] else 0
    if normal_probability >= thresholds["min_normal_probability"]:
        return "uncertain" if lesion_percent > thresholds["max_normal_rate_percent"] else "absent"
    is_present = (
        1 - normal_probability >= thresholds["min_probability"]
        and lesion_percent >= thresholds["min_illness_rate_percent"]
    )
    return "present" if is_present else "uncertain"


def _get_format_1_notice_code(message: str) -> str:
    codes = (code for prefix, code in _FORMAT_1_NOTICE_CODES.items() if message.startswith(prefix))
    return next(codes, "other")


def _migrate_format_2(result: Document) -> Document:
    """Add `opacity_percent`, which is what `infection_rate_percent` meant until format 3.

    The stored rate, severity and scores are kept, so they still include any focal lesion.
    """
    migrated = _add_opacity_percent(result)
    for key in ("sides", "lobes"):
        if regions := result.get(key):
            migrated[key] = {name: _add_opacity_percent(region) for name, region in regions.items()}
    return migrated


def _add_opacity_percent(region: Document) -> Document:
    return region | {"opacity_percent": region["infection_rate_percent"]}


MIGRATIONS = (_migrate_format_1, _migrate_format_2)
