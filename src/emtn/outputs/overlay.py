"""One slice with its masks as a PNG, for display in a notebook."""

from numbers import Integral

from PIL import Image, ImageDraw

from emtn.core.errors import InputError
from emtn.measurements.result import Result
from emtn.outputs.drawing import (
    PADDING,
    PANEL_WIDTH,
    draw_image_panel,
    draw_label,
    draw_legend,
    encode_png,
)
from emtn.outputs.navigation import locate_initial_voxel
from emtn.outputs.planes import PlaneExtractor

_DPI = 144


def render_overlay_png(result: Result, slice_index: int | None = None) -> bytes:
    """Render an axial slice with its masks, beside a coronal plane where the geometry allows it.

    Args:
        result: Must have its scan, so not a loaded result.
        slice_index: As in `key_slices`. By default, the slice that the report opens on.

    Returns:
        The PNG file's content.

    Raises:
        InputError: If `slice_index` is out of range, or `result` has no scan.
    """
    planes = PlaneExtractor(result, PANEL_WIDTH, upsample=True)
    voxel = locate_initial_voxel(planes)
    input_indices = planes.grid.input_indices.tolist()
    if slice_index is None:
        slice_index = input_indices[voxel.slice]
    elif not isinstance(slice_index, Integral) or slice_index not in input_indices:
        raise InputError(
            f"slice_index must be an integer from 0 to {len(input_indices) - 1}, "
            f"got {slice_index!r}"
        )
    sections = {f"Slice {slice_index}": planes.extract_axial(input_indices.index(slice_index))}
    if planes.can_reslice:
        sections["Coronal"] = planes.extract_coronal(voxel.row)

    width, height = len(sections) * (PANEL_WIDTH + PADDING) - PADDING, planes.size[1]
    legend = draw_legend(planes.default_layers, width)
    figure = Image.new("RGB", (width, height + PADDING + legend.height), "white")
    for index, (title, plane) in enumerate(sections.items()):
        panel = draw_image_panel(plane.draw_overlay(line_width=2), planes, height)
        draw_label(ImageDraw.Draw(panel), (PADDING, PADDING), title, "lt")
        figure.paste(panel, (index * (PANEL_WIDTH + PADDING), 0))
    figure.paste(legend, (0, height + PADDING))
    return encode_png(figure, _DPI)
