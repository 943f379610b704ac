import json

import jsonschema_rs
import pytest
from stores import run_command

import emtn


@pytest.fixture
def get_schema(capsys):
    def run_schema_command(name):
        run_command(f"schema {name}")
        return json.loads(capsys.readouterr().out)

    return run_schema_command


def test_result_schema_lists_exactly_the_keys_of_a_result(get_schema, analysis):
    assert set(get_schema("result")["properties"]) == set(analysis.to_dict())


def test_new_and_migrated_results_match_the_schema(get_schema, analysis, stores):
    validator = jsonschema_rs.validator_for(get_schema("result"))
    for result in (analysis, *map(emtn.load, stores.rglob("result.json"))):
        assert [error.message for error in validator.iter_errors(result.to_dict())] == []


def test_result_with_a_wrong_type_does_not_match_the_schema(get_schema, analysis):
    document = analysis.to_dict() | {"infection_rate_percent": "5"}
    assert not jsonschema_rs.is_valid(get_schema("result"), document)


@pytest.mark.slow
def test_comparison_matches_its_schema(get_schema, analysis):
    document, schema = emtn.compare(analysis, analysis).to_dict(), get_schema("comparison")
    assert set(schema["properties"]) == set(document)
    assert jsonschema_rs.is_valid(schema, document)
