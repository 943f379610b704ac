import json
from dataclasses import dataclass, field
from typing import Literal

import jsonschema_rs
import numpy as np
import pytest

from emtn import InputError
from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.storage.serialization import (
    NOT_STORED,
    Millilitres,
    from_json,
    generate_json_schema,
    read_record,
    to_json,
)


@dataclass
class Part:
    ml: Millilitres | None
    side: Literal["left", "right"] | None = None


@dataclass
class Record:
    label: DiagnosisClass
    parts: dict[str, tuple[Part, ...]]
    added_later: int | None = None
    voxels: np.ndarray | None = field(default=None, metadata=NOT_STORED)


RECORD = Record(
    DiagnosisClass.NORMAL, {"a": (Part(np.float32(1.23456), "left"), Part(None))}, 1, np.zeros(1)
)
DOCUMENT = {
    "label": "normal",
    "parts": {"a": [{"ml": 1.235, "side": "left"}, {"ml": None, "side": None}]},
    "added_later": 1,
}


def test_to_json_rounds_and_omits_fields_that_are_not_stored():
    assert json.loads(json.dumps(to_json(RECORD))) == DOCUMENT


def test_from_json_restores_the_annotated_types():
    record = from_json(Record, DOCUMENT)
    assert record == Record(DiagnosisClass.NORMAL, {"a": (Part(1.235, "left"), Part(None))}, 1)
    assert record.label is DiagnosisClass.NORMAL


def test_missing_field_takes_its_default():
    assert from_json(Record, {"label": "normal", "parts": {}}).added_later is None


def test_unknown_keys_and_fields_that_are_not_stored_are_ignored():
    document = {"label": "normal", "parts": {}, "new": 1, "voxels": [1]}
    assert from_json(Record, document) == Record(DiagnosisClass.NORMAL, {})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("{}", r"missing required field `ml` - at `\$.parts"),
        ('{"ml": "3"}', r"Expected `float \| null`, got `str` - at `\$.parts.*\.ml"),
        ('{"ml": true}', r"got `bool` - at `\$.parts.*\.ml"),
        ('{"ml": NaN}', r"at `\$.parts.*\.ml"),
        ('{"ml": 1e999}', r"at `\$.parts.*\.ml"),
        ('{"ml": 1' + "0" * 400 + "}", r"at `\$.parts.*\.ml"),
        ('{"ml": 1, "side": "up"}', r"'up' - at `\$.parts.*\.side"),
        ("null", r"got `null` - at `\$.parts"),
    ],
    ids=range(8),
)
def test_invalid_value_error_names_the_field(tmp_path, part, message):
    path = tmp_path / "record.json"
    path.write_text(f'{{"format_version": 1, "label": "normal", "parts": {{"a": [{part}]}}}}')
    with pytest.raises(InputError, match=message):
        read_record(Record, path, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_record_accepts_editor_encodings_and_undecodable_file_names(tmp_path, encoding):
    document = {"format_version": 1, "label": "normal", "parts": {"\udcff": []}}
    (path := tmp_path / "record.json").write_text(json.dumps(document), encoding)
    assert read_record(Record, path, ()).parts == {"\udcff": ()}


@pytest.mark.parametrize(("version", "expected"), [(1, 22), (2, 2), (3, 1)])
def test_read_record_applies_the_later_migrations_in_order(tmp_path, version, expected):
    (path := tmp_path / "record.json").write_text(
        json.dumps(DOCUMENT | {"format_version": version})
    )
    migrations = [
        lambda document: document | {"added_later": document["added_later"] + 10},
        lambda document: document | {"added_later": document["added_later"] * 2},
    ]
    assert read_record(Record, path, migrations).added_later == expected


def test_schema_describes_the_stored_fields():
    schema = generate_json_schema(Record, 2)
    assert list(schema["properties"]) == ["format_version", *DOCUMENT]
    validator = jsonschema_rs.validator_for(schema)
    assert validator.is_valid(DOCUMENT | {"format_version": 2})
    assert not validator.is_valid(DOCUMENT | {"format_version": 1})
    assert not validator.is_valid(DOCUMENT | {"format_version": 2, "label": "unknown"})
