"""Every row of a table, and every patient of a tree or a zip, becomes a case."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from builders import (
    apply_window,
    build_slice_datasets,
    save_datasets,
    write_image_stack,
    write_series,
    write_volume,
    write_workbook,
    zip_directory,
)

from emtn import InputError
from emtn.cohorts.cohort import read_cohort
from emtn.cohorts.sources import list_cases
from emtn.io.listing import get_input_signatures
from emtn.io.reader import read_scan
from emtn.phantom import generate_chest_phantom


@pytest.fixture(scope="module")
def small_scan():
    return generate_chest_phantom(size=48, slice_count=8)[0]


@pytest.mark.parametrize(
    ("encoding", "delimiter", "names"),
    [
        ("cp1252", ";", "Søren Åsa Niño Hélène Müller ÄÖÜ €"),
        ("utf-16", "\t", "Müller 患者 Иванов"),
        ("utf-8", ",", "Иванов 患者 Łódź ¤§±µ ≥5 €"),
        ("utf-8-sig", ",", "Müller"),
    ],
)
def test_documented_encodings_are_decoded_exactly(tmp_path, encoding, delimiter, names):
    for name in names.split():
        text = f"patient;scan;Note\r\n{name}0;scans/{name}/a0.nii.gz; as typed \r\n"
        (tmp_path / "c.txt").write_bytes(text.replace(";", delimiter).encode(encoding))
        (case,) = list_cases(tmp_path / "c.txt")
        assert case.scan == tmp_path / f"scans/{name}/a0.nii.gz"
        assert case.cells == (
            ("patient", f"{name}0"),
            ("scan", case.listed_scan),
            ("Note", "as typed "),
        )


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1251", "Иванов"), ("cp936", "患者"), ("cp1250", "Łódź")]
)
def test_locale_code_page_is_decoded(tmp_path, monkeypatch, encoding, name):
    monkeypatch.setattr("locale.getencoding", lambda: encoding)
    (tmp_path / "c.csv").write_bytes(f"patient,scan\r\n{name},a.nii\r\n".encode(encoding))
    assert list_cases(tmp_path / "c.csv")[0].patient == name


def test_workbook_cells_are_read_as_text(tmp_path):
    rows = [
        ["Title"],
        [],
        [None, "Scan", "patient", "fold", "CRP"],
        [None, 12, "007", 1, 0.1 + 0.2],
    ]
    (case,) = read_cohort(write_workbook(rows, tmp_path / "c.xlsx"))
    assert (case.listed_scan, case.patient, case.fold, case.cells[-1]) == (
        "12",
        "007",
        1,
        ("CRP", "0.3"),
    )


def test_workbook_with_two_cohort_sheets_is_rejected(tmp_path):
    with pytest.raises(InputError, match="2 sheets"):
        read_cohort(write_workbook([["scan"], ["a"]], tmp_path / "c.xlsx", sheet_count=2))


def test_workbook_with_unsupported_zip_version_is_rejected(tmp_path):
    data = bytearray(write_workbook([["scan"], ["a"]], tmp_path / "c.xlsx").read_bytes())
    data[data.rindex(b"PK\1\2") + 6] = 119
    (tmp_path / "c.xlsx").write_bytes(data)
    with pytest.raises(InputError, match="not a readable workbook"):
        read_cohort(tmp_path / "c.xlsx")


@pytest.mark.parametrize(
    ("rows", "invalid_scan"),
    [
        ('a,"open\nb,x\nc,x', "a"),
        ('"a,x\nb,x\n"c",x', "a"),
        ('a,"open\nb,x\nc,5"', "a"),
        ('a,x\nb,x\nc,"open', "c"),
        ("a,x\nb,x,y\nc,x", "b"),
        ('a,"two\nlines, really"\nb,5" nodule\n"c" ,x', None),
    ],
)
def test_malformed_row_leaves_other_rows_intact(tmp_path, rows, invalid_scan):
    (tmp_path / "b").mkdir()
    (tmp_path / "c.csv").write_text(f"scan,note\n{rows}")
    cases = list_cases(tmp_path / "c.csv")
    assert [(case.listed_scan, bool(case.error)) for case in cases] == [
        (name, name == invalid_scan) for name in "abc"
    ]
    if invalid_scan:
        with pytest.raises(InputError, match=f"row {' abc'.index(invalid_scan) + 1} has"):
            read_cohort(tmp_path / "c.csv")


def test_invalid_paths_fail_only_their_rows(tmp_path):
    (tmp_path / "c.csv").write_text(f"scan,n\n~old/a.png,1\n,2\na\0b,3\n{'x' * 5000},4\n")
    home, empty, null, long = list_cases(tmp_path / "c.csv")
    assert home.scan == tmp_path / "~old/a.png" and not home.error
    assert "empty" in empty.error and "null" in null.error
    for function in (read_scan, get_input_signatures):
        with pytest.raises(InputError, match="does not exist"):
            function(long.scan)


def test_finding_lobes_and_extent_columns_are_parsed(tmp_path):
    (tmp_path / "c.csv").write_text(
        "scan,mask,finding,lobes,extent,source\na,m,Tumor,l.nii.gz,e.csv,\nb,,fibrosis,3,25%,x\n"
    )
    first, second = read_cohort(tmp_path / "c.csv")
    assert (first.finding, first.source) == ("tumour", "tumour")
    assert (first.lobes, first.extent) == (tmp_path / "l.nii.gz", tmp_path / "e.csv")
    assert (second.finding, second.lobes, second.extent) == (None, None, None)


def test_unknown_finding_with_mask_is_rejected(tmp_path):
    (tmp_path / "c.csv").write_text("scan,mask,finding\na,m,tumuor\n")
    with pytest.raises(InputError, match="not tumour or effusion"):
        read_cohort(tmp_path / "c.csv")


@pytest.mark.parametrize("form", ["tree", "zip", "zip in a tree"])
def test_every_patient_becomes_a_readable_case(small_scan, tmp_path, form):
    root, mask = tmp_path / "in/export", (small_scan.voxels > 0).astype(np.uint8)
    for name in ("001/002.nii.gz", "002.nii.gz", "003/ct.mhd", "packed/ct.nii"):
        write_volume(small_scan, root / name)
    for name in ("001/002_mask.nii.gz", "002_mask.nii.gz", "003/seg.nrrd", "007/mask.nii"):
        write_volume(small_scan, root / name, mask)
    zip_directory(root / "packed")
    shutil.rmtree(root / "packed")
    write_series(small_scan, root / "004/thin", PatientID="4")
    write_series(small_scan, root / "004/thick", PatientID="4")
    (root / "004/viewer").mkdir()
    for patient in "ab":
        save_datasets(
            build_slice_datasets(small_scan, PatientID=patient), root / "flat", patient + "{}"
        )
    (root / "005").mkdir()
    write_image_stack([], root / "006").joinpath("letter.pdf").write_bytes(b"%PDF")
    write_image_stack(apply_window(small_scan.voxels), root / "site/p1")
    write_image_stack(mask, root / "site/p1", "_mask.png")
    (root / "site/p2").mkdir()
    (root / "more.7z").write_bytes(b"7z")

    source = root if form == "tree" else zip_directory(root)
    if form == "zip in a tree":
        shutil.rmtree(root)
        source = root.parent
    cases = [
        replace(c, listed_scan=c.listed_scan.removeprefix("export.zip/"))
        for c in list_cases(source)
    ]
    assert sorted(case.listed_scan for case in cases if case.error) == [
        *("005", "006", "007", "more.7z", "site/p2")
    ]
    assert [case.listed_scan for case in cases if not case.error] == [
        *("002.nii.gz", "packed.zip", "001/002.nii.gz", "003/ct.mhd", "004", "flat", "flat"),
        "site/p1",
    ]
    for case in cases:
        if not case.error:
            assert read_scan(case.scan, series=case.series).voxels.shape == small_scan.voxels.shape


@pytest.mark.parametrize("is_zipped", [False, True])
def test_input_signatures_change_only_with_scan(small_scan, tmp_path, is_zipped):
    def export_scans(offset):
        write_series(replace(small_scan, voxels=small_scan.voxels + offset), root / "001")
        return zip_directory(root) if is_zipped else root

    root = tmp_path / "export"
    write_volume(small_scan, root / "002.nii")
    volume, series = list_cases(export_scans(0))
    signatures = get_input_signatures(series.scan)
    assert len(signatures) == (1 if is_zipped else len(small_scan.voxels))
    assert signatures != get_input_signatures(volume.scan)
    read_scan(series.scan)
    write_volume(small_scan, tmp_path / "unrelated.nii")
    assert get_input_signatures(series.scan) == signatures
    export_scans(1)
    assert get_input_signatures(series.scan) != signatures


@pytest.mark.parametrize(
    "tags", [[{"StudyInstanceUID": ""}] * 2, [{"PatientAge": "040Y"}, {"PatientAge": "071Y"}]]
)
def test_anonymised_patients_are_not_merged(small_scan, tmp_path, tags):
    for name, patient_tags in zip("ab", tags, strict=True):
        write_series(small_scan, tmp_path / name, **patient_tags)
    assert [case.listed_scan for case in list_cases(tmp_path)] == ["a", "b"]


def test_scan_with_mask_like_name_is_kept(small_scan, tmp_path):
    for name in ("a.nii", "off-label.nii", "segmentation/images/b.nii"):
        write_volume(small_scan, tmp_path / name)
    (tmp_path / "out").mkdir()
    cases = list_cases(tmp_path, skip=tmp_path / "out")
    assert [case.listed_scan for case in cases] == [
        "a.nii",
        "off-label.nii",
        "segmentation/images/b.nii",
    ]


def test_zip_of_one_scan_is_one_case(small_scan, tmp_path):
    (case,) = list_cases(zip_directory(write_series(small_scan, tmp_path / "a")))
    assert (case.listed_scan, case.scan) == ("a.zip", tmp_path / "a.zip")
