"""The rules for placeholders, the same study and the same patient."""

from dataclasses import replace

import numpy as np
import pytest

from emtn.io.identity import (
    Identity,
    PatientMatch,
    group_patients,
    group_studies,
    is_placeholder,
    is_same_study,
    match_patients,
)

IDENTIFIED = {
    **{"patient_id": "A-4711", "name": "MÜLLER^JANE", "birth_date": "19610203", "sex": "F"},
    **{"age": "059Y", "study_uid": "1.2.3", "study_date": "20200304", "study_time": "101500"},
}
ANONYMOUS = IDENTIFIED | {"patient_id": "Anonymous", "name": "Anonymous"}
FOLLOW_UP = {"study_uid": "1.2.4", "study_date": "20210304", "age": "060Y"}
NAME_VARIANTS = [
    *("Müller^Jane", "MUELLER^JANE", "Muller^Jane^^^", "Jane Müller", "Müller, J.", "MÜLLER"),
    *("Müller^Jane^Mary^Dr", "M?LLER^JANE", "Mu\u0308ller^Jane=ミュラー", "MÜLLERJANE", ""),
]


def build_identity(base, **changes):
    return Identity.from_values(**base | changes)


@pytest.mark.parametrize(
    "text",
    [
        *(None, "", "^^^", "0", "000000", "XXXX", "99999999", "N/A", "Anonymous", "ANONYMIZED"),
        *("DEIDENTIFIED", "De-identified", "anon^anon", "Anonymous^Patient", "Patient ID"),
        *("NO_NAME", "Lastname^Firstname", "REMOVED", "unknown", "Anonimo", "not available"),
    ],
)
def test_placeholder_is_recognised(text):
    assert is_placeholder(text)


@pytest.mark.parametrize("text", ["4711", "ANON0042", "Patient 7", "DOE^JANE", "Li^Na", "王^小明"])
def test_real_value_is_not_a_placeholder(text):
    assert not is_placeholder(text)


@pytest.mark.parametrize(
    "changes",
    [
        *({"name": name} for name in ("Müller^Jane", "TRAUMA^ALPHA", "")),
        {"name": "TRAUMA^ALPHA", "birth_date": "19800101", "sex": "M"},
        {"patient_id": "a4711 "},
        {"age": "", "study_time": ""},
        {"patient_id": ""},
    ],
)
def test_corrected_or_incomplete_header_is_same_study(changes):
    assert is_same_study(build_identity(IDENTIFIED), build_identity(IDENTIFIED, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"patient_id": "A-4712"},
        {"study_uid": "1.2.4"},
        {"study_date": "20200305"},
        {"sex": "M", "study_time": "120000"},
    ],
)
def test_conflicting_header_is_another_study(changes):
    assert not is_same_study(build_identity(IDENTIFIED), build_identity(IDENTIFIED, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        *({"study_date": "20200505"}, {"study_time": "111500"}, {"sex": "M"}, {"age": "070Y"}),
        {"birth_date": "19500101"},
    ],
)
def test_any_conflict_separates_anonymous_studies(changes):
    assert not is_same_study(build_identity(ANONYMOUS), build_identity(ANONYMOUS, **changes))


def test_numbered_pseudonyms_separate_anonymous_studies():
    first, second = (build_identity(ANONYMOUS, name=f"Participant^{n}") for n in (1017, 1018))
    assert not is_same_study(first, second)


@pytest.mark.parametrize("name", NAME_VARIANTS)
def test_name_variant_is_same_patient(name):
    base = IDENTIFIED | {"birth_date": ""}
    later = build_identity(base, **FOLLOW_UP, name=name)
    assert match_patients(build_identity(base), later) is PatientMatch.SAME


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        (IDENTIFIED, {"name": "SMITH^JANE"}, "same"),  # a married name, with the same birth date
        (IDENTIFIED, {"name": "SMITH^JOHN", "birth_date": ""}, "unknown"),
        (IDENTIFIED, {"name": "SMITH^JOHN", "birth_date": "19610204"}, "different"),
        (IDENTIFIED, {"birth_date": "19610302"}, "unknown"),
        (IDENTIFIED, {"patient_id": "B-1"}, "unknown"),
        (IDENTIFIED, {"patient_id": "B-1", "name": ""}, "different"),
        (IDENTIFIED, {"patient_id": "B-1", "birth_date": "19620203"}, "different"),
        (IDENTIFIED, {"patient_id": ""}, "same"),
        (IDENTIFIED | {"issuer": "North"}, {"issuer": "South", "name": ""}, "unknown"),
        (IDENTIFIED | {"patient_id": "1-23"}, {"patient_id": "12-3", "name": ""}, "different"),
        (ANONYMOUS, {}, "unknown"),
        (ANONYMOUS, {"birth_date": "19000101"}, "unknown"),
        (ANONYMOUS, {"sex": "M"}, "different"),
        (ANONYMOUS, {"age": "031Y"}, "different"),
    ],
)
def test_patient_match_is_symmetric_and_expected(base, changes, expected):
    first, second = build_identity(base), build_identity(base, **FOLLOW_UP | changes)
    assert match_patients(first, second) is match_patients(second, first) is PatientMatch(expected)


def test_placeholder_ids_form_no_patient_group():
    identities = [build_identity(ANONYMOUS), build_identity(ANONYMOUS, **FOLLOW_UP)]
    assert group_patients(identities) == [None, None]


def test_one_id_with_two_people_forms_two_patient_groups():
    other = build_identity(IDENTIFIED, **FOLLOW_UP, name="SMITH^JOHN", birth_date="")
    first, follow_up, second = group_patients(
        [build_identity(IDENTIFIED), build_identity(IDENTIFIED, **FOLLOW_UP), other]
    )
    assert first == follow_up != second


@pytest.mark.parametrize("seed", range(6))
def test_incomplete_header_never_links_two_studies(seed):
    female = build_identity(ANONYMOUS)
    identities = [female, replace(female, sex="M"), replace(female, sex="")]
    order = np.random.default_rng(seed).permutation(3).tolist()
    numbers = dict(zip(order, group_studies([identities[i] for i in order]), strict=True))
    assert numbers[2] == numbers[0] != numbers[1]


def test_repr_contains_no_identifier():
    assert "muller" not in repr(build_identity(IDENTIFIED))
