"""Coded concepts. Concepts without a standard code use the private scheme 99EMTN."""

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, DiagnosisClass
from emtn.core.label_map import CodedConcept, SegmentDescription
from emtn.diagnosis.rules import Pneumonia
from emtn.measurements.severity import Severity

PRIVATE_SCHEME = "99EMTN"

LATERALITIES = {
    "left": CodedConcept("7771000", "SCT", "Left"),
    "right": CodedConcept("24028007", "SCT", "Right"),
}

SEGMENTATION = CodedConcept("113076", "DCM", "Segmentation")
SOURCE_IMAGE = CodedConcept("121322", "DCM", "Source image for image processing operation")
ARTIFICIAL_INTELLIGENCE = CodedConcept("123110", "DCM", "Artificial Intelligence")

# The structure of TID 1500.
REPORT = CodedConcept("126000", "DCM", "Imaging Measurement Report")
LANGUAGE = CodedConcept("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = CodedConcept("en", "RFC5646", "English")
OBSERVER_TYPE = CodedConcept("121005", "DCM", "Observer Type")
DEVICE = CodedConcept("121007", "DCM", "Device")
DEVICE_UID = CodedConcept("121012", "DCM", "Device Observer UID")
DEVICE_NAME = CodedConcept("121013", "DCM", "Device Observer Name")
PROCEDURE = CodedConcept("121058", "DCM", "Procedure reported")
CHEST_CT = CodedConcept("24627-2", "LN", "CT Chest")
IMAGE_LIBRARY = CodedConcept("111028", "DCM", "Image Library")
IMAGE_LIBRARY_GROUP = CodedConcept("126200", "DCM", "Image Library Group")
SOURCE = CodedConcept("260753009", "SCT", "Source")
MEASUREMENTS = CodedConcept("126010", "DCM", "Imaging Measurements")
DERIVED_MEASUREMENTS = CodedConcept("126011", "DCM", "Derived Imaging Measurements")
EVALUATIONS = CodedConcept("C0034375", "UMLS", "Qualitative Evaluations")
GROUP = CodedConcept("125007", "DCM", "Measurement Group")
TRACKING_NAME = CodedConcept("112039", "DCM", "Tracking Identifier")
TRACKING_UID = CodedConcept("112040", "DCM", "Tracking Unique Identifier")
FINDING = CodedConcept("121071", "DCM", "Finding")
FINDING_SITE = CodedConcept("363698007", "SCT", "Finding Site")
LATERALITY = CodedConcept("272741003", "SCT", "Laterality")
REFERENCED_SEGMENT = CodedConcept("121191", "DCM", "Referenced Segment")
SOURCE_SERIES = CodedConcept("121232", "DCM", "Source series for segmentation")
ALGORITHM_NAME = CodedConcept("111001", "DCM", "Algorithm Name")
ALGORITHM_VERSION = CodedConcept("111003", "DCM", "Algorithm Version")
CONCLUSION = CodedConcept("121077", "DCM", "Conclusion")
COMMENT = CodedConcept("121106", "DCM", "Comment")

VOLUME = CodedConcept("118565006", "SCT", "Volume")
INFECTION_RATE = CodedConcept("INFECTION-RATE", PRIVATE_SCHEME, "Infection rate")
SCORE = CodedConcept("CT-SEVERITY", PRIVATE_SCHEME, "CT severity score")
OPACITY = CodedConcept("OPACITY", PRIVATE_SCHEME, "Opacity")
LUNG_FRACTION = CodedConcept("LUNG-FRACTION", PRIVATE_SCHEME, "Percentage of the lung")

MEAN_ATTENUATION = CodedConcept("112181", "DCM", "Mean Attenuation Coefficient")
ATTENUATION_THRESHOLD = CodedConcept("112032", "DCM", "Threshold Attenuation Coefficient")
SKEWNESS = CodedConcept("126051", "DCM", "Skewness")
KURTOSIS = CodedConcept("126052", "DCM", "Kurtosis")
LUNG_MASS = CodedConcept("118538004", "SCT", "Mass")
EMPHYSEMA_EXTENT = CodedConcept("EMPHYSEMA", PRIVATE_SCHEME, "Emphysema, noise-normalized")
PERCENTILE_15 = CodedConcept("PERC15", PRIVATE_SCHEME, "15th percentile of attenuation")

TRACHEA = CodedConcept("44567001", "SCT", "Trachea")
FISSURE = CodedConcept("278983006", "SCT", "Fissure of lung")
DIAMETER = CodedConcept("81827009", "SCT", "Diameter")
LONG_AXIS = CodedConcept("103339001", "SCT", "Long axis")
SOLID_LONG_AXIS = CodedConcept("SOLID-LONG-AXIS", PRIVATE_SCHEME, "Long axis of the solid part")
BRANCH_COUNT = CodedConcept("BRANCH-COUNT", PRIVATE_SCHEME, "Airway branch count")
BV5 = CodedConcept("BV5", PRIVATE_SCHEME, "Vessel volume in vessels under 5 mm2")

MILLIMETRE = CodedConcept("mm", "UCUM", "millimeter")
GRAM = CodedConcept("g", "UCUM", "gram")
HOUNSFIELD_UNIT = CodedConcept("[hnsf'U]", "UCUM", "Hounsfield unit")
NO_UNITS = CodedConcept("1", "UCUM", "no units")
MILLILITRE = CodedConcept("ml", "UCUM", "milliliter")
PERCENT = CodedConcept("%", "UCUM", "Percent")
POINTS = CodedConcept("{score}", "UCUM", "score")

DIAGNOSIS = CodedConcept("439401001", "SCT", "Diagnosis")
DIAGNOSES = {
    DiagnosisClass.COVID19: CodedConcept("840539006", "SCT", "COVID-19"),
    DiagnosisClass.PNEUMONIA: CodedConcept("233604007", "SCT", "Pneumonia"),
    DiagnosisClass.NORMAL: CodedConcept("17621005", "SCT", "Normal"),
    DiagnosisClass.INDETERMINATE: CodedConcept("82334004", "SCT", "Indeterminate"),
}
PRESENCES = {
    Pneumonia.PRESENT: CodedConcept("52101004", "SCT", "Present"),
    Pneumonia.ABSENT: CodedConcept("272519000", "SCT", "Absent"),
    Pneumonia.UNCERTAIN: DIAGNOSES[DiagnosisClass.INDETERMINATE],
}
SEVERITY = CodedConcept("246112005", "SCT", "Severity")
SEVERITIES = {
    Severity.NONE: CodedConcept("260413007", "SCT", "None"),
    Severity.MILD: CodedConcept("255604002", "SCT", "Mild"),
    Severity.INTERMEDIATE: CodedConcept("6736007", "SCT", "Moderate"),
    Severity.SEVERE: CodedConcept("24484000", "SCT", "Severe"),
}
PROBABILITIES = {
    label: CodedConcept(f"P-{label.upper()}", PRIVATE_SCHEME, f"Probability: {label.display_name}")
    for label in DIAGNOSIS_CLASSES
}

_UNITS = {
    VOLUME: MILLILITRE,
    LUNG_MASS: GRAM,
    SCORE: POINTS,
    **dict.fromkeys((DIAMETER, LONG_AXIS, SOLID_LONG_AXIS), MILLIMETRE),
    **dict.fromkeys((MEAN_ATTENUATION, PERCENTILE_15, ATTENUATION_THRESHOLD), HOUNSFIELD_UNIT),
    **dict.fromkeys((SKEWNESS, KURTOSIS, BRANCH_COUNT), NO_UNITS),
}


def get_unit(quantity: CodedConcept) -> CodedConcept:
    """Return the unit of the numeric concept `quantity`: percent unless `_UNITS` lists another."""
    return _UNITS.get(quantity, PERCENT)


def get_laa_code(threshold_hu: int | str) -> CodedConcept:
    """Return the concept of the percentage of lung below `threshold_hu` in the unfiltered image."""
    return CodedConcept(f"LAA{threshold_hu}", PRIVATE_SCHEME, f"Lung below {threshold_hu} HU")


def get_fissure_code(key: str) -> CodedConcept:
    """Return the concept of the visible percentage of the fissure `key`, such as `left_oblique`."""
    meaning = f"Visible part of the {key.replace('_', ' ')} fissure"
    return CodedConcept(key.upper().replace("_", "-"), PRIVATE_SCHEME, meaning)


def get_category_code(segment: SegmentDescription) -> CodedConcept:
    """Return the Segmented Property Category of a segment."""
    if segment.is_abnormal:
        return CodedConcept("49755003", "SCT", "Morphologically Abnormal Structure")
    return CodedConcept("91723000", "SCT", "Anatomical Structure")
