"""Conversion of dataclass records to and from JSON, driven by their annotations.

msgspec validates and generates the JSON Schema. This module adds rounding, fields that are not
stored, and migrations. A new field needs a default, so that older files still load.
"""

import json
import math
from annotationlib import Format
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Union, cast, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from emtn.core.errors import InputError, summarize_error

Document = dict[str, Any]
Migration = Callable[[Document], Document]

NOT_STORED = {"stored": False}  # metadata that excludes a field of a top-level record from JSON


@dataclass(frozen=True)
class Digits:
    """The number of decimals that are stored, as in `Annotated[float, Digits(3)]`."""

    count: int


Millilitres = Annotated[float, Digits(3)]
Millimetres = Annotated[float, Digits(6)]
Hounsfield = Annotated[float, Digits(1)]
Percent = Annotated[float, Digits(4)]
Weight = Annotated[float, Digits(4)]


def to_json(value: Any, annotation: Any = Any) -> Any:
    """Return `value` as new dictionaries, lists and scalars, rounded as annotated.

    Args:
        value: A record, or a container of records and scalars.
        annotation: The type of `value`. A record supplies those of its fields.
    """
    base_type, digits = _unwrap_annotation(annotation)
    if is_dataclass(value):
        field_types = _get_stored_field_types(value.__class__).items()
        return {name: to_json(getattr(value, name), hint) for name, hint in field_types}
    if isinstance(value, dict):
        item_type = _get_item_type(base_type)
        return {to_json(key): to_json(item, item_type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, _get_item_type(base_type)) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.generic):
        value = value.item()
    return value if digits is None or value is None else round(value, digits)


def round_as_stored(value: Any, annotation: Any = Any) -> Any:
    """Return a copy of the record or number `value`, of type `annotation`, rounded as in JSON.

    Records are rounded recursively; containers are not.
    """
    if is_dataclass(value) and not isinstance(value, type):
        field_types = _get_stored_field_types(value.__class__).items()
        changes = {name: round_as_stored(getattr(value, name), hint) for name, hint in field_types}
        return replace(value, **changes)
    return to_json(value, annotation) if isinstance(value, float) else value


def from_json[Record](record_type: type[Record], value: Any) -> Record:
    """Build a `record_type` from the parsed JSON `value`. Unknown keys are ignored.

    Raises:
        InputError: If a field is missing or has the wrong type. The message gives its path.
    """
    stored_type = _get_stored_type(cast(Hashable, record_type))
    try:
        return record_type(**vars(msgspec.convert(value, stored_type)))
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from error


def read_record[Record](
    record_type: type[Record], path: Path, migrations: Sequence[Migration]
) -> Record:
    """Read a JSON file of the current or any earlier format.

    Args:
        record_type: The dataclass of the current format.
        path: A JSON object with a `format_version`.
        migrations: `migrations[n]` converts format n + 1 to format n + 2.

    Raises:
        InputError: If the file is invalid, or its format is newer than `len(migrations) + 1`.
    """
    try:
        document = json.loads(path.read_bytes(), parse_float=_parse_float, parse_constant=str)
        version = document.get("format_version") if isinstance(document, dict) else None
        if type(version) is not int or version < 1:
            raise InputError(f"format_version must be a positive integer, not {version!r:.40}")
        if version <= len(migrations) + 1:
            for migrate in migrations[version - 1 :]:
                document = migrate(document)
            return from_json(record_type, document)
    except KeyError as error:
        raise InputError(f"{path} is damaged: field {error.args[0]!r} is missing") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {summarize_error(error)}") from error
    raise InputError(f"{path} was written by a newer emtn (format {version}); upgrade to use it")


def generate_json_schema(record_type: type, format_version: int) -> Document:
    """Return the JSON Schema (draft 2020-12) of a file that stores a `record_type`.

    The schema requires the file's `format_version` key to equal `format_version`.
    """
    schema = msgspec.json.schema(_get_stored_type(record_type))
    definitions = schema["$defs"]
    root = definitions.pop(record_type.__name__)
    root["properties"] = {"format_version": {"const": format_version}} | root["properties"]
    root["required"] = ["format_version", *root["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}


def _parse_float(text: str) -> float | str:
    """Leave a number that overflows as text, like NaN, so that validation names its field."""
    return number if math.isfinite(number := float(text)) else text


@cache
def _get_stored_field_types(record_type: Any) -> dict[str, Any]:
    hints = get_type_hints(record_type, include_extras=True, format=Format.FORWARDREF)
    return {f.name: hints[f.name] for f in fields(record_type) if f.metadata.get("stored", True)}


@cache
def _get_stored_type(record_type: Any) -> Any:
    """Return a dataclass with only the stored fields of `record_type`."""
    field_types = _get_stored_field_types(record_type)
    stored_fields = [
        (f.name, field_types[f.name], field(default=f.default, default_factory=f.default_factory))
        for f in fields(record_type)
        if f.name in field_types
    ]
    namespace = {"__doc__": record_type.__doc__}
    return make_dataclass(
        record_type.__name__, stored_fields, namespace=namespace, kw_only=True, eq=False, repr=False
    )


@cache
def _unwrap_annotation(annotation: Any) -> tuple[Any, int | None]:
    """Return the type without `| None` and `Annotated`, and its number of `Digits`, if any."""
    if get_origin(annotation) is Union:
        annotation = next(option for option in get_args(annotation) if option is not NoneType)
    if get_origin(annotation) is not Annotated:
        return annotation, None
    base_type, *metadata = get_args(annotation)
    return base_type, next((item.count for item in metadata if isinstance(item, Digits)), None)


@cache
def _get_item_type(container_type: Any) -> Any:
    arguments = get_args(container_type) or (Any, Any)
    return arguments[1] if get_origin(container_type) is dict else arguments[0]
