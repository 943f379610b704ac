"""Runs a batch's jobs on a Dask cluster."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from distributed import Client, as_completed

from emtn.batches.jobs import BatchJob, BatchJobResult, BatchOptions, ResultCallback, run_job
from emtn.core.errors import EmtnError, InputError, summarize_error

_CONNECT_TIMEOUT_SECONDS = 15


def run_on_cluster(
    jobs: Sequence[BatchJob], options: BatchOptions, address: str, on_result: ResultCallback
) -> None:
    """Run every job. Dask reassigns the jobs of a worker that dies.

    Args:
        jobs: Their paths must be valid on every worker.
        options: The options of all jobs.
        address: The scheduler's address.
        on_result: Called with each job and its result, in order of completion.

    Raises:
        InputError: If the scheduler cannot be reached.
    """
    try:
        client: Any = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot connect to a Dask scheduler at {address}: {summarize_error(error)}"
        ) from error
    with client:
        key_prefix = f"emtn-{uuid.uuid4().hex[:8]}"
        futures = {
            client.submit(run_job, _make_absolute(job), options, key=f"{key_prefix}-{index}"): job
            for index, job in enumerate(jobs)
        }
        for future in as_completed(list(futures), loop=client.loop):
            try:
                job_result = future.result()
            except EmtnError as error:  # one machine may lack the model or a GPU
                job_result = BatchJobResult(error=str(error))
            except Exception as error:  # such as a scan that crashes every worker
                cause = f"the job failed on the cluster: {summarize_error(error)}"
                job_result = BatchJobResult(error=cause)
            on_result(futures.pop(future), job_result)


def _make_absolute(job: BatchJob) -> BatchJob:
    """Return `job` with absolute paths, since workers have other working directories."""
    mask, lobes = (path and path.absolute() for path in (job.case.mask, job.case.lobes))
    case = replace(job.case, scan=job.case.scan.absolute(), mask=mask, lobes=lobes)
    return replace(job, case=case, directory=job.directory.absolute())
