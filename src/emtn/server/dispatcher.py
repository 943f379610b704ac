"""Dispatch of scans to a worker process that keeps the model loaded."""

import time
from pathlib import Path
from typing import Any

from emtn.core.errors import DifferentPatientsError, InputError
from emtn.pipeline.worker_pool import WorkerCrashError, WorkerPool
from emtn.server.entry import Entry, Stage
from emtn.server.errors import ConflictError, NotFoundError, remove_cli_advice
from emtn.server.jobs import Job, ServerJobResult
from emtn.server.logs import logger
from emtn.server.worker import run_task
from emtn.server.worklist import Worklist

_POLL_INTERVAL_SECONDS = 0.25


class Dispatcher:
    """Runs one task at a time on all cores, which minimizes latency and bounds memory."""

    def __init__(self, worklist: Worklist) -> None:
        self._worklist, self._settings = worklist, worklist.settings
        self._pool = WorkerPool(1)
        self._is_closed = False

    def warm_up(self) -> None:
        """Start the worker and load the model. Raises `InputError` if that is unusable."""
        self._run_task("warm_up", self._settings.analysis)

    def close(self) -> None:
        """Kill the worker. A running analysis is repeated at the next start."""
        self._is_closed = True
        self._pool.close(kill=True)

    def process_next_scan(self) -> None:
        """Analyse the next queued scan, or wait one poll interval for one."""
        worklist = self._worklist
        worklist.delete_expired_images()
        entry = worklist.start_next_analysis(_POLL_INTERVAL_SECONDS)
        if entry is None:
            return
        start = time.monotonic()
        try:
            with worklist.reserve_scratch_path() as directory:
                try:
                    outcome = self._run_task("analyze_job", self._create_job(entry), directory)
                except WorkerCrashError as error:
                    outcome = ServerJobResult(Stage.FAILED, str(error))
                if not self._is_closed and worklist.finish_analysis(entry.id, outcome, directory):
                    seconds = time.monotonic() - start
                    logger.info("%s: %s (%.1f s)", entry.id, outcome.stage.value, seconds)
        finally:
            worklist.requeue_scan(entry.id)

    def get_output_path(self, entry: Entry, name: str) -> Path:
        """Return the path of the output `name` of `entry`, rendering it on first request.

        Raises:
            NotFoundError: If the scan has no output called `name`.
            ConflictError: If the output can no longer be rendered.
        """
        if entry.stage is not Stage.DONE or not entry.summary or name not in entry.summary.outputs:
            raise NotFoundError("the scan has no such output")
        path = self._worklist.get_result_directory(entry) / name
        if not path.exists():
            if not entry.has_images:
                raise ConflictError("that output needs the images, which have been deleted")
            with self._worklist.reserve_scratch_path() as directory:
                self._run_request("write_output", self._create_job(entry), name, directory)
                self._worklist.add_output(entry, directory / name)
        return path

    def compare_scans(
        self, earlier: Entry, later: Entry, as_page: bool, any_patient: bool
    ) -> bytes:
        """Return a comparison as HTML or JSON. It is not stored, so it cannot outlive its scans.

        Args:
            earlier: The baseline scan.
            later: The follow-up scan.
            as_page: True for HTML, False for JSON.
            any_patient: Whether to compare scans of different patients.

        Raises:
            ConflictError: If either scan has no result.
            DifferentPatientsError: If the patients differ and `any_patient` is False.
        """
        if {earlier.stage, later.stage} != {Stage.DONE}:
            raise ConflictError("both scans need a result first")
        if earlier.is_other_patient(later) and not any_patient:
            raise DifferentPatientsError
        jobs = self._create_job(earlier), self._create_job(later)
        return self._run_request("render_comparison", *jobs, as_page, any_patient)

    def _create_job(self, entry: Entry) -> Job:
        return Job(
            entry=entry,
            image_directory=self._worklist.get_image_directory(entry),
            result_directory=self._worklist.get_result_directory(entry),
            settings=self._settings.analysis,
            sends_to_pacs=self._settings.send_to is not None and entry.source == "dicom",
            extended_timeout_elapsed=self._worklist.has_extended_timeout_elapsed(entry),
        )

    def _run_request(self, function_name: str, *arguments: Any) -> Any:
        """Run a task for an HTTP request, converting its failure to `ConflictError`."""
        try:
            return self._run_task(function_name, *arguments)
        except DifferentPatientsError:
            raise
        except (InputError, WorkerCrashError) as error:
            raise ConflictError(remove_cli_advice(str(error))) from None

    def _run_task(self, function_name: str, *arguments: Any) -> Any:
        """Run a task, and retry once: a worker can die for reasons unrelated to the scan."""
        try:
            return self._pool.run(run_task, function_name, *arguments)
        except WorkerCrashError:
            return self._pool.run(run_task, function_name, *arguments)
