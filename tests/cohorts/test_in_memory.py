"""Cohorts that are passed as Python objects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from emtn import InputError
from emtn.cohorts.sources import convert_to_cases

PATHS = ["a.nii", "scans/b"]


@pytest.mark.parametrize(
    "source",
    [
        PATHS,
        tuple(map(Path, PATHS)),
        iter(PATHS),
        np.array(PATHS),
        pd.Series(PATHS),
        {"scan": PATHS},
        [{"scan": path} for path in PATHS],
        pd.DataFrame({"Scan": map(Path, PATHS)}, index=[7, 3]),
    ],
    ids=lambda source: type(source).__name__,
)
def test_every_container_gives_equal_cases(source):
    cases = convert_to_cases(source)
    assert [(case.listed_scan, case.scan) for case in cases] == [(p, Path(p)) for p in PATHS]


def test_dataframe_cells_become_text():
    frame = pd.DataFrame(
        {
            "patient": [7, 8],
            "scan": PATHS,
            "mask": [np.nan, "m.nii"],
            "series": [3, np.nan],
            "age": pd.array([None, 61], dtype="Int64"),
            "date": pd.to_datetime(["2020-03-14", None]),
        }
    )
    first, second = convert_to_cases(frame.set_index("patient"))
    assert (first.patient, first.mask, first.series) == ("7", None, "3")
    assert (second.mask, second.series) == (Path("m.nii"), None)
    assert first.cells[-2:] == (("age", ""), ("date", "2020-03-14"))
    assert second.cells[-2:] == (("age", "61"), ("date", ""))


def test_missing_path_fails_only_its_row():
    first, second = convert_to_cases(pd.DataFrame({"scan": [None, "a.nii"]}))
    assert "row 1, column 'scan'" in first.error and second.error is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "scans must be a sequence of paths or rows, not int"),
        ([], "scans is empty"),
        (["a", np.zeros(3)], r"scans\[1\] must be a path"),
        ({"scan": "a.nii"}, r"scans\['scan'\] must be a sequence"),
        ({"scan": ["a"], "age": [1, 2]}, "differ in length"),
        (pd.DataFrame({"path": PATHS}), r"no column named 'scan'; its columns are \['path'\]"),
        (pd.DataFrame({"scan": PATHS, "Scan": PATHS}), "two columns named 'scan'"),
    ],
)
def test_invalid_source_error_names_cause(source, message):
    with pytest.raises(InputError, match=message):
        convert_to_cases(source)
