"""The patient-level diagnosis classes."""

from enum import StrEnum


class DiagnosisClass(StrEnum):
    """The value of `diagnosis.label`. INDETERMINATE means that the model abstains."""

    COVID19 = "covid19"
    PNEUMONIA = "pneumonia"
    NORMAL = "normal"
    INDETERMINATE = "indeterminate"

    @property
    def display_name(self) -> str:
        """The name shown in reports."""
        # "Normal" would overstate the result of a model that only detects pneumonia.
        names = {"covid19": "COVID-19", "pneumonia": "Other pneumonia", "normal": "No pneumonia"}
        return names.get(self, self.title())


# The order of the network's outputs.
DIAGNOSIS_CLASSES = (DiagnosisClass.COVID19, DiagnosisClass.PNEUMONIA, DiagnosisClass.NORMAL)
NORMAL_INDEX = DIAGNOSIS_CLASSES.index(DiagnosisClass.NORMAL)
