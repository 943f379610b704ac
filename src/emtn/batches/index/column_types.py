"""Infers the type of a cohort's text columns, so that the page can sort, filter and plot them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any

from emtn.cohorts.cohort import MISSING_VALUES

_MAX_CATEGORY_COUNT = 12
_TWO_DIGIT_YEAR_PIVOT = 69  # as in POSIX strptime
_ISO_DATE = re.compile(r"(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})(?:[T ][\d:.]+)?")
_LOCAL_DATE = re.compile(r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})(?: [\d:]+(?: [AP]M)?)?")
_LIMIT_PREFIX = re.compile(r"(?:[<>]=?|[≤≥])\s*")

Value = float | str


@dataclass(frozen=True)
class TypedColumn:
    """A column in the form that table.js takes.

    Attributes:
        type: "number", "date", "category" or "text".
        cells: For each row: None, text, or the text with its parsed `value`.
        note: States the notation that was assumed, if the cells allow two.
    """

    type: str
    cells: list[Any]
    note: str | None = None


@dataclass(frozen=True)
class _Notation:
    parse: Callable[[str], Value | None]  # gives None for text in another notation
    description: str


def _parse_number(text: str, decimal_mark: str, group_mark: str) -> float | None:
    if prefix := _LIMIT_PREFIX.match(text):
        text = text[prefix.end() :]
    text = text.replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
    integer = rf"\d+|[1-9]\d{{0,2}}(?:[{group_mark}'\s]\d{{3}})+"
    fraction = rf"[{decimal_mark}]\d+"
    if not re.fullmatch(
        rf"[-+]?(?:(?:{integer})(?:{fraction})?|{fraction})(?:[eE][-+]?\d+)?", text
    ):
        return None
    value = float(re.sub(rf"[{group_mark}'\s]", "", text).replace(decimal_mark, "."))
    return value if math.isfinite(value) else None


def _parse_date(text: str, *, day_first: bool) -> str | None:
    if match := _ISO_DATE.fullmatch(text):
        year, month, day = map(int, match.groups())
    elif match := _LOCAL_DATE.fullmatch(text):
        first, second, year = map(int, match.groups())
        day, month = (first, second) if day_first else (second, first)
        if year < 100:
            year += 2000 if year < _TWO_DIGIT_YEAR_PIVOT else 1900
    else:
        return None
    try:
        return date(year, month, day).isoformat()
    except ValueError:
        return None


# For each type, the first notation is assumed where no cell of the table decides.
_NOTATIONS = {
    "date": (
        _Notation(partial(_parse_date, day_first=True), "read as day/month/year"),
        _Notation(partial(_parse_date, day_first=False), "read as month/day/year"),
    ),
    "number": (
        _Notation(partial(_parse_number, decimal_mark=".", group_mark=","), "1,000 read as 1000"),
        _Notation(partial(_parse_number, decimal_mark=",", group_mark="."), "1.000 read as 1000"),
    ),
}


def infer_column_types(columns: Mapping[str, Sequence[str]]) -> dict[str, TypedColumn]:
    """Type each column by the notation that parses most of its cells.

    If two notations parse equally many, the one that parses more of the whole table is used.

    Args:
        columns: Cells as typed, by column name.
    """
    texts = {name: list(map(_normalize_cell, cells)) for name, cells in columns.items()}
    table_texts = set().union(*texts.values()) - {""}
    values = {
        notation: {text: notation.parse(text) for text in table_texts}
        for notations in _NOTATIONS.values()
        for notation in notations
    }
    table_counts = {
        notation: sum(value is not None for value in parsed.values())
        for notation, parsed in values.items()
    }

    def infer_type(cells: list[str]) -> TypedColumn:
        present = list(filter(None, cells))
        for type_name, notations in _NOTATIONS.items():
            counts = {
                notation: sum(values[notation][text] is not None for text in present)
                for notation in notations
            }
            best, other = sorted(notations, key=lambda key: (-counts[key], -table_counts[key]))
            if counts[best] > len(present) / 2:
                is_ambiguous = counts[best] == counts[other] and any(
                    values[best][text] != values[other][text] for text in present
                )
                parsed = [_build_cell(text, values[best][text]) if text else None for text in cells]
                return TypedColumn(type_name, parsed, best.description if is_ambiguous else None)
        type_name = "category" if len(set(present)) <= _MAX_CATEGORY_COUNT else "text"
        return TypedColumn(type_name, [text or None for text in cells])

    return {name: infer_type(cells) for name, cells in texts.items()}


def _normalize_cell(cell: str) -> str:
    return "" if cell.strip().lower() in MISSING_VALUES else cell.strip()


def _build_cell(text: str, value: Value | None) -> dict[str, Any]:
    is_censored = value is not None and _LIMIT_PREFIX.match(text)
    return {"text": text, "value": value} | ({"censored": True} if is_censored else {})
