"""Which measurements the report, the terminal summary and overview.png state, and in what words."""

import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from PIL import ImageDraw
from report_text import extract_text
from results import build_result

from emtn.core.findings import EFFUSION, FINDINGS, PNEUMOTHORAX
from emtn.core.label_map import LabelMap
from emtn.measurements.findings import FindingMeasurements
from emtn.outputs.layers import build_layers
from emtn.outputs.overview import draw_overview
from emtn.outputs.report.page import render_report
from emtn.outputs.summary import build_summary_rows
from emtn.outputs.text import describe_findings
from emtn.outputs.writers import WRITERS


def get_summary_text(result):
    return " ".join(f"{label} {text}" for label, text in build_summary_rows(result))


def get_report_text(result):
    return extract_text(render_report(result))


def get_overview_text(result):
    with patch.object(ImageDraw.ImageDraw, "text") as draw_text:
        draw_overview(result)
    return " ".join(call.args[1].strip() for call in draw_text.call_args_list)


@pytest.fixture(params=[get_summary_text, get_report_text, get_overview_text])
def get_text(request):
    return request.param


@pytest.fixture(scope="module")
def right_lung_result(chest, truth):
    mask = truth * (np.arange(truth.shape[2]) < truth.shape[2] // 2)
    result = build_result(chest, mask)
    assert result.sides["left"] is None
    return result


def test_output_states_every_measurement(complete_result, get_text):
    density = complete_result.density
    expected = [
        f"{density.laa910_percent:.1f}%",
        f"{density.laa856_percent:.1f}%",
        f"{density.mass_g:,.0f}",
        f"{density.skewness:.2f}",
        f"{density.kurtosis:.2f}",
        *("Emphysema", "47", "18.3", "31", "123", "55.5%", "76%", "64%", "solid part 12 mm"),
    ]
    text = get_text(complete_result)
    assert [value for value in expected if value not in text] == []


def test_output_states_opacity_where_it_differs_from_rate(positive_result, get_text):
    assert "focal lesions included" not in get_text(positive_result)
    text = get_text(replace(positive_result, opacity_percent=33.3))
    assert "Opacity 33.3%, focal lesions included" in text


def test_output_without_diagnosis_says_opacity(complete_result, get_text):
    result = replace(
        complete_result, diagnosis=None, severity=None, severity_rule=None, opacity_percent=33.3
    )
    text = get_text(result)
    assert re.search("Opacity (in )?33.3%", text)
    forbidden = "infect|pneumonia|covid|severity|score|probabilit|attention|key slice|grad-cam"
    assert re.findall(forbidden, text, re.IGNORECASE) == []


def test_report_without_diagnosis_embeds_no_key_slices(positive_result):
    result = replace(positive_result, diagnosis=None, severity=None, severity_rule=None)
    assert b"key slice" not in render_report(result)


@pytest.mark.parametrize(
    ("get_text", "expected"),
    [
        (get_summary_text, "no left lung"),
        (get_report_text, "Left lung absent \N{EN DASH} \N{EN DASH} \N{EN DASH} \N{EN DASH}"),
        (get_overview_text, "Left lung no lung"),
    ],
)
def test_absent_lung_has_no_values(right_lung_result, get_text, expected):
    assert expected in get_text(right_lung_result)


def test_density_section_leads_with_emphysema(positive_result):
    density = replace(positive_result.density, emphysema_percent=12.34)
    page = render_report(replace(positive_result, density=density))
    assert extract_text(page, 'id="density"', "</section>").startswith("Density Emphysema 12.3%")


@pytest.mark.parametrize("get_text", [get_summary_text, get_report_text])
def test_qc_flags_are_shown(complete_result, get_text):
    assert "The <mask> is implausible." in get_text(complete_result)


@pytest.mark.parametrize("get_text", [get_summary_text, get_report_text])
def test_qc_flag_that_is_also_notice_is_shown_once(complete_result, get_text):
    result = replace(complete_result, notices=complete_result.qc_flags)
    assert get_text(result).count("The <mask> is implausible.") == 1


@pytest.mark.parametrize(
    ("spec", "total_ml", "right_ml", "expected"),
    [
        (EFFUSION, 9, 9, None),
        (EFFUSION, 340, 300, "Pleural effusion, right 300 mL, left 40 mL"),
        (PNEUMOTHORAX, 4, 0, "Pneumothorax, left 4 mL"),
    ],
)
def test_finding_volume_is_attributed_to_sides(
    right_lung_result, spec, total_ml, right_ml, expected
):
    field = f"{spec.key}_ml"
    right = replace(right_lung_result.sides["right"], **{field: right_ml})
    result = replace(right_lung_result, sides={"right": right, "left": None}, **{field: total_ml})
    assert describe_findings(result).get(spec.segment) == expected


def test_every_finding_with_volume_has_writer():
    assert {key for key, spec in FINDINGS.items() if spec.has_volume} <= WRITERS.keys()


@pytest.mark.parametrize("finding_count", [1, 12])
def test_user_findings_are_described_and_drawn(positive_result, get_text, finding_count):
    keys = [f"fibrosis{index}" for index in range(finding_count)]
    array, grid = (positive_result.mask == 2).astype(np.uint8), positive_result.label_map.grid
    label_maps = {
        key: LabelMap(array, grid, (replace(EFFUSION.segment, key=key, name=key),)) for key in keys
    }
    finding = FindingMeasurements(volume_ml=80, percent_of_lung=2.5, sides=None, lobes=None)
    result = replace(
        positive_result,
        findings=dict.fromkeys(keys, finding),
        label_maps=positive_result.label_maps | label_maps,
    )
    assert f"{keys[-1]}, 80 mL, 2.5% of the lung" in get_text(result)
    assert set(keys) <= {layer.segment.key for layer in build_layers(result)}
