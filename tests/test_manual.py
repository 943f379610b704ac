"""Run each page's Python examples in order, beside a DICOM series in scan/."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if extract_examples(page) and page.name != "tutorial.md"  # test_tutorial.py runs that one
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, series, tmp_path, monkeypatch):
    (tmp_path / "scan").symlink_to(series)
    (tmp_path / "cohort.csv").write_text("patient,scan\nP1,scan\n")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    if page.name in ("README.md", "api.md"):
        assert (tmp_path / "out/report.html").exists()


def test_readme_and_api_page_have_examples():
    assert {"README.md", "api.md"} <= {page.name for page in PAGES}
