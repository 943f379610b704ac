"""Content items of a Structured Report."""

from typing import Any

from pydicom import Dataset

from emtn.core.label_map import CodedConcept
from emtn.outputs.dicom import codes
from emtn.outputs.dicom.elements import (
    build_code_sequence,
    build_dataset,
    convert_to_ascii,
    format_decimals,
)

# Relationship types.
CONTAINS = "CONTAINS"
HAS_MODIFIER = "HAS CONCEPT MOD"
HAS_CONTEXT = "HAS OBS CONTEXT"

_DECIMAL_COUNT = 4


def build_container(name: CodedConcept, *children: Dataset, **values: Any) -> Dataset:
    """Return a CONTAINER item of concept `name`, with `children` and DICOM attribute `values`."""
    return _build_item(
        "CONTAINER", name, CONTAINS, *children, ContinuityOfContent="SEPARATE", **values
    )


def build_text_item(name: CodedConcept, text: str, relationship: str = CONTAINS) -> Dataset:
    """Return a TEXT item of concept `name`, with `text` in ASCII and a parent `relationship`."""
    return _build_item("TEXT", name, relationship, TextValue=convert_to_ascii(text))


def build_uid_item(name: CodedConcept, uid: str, relationship: str = CONTAINS) -> Dataset:
    """Return a UIDREF item of concept `name`, with the value `uid` and a parent `relationship`."""
    return _build_item("UIDREF", name, relationship, UID=uid)


def build_code_item(
    name: CodedConcept, value: CodedConcept, relationship: str = CONTAINS, *children: Dataset
) -> Dataset:
    """Return a CODE item.

    Args:
        name: The concept name.
        value: The coded value.
        relationship: The relationship type to the parent item.
        *children: Nested content items, such as modifiers.
    """
    code_sequence = build_code_sequence(value)
    return _build_item("CODE", name, relationship, *children, ConceptCodeSequence=code_sequence)


def build_image_item(name: CodedConcept, reference: Dataset) -> Dataset:
    """Return an IMAGE item of concept `name`, for the SOP Instance Reference `reference`."""
    return _build_item("IMAGE", name, CONTAINS, ReferencedSOPSequence=[reference])


def build_numeric_item(name: CodedConcept, value: float, *children: Dataset) -> Dataset:
    """Return a NUM item. `value` is in the unit that `codes.get_unit` gives for `name`."""
    measured_value = build_dataset(
        MeasurementUnitsCodeSequence=build_code_sequence(codes.get_unit(name)),
        NumericValue=format_decimals([round(value, _DECIMAL_COUNT)]),
    )
    return _build_item("NUM", name, CONTAINS, *children, MeasuredValueSequence=[measured_value])


def build_site_item(site: CodedConcept, side: str | None = None) -> Dataset:
    """Return the Finding Site modifier `site`, with a laterality if `side` is "left" or "right"."""
    children = (
        [build_code_item(codes.LATERALITY, codes.LATERALITIES[side], HAS_MODIFIER)] if side else []
    )
    return build_code_item(codes.FINDING_SITE, site, HAS_MODIFIER, *children)


def _build_item(
    value_type: str, name: CodedConcept, relationship: str, *children: Dataset, **values: Any
) -> Dataset:
    return build_dataset(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=build_code_sequence(name),
        **values,
        **({"ContentSequence": list(children)} if children else {}),
    )
