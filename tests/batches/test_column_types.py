import pytest

from emtn.batches.index.column_types import infer_column_types


def parse_column(cells, **other_columns):
    column = infer_column_types({"column": cells, **other_columns})["column"]
    return column.type, [cell and cell["value"] for cell in column.cells], column.note


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["1,145", "195", "2.5"], [1145, 195, 2.5]),
        (["1,145", "0,5", "1.200,75"], [1.145, 0.5, 1200.75]),
        (["0,125", "1 145"], [0.125, 1145]),
        (["<5", "195", "≥ 300", "12%", "-3", "1e3"], [5, 195, 300, 12, -3, 1000]),
        (["1", "2", "pending", "", "NA"], [1, 2, None, None, None]),
    ],
)
def test_numbers_are_parsed_in_notation_of_column(cells, expected_values):
    assert parse_column(cells) == ("number", expected_values, None)


@pytest.mark.parametrize(
    "cells",
    [
        ["02/04/2020", "14/03/2021"],
        ["4/2/2020", "3/14/21"],
        ["02.04.2020", "14.03.2021"],
        ["2020-04-02", "2021-03-14 08:30:00"],
    ],
)
def test_dates_are_parsed_in_notation_of_column(cells):
    assert parse_column(cells) == ("date", ["2020-04-02", "2021-03-14"], None)


def test_ambiguous_notation_is_stated():
    assert parse_column(["1,145", "195"]) == ("number", [1145, 195], "1,000 read as 1000")
    assert parse_column(["02/04/2020"]) == ("date", ["2020-04-02"], "read as day/month/year")


def test_other_columns_resolve_ambiguous_notation():
    assert parse_column(["1,145"], weight=["70,5"])[1] == [1.145]
    assert parse_column(["02/04/2020"], discharge=["3/14/2020"])[1] == ["2020-02-04"]


def test_few_distinct_words_are_categories():
    columns = {"sex": ["male", "female"] * 10, "id": [f"X{index}" for index in range(20)]}
    assert [column.type for column in infer_column_types(columns).values()] == ["category", "text"]
