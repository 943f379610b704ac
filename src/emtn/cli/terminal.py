"""Terminal output of the commands."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from emtn.core.parallel import ProgressCallback

_LOG_LINES_PER_STAGE = 10


def sanitize_text(text: str) -> str:
    """Replace unprintable characters in `text`, so a file name cannot inject terminal escapes."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Print `rows` of (name, value) in two columns."""
    for name, value in rows:
        print(f"{name:<15} {sanitize_text(value)}")


@contextmanager
def show_progress(*, log: bool = False) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar if standard error is a terminal.

    Args:
        log: Without a terminal, print up to ten lines per stage instead of nothing.
    """
    if not sys.stderr.isatty():

        def write_line(stage: str, done: int, total: int) -> None:
            if log and done and (done == total or done % -(-total // _LOG_LINES_PER_STAGE) == 0):
                print(f"{stage}: {done} of {total}", flush=True)

        yield write_line
        return

    from rich import progress as rich
    from rich.console import Console

    columns = (*rich.Progress.get_default_columns(), rich.MofNCompleteColumn())
    with rich.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task_ids: dict[str, Any] = {}

        def update_bar(stage: str, done: int, total: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = bar.add_task(stage, total=total, completed=done)
            bar.update(task_ids[stage], completed=done)

        yield update_bar
