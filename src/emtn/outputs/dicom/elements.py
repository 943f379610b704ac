"""Fast construction of datasets: a Segmentation has tens of thousands of elements."""

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.charset import default_encoding
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_sequence
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import format_number_as_ds

from emtn.core.label_map import CodedConcept

Element = DataElement | RawDataElement

MAX_LONG_STRING_LENGTH = 64
_MAX_CODE_VALUE_LENGTH = 16
_ASCII_EQUIVALENTS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{MIDDLE DOT}", "-")
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | {"\N{MULTIPLICATION SIGN}": "x", "°": " degrees", "±": "+/-", "≤": "<=", "≥": ">="}
    | {"\\": "/"}  # the separator of multiple values
)


def build_dataset(*elements: Element, **values: Any) -> Dataset:
    """Build a dataset without validation, whose warnings would quote patient identifiers.

    Args:
        elements: Existing elements. Raw elements are written without being encoded again.
        values: Values by DICOM keyword.
    """
    for keyword, value in values.items():
        tag, vr = _get_tag_and_vr(keyword)
        elements += (DataElement(tag, vr, value, validation_mode=config.IGNORE),)
    dataset = Dataset({element.tag: element for element in elements})
    dataset.set_original_encoding(False, True, default_encoding)
    return dataset


def encode_sequence(keyword: str, *items: Dataset) -> RawDataElement:
    """Encode an ASCII sequence once, in Explicit VR Little Endian, for reuse in many frames.

    Args:
        keyword: The DICOM keyword of the sequence attribute.
        *items: Its items, which must contain only ASCII text.
    """
    tag, vr = _get_tag_and_vr(keyword)
    buffer = DicomBytesIO()
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    write_sequence(buffer, DataElement(tag, vr, list(items)), [default_encoding])
    return RawDataElement(tag, vr, buffer.tell(), buffer.getvalue(), 0, False, True)


def build_code_sequence(concept: CodedConcept, **values: Any) -> list[Dataset]:
    """Return a code sequence whose one item is `concept`, with further `values` by keyword."""
    keyword = "CodeValue" if len(concept.value) <= _MAX_CODE_VALUE_LENGTH else "LongCodeValue"
    return [
        build_dataset(
            **{keyword: convert_to_ascii(concept.value)},
            CodingSchemeDesignator=concept.scheme,
            CodeMeaning=convert_to_ascii(concept.meaning)[:MAX_LONG_STRING_LENGTH],
            **values,
        )
    ]


def convert_to_ascii(text: str) -> str:
    """Transliterate emtn's own text to ASCII, which is valid in the character set of any source."""
    if text.isascii() and "\\" not in text:
        return text
    decomposed = unicodedata.normalize("NFKD", text.translate(_ASCII_EQUIVALENTS))
    letters = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    return letters.encode("ascii", "replace").decode()


def format_decimals(values: Iterable[float]) -> list[str]:
    """Format `values` as Decimal Strings, which have at most 16 characters."""
    return [format_number_as_ds(float(value)) for value in values]


@cache
def _get_tag_and_vr(keyword: str) -> tuple[BaseTag, str]:
    return Tag(keyword), dictionary_VR(keyword).split()[0]
