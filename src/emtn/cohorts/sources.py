"""Converts the input of a batch to cases."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from emtn.cohorts.cohort import COLUMNS, Case, parse_case, read_cases
from emtn.cohorts.discovery import find_scans
from emtn.cohorts.table import TableRow, format_cell, normalize_column_name
from emtn.core.errors import InputError
from emtn.core.files import path_exists
from emtn.io.archive import is_zip

# The text of None, and of the missing values of NumPy and pandas.
_MISSING_VALUE_TEXTS = ("None", "nan", "NaT", "<NA>")


def list_cases(source: Path, *, skip: Path | None = None) -> list[Case]:
    """List the cases of a table, a directory tree or a zip of several patients.

    Args:
        source: The table, directory or zip.
        skip: A directory to exclude, such as the output directory.

    Returns:
        One case for each scan. An invalid row, or a patient directory without a scan, gives a case
        with an `error`. The `scan` of a case in a zip is a path through the zip: `read_scan`
        accepts it, but it does not exist on disk.

    Raises:
        InputError: If `source` is missing or unreadable, or contains no scans.
    """
    if not path_exists(source):
        raise InputError(f"{source} does not exist")
    if not source.is_dir() and not is_zip(source):
        return read_cases(source, with_labels=False)
    cases = []
    for location in find_scans(source, skip=skip):
        name = location.path.relative_to(source).as_posix()
        if name == "." and is_zip(source):
            name = source.name
        cases.append(
            Case(name, location.path, patient=name, series=location.series, error=location.error)
        )
    if not cases:
        raise InputError(f"{source} contains no scans")
    return cases


def convert_to_cases(source: Any) -> list[Case]:
    """Convert a cohort in memory to cases. Paths are relative to the working directory.

    Args:
        source: A pandas or Polars DataFrame, a dictionary of columns, or an iterable of paths or
            of dictionaries by column name. A named pandas index counts as a column.

    Returns:
        One case for each row, with its cells as text. An invalid row gives a case with an `error`.

    Raises:
        InputError: If `source` has another type, no rows, or no single `scan` column.
    """
    names, records = _get_columns_and_records(source)
    if not records:
        raise InputError("scans is empty")
    keys = list(map(normalize_column_name, names))
    if "scan" not in keys:
        raise InputError(f"scans has no column named 'scan'; its columns are {names}")
    if duplicates := [name for name in COLUMNS if keys.count(name) > 1]:
        raise InputError(f"scans has two columns named {duplicates[0]!r}")
    rows = (
        TableRow(number, tuple(zip(names, map(_format_value, record), strict=True)))
        for number, record in enumerate(records, 1)
    )
    return [parse_case(row, Path(), with_labels=False) for row in rows]


def _get_columns_and_records(source: Any) -> tuple[list[str], list[Iterable[Any]]]:
    if hasattr(source, "itertuples"):  # pandas
        index_names = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(index_names) if index_names else source
        return list(map(str, frame.columns)), list(frame.itertuples(index=False, name=None))
    if hasattr(source, "iter_rows"):  # Polars
        return source.columns, list(source.iter_rows())
    if isinstance(source, Mapping):
        columns = [_list_items(column, f"scans[{name!r}]") for name, column in source.items()]
        if len(lengths := set(map(len, columns))) > 1:
            raise InputError(f"the columns of scans differ in length: {sorted(lengths)}")
        return list(map(str, source)), list(zip(*columns, strict=True))
    records = []
    for index, item in enumerate(_list_items(source, "scans")):
        if not isinstance(item, str | os.PathLike | Mapping):
            raise InputError(
                f"scans[{index}] must be a path or a dictionary, not {type(item).__name__}"
            )
        records.append(item if isinstance(item, Mapping) else {"scan": item})
    names = list(dict.fromkeys(name for record in records for name in record))
    return list(map(str, names)), [[record.get(name) for name in names] for record in records]


def _list_items(value: Any, name: str) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be a sequence of paths or rows, not {type(value).__name__}")
    return list(value)


def _format_value(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    text = format_cell(value)
    return "" if text in _MISSING_VALUE_TEXTS else text.removesuffix(" 00:00:00")
