import json

import numpy as np
import pytest
from builders import apply_window, write_image_stack, write_series, write_volume

from emtn import InputError
from emtn.cohorts.cohort import Case, encode_csv, read_cohort
from emtn.cohorts.datasets.indexing import write_cohort
from emtn.cohorts.splits import find_fold_conflicts, split_cohort
from emtn.io.masks import read_mask
from emtn.io.reader import read_scan


@pytest.mark.parametrize(
    "text",
    [
        "patient,scan,diagnosis,fold\n007,a/b,covid19,1\n8,c,pneumonia,\n",
        "\ufeffPatient;SCAN; Diagnosis ;Fold;\r\n;;;\r\n007;a\\b;COVID-19;1,0\r\n\r\n8;c;CAP;\r\n",
        "My cohort\nsep=;\nfold\tnote\tscan\tpatient\tdiagnosis\n"
        '1.0\t"a,b"\ta/b\t007\tNCP\nNA\t\tc\t8\tCP',
    ],
)
def test_spreadsheet_dialects_give_equal_cases(tmp_path, text):
    (tmp_path / "c.csv").write_bytes(text.encode())
    cases = read_cohort(tmp_path / "c.csv")
    assert [(case.patient, case.scan, case.diagnosis, case.fold) for case in cases] == [
        ("007", tmp_path / "a/b", "covid19", 1),
        ("8", tmp_path / "c", "pneumonia", None),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"scan,diagnosis\na,normal\n\nb,flu", "row 4, column 'diagnosis': 'flu'"),
        (b"scan,fold\na,x\n,1", r"(?s)2 problems.*row 2, column 'fold'.*row 3, column 'scan'"),
        (b"scan,fold\na,b,1", "row 2 has 3 columns"),
        (b"scan,Scan\na,b", "two columns"),
        (b"path\na", "no column named 'scan'"),
        (b"scan\n\x81\x8d", 'byte 0x81 at offset 5.*save it as "CSV UTF-8"'),
    ],
)
def test_invalid_cohort_error_names_cause(tmp_path, content, message):
    (tmp_path / "c.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_cohort(tmp_path / "c.csv")


def test_csv_escapes_formulas():
    cells = ["=1+1", " @x", "-a", "a;=1", -1.5]
    written = encode_csv(["a"], [{"a": cell} for cell in cells]).decode().splitlines()
    assert written[1:] == ["'=1+1", "' @x", "'-a", "a;'=1", "-1.5"]


@pytest.mark.parametrize("hold_out", [0, 4, "7:2:1"])
@pytest.mark.parametrize("seed", range(5))
def test_split_is_by_patient_and_stratified(tmp_path, hold_out, seed):
    rng = np.random.default_rng(seed)
    cases = [
        Case(f"{index}-{scan}", tmp_path, f"p{index}", diagnosis=("covid19", "normal")[index % 2])
        for index in rng.permutation(100)
        for scan in range(rng.integers(1, 4))
    ]
    split = split_cohort(cases, hold_out)
    parts = [
        {case.patient for case in part} for part in (split.train, split.validation, split.test)
    ]
    assert list(map(len, parts)) == ([70, 20, 10] if hold_out == "7:2:1" else [80, 0, 20])
    assert (
        len({case.patient for case in split.test if case.diagnosis == "normal"})
        == len(parts[2]) / 2
    )


def test_patient_in_two_folds_is_reported(tmp_path):
    cases = [Case("a", tmp_path, "p", fold=0), Case("b", tmp_path, "p", fold=1)]
    assert find_fold_conflicts(cases) == ["patient 'p' is in more than one fold (0, 1)"]


def test_cc_ccii_applies_exclusion_criteria(chest, truth, tmp_path):
    images, root = apply_window(chest.voxels), tmp_path / "data"
    for directory, planes in {
        "NCP/1/10": images,
        "NCP/1/11": images[::2],
        "CP/1/20": images,
        "CP/2/21": images[:3],
        "Normal/3/30": images * (truth > 0),
        "ct_lesion_seg/image/1": images,
        "ct_lesion_seg/mask/1": truth[:5],
    }.items():
        write_image_stack(planes, root / directory)
    index = write_cohort(root, tmp_path / "c.csv", min_slices=10)
    reasons = {path.name: reason for path, reason in index.dropped}
    assert (
        "has a scan" in reasons["11"] and "too few" in reasons["21"] and "masked" in reasons["30"]
    )
    first, second, lesions = read_cohort(tmp_path / "c.csv")
    assert (first.listed_scan, first.diagnosis, second.diagnosis) == (
        "data/NCP/1/10",
        "covid19",
        "pneumonia",
    )
    assert first.patient != second.patient and lesions.fold == first.fold
    mask = read_mask(lesions.mask, read_scan(lesions.scan), partial=True)
    assert (mask[:5] == truth[:5]).all() and (mask[5:] == 6).all()


def test_class_directories_accept_every_format(chest, truth, tmp_path):
    root = tmp_path / "data"
    write_series(chest, root / "COVID-19 Cases/001")
    write_volume(chest, root / "Cap Cases/001.nii.gz")
    write_volume(chest, root / "Cap Cases/001_mask.nii.gz", truth)
    write_image_stack(apply_window(chest.voxels), root / "Normal Cases/x/images")
    write_image_stack(truth, root / "Normal Cases/x/masks")
    (root / "other").mkdir()
    assert len(write_cohort(root, tmp_path / "c.csv").dropped) == 1
    cases = read_cohort(tmp_path / "c.csv")
    assert {(case.patient, case.mask and case.mask.name) for case in cases} == {
        ("covid19/001", None),
        ("pneumonia/001", "001_mask.nii.gz"),
        ("normal/x", "masks"),
    }


def test_edited_cohort_file_is_not_overwritten(chest, tmp_path):
    write_volume(chest, tmp_path / "data/normal/001.nii")
    (tmp_path / "c.csv").write_text("user edits")
    with pytest.raises(InputError, match="exists"):
        write_cohort(tmp_path / "data", tmp_path / "c.csv")


def test_nnunet_labels_are_mapped(chest, truth, tmp_path):
    root = tmp_path / "Dataset001"
    write_volume(chest, root / "imagesTr/a_0000.nii.gz")
    write_volume(chest, root / "labelsTr/a.nii.gz", (truth > 1).astype(np.uint8))
    with pytest.raises(InputError, match="--labels"):
        write_cohort(root, tmp_path / "c.csv")
    (root / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "infection": 1}}))
    for name, labels, lesion in (("a.csv", None, 4), ("b.csv", "1=ggo", 2)):
        write_cohort(root, tmp_path / name, labels=labels)
        (case,) = read_cohort(tmp_path / name)
        mask = read_mask(case.mask, read_scan(case.scan), partial=True)
        np.testing.assert_array_equal(mask, np.where(truth > 1, lesion, 5))


@pytest.mark.parametrize("edit", ["", "user edits"])
def test_rejected_cohort_keeps_its_masks(chest, truth, tmp_path, edit):
    root, table = tmp_path / "Dataset001", tmp_path / "c.csv"
    write_volume(chest, root / "imagesTr/a_0000.nii.gz")
    write_volume(chest, root / "labelsTr/a.nii.gz", (truth > 1).astype(np.uint8))
    for _ in range(2):
        write_cohort(root, table, labels="1=ggo")
    table.write_bytes(table.read_bytes() + edit.encode())
    original_mask = (tmp_path / "c-masks/a.nii.gz").read_bytes()
    with pytest.raises(InputError, match="exists"):
        write_cohort(root, table, labels="1=consolidation")
    assert (tmp_path / "c-masks/a.nii.gz").read_bytes() == original_mask
