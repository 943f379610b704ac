"""The sentences of a diagnosis: its headline, and the text of each reason code."""

from collections.abc import Mapping

from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.diagnosis.records import LesionSummary, Pneumonia, ReasonCode
from emtn.inference.thresholds import DiagnosisThresholds

_PRESENCE_HEADLINES = {
    Pneumonia.PRESENT: "Pneumonia, kind undetermined",
    Pneumonia.ABSENT: "No pneumonia found",
    Pneumonia.UNCERTAIN: "Uncertain whether there is pneumonia",
}
_ETIOLOGY_HEADLINES = {
    DiagnosisClass.COVID19: "Pneumonia, most like COVID-19",
    DiagnosisClass.PNEUMONIA: "Pneumonia, most like a kind other than COVID-19",
}
_PARTIAL_COVERAGE_HEADLINE = "Lungs only partly covered: pneumonia not ruled out"
_REASON_TEMPLATES = {
    ReasonCode.LOW_PRESENCE_CONFIDENCE: "The model is unsure whether there is pneumonia.",
    ReasonCode.LESIONS_WITHOUT_PNEUMONIA: (
        "The model found no pneumonia, but the mask marks {summary.rate_percent:.1f}% as lesion."
    ),
    ReasonCode.PNEUMONIA_WITHOUT_LESIONS: (
        "The scan was judged to show pneumonia, but the mask has no lesion{focal_exception}."
    ),
    ReasonCode.PARTIAL_COVERAGE: (
        "No pneumonia was found, but part of the lungs lies outside the scan."
    ),
    ReasonCode.AIRLESS_LUNG: (
        "No pneumonia was found in the aerated lung, but airless lung could not be assessed."
    ),
    ReasonCode.LOW_EXTENT_FOR_PRESENCE: (
        "The scan was judged abnormal, but lesions fill under "
        "{thresholds.min_illness_rate_percent:g}% of the lung: too little to tell pneumonia from "
        "another cause."
    ),
    ReasonCode.FOCAL_LESION: (
        "No pneumonia was found, but the scan is not clear: it has a focal lesion."
    ),
    ReasonCode.OTHER_FINDING: "No pneumonia was found, but the scan shows a {findings}.",
    ReasonCode.LOW_EXTENT_FOR_ETIOLOGY: (
        "Lesions fill under {thresholds.min_kind_rate_percent:g}% of the lung: too little to tell "
        "COVID-19 from another pneumonia."
    ),
    ReasonCode.ATYPICAL_LESIONS: (
        "The lesions differ from those that the model was trained on, so they may have another "
        "cause than pneumonia."
    ),
    ReasonCode.LOW_ETIOLOGY_CONFIDENCE: (
        "The model is unsure of the kind: '{etiology}' is the likelier, but is named only from "
        "{min_probability:.0%}."
    ),
}


def format_headline(label: DiagnosisClass, pneumonia: Pneumonia, summary: LesionSummary) -> str:
    """Return the impression. Other abnormalities come first unless pneumonia is present.

    Args:
        label: The diagnosis class. An etiology selects the headline.
        pneumonia: The presence of pneumonia, which selects the headline otherwise.
        summary: The source of the other abnormalities: findings, airless lung and focal lesions.
    """
    headline = _ETIOLOGY_HEADLINES.get(label) or _PRESENCE_HEADLINES[pneumonia]
    if pneumonia is Pneumonia.UNCERTAIN and summary.is_partly_covered and not summary.lesion_count:
        headline = _PARTIAL_COVERAGE_HEADLINE
    abnormalities = _list_finding_names(summary)
    if summary.has_airless_lung:
        abnormalities.append("airless lung")
    if summary.focal_diameters_mm:
        abnormalities.append(_describe_focal_lesions(summary))
    if not abnormalities:
        return headline
    others = "; ".join(abnormalities)
    if pneumonia is Pneumonia.PRESENT:
        return f"{headline}; {others}"
    return f"{others[0].upper()}{others[1:]}; {headline[0].lower()}{headline[1:]}"


def format_reason(
    code: ReasonCode,
    probabilities: Mapping[str, float],
    summary: LesionSummary,
    thresholds: DiagnosisThresholds,
) -> str:
    """Return the sentence for `code`, with the values that the rule compared.

    Args:
        code: The rule that applied.
        probabilities: The probability of each diagnosis class.
        summary: The measurements that the rule tested.
        thresholds: The model's decision thresholds.
    """
    etiology, min_probability = thresholds.select_etiology(probabilities)
    return _REASON_TEMPLATES[code].format(
        summary=summary,
        thresholds=thresholds,
        focal_exception=" but a focal one" if summary.focal_diameters_mm else "",
        findings=" and ".join(_list_finding_names(summary)),
        etiology=etiology.display_name,
        min_probability=min_probability,
    )


def _list_finding_names(summary: LesionSummary) -> list[str]:
    """The network learned these findings from simulations, so they are only called possible."""
    return [f"possible {spec.segment.name.lower()}" for spec in summary.abnormal_findings]


def _describe_focal_lesions(summary: LesionSummary) -> str:
    count = len(summary.focal_diameters_mm)
    text = "focal lesion" if count == 1 else f"{count} focal lesions"
    if diameters := [diameter for diameter in summary.focal_diameters_mm if diameter]:
        text += f" of {'up to ' * (count > 1)}{max(diameters):.0f} mm"
    return text
