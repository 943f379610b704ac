"""File names that identify a patient never reach an output or a message."""

from dataclasses import replace
from fnmatch import filter as filter_names

import pytest
from builders import build_slice_datasets, save_datasets, write_series, write_volume

import emtn
from emtn import InputError
from emtn.io.identity import Identity
from emtn.io.public_names import (
    get_instance_number,
    get_public_slice_name,
    is_generic_name,
    redact_text,
)
from emtn.io.reader import read_scan

IDENTIFIERS = ("doe", "jane", "8812345", "1961", "山田")
NAME_TEMPLATES = [
    "DOE_JANE.CT.THORAX.0002.{:04}.2020.03.04.IMA",
    "jane doe {}.dcm",
    "8812345_{:03}",
    "1961-02-03-{}.dcm",
    "山田{}.dcm",
    "CT.1.2.840.8812345.19610203{:06}.dcm",
    "IMG{}.Doe",
]


def assert_no_identifier(text):
    assert [identifier for identifier in IDENTIFIERS if identifier in text.lower()] == []


@pytest.mark.parametrize(
    "name",
    [
        "ct.nii.gz",
        "case_017",
        "P002",
        "IM-0001-0042.dcm",
        "00000017",
        "covid19-thin.nii.gz",
        "3.png",
    ],
)
def test_generic_name_is_recognised(name):
    assert is_generic_name(name)


@pytest.mark.parametrize(
    "name", ["DOE_JANE.nii", "ct_li", "J.D.", "8812345", "3.2.61", "1961-0203", "王", "ct_20200304"]
)
def test_possible_identifier_is_not_generic(name):
    assert not is_generic_name(name)


@pytest.mark.parametrize("values", [{"patient_id": "4711"}, {"name": "Case^Justin"}])
def test_header_identifier_is_not_generic(values):
    assert not is_generic_name("case_4711", Identity.from_values(**values))


@pytest.mark.parametrize("template", NAME_TEMPLATES)
def test_slice_pattern_matches_only_its_file(small_chest, template):
    names = tuple(template.format(index) for index in range(120))
    scan = replace(small_chest, slice_names=names)
    for index in (0, 2, 3, 12, 119):
        pattern = get_public_slice_name(scan, index)
        assert filter_names(names, pattern) == [names[index]]
        assert_no_identifier(pattern)


def test_description_keeps_only_generic_words():
    text = "Thorax 1.0 Br40 Jane Doe 3.2.1961 #8812345 山田"
    assert redact_text(text) == "Thorax 1.0 Br40 * * * #* *"


def test_only_file_of_a_scan_has_no_pattern(small_chest):
    scan = replace(small_chest, slice_names=("DOE_8812345_17.dcm",) * 16)
    assert get_public_slice_name(scan, 3) is None


def test_generic_file_name_and_instance_number_are_kept(small_chest, tmp_path):
    scan = read_scan(write_series(small_chest, tmp_path / "case_017"))
    assert (scan.name, get_public_slice_name(scan, 3)) == ("case_017", "3.dcm")
    assert get_instance_number(scan, 3) == 4


def test_identifying_scan_name_is_replaced(small_chest, tmp_path):
    scan = read_scan(write_volume(small_chest, tmp_path / "DOE_JANE.nii.gz"))
    assert scan.name == f"scan-{scan.fingerprint[:8]}"


@pytest.mark.parametrize("length", [0, 600, -100])
def test_error_locates_damaged_file_without_identifier(small_chest, tmp_path, length):
    save_datasets(build_slice_datasets(small_chest), tmp_path, "DOE_JANE.{:04}.dcm")
    path = tmp_path / "DOE_JANE.0007.dcm"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"file \*\.0007\.dcm is truncated"):
        read_scan(tmp_path)


@pytest.mark.slow
def test_default_outputs_contain_no_part_of_file_names(chest, tmp_path):
    images = build_slice_datasets(chest)
    del images[4:6]
    directory = save_datasets(images, tmp_path / "Jane Doe", NAME_TEMPLATES[0])
    other = build_slice_datasets(chest)[0]
    del other.PixelData
    save_datasets([other], directory / "other", "DOE_JANE_{}.dcm")
    result = emtn.analyze(directory)
    for path in result.save(tmp_path / "out", write="json,report"):
        assert not any(word in path.read_text() for word in ("DOE_JANE", "Jane Doe", "2020.03.04"))
    (key_file,) = directory.glob(result.key_slices[0].file)
    assert key_file.name == NAME_TEMPLATES[0].format(result.key_slices[0].index)
