"""Entry point of the worker process. The server process never loads a model or reads pixels."""

import signal
from typing import Any

from emtn.server.logs import configure_logging

_TASK_TIMEOUT_SECONDS = 900


def run_task(function_name: str, *arguments: Any) -> Any:
    """Call `function_name` of `emtn.server.analysis` with `arguments`, and return its result.

    SIGALRM terminates a worker whose call exceeds `_TASK_TIMEOUT_SECONDS`.
    """
    configure_logging()
    from emtn.server import analysis

    set_alarm = getattr(signal, "alarm", lambda seconds: None)  # absent on Windows
    set_alarm(_TASK_TIMEOUT_SECONDS)
    try:
        return getattr(analysis, function_name)(*arguments)
    finally:
        set_alarm(0)
