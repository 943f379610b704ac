"""The rules for "same patient" and "same study", shared by analyze, batch, compare and serve.

Header values are unreliable in both directions. One patient's name varies in case and spelling,
and is corrected after admission; anonymisers give many patients one ID, name and study UID.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import date
from difflib import SequenceMatcher
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING

from emtn.core.scan import Scan

if TYPE_CHECKING:
    from pydicom import Dataset

_PLACEHOLDER = re.compile(
    r"(?:anon(?:ym[a-z]*|im[aeio][a-z]*)?|(?:de|un)ident[a-z]*|deid|pseudonym[a-z]*|unknown|unk"
    r"|unbekannt|inconnu|desconocido|unnamed|unspecified|undefined|none|null|nil|na|no|not"
    r"|available|applicable|provided|removed|redacted|deleted|hidden|masked|withheld|blank|empty"
    r"|confidential|default|dummy|missing|test|patient|pat|subject|person|(?:first|last|sur)?name"
    r"|id|pid|mrn|phi){1,4}|x*|0*|9{4,}"
)
_MAX_TEXT_LENGTH = 256  # DICOM allows 64 characters for an ID or a name group
_FIRST_CT_DATE = date(1971, 10, 1)  # an earlier study date is an anonymiser's constant
_FIRST_BIRTH_DATE = date(1901, 1, 2)  # likewise, such as 1900-01-01
_YEARS_PER_AGE_UNIT = {"D": 1 / 365, "W": 1 / 52, "M": 1 / 12, "Y": 1.0}
_AGE_TOLERANCE_YEARS = 2
_MIN_SPELLING_SIMILARITY = 0.8
_DEMOGRAPHIC_FIELDS = ("birth_date", "sex", "age")
_STUDY_FIELDS = ("study_date", "study_time", "accession_number")
_TRANSLITERATIONS = str.maketrans(
    {"ø": "o", "đ": "d", "ł": "l", "æ": "ae", "œ": "oe", "\u0131": "i"}
)
_KEYWORDS = {
    "patient_id": "PatientID",
    "issuer": "IssuerOfPatientID",
    "name": "PatientName",
    "birth_date": "PatientBirthDate",
    "sex": "PatientSex",
    "age": "PatientAge",
    "study_uid": "StudyInstanceUID",
    "study_date": "StudyDate",
    "study_time": "StudyTime",
    "accession_number": "AccessionNumber",
}


class PatientMatch(Enum):
    """What two headers establish about their patients."""

    SAME = "same"
    DIFFERENT = "different"
    UNKNOWN = "unknown"  # the values are absent, placeholders or contradictory


@dataclass(frozen=True, repr=False)
class Identity:
    """Normalised identifiers of a patient and a study, for comparison and never for output.

    A field is "" if the value is absent, invalid or a placeholder. Build one with `from_values`.
    """

    patient_id: str = ""
    issuer: str = ""
    name: str = ""  # lower-case words without accents, separated by spaces
    birth_date: str = ""  # YYYYMMDD
    sex: str = ""  # M or F
    age: str = ""  # whole years
    study_uid: str = ""
    study_date: str = ""  # YYYYMMDD
    study_time: str = ""  # HHMM
    accession_number: str = ""

    @classmethod
    def from_values(cls, **values: str | None) -> Identity:
        """Normalise DICOM values, which are passed under the names of the fields."""
        return cls(
            **{
                name: _NORMALIZERS[name]((value or "").strip()[:_MAX_TEXT_LENGTH])
                for name, value in values.items()
            }
        )


def read_identity(header: Dataset) -> Identity:
    """Return the identity in a DICOM header, without validating or converting its elements."""
    from emtn.io.dicom.tags import get_decoded_text

    return _normalize_header_values(*(get_decoded_text(header, k) for k in _KEYWORDS.values()))


@lru_cache(maxsize=1)  # consecutive files usually have the same values
def _normalize_header_values(*values: str) -> Identity:
    return Identity.from_values(**dict(zip(_KEYWORDS, values, strict=True)))


def get_scan_identity(scan: Scan) -> Identity:
    """Return the identity of `scan`, which is empty for formats other than DICOM."""
    if scan.series is not None:
        return read_identity(scan.series.header)
    acquisition = scan.acquisition
    return Identity.from_values(
        patient_id=acquisition.patient_id,
        name=acquisition.patient_name,
        accession_number=acquisition.accession_number,
        study_date=acquisition.study_date,
    )


def is_placeholder(text: str | None) -> bool:
    """Return True if the ID or name `text` is empty or an anonymiser's constant (`ANONYMOUS`)."""
    words = _split_words((text or "")[:_MAX_TEXT_LENGTH])
    return all(map(_PLACEHOLDER.fullmatch, words)) or bool(_PLACEHOLDER.fullmatch("".join(words)))


def is_same_study(first: Identity, second: Identity) -> bool:
    """Return True if the headers `first` and `second` belong to one study of one patient.

    With a real patient ID and a study UID, the name may differ, because it may have been
    corrected. Otherwise any value that both headers have must agree. A value that only one header
    has is no evidence, so this relation is not transitive.
    """
    if first.study_uid != second.study_uid:
        return False
    if _has_conflict(first, second, "patient_id", "study_date"):
        return False
    has_demographic_conflict = _has_conflict(first, second, *_DEMOGRAPHIC_FIELDS)
    if first.study_uid and first.patient_id and second.patient_id:
        # A correction may change the demographics too, but not the time of the study.
        return not has_demographic_conflict or _has_equal_value(first, second, "study_time")
    return not (
        has_demographic_conflict
        or _has_conflict(first, second, *_STUDY_FIELDS)
        or _has_name_conflict(first, second)
    )


def match_patients(first: Identity, second: Identity) -> PatientMatch:
    """Compare the patients of `first` and `second`, which may be of different studies."""
    has_equal_id = _has_equal_value(first, second, "patient_id")
    if has_equal_id and first.study_uid and is_same_study(first, second):
        return PatientMatch.SAME
    has_name_conflict = _has_name_conflict(first, second)
    has_equal_name = bool(first.name and second.name) and not has_name_conflict
    has_equal_birth_date = _has_equal_value(first, second, "birth_date")
    conflict_count = _has_conflict(first, second, "sex") + (
        _has_conflict(first, second, "birth_date") or _has_age_conflict(first, second)
    )
    # Two hospitals may assign one ID to different patients, and different IDs to one.
    is_one_issuer = not _has_conflict(first, second, "issuer")
    if has_equal_id and is_one_issuer:
        if conflict_count + has_name_conflict > 1:
            return PatientMatch.DIFFERENT
        if conflict_count or (has_name_conflict and not has_equal_birth_date):
            return PatientMatch.UNKNOWN
        return PatientMatch.SAME
    if conflict_count or has_name_conflict:
        return PatientMatch.DIFFERENT
    if is_one_issuer and _has_conflict(first, second, "patient_id"):
        return PatientMatch.UNKNOWN if has_equal_name else PatientMatch.DIFFERENT
    return PatientMatch.SAME if has_equal_name and has_equal_birth_date else PatientMatch.UNKNOWN


def group_studies(identities: Sequence[Identity]) -> list[int]:
    """Return a group number for each of `identities`; equal numbers mean one study."""
    return _assign_groups(identities, lambda identity: identity.study_uid, is_same_study)


def group_patients(identities: Sequence[Identity]) -> list[int | None]:
    """Return a group number for each of `identities`; equal numbers mean one patient.

    The number is None for an identity that has neither an ID nor a name with a birth date.
    """

    def get_bucket(identity: Identity) -> Hashable:
        return identity.patient_id or (identity.birth_date,)

    def is_same_patient(first: Identity, second: Identity) -> bool:
        return match_patients(first, second) is PatientMatch.SAME

    is_identified = [bool(i.patient_id or (i.name and i.birth_date)) for i in identities]
    identified = [i for i, flag in zip(identities, is_identified, strict=True) if flag]
    numbers = iter(_assign_groups(identified, get_bucket, is_same_patient))
    return [next(numbers) if flag else None for flag in is_identified]


def group_indistinguishable_patients(identities: Sequence[Identity]) -> list[int]:
    """Return a group number for each of `identities`; different numbers mean different patients."""
    return _assign_groups(
        identities,
        lambda identity: identity.patient_id,
        lambda first, second: match_patients(first, second) is not PatientMatch.DIFFERENT,
    )


def _assign_groups(
    identities: Sequence[Identity],
    get_bucket: Callable[[Identity], Hashable],
    is_match: Callable[[Identity, Identity], bool],
) -> list[int]:
    """Group greedily within each bucket, with a partition that is independent of input order."""
    representatives: dict[Hashable, dict[int, Identity]] = defaultdict(dict)
    numbers: dict[Identity, int] = {}
    for identity in sorted(set(identities), key=_get_completeness_key):
        groups = representatives[get_bucket(identity)]
        matches = (number for number, other in groups.items() if is_match(other, identity))
        number = numbers[identity] = next(matches, len(numbers))
        # A group accumulates values, so that an incomplete header cannot link two patients.
        known_values = {k: v for k, v in vars(groups.get(number, identity)).items() if v}
        groups[number] = replace(identity, **known_values)
    return [numbers[identity] for identity in identities]


def _get_completeness_key(identity: Identity) -> tuple[int, list[str]]:
    values = [getattr(identity, field.name) for field in fields(identity)]
    return values.count(""), values


def _has_equal_value(first: Identity, second: Identity, name: str) -> bool:
    return "" != getattr(first, name) == getattr(second, name)


def _has_conflict(first: Identity, second: Identity, *names: str) -> bool:
    """Return True if any of the fields `names` is present in both identities and differs."""
    return any("" != getattr(first, name) != getattr(second, name) != "" for name in names)


def _has_age_conflict(first: Identity, second: Identity) -> bool:
    if not (first.age and second.age and first.study_date and second.study_date):
        return False
    # Anonymisers shift dates, so only an age difference that exceeds the interval counts.
    interval_years = abs(int(first.study_date[:4]) - int(second.study_date[:4]))
    return abs(int(first.age) - int(second.age)) > interval_years + _AGE_TOLERANCE_YEARS


def _has_name_conflict(first: Identity, second: Identity) -> bool:
    return bool(first.name and second.name) and not _is_name_variant(first.name, second.name)


def _is_name_variant(first: str, second: str) -> bool:
    """Allow another word order, omitted words, initials and small spelling differences."""
    if first.replace(" ", "") == second.replace(" ", ""):
        return True
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):  # pseudonyms such as Case^017
        return False
    shorter, longer = sorted((first.split(), second.split()), key=len)
    for word in sorted(shorter, key=len, reverse=True):
        variant = next((other for other in longer if _is_word_variant(word, other)), None)
        if variant is None:
            return False
        longer.remove(variant)
    return True


def _is_word_variant(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=lambda word: (len(word), word))
    if len(shorter) == 1:
        return longer.startswith(shorter)
    return SequenceMatcher(None, shorter, longer).ratio() >= _MIN_SPELLING_SIMILARITY


def _split_words(text: str) -> list[str]:
    decomposed = unicodedata.normalize("NFKD", text.casefold()).translate(_TRANSLITERATIONS)
    unaccented = re.sub(r"[\u0300-\u036f'\u2019]", "", decomposed)
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFC", unaccented))


def _normalize_id(text: str) -> str:
    """Remove case and punctuation, except between digits: 1-23 and 12-3 are different IDs."""
    if is_placeholder(text):
        return ""
    return re.sub(r"(?<!\d)-|-(?!\d)", "", "-".join(_split_words(text)))


def _normalize_name(text: str) -> str:
    """Use the first non-empty component group: alphabetic, ideographic or phonetic."""
    group = next((group for group in text.split("=") if _split_words(group)), "")
    return "" if is_placeholder(group) else " ".join(_split_words(group))


def _normalize_date(text: str, earliest: date) -> str:
    try:
        day = date.fromisoformat(text.replace(".", ""))
    except ValueError:
        return ""
    return f"{day:%Y%m%d}" if day >= earliest else ""


def _normalize_time(text: str) -> str:
    match = re.match(r"([0-9]{2}):?([0-9]{2})", text)
    return match[1] + match[2] if match and text.strip("0:.") else ""


def _normalize_age(text: str) -> str:
    match = re.fullmatch(r"([0-9]{1,3}) ?([DWMY]?)", text.upper())
    if not match or not int(match[1]):
        return ""
    return str(int(int(match[1]) * _YEARS_PER_AGE_UNIT[match[2] or "Y"]))


_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "patient_id": _normalize_id,
    "issuer": _normalize_id,
    "name": _normalize_name,
    "birth_date": lambda text: _normalize_date(text, _FIRST_BIRTH_DATE),
    "sex": lambda text: initial if (initial := text[:1].upper()) in ("M", "F") else "",
    "age": _normalize_age,
    "study_uid": str,
    "study_date": lambda text: _normalize_date(text, _FIRST_CT_DATE),
    "study_time": _normalize_time,
    "accession_number": _normalize_id,
}
