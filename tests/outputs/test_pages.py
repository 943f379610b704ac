"""`render_page`: escaping, filters and the Content-Security-Policy."""

import json
import re

import pytest

from emtn.outputs.pages.page import render_page

MARKUP = "</script><b>\"'&"


@pytest.fixture
def render(tmp_path):
    def render_body(body, title="", **arguments):
        (tmp_path / "body.html").write_text(body)
        return render_page(tmp_path / "body.html", title, **arguments).decode()

    return render_body


def test_title_and_variables_are_escaped(render):
    assert "<b>" not in render("<p>{{ name }}", MARKUP, data=[MARKUP], name=MARKUP + "\udcff")


def test_data_round_trips(render):
    page = render("", data=[MARKUP])
    assert json.loads(re.search(r'id="data">(.*?)</script>', page)[1]) == [MARKUP]


def test_scripts_are_inlined_verbatim(render, tmp_path):
    (tmp_path / "a.js").write_text("if (1 < 2) {}")
    assert "if (1 < 2) {}" in render("", scripts=["a.js"])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-1234.5 | number(1)", "\N{MINUS SIGN}1,234.5"),
        ("none | rate", "\N{EN DASH}"),
        ("0.04 | rate", "&lt;0.1%"),
        ("0.04 | amount(1)", "&lt;0.1"),
        ("0 | amount(1)", "0.0"),
        ("0.4 | amount", "&lt;1"),
        ("0.999 | probability", "&gt;99%"),
        ("1 | quantity('day')", "1 day"),
    ],
)
def test_filter_formats_value(render, expression, expected):
    assert f"<p>{expected}</p>" in render(f"<p>{{{{ {expression} }}}}</p>")


def test_policy_directive_can_be_replaced(render):
    page = render("", policy={"img-src": "blob:"})
    assert "img-src blob:;" in page
    assert "script-src &#39;none&#39;" in page
