"""Options shared by several commands."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from emtn.core.errors import InputError
from emtn.outputs.writers import DEFAULT_OUTPUTS, OUTPUT_NAMES

PATH = click.Path(readable=False, path_type=Path)  # the readers report path errors


def output(help_text: str = "Output directory.") -> Callable[[Any], Any]:
    """Return the decorator of the required `--output` option, which shows `help_text`."""
    return click.option("--output", "-o", type=PATH, required=True, help=help_text)


def _parse_spacing(_context: object, _option: object, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        x, y, z = map(float, re.split(r"[,x\s]+", text.strip()))
    except ValueError:
        raise InputError(
            f"--spacing takes three millimetres, like 0.7,0.7,5, not {text!r}"
        ) from None
    return x, y, z


write = click.option("--write", default=DEFAULT_OUTPUTS, help=f"Any of {OUTPUT_NAMES}.")
model = click.option("--model", type=PATH, help="A model directory from `emtn export`.")
device = click.option("--device", default="cpu", help="cpu (int8), cpu-float or cuda.")
spacing = click.option(
    "--spacing",
    metavar="X,Y,Z",
    callback=_parse_spacing,
    help="Voxel spacing in mm, for input without spacing, such as 0.7,0.7,5.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the JSON, not the summary.")
diagnosis = click.option(
    "--no-diagnosis",
    "diagnosis",
    is_flag=True,
    flag_value=False,
    default=True,
    show_default=False,
    help="Give masks and measurements only: no diagnosis or severity.",
)
trust_header = click.option(
    "--trust-header", is_flag=True, help="Never correct the orientation that the header gives."
)
emphysema_threshold = click.option(
    "--emphysema-threshold",
    metavar="HU",
    type=int,
    default=-950,
    help="The threshold of emphysema_percent and the emphysema mask.",
)
laa_thresholds = click.option(
    "--laa-threshold",
    "laa_thresholds",
    metavar="HU",
    type=int,
    multiple=True,
    help="Also report the percentage of lung below this threshold; repeatable.",
)
