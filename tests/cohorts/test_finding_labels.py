"""The names of a user's findings, and their labels in an nnU-Net directory."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from builders import write_volume

import emtn.pipeline
from emtn.cohorts.cohort import read_cohort
from emtn.cohorts.datasets.indexing import write_cohort
from emtn.cohorts.references import parse_labels, read_reference_mask, read_user_references
from emtn.core.errors import InputError
from emtn.core.partial_labels import PartialLabel
from emtn.core.user_findings import describe_user_findings, get_finding_key, is_valid_finding_key
from emtn.outputs.writers import WRITERS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tree-in-bud", "tree_in_bud"),
        ("../../etc/x", "etc_x"),
        ("=SUM(A1)", "sum_a1"),
        ("蜂窝肺", "蜂窝肺"),
        ("Effusion", "custom_effusion"),
        ("custom effusion", "custom_custom_effusion"),
        ("NUL", "custom_nul"),
        ("x" * 49 + " y", "x" * 49),
    ],
)
def test_key_is_a_plain_name(name, expected):
    assert get_finding_key(name) == expected
    assert is_valid_finding_key(expected)


def test_built_in_outputs_and_columns_are_reserved():
    tables = [
        Path(emtn.pipeline.__file__).with_name(f"{n}.py") for n in ("summary_row", "long_rows")
    ]
    pattern = r'(?:^ +|")(\w+)_(?:ml|percent)[":]'
    columns = [name for path in tables for name in re.findall(pattern, path.read_text(), re.M)]
    stems = [writer.file.partition(".")[0] for writer in WRITERS.values()]
    assert "left_effusion" in columns
    assert [name for name in (*WRITERS, *stems, *columns) if is_valid_finding_key(name)] == []


@pytest.mark.parametrize(("names", "message"), [(["a b", "a-b"], "both"), (["+"], "no letter")])
def test_ambiguous_names_are_rejected(names, message):
    with pytest.raises(InputError, match=message):
        describe_user_findings(names)


def test_label_name_may_contain_a_comma():
    assert parse_labels("1=cyst, thin-walled, 2=bulla") == [(1, "cyst, thin-walled"), (2, "bulla")]


@pytest.mark.parametrize("text", ["", "cyst", "1=cyst,x=bulla", "1=", "255=cyst"])
def test_malformed_labels_are_rejected(text):
    with pytest.raises(InputError, match="VALUE=NAME"):
        parse_labels(text)


@pytest.fixture(scope="module")
def indexed_case(chest, truth, tmp_path_factory):
    """Lung is 1; the phantom's GGO and consolidation are 2 and 3; slice 0 is ignored."""
    root = tmp_path_factory.mktemp("nnunet")
    values = truth.copy()
    values[0] = 9
    write_volume(chest, root / "imagesTr/a_0000.nii.gz")
    write_volume(chest, root / "labelsTr/a.nii.gz", values)
    labels = {"background": 0, "lung": 1, "fibrosis": [2, 3], "core": 3, "unused": 4, "ignore": 9}
    (root / "dataset.json").write_text(json.dumps({"labels": labels}))
    write_cohort(root, root / "cohort.csv")
    return read_cohort(root / "cohort.csv")[0]


def test_regions_become_overlapping_findings(indexed_case, chest, truth):
    references = read_user_references(indexed_case, chest)
    assert list(references) == ["fibrosis", "core"]
    np.testing.assert_array_equal(references["fibrosis"][1:], truth[1:] > 1)
    np.testing.assert_array_equal(references["core"][1:], truth[1:] == 3)


def test_ignore_label_is_unknown(indexed_case, chest):
    assert (read_user_references(indexed_case, chest)["core"][0] == 2).all()


def test_tissue_under_a_finding_is_unknown(indexed_case, chest, truth):
    labels = [PartialLabel.BACKGROUND, PartialLabel.LUNG, *[PartialLabel.UNKNOWN] * 2]
    tissues = read_reference_mask(indexed_case, chest).tissues
    np.testing.assert_array_equal(tissues[1:], np.take(labels, truth[1:]))
