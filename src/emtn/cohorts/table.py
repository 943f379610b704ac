"""Reads tables as spreadsheet programs and people save them: delimited text and workbooks."""

import csv
import io
import locale
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emtn.core.errors import InputError, summarize_error
from emtn.core.files import path_exists
from emtn.io.formats import has_suffix
from emtn.io.limits import MAX_TABLE_BYTES, MAX_TABLE_CELLS

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DELIMITERS = ",;\t|"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")

Sheet = list[list[str]]


class _UnclosedQuoteRecord(list[str]):
    """The cells of a line that has an unclosed quote."""


@dataclass(frozen=True)
class TableRow:
    """A data row. Indexing with a lower-case column name gives the stripped cell, or "".

    Attributes:
        number: The row's number in a spreadsheet, from 1.
        cells: (column name, cell) pairs, as typed.
        error: Why the row is malformed, or None.
    """

    number: int
    cells: tuple[tuple[str, str], ...]
    error: str | None = None

    def __getitem__(self, column: str) -> str:
        cells = (cell for name, cell in self.cells if normalize_column_name(name) == column)
        return next(cells, "").strip()


def read_table(path: Path, key_column: str, unique_columns: Iterable[str] = ()) -> list[TableRow]:
    """Read the rows below the header, which is the first row with a cell equal to `key_column`.

    Args:
        path: Delimited text or a workbook.
        key_column: A required column, in lower case.
        unique_columns: Optional columns that must not occur twice, in lower case.

    Returns:
        The data rows, without blank rows and repeated headers.

    Raises:
        InputError: If the file is unreadable or too large, or its header is absent or ambiguous.
    """
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path_exists(path) else 'does not exist'}")
    _check_byte_count(path, path.stat().st_size)
    is_workbook = has_suffix(path, _WORKBOOK_SUFFIXES)
    sheets = _read_worksheets(path) if is_workbook else _parse_with_each_delimiter(path)
    candidates = [
        (number, sheet) for sheet in sheets if (number := _find_header_number(sheet, key_column))
    ]
    if not candidates:
        raise InputError(f"{path} has no column named {key_column!r}")
    if is_workbook and len(candidates) > 1:
        raise InputError(
            f"{path} has {len(candidates)} sheets with a column named {key_column!r}; keep one"
        )
    header_number, sheet = min(candidates, key=lambda candidate: candidate[0])
    names = [name.strip() for name in sheet[header_number - 1]]
    keys = list(map(normalize_column_name, names))
    for name in (key_column, *unique_columns):
        if keys.count(name) > 1:
            raise InputError(f"{path.name}: row {header_number} has two columns named {name!r}")
    _check_cell_count(path, len(names) * len(sheet))
    return [
        _build_row(number, names, cells)
        for number, cells in enumerate(sheet[header_number:], header_number + 1)
        if "".join(cells).strip() and list(map(normalize_column_name, cells)) != keys
    ]


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without surrounding whitespace or a byte order mark."""
    return name.strip().strip("\ufeff").lower()


def format_cell(value: object) -> str:
    """Return the cell `value` as text. Workbooks store integers as floats, so 12.0 gives "12"."""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _build_row(number: int, names: list[str], cells: list[str]) -> TableRow:
    error = None
    if isinstance(cells, _UnclosedQuoteRecord):
        error = "has a quote that is not closed"
    elif "".join(cells[len(names) :]).strip():
        error = (
            f"has {len(cells)} columns but the header has {len(names)}; "
            "put quotes around a value that contains the delimiter"
        )
    padded_cells = cells + [""] * (len(names) - len(cells))
    pairs = zip(names, padded_cells, strict=False)
    return TableRow(number, tuple((name, cell) for name, cell in pairs if name), error)


def _find_header_number(sheet: Sheet, column: str) -> int | None:
    rows = enumerate(sheet, 1)
    return next((number for number, row in rows if column in map(normalize_column_name, row)), None)


def _check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(f"{path} exceeds the table size limit of {MAX_TABLE_BYTES >> 20} MiB")


def _check_cell_count(path: Path, cell_count: int) -> None:
    if cell_count > MAX_TABLE_CELLS:
        raise InputError(f"{path} exceeds the table size limit of {MAX_TABLE_CELLS:,} cells")


def _read_worksheets(path: Path) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_byte_count(path, sum(member.file_size for member in archive.infolist()))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        sheets = [
            workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in workbook.sheet_names
        ]
        last_cells = filter(None, (sheet.end for sheet in sheets))
        _check_cell_count(path, sum((row + 1) * (column + 1) for row, column in last_cells))
        return [
            [list(map(format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
            for sheet in sheets
        ]
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable workbook: {summarize_error(error)}") from error


def _read_text(path: Path) -> str:
    import chardet

    content, encodings = path.read_bytes(), (*_ENCODINGS, locale.getencoding())
    detection = chardet.detect(content, max_bytes=MAX_TABLE_BYTES, include_encodings=encodings)
    try:
        return content.decode(detection["encoding"] or "utf-8")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not text in a supported encoding (byte 0x{error.object[error.start]:02x} "
            f'at offset {error.start}); save it as "CSV UTF-8"'
        ) from None


def _parse_with_each_delimiter(path: Path) -> list[Sheet]:
    lines = io.StringIO(f"{_read_text(path)}\n", newline=None).readlines()
    try:
        return [list(_parse_records(lines, delimiter, path.parent)) for delimiter in _DELIMITERS]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from None


def _parse_records(lines: list[str], delimiter: str, base_directory: Path) -> Iterator[list[str]]:
    """Yield each record's cells.

    A quoted cell may span lines, unless one of those lines names an existing file: it is then a
    row of its own, which an unclosed quote must not absorb.
    """

    def create_reader(source: Iterable[str], *, strict: bool = False) -> Any:
        return csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def split_ignoring_quotes(line: str) -> list[str]:
        return next(create_reader([line.replace('"', "")]))

    def names_existing_file(line: str) -> bool:
        cells = (cell.strip().replace("\\", "/") for cell in split_ignoring_quotes(line))
        return any(cell.strip("./") and os.path.exists(base_directory / cell) for cell in cells)  # noqa: PTH110

    start = 0
    while start < len(lines):
        cells, line_count = next(create_reader([lines[start]])), 1
        if cells and cells[-1].endswith("\n"):  # the line ends inside a quoted cell
            remaining_lines = (lines[index] for index in range(start, len(lines)))
            reader = create_reader(remaining_lines, strict=True)
            cells = _UnclosedQuoteRecord(split_ignoring_quotes(lines[start]))
            with suppress(csv.Error):
                multiline_cells = next(reader)
                if not any(map(names_existing_file, lines[start + 1 : start + reader.line_num])):
                    cells, line_count = multiline_cells, reader.line_num
        yield cells
        start += line_count
