"""overview.png: a figure for publication. It omits the scan's name, a possible identifier."""

import math
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from emtn.core.tissues import LESIONS
from emtn.measurements.quantification import RegionMeasurements
from emtn.measurements.result import Result
from emtn.outputs.drawing import (
    GRID_COLOR,
    LINE_HEIGHT,
    MUTED_COLOR,
    PADDING,
    PANEL_WIDTH,
    TEXT_COLOR,
    draw_image_panel,
    draw_label,
    draw_legend,
    encode_png,
    load_font,
    wrap_text,
)
from emtn.outputs.lesion_projections import project_lesions
from emtn.outputs.navigation import locate_initial_voxel, locate_max_lesion_area
from emtn.outputs.planes import PlaneExtractor
from emtn.outputs.rendering import LUNG_WINDOW, draw_heatmap_colorbar, draw_layers
from emtn.outputs.text import (
    LOBES_BY_SIDE,
    SIDES,
    describe_airways,
    describe_density,
    describe_emphysema,
    describe_findings,
    describe_fissures,
    describe_total_opacity,
    describe_vessels,
    format_percent,
    get_extent_name,
    get_extent_percent,
    get_headline,
)

_DPI = 300
_OPTIONAL_PANEL_TITLE = "Other masks"
# In pixels.
_HEADLINE_FONT_SIZE = 44
_PANEL_TITLE_INDENT = 40
_OUTLINE_WIDTH = 2
_COLORBAR_SIZE, _COLORBAR_LEFT, _COLORBAR_BOTTOM_MARGIN = (180, 22), 44, 40
_CHART_LEFT_MARGIN, _CHART_RIGHT_MARGIN, _BAR_HALF_HEIGHT = 215, 190, 22
_AXIS_LIMITS_PERCENT = (10, 20, 30, 50, 100)


class _Panel(NamedTuple):
    title: str
    image: Image.Image


class _Bar(NamedTuple):
    name: str
    region: RegionMeasurements | None
    score: int | None = None


def render_overview(result: Result) -> bytes:
    """Return the content of overview.png: `draw_overview(result)` at 300 dpi."""
    return encode_png(draw_overview(result), _DPI)


def draw_overview(result: Result) -> Image.Image:
    """Draw the headline, the main measurements, two to six panels, a legend and a caption.

    Raises:
        InputError: If `result` has no scan.
    """
    planes = PlaneExtractor(result, PANEL_WIDTH, upsample=True)
    panel_height = min(planes.size[1], PANEL_WIDTH)
    panels = _draw_panels(planes, panel_height)
    column_count = 2 if len(panels) in (2, 4) else 3
    width = column_count * (PANEL_WIDTH + PADDING) + PADDING
    headline = wrap_text(get_headline(result), width - 4 * PADDING, _HEADLINE_FONT_SIZE)
    measurements = wrap_text(_describe_measurements(result), width - 2 * PADDING)
    caption = wrap_text(_build_caption(planes), width - 2 * PADDING)
    has_optional_panel = any(panel.title == _OPTIONAL_PANEL_TITLE for panel in panels)
    legend = draw_legend(planes.layers if has_optional_panel else planes.default_layers, width)

    row_height = LINE_HEIGHT + panel_height + PADDING
    panels_top = (len(headline) + len(measurements)) * LINE_HEIGHT + 3 * PADDING
    legend_top = panels_top + math.ceil(len(panels) / column_count) * row_height + PADDING
    caption_top = legend_top + legend.height
    figure = Image.new("RGB", (width, caption_top + len(caption) * LINE_HEIGHT + PADDING), "white")
    draw, font, headline_font = ImageDraw.Draw(figure), load_font(), load_font(_HEADLINE_FONT_SIZE)
    for index, line in enumerate(headline):
        y = PADDING + index * LINE_HEIGHT
        draw.text((PADDING, y), line, TEXT_COLOR, headline_font, stroke_width=0.6)
    for index, line in enumerate(measurements, len(headline)):
        draw.text((PADDING, 2 * PADDING + index * LINE_HEIGHT), line, TEXT_COLOR, font)
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        x, y = PADDING + column * (PANEL_WIDTH + PADDING), panels_top + row * row_height
        draw.text((x, y + 4), ascii_uppercase[index], TEXT_COLOR, font, stroke_width=0.8)
        draw.text((x + _PANEL_TITLE_INDENT, y + 4), panel.title, TEXT_COLOR, font)
        figure.paste(panel.image, (x, y + LINE_HEIGHT))
    figure.paste(legend, (0, legend_top))
    for index, line in enumerate(caption):
        draw.text((PADDING, caption_top + index * LINE_HEIGHT), line, MUTED_COLOR, font)
    return figure


def _draw_panels(planes: PlaneExtractor, height: int) -> list[_Panel]:
    result, context = planes.result, planes.context
    initial_voxel = locate_initial_voxel(planes)
    key_slices = context.prediction.top_key_slices if result.diagnosis else []
    lesion_areas = context.slice_pixel_counts[:, 1:].sum(axis=1)
    index = max(key_slices, key=lambda index: lesion_areas[index], default=initial_voxel.slice)

    def draw_panel(title: str, image: np.ndarray) -> _Panel:
        return _Panel(title, draw_image_panel(image, planes, height))

    axial = planes.extract_axial(index, with_anatomy=True)
    slice_title = f"{'Key slice' if key_slices else 'Slice'} {context.describe_slice(index).index}"
    panels = [
        draw_panel(slice_title if result.scan.slice_count > 1 else "CT", axial.gray),
        draw_panel("Mask", axial.draw_overlay(_OUTLINE_WIDTH)),
    ]
    if key_slices:
        panels.append(draw_panel("Grad-CAM++", planes.draw_heatmap(index)))
        _draw_colorbar(panels[-1].image)
    elif optional_layers := [layer for layer in planes.layers if layer.is_optional]:
        image = draw_layers(axial.gray, axial.labels, optional_layers)
        panels.append(draw_panel(_OPTIONAL_PANEL_TITLE, image))
    if planes.can_reslice:
        coronal = planes.extract_coronal(initial_voxel.row)
        panels.append(draw_panel("Coronal", coronal.draw_overlay(_OUTLINE_WIDTH)))
        if locate_max_lesion_area(planes):
            projection = project_lesions(planes).coronal
            panels.append(draw_panel("All lesions, frontal projection", projection))
    if result.sides:
        grouping = "side" if not result.lobes else "lobe (score)" if result.diagnosis else "lobe"
        title = f"{get_extent_name(result)} by {grouping}"
        panels.append(_Panel(title, _draw_extent_chart(result, height)))
    return panels


def _draw_colorbar(panel: Image.Image) -> None:
    (width, height), left = _COLORBAR_SIZE, _COLORBAR_LEFT
    draw, top = ImageDraw.Draw(panel), panel.height - _COLORBAR_BOTTOM_MARGIN
    panel.paste(Image.fromarray(draw_heatmap_colorbar(_COLORBAR_SIZE)), (left, top))
    draw.rectangle((left, top, left + width, top + height), None, "white", 2)
    draw_label(draw, (left - 10, top + height / 2), "0", "rm")
    draw_label(draw, (left + width + 10, top + height / 2), "1", "lm")


def _list_bars(result: Result) -> list[_Bar]:
    if not result.lobes:
        return [_Bar(f"{side.title()} lung", (result.sides or {})[side]) for side in SIDES]
    bars = []
    for lobe in LOBES_BY_SIDE:
        region = result.lobes[lobe.key]
        score = region.score if region and result.diagnosis else None
        bars.append(_Bar(lobe.name.removesuffix(" lobe"), region, score))
    return bars


def _list_bar_parts(
    region: RegionMeasurements | None, percent: float | None
) -> list[tuple[float, str | tuple[int, int, int]]]:
    """Return the length, in percent, and the color of each part of a bar of length `percent`."""
    if region is None or percent is None or region.percent_of_lung is None:
        return []
    if not math.isclose(percent, region.opacity_percent, abs_tol=1e-6):
        return [(percent, GRID_COLOR)]  # the tissue percentages include the focal lesions
    return [(region.percent_of_lung[tissue.key], tissue.colour) for tissue in LESIONS]


def _draw_extent_chart(result: Result, height: int) -> Image.Image:
    """Draw one horizontal bar per lobe or side, stacked by lesion tissue."""
    bars = _list_bars(result)
    percents = [get_extent_percent(result, bar.region) for bar in bars]
    max_percent = min(max(percent or 0 for percent in percents), 100)
    axis_limit = next(limit for limit in _AXIS_LIMITS_PERCENT if max_percent <= limit)
    pixels_per_percent = (PANEL_WIDTH - _CHART_LEFT_MARGIN - _CHART_RIGHT_MARGIN) / axis_limit
    row_height = (height - LINE_HEIGHT) / max(len(bars), 3)
    axis_y = row_height * len(bars)

    chart = Image.new("RGB", (PANEL_WIDTH, height), "white")
    draw, font = ImageDraw.Draw(chart), load_font()
    for tick in (0, axis_limit // 2, axis_limit):
        x = _CHART_LEFT_MARGIN + tick * pixels_per_percent
        draw.line((x, 0, x, axis_y), GRID_COLOR, 2)
        draw.text((x, axis_y + 8), f"{tick}%", MUTED_COLOR, font, "ma")
    for index, (bar, percent) in enumerate(zip(bars, percents, strict=True)):
        x, y = float(_CHART_LEFT_MARGIN), row_height * (index + 0.5)
        draw.text((x - PADDING, y), bar.name, TEXT_COLOR, font, "rm")
        for part_percent, color in _list_bar_parts(bar.region, percent):
            if length := pixels_per_percent * part_percent:
                box = (x, y - _BAR_HALF_HEIGHT, x + length, y + _BAR_HALF_HEIGHT)
                draw.rectangle(box, color, TEXT_COLOR, 1)
                x += length
        score = "" if bar.score is None else f" ({bar.score})"
        text = "no lung" if percent is None else format_percent(percent) + score
        draw.text((PANEL_WIDTH, y), text, TEXT_COLOR, font, "rm")
    return chart


def _describe_measurements(result: Result) -> str:
    phrases = []
    if result.diagnosis:
        phrases.append(f"Infection rate {format_percent(result.infection_rate_percent)}")
        phrases.append(f"Severity: {result.severity}")
        if result.ct_severity_score is not None:
            phrases.append(f"CT severity score {result.ct_severity_score} of 25")
    phrases += describe_findings(result).values()
    measurements = {
        "Opacity": describe_total_opacity(result),
        "Emphysema": describe_emphysema(result),
    }
    phrases += [f"{name} {text}" for name, text in measurements.items() if text]
    return " ".join(f"{phrase}." for phrase in phrases)


def _build_caption(planes: PlaneExtractor) -> str:
    result = planes.result
    measurements = {
        "Density": describe_density(result),
        "Airways": describe_airways(result),
        "Vessels": describe_vessels(result),
        "Visible fissures": describe_fissures(result),
    }
    sentences = [
        *(f"{name}: {text}." for name, text in measurements.items() if text),
        result.scan.synthetic and "A synthetic chest, not a patient.",
        result.scan.partly_covered and "The scan covers only part of the lungs.",
        result.qc_flags and "Quality control flagged the masks: see the report.",
        "GGO: ground-glass opacity.",
        result.vessels and "BV5: vessel volume in vessels under 5 square mm.",
        planes.scan.in_hu and f"Window {LUNG_WINDOW.width} HU, level {LUNG_WINDOW.level} HU.",
        result.mask_source == "supplied" and "The mask was supplied.",
        result.lobe_source == "model" and result.lobe_note,
        f"emtn {result.emtn_version}.",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))
