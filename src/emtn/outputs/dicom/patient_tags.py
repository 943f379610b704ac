"""The patient and study attributes that a derived object copies from its source.

Values keep their bytes and their SpecificCharacterSet, declared or not: a PACS matches a name by
its bytes, and no decoder is right for every source. They are held as Latin-1 strings, which
`encode_file` writes byte for byte.
"""

from collections.abc import Iterable

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from emtn.core.notices import Notice
from emtn.io.dicom.tags import get_decoded_text, get_text
from emtn.outputs.dicom.elements import Element, build_dataset

_REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_OPTIONAL_KEYWORDS = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod"),
    "LongitudinalTemporalInformationModified",
)
# Copied even if invalid: a PACS matches objects by the identifiers, and PatientIdentityRemoved
# requires DeidentificationMethod.
_ALWAYS_COPIED_KEYWORDS = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "AccessionNumber", "StudyID"),
    "DeidentificationMethod",
)
_ENUMERATED_VALUES = {
    "PatientSex": ("M", "F", "O", ""),
    "PatientIdentityRemoved": ("YES", "NO", ""),
    "LongitudinalTemporalInformationModified": ("UNMODIFIED", "MODIFIED", "REMOVED", ""),
}
_METHOD_SEQUENCE = "DeidentificationMethodCodeSequence"
COPIED_KEYWORDS = ("SpecificCharacterSet", *_REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS)
_CODE_KEYWORDS = (
    *("CodeValue", "LongCodeValue", "URNCodeValue"),
    *("CodingSchemeDesignator", "CodingSchemeVersion", "CodeMeaning"),
)


def copy_patient_tags(header: Dataset) -> tuple[list[Element], list[Notice]]:
    """Return the elements to copy from `header`, and notices that name the invalid ones."""
    values = {key: get_text(header, key) for key in _REQUIRED_KEYWORDS + _OPTIONAL_KEYWORDS}
    invalid = [key for key in values if not _is_valid(key, get_decoded_text(header, key))]
    copied = [keyword for keyword in invalid if keyword in _ALWAYS_COPIED_KEYWORDS]
    dropped = [keyword for keyword in invalid if keyword not in _ALWAYS_COPIED_KEYWORDS]
    values |= dict.fromkeys(dropped, "")
    values["SpecificCharacterSet"] = get_text(header, "SpecificCharacterSet")
    method_items = _copy_method_codes(header)
    has_method = method_items or values["DeidentificationMethod"]
    if values["PatientIdentityRemoved"] == "YES" and not has_method:  # The flag requires one.
        values["DeidentificationMethod"] = "Not stated in the source images"
    elements: list[Element] = [
        _encode_element(keyword, value)
        for keyword, value in values.items()
        if value or keyword in _REQUIRED_KEYWORDS
    ]
    if method_items:
        elements.append(DataElement(_METHOD_SEQUENCE, "SQ", method_items))
    return elements, _describe_invalid_tags(copied, dropped)


def _copy_method_codes(header: Dataset) -> list[Dataset]:
    try:
        items: Iterable[Dataset] = header.get(_METHOD_SEQUENCE) or ()
        codes = [{key: get_text(item, key) for key in _CODE_KEYWORDS} for item in items]
    except Exception:  # A sequence is parsed on first access, and may be corrupt in any way.
        return []
    return [
        build_dataset(**{k: v for k, v in code.items() if v})
        for code in codes
        if any(code.values())
    ]


def _encode_element(keyword: str, value: str) -> RawDataElement:
    content = value.encode("latin-1", "replace")
    content += b" " * (len(content) % 2)
    return RawDataElement(
        Tag(keyword), dictionary_VR(keyword), len(content), content, 0, False, True
    )


def _is_valid(keyword: str, text: str) -> bool:
    if keyword in _ENUMERATED_VALUES:
        return text in _ENUMERATED_VALUES[keyword]
    try:
        element = DataElement(keyword, dictionary_VR(keyword), text, validation_mode=config.RAISE)
    except ValueError:
        return False
    return element.VM <= 1 or keyword == "DeidentificationMethod"


def _describe_invalid_tags(copied: list[str], dropped: list[str]) -> list[Notice]:
    notices = []
    if copied:
        message = (
            f"The source's {', '.join(copied)} is longer than DICOM allows, or otherwise invalid. "
            "The DICOM outputs copy it unchanged, so that they are filed with the images."
        )
        notices.append(Notice("invalid_tags_copied", message))
    if dropped:
        message = f"The DICOM outputs omit the source's invalid {', '.join(dropped)}."
        notices.append(Notice("invalid_tags_dropped", message))
    return notices
