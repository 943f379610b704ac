"""overview.png and the overlay PNG."""

from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from results import NORMAL_PROBABILITIES, build_image_stack, build_result

from emtn import InputError
from emtn.api.analysis import Analysis
from emtn.core.findings import EFFUSION, MASS
from emtn.core.tissues import GGO
from emtn.outputs.drawing import LINE_HEIGHT
from emtn.outputs.overlay import render_overlay_png
from emtn.outputs.overview import draw_overview, render_overview

MM_PER_PIXEL = 25.4 / 300


def count_pixels(image, segment):
    return (np.asarray(image) == segment.colour).all(axis=2).sum()


def test_overview_is_180_mm_wide_at_300_dpi(positive_result, tmp_path):
    (path,) = Analysis(**vars(positive_result)).save(tmp_path, write="png")
    assert path.name == "overview.png"
    with Image.open(path) as figure:
        assert figure.info["dpi"] == pytest.approx((300, 300), 1e-3)
        assert figure.width * MM_PER_PIXEL == pytest.approx(180, abs=1)


def test_overview_shows_lesions(positive_result):
    assert count_pixels(draw_overview(positive_result), GGO) > 2000


@pytest.mark.parametrize("spec", [EFFUSION, MASS], ids=lambda spec: spec.key)
def test_overview_shows_finding_only_if_present(positive_result, result_with_findings, spec):
    assert count_pixels(draw_overview(result_with_findings), spec.segment) > 0
    assert count_pixels(draw_overview(positive_result), spec.segment) == 0


def test_overview_omits_scan_name(positive_result):
    renamed = replace(positive_result, scan=replace(positive_result.scan, name="Secretname"))
    assert render_overview(renamed) == render_overview(positive_result)


def test_single_normal_image_has_two_panels(chest, truth):
    scan = build_image_stack(chest.voxels[12:13])
    figure = draw_overview(build_result(scan, truth[12:13].clip(0, 1), NORMAL_PROBABILITIES))
    assert figure.width * MM_PER_PIXEL == pytest.approx(120, abs=1)
    assert figure.height < 1000


def test_overlay_shows_requested_slice(positive_result, truth):
    ggo_areas = (truth == GGO.value).sum(axis=(1, 2))
    for index in (ggo_areas.argmax(), ggo_areas.argmin()):
        image = Image.open(BytesIO(render_overlay_png(positive_result, index)))
        axial_panel = np.asarray(image)[:-LINE_HEIGHT, : image.width // 2]
        assert (count_pixels(axial_panel, GGO) > 0) == (ggo_areas[index] > 0)


@pytest.mark.parametrize("slice_index", [-1, 24, 1.0, "3"])
def test_overlay_rejects_invalid_slice_index(positive_result, slice_index):
    with pytest.raises(InputError, match="slice_index must be an integer from 0 to 23"):
        render_overlay_png(positive_result, slice_index)
