"""The summary of a result for a terminal or a notebook."""

from collections.abc import Iterable
from html import escape

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.core.tissues import TISSUES
from emtn.measurements.result import Result
from emtn.outputs.text import (
    SIDES,
    describe_airways,
    describe_custom_diagnosis,
    describe_density,
    describe_emphysema,
    describe_findings,
    describe_fissures,
    describe_total_opacity,
    describe_vessels,
    format_amount,
    format_count,
    format_percent,
    format_probability,
    get_extent_name,
    get_extent_percent,
    list_qc_messages,
    list_warnings,
)
from emtn.storage.serialization import round_as_stored

_MAX_LISTED_KEY_SLICES = 6

SummaryRow = tuple[str, str]


def build_summary_rows(result: Result) -> list[SummaryRow]:
    """Return the summary of `result` as (label, text) rows. Rows without a value are omitted."""
    result = round_as_stored(result)  # a loaded result must give the same text
    diagnosis, scan = result.diagnosis, result.scan
    rows = [
        ("Diagnosis", diagnosis and diagnosis.headline),
        ("Reason", diagnosis and diagnosis.reason),
        *(("Finding", text) for text in describe_findings(result).values()),
        ("Probabilities", _format_probabilities(result)),
        ("Custom diagnosis", describe_custom_diagnosis(result)),
        (get_extent_name(result), _format_extent(result)),
        ("Opacity", describe_total_opacity(result)),
        ("Severity", diagnosis and f"{result.severity} ({result.severity_rule})"),
        ("CT score", diagnosis and _format_score(result)),
        ("Volumes", _format_volumes(result)),
        ("Emphysema", describe_emphysema(result)),
        ("Density", describe_density(result)),
        ("Airways", describe_airways(result)),
        ("Vessels", describe_vessels(result)),
        ("Visible fissures", describe_fissures(result)),
        ("Key slices", diagnosis and _format_key_slices(result)),
        ("Scan", f"{scan.name} ({format_count(scan.slice_count, 'slice')})"),
        ("Series", scan.series_choice),
        ("Mask", "supplied, not the model's" if result.mask_source == "supplied" else None),
        ("Supplied maps", ", ".join(name for name in result.supplied_maps or () if name != "mask")),
        *(("Quality flag", message) for message in list_qc_messages(result)),
        *(("Warning", warning) for warning in list_warnings(result)),
    ]
    return [(label, text) for label, text in rows if text]


def format_rows_html(rows: Iterable[SummaryRow]) -> str:
    """Format (label, text) `rows` as an HTML table for a notebook. The text is escaped."""
    style = 'style="text-align:left"'
    lines = (
        f"<tr><th {style}>{escape(label)}</th><td {style}>{escape(text)}</td></tr>"
        for label, text in rows
    )
    return f"<table>{''.join(lines)}</table>"


def _format_probabilities(result: Result) -> str | None:
    if result.diagnosis is None:
        return None
    return ", ".join(
        f"{label.display_name} {format_probability(result.diagnosis.probabilities[label])}"
        for label in DIAGNOSIS_CLASSES
    )


def _format_extent(result: Result) -> str:
    text = format_percent(get_extent_percent(result, result))
    if not result.sides:
        return text
    percents = {side: get_extent_percent(result, result.sides[side]) for side in SIDES}
    parts = [
        f"no {side} lung" if percent is None else f"{side} {format_percent(percent)}"
        for side, percent in percents.items()
    ]
    return f"{text} ({', '.join(parts)})"


def _format_score(result: Result) -> str | None:
    return None if result.ct_severity_score is None else f"{result.ct_severity_score} of 25"


def _format_volumes(result: Result) -> str:
    return ", ".join(
        f"{tissue.name} {format_amount(ml)} mL"
        for tissue in TISSUES
        if (ml := result.volumes_ml[tissue.key]) is not None
    )


def _format_key_slices(result: Result) -> str:
    indices = [str(key_slice.index) for key_slice in result.key_slices]
    text = ", ".join(indices[:_MAX_LISTED_KEY_SLICES])
    omitted_count = len(indices) - _MAX_LISTED_KEY_SLICES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
