"""The batch command."""

from pathlib import Path
from typing import Any

from click import argument, command, echo, option

from emtn.cli import options
from emtn.cli.options import PATH
from emtn.cli.terminal import sanitize_text, show_progress
from emtn.core.errors import EmtnError

_MAX_LISTED_FAILURES = 5


@command
@argument("scans", type=PATH)
@options.output()
@options.write
@options.model
@options.spacing
@options.device
@options.diagnosis
@options.trust_header
@options.emphysema_threshold
@options.laa_thresholds
@option("--scheduler", help="A Dask scheduler's address.")
def batch(scans: Path, output: Path, **settings: Any) -> None:
    """Analyse many scans. Run it again to resume.

    SCANS is a cohort's CSV or workbook, a directory tree, or a zip.
    """
    from emtn.batches import runner

    with show_progress(log=True) as progress:
        table = runner.batch(scans, output, progress=progress, **settings)
    print(sanitize_text(repr(table)))
    flagged_count = sum(map(bool, table.column("mask_doubts")))
    note = f" (the {flagged_count} with a quality flag come first)" if flagged_count else ""
    print(sanitize_text(f"Check them in {output / runner.INDEX_FILE_NAME}{note}"))
    for row in table.failed[:_MAX_LISTED_FAILURES]:
        echo(sanitize_text(f"failed: {row['error']}"), err=True)
    if failed_count := len(table.failed):
        raise EmtnError(
            f"{failed_count} of {len(table)} scans failed; see {runner.SUMMARY_FILE_NAME}"
        )
