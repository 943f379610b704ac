"""The names by which `--series` selects a series or a study, and their listing in messages."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from string import ascii_lowercase

from emtn.io.dicom.series import Series
from emtn.io.dicom.tags import get_decoded_text, get_number, get_text
from emtn.io.public_names import redact_text

_MAX_LISTED_ENTRIES = 12
_MAX_NAME_LENGTH, _MAX_DESCRIPTION_LENGTH = 40, 64
_MAX_SHORT_WORD_LENGTH = 3  # a short identifier is redacted only where it is a whole word
_IDENTIFIERS = ("PatientName", "PatientID", "PatientBirthDate", "AccessionNumber", "StudyDate")


class SeriesIndex:
    """Unique names for the series and studies of one input.

    Attributes:
        names: The name of each series, such as "2", "2a" or "2+3", in chronological order.
        study_names: "study-1", "study-2", ... for each `DicomFile.study` with a usable series.
    """

    def __init__(self, all_series: list[Series]) -> None:
        numbers = {
            series: "+".join(filter(None, series.get_distinct_values("SeriesNumber")))
            for series in sorted(all_series, key=_get_chronological_key)
        }
        numbers = {series: text[:_MAX_NAME_LENGTH] or "0" for series, text in numbers.items()}
        total_counts, running_counts = Counter(numbers.values()), Counter[str]()
        self.names: dict[Series, str] = {}
        for series, number in numbers.items():
            repeat_count, letter_index = divmod(running_counts[number], len(ascii_lowercase))
            running_counts[number] += 1
            suffix = ascii_lowercase[letter_index] * (repeat_count + 1)
            self.names[series] = number + suffix if total_counts[number] > 1 else number
        studies = dict.fromkeys(s.file.study for s in numbers if not s.unusable_reason)
        self.study_names = {study: f"study-{number}" for number, study in enumerate(studies, 1)}
        self._study_keys: dict[str, set[str]] = defaultdict(set)
        for file in {frame.file for series in all_series for frame in series.frames}:
            self._study_keys[file.study].update(file.study_keys)

    def matches_selector(self, series: Series, selector: str) -> bool:
        """Return True if `selector` is a name, number or UID of `series` or of its study."""
        study = series.file.study
        return selector in (
            *(self.names[series], *self._study_keys[study], self.study_names.get(study)),
            *series.get_distinct_values("SeriesNumber"),
            *series.get_distinct_values("SeriesInstanceUID"),
            get_text(series.header, "StudyInstanceUID"),
        )

    def format_series(self, subset: Iterable[Series], *, with_descriptions: bool = False) -> str:
        """List the name and image count of each series in `subset`.

        Descriptions are free text, so set `with_descriptions` in error messages only.
        """
        return _join_entries(
            f"{self.names[series]} ("
            f"{_format_description(series, 'SeriesDescription') if with_descriptions else ''}"
            f"{len(series.frames)} images)"
            for series in subset
        )

    def format_studies(self, subset: list[Series]) -> str:
        """List the studies of the series in `subset`, with descriptions, for an error message."""
        groups = {
            name: [series for series in subset if series.file.study == study]
            for study, name in self.study_names.items()
        }
        return _join_entries(
            f"{name} ({_format_description(group[0], 'StudyDescription')}"
            f"series {self.format_series(group, with_descriptions=True)})"
            for name, group in groups.items()
            if group
        )


def _get_chronological_key(series: Series) -> tuple[object, ...]:
    header = series.header
    return (
        *(get_text(header, keyword) for keyword in ("StudyDate", "StudyTime")),
        series.file.study,
        get_number(header, "SeriesNumber") or 0,
        *(get_text(header, keyword) for keyword in ("SeriesTime", "SeriesInstanceUID")),
    )


def _join_entries(entries: Iterable[str]) -> str:
    texts = list(islice(entries, _MAX_LISTED_ENTRIES + 1))
    ellipsis = ", ..." if len(texts) > _MAX_LISTED_ENTRIES else ""
    return ", ".join(texts[:_MAX_LISTED_ENTRIES]) + ellipsis


def _format_description(series: Series, keyword: str) -> str:
    """Quote a free-text element, without the header's identifiers or other non-generic words."""
    description = get_decoded_text(series.header, keyword)[:_MAX_DESCRIPTION_LENGTH]
    identifiers = " ".join(get_decoded_text(series.header, name) for name in _IDENTIFIERS)
    for word in sorted(re.findall(r"[^\W_]{2,}", identifiers), key=len, reverse=True):
        pattern = re.escape(word)
        if len(word) <= _MAX_SHORT_WORD_LENGTH:
            pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
        description = re.sub(pattern, "*", description, flags=re.IGNORECASE)
    return f"{redact_text(description)!r}, " if description else ""
