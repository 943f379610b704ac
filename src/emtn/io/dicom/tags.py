"""Fault-tolerant access to header values.

Values are parsed from the raw bytes. That is several times faster than pydicom's conversion, and
emits no validation warning, which could print a patient's identifiers.
"""

from functools import cache
from typing import Any

from pydicom import Dataset
from pydicom.charset import CODES_TO_ENCODINGS, python_encoding
from pydicom.tag import BaseTag, Tag

_PADDING_CHARACTERS = " \0"
_MAX_MAGNITUDE = 1e9  # also excludes NaN and infinity
_ESCAPE = b"\x1b"
# Without an entry, as for the default repertoire, text is taken to be UTF-8 or Windows-1252.
_ENCODINGS = {
    **{term: name for term, name in python_encoding.items() if name != "iso8859"},
    **dict.fromkeys(("ISO_IR 203", "ISO 2022 IR 203"), "iso8859_15"),
}
_ESCAPE_ENCODINGS = {**CODES_TO_ENCODINGS, b"\x1b-b": "iso8859_15"}


@cache
def _get_tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def get_raw_value(dataset: Dataset, keyword: str) -> Any:
    """Return the bytes of the element `keyword` in `dataset`, or None if it is absent.

    If pydicom has already converted the element, its converted value is returned.
    """
    element = dataset.get_item(_get_tag(keyword), keep_deferred=True)
    return None if element is None else element.value


def has_value(dataset: Dataset, keyword: str) -> bool:
    """Return True if the element `keyword` is present in `dataset` and not empty."""
    return bool(get_raw_value(dataset, keyword))


def get_decoded_text(dataset: Dataset, keyword: str) -> str:
    """Return the name or free text `keyword` in the character set of `dataset`; "" if absent."""
    value = get_raw_value(dataset, keyword)
    if not isinstance(value, bytes):
        return str(value or "")
    if value.isascii() and _ESCAPE not in value:
        return value.decode().strip(_PADDING_CHARACTERS)
    terms = [term.strip() for term in get_text(dataset, "SpecificCharacterSet").upper().split("\\")]
    return _decode_text(value, terms).strip(_PADDING_CHARACTERS)


def _decode_text(value: bytes, terms: list[str]) -> str:
    """Decode with Python's codecs: pydicom's warnings about invalid bytes would reach stderr."""
    initial, *escaped = value.split(_ESCAPE)
    encodings = [_ENCODINGS.get(term) for term in terms]
    # A value starts in the first character set, but exporters omit the escape sequence of another.
    encoding = next(filter(None, encodings[:1] if escaped else encodings), None)
    if encoding is None:
        try:
            text = initial.decode("utf-8")
        except UnicodeDecodeError:
            text = initial.decode("cp1252", "replace")
    else:
        text = initial.decode(encoding, "replace")
    for fragment in (_ESCAPE + part for part in escaped):
        sequence = next((code for code in _ESCAPE_ENCODINGS if fragment.startswith(code)), _ESCAPE)
        encoding = _ESCAPE_ENCODINGS.get(sequence, "latin_1")
        parses_escapes = encoding.startswith("iso2022_jp")
        text += fragment[0 if parses_escapes else len(sequence) :].decode(encoding, "replace")
    return text


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the code, UID or date `keyword` of `dataset` as text; "" if absent.

    Multiple values are separated by backslashes.
    """
    value = get_raw_value(dataset, keyword)
    if isinstance(value, bytes):
        return value.decode("latin-1").strip(_PADDING_CHARACTERS)
    return str(value or "")


def get_numbers(dataset: Dataset, keyword: str, count: int) -> tuple[float, ...] | None:
    """Return the `count` finite numbers of the DS or IS element `keyword` in `dataset`, or None.

    Decimal commas are accepted.
    """
    try:
        values = tuple(map(float, get_text(dataset, keyword).replace(",", ".").split("\\")))
    except ValueError:
        return None
    is_valid = len(values) == count and all(abs(value) < _MAX_MAGNITUDE for value in values)
    return values if is_valid else None


def get_number(dataset: Dataset, keyword: str) -> float | None:
    """Return the single finite number of the DS or IS element `keyword` in `dataset`, or None."""
    values = get_numbers(dataset, keyword, 1)
    return values[0] if values else None


def get_uint16(dataset: Dataset, keyword: str) -> int:
    """Return the first value of the US element `keyword` in `dataset`, or 0 if it is absent."""
    value = get_raw_value(dataset, keyword)
    if isinstance(value, bytes):
        is_big_endian = dataset.original_encoding[1] is False
        return int.from_bytes(value[:2], "big" if is_big_endian else "little")
    return value if isinstance(value, int) else 0
