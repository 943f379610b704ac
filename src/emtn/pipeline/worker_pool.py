"""Persistent worker processes. A native crash or an out-of-memory kill fails only one call."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue
from typing import Any, Self

from loky import BrokenProcessPool, ProcessPoolExecutor

from emtn.core.allocator import configure_allocator
from emtn.core.errors import EmtnError
from emtn.core.parallel import limit_cores
from emtn.core.resource_limits import get_core_limit, get_memory_limit

_BYTES_PER_WORKER = 1500 * 2**20  # enough for a scan of 1,000 slices
_PARENT_POLL_SECONDS = 0.1
_MAX_OOM_SCORE_ADJUSTMENT = 1000
_WORKER_ENVIRONMENT = {
    # Only `map_in_threads` runs in parallel, so a worker stays within its allocation of cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1",
    # Unless this variable is set, loky prints a crashed worker's stack.
    "PYTHONFAULTHANDLER": os.environ.get("PYTHONFAULTHANDLER", ""),
}


class WorkerCrashError(EmtnError):
    """The worker process died during a call."""


class WorkerPool:
    """Worker processes that start on first use, keep their models, and exit with their parent.

    Workers do not import the caller's script, so it needs no `__main__` guard.

    Args:
        worker_count: The maximum number of processes.
        environments: Further environment variables, assigned to the workers in rotation.

    Example:
        with WorkerPool(2) as pool:
            job_result = pool.run(run_job, job, options)
    """

    def __init__(self, worker_count: int, environments: Sequence[Mapping[str, str]] = ()) -> None:
        self._environments = [{**_WORKER_ENVIRONMENT, **extra} for extra in environments or [{}]]
        self._cores_per_worker = max(1, get_core_limit() // worker_count)
        # One executor for each process, because a dead process fails all calls of its executor.
        self._executors: list[Any] = [None] * worker_count
        self._idle_indices: LifoQueue[int] = LifoQueue()  # most recently used first
        self._lock = threading.Lock()
        self._is_closed = False
        for index in range(worker_count):
            self._idle_indices.put(index)

    def run[Output](
        self, function: Callable[..., Output], *arguments: Any, cores: int | None = None
    ) -> Output:
        """Call `function` in the next idle worker and wait for its return value. Thread-safe.

        Args:
            function: It, `arguments` and its return value must be picklable. Its exceptions are
                raised again here.
            cores: The number of cores for this call. Default: an equal part of all cores.

        Raises:
            WorkerCrashError: If the worker died. The next call starts a new one.
        """
        index = self._idle_indices.get()
        core_count = cores or self._cores_per_worker
        try:
            return self._submit_call(index, core_count, function, *arguments).result()
        except BrokenProcessPool as error:
            raise WorkerCrashError(_describe_crash(error)) from None
        finally:
            self._idle_indices.put(index)

    def close(self, *, kill: bool = False) -> None:
        """Stop the workers after their current calls or, with `kill`, immediately."""
        with self._lock:
            self._is_closed = True
        for executor in filter(None, self._executors):
            executor.shutdown(kill_workers=kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.close(kill=error_type is not None)

    def _submit_call(self, index: int, *arguments: Any) -> Any:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the worker pool is closed")
            if self._executors[index]:
                with suppress(BrokenProcessPool):
                    return self._executors[index].submit(_call_with_core_limit, *arguments)
            self._executors[index] = ProcessPoolExecutor(
                1,
                initializer=_initialize_worker,
                initargs=(os.getpid(),),
                env=self._environments[index % len(self._environments)],
            )
            return self._executors[index].submit(_call_with_core_limit, *arguments)


def get_worker_count() -> int:
    """Return one worker for each usable core, but no more than fit in the usable memory."""
    core_count, memory_bytes = get_core_limit(), get_memory_limit()
    return (
        max(1, min(core_count, memory_bytes // _BYTES_PER_WORKER)) if memory_bytes else core_count
    )


def _initialize_worker(parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    configure_allocator()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(OSError):  # makes Linux's OOM killer choose a worker rather than the parent
        Path("/proc/self/oom_score_adj").write_text(str(_MAX_OOM_SCORE_ADJUSTMENT))


def _call_with_core_limit[Output](
    core_count: int, function: Callable[..., Output], *arguments: Any
) -> Output:
    limit_cores(core_count)
    return function(*arguments)


def _describe_crash(error: BrokenProcessPool) -> str:
    """Word the message. loky exposes the fatal signal only in its exception's text."""
    match = re.search(r"\b(SIG[A-Z]+)\(", str(error))
    if match and match[1] == "SIGKILL":
        return "the analysis was killed, most likely for lack of memory"
    return f"the analysis crashed ({match[1]})" if match else "the analysis crashed"
