"""The compare command."""

from pathlib import Path
from typing import Any

from click import argument, command, option

from emtn.cli import options
from emtn.cli.options import PATH
from emtn.cli.terminal import print_rows, show_progress


@command
@argument("earlier", type=PATH)
@argument("later", type=PATH)
@options.output()
@option(
    "--allow-different-patients",
    is_flag=True,
    help="Warn instead of failing if the patients differ.",
)
@options.model
@options.device
@options.diagnosis
@options.trust_header
@options.as_json
def compare(earlier: Path, later: Path, output: Path, as_json: bool, **settings: Any) -> None:
    """Measure the change between two scans of one patient.

    EARLIER and LATER are each a scan, a result directory, or a result.json.
    """
    from emtn.api import follow_up
    from emtn.core.files import encode_json
    from emtn.outputs.comparison.files import check_comparison_directory
    from emtn.outputs.comparison.summary import build_comparison_rows

    check_comparison_directory(output, [earlier, later])
    with show_progress() as progress:
        comparison = follow_up.compare(earlier, later, progress=progress, **settings)
    files = comparison.save(output)
    if as_json:
        print(encode_json(comparison.to_dict()).decode(), end="")
    else:
        print_rows([*build_comparison_rows(comparison), ("Written", ", ".join(map(str, files)))])
