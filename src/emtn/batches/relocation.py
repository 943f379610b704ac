"""Recovers corrections whose scan has been moved or renamed, by the fingerprint of its voxels."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from emtn.batches.corrections import find_corrected_outputs
from emtn.batches.directory_names import read_unassigned_records
from emtn.batches.jobs import BatchJob, BatchJobResult
from emtn.storage.output_directory import OutputDirectory

_logger = logging.getLogger("emtn")


def find_relocated_jobs(
    jobs: Mapping[str, BatchJob], results: Mapping[str, BatchJobResult], batch_directory: Path
) -> dict[str, BatchJob]:
    """Find the finished jobs whose scan has corrections in a directory that no row uses.

    Args:
        jobs: The jobs by directory name.
        results: Their results by directory name.
        batch_directory: The parent of the scans' directories.

    Returns:
        By the job's present directory name, the job to run in the directory with the corrections.
    """
    unassigned = defaultdict(list)
    for name, record in read_unassigned_records(batch_directory, jobs).items():
        unassigned[record.scan_fingerprint].append((batch_directory / name, record))
    # Format-1 records have no fingerprint, so their scans cannot be recognised.
    for directory, _ in unassigned.pop(None, ()):
        if "edited" in OutputDirectory(directory, "result").get_file_states().values():
            _logger.warning(
                "%s has an edited file that no row uses; to measure it, list it in the cohort's "
                "mask column",
                directory,
            )
    relocated_jobs = {}
    for name, job in jobs.items():
        if not (current := results[name].record) or current.corrected_outputs:
            continue
        for directory, record in (candidates := unassigned[current.scan_fingerprint]):
            file_states = OutputDirectory(directory, "result").get_file_states()
            if find_corrected_outputs(job.case, directory, file_states, record):
                relocated_jobs[name] = replace(job, directory=directory)
                candidates.remove((directory, record))
                break
    return relocated_jobs
