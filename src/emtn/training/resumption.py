"""The check that a rerun has the settings and the data of the stored run."""

from collections.abc import Sequence

from emtn.core.errors import InputError
from emtn.core.files import compute_digest
from emtn.training.data.cache import PreparedScan
from emtn.training.run import Run
from emtn.training.settings import Settings


def compute_data_digest(scans: Sequence[PreparedScan]) -> str:
    """Return a digest of `scans` and their labels, for run.json."""
    return compute_digest(
        [[s.fingerprint, str(s.case.diagnosis), s.case.source, s.reference_digest] for s in scans]
    )


def require_same_run(run: Run, settings: Settings, scans: Sequence[PreparedScan]) -> None:
    """Raise `InputError` unless `run` was started with `settings` and `scans`."""
    stored, current, record = (
        run.read_settings().model_dump(),
        settings.model_dump(),
        run.read_record(),
    )
    if changed := [name for name in current if current[name] != stored[name]]:
        raise InputError(
            f"{run.directory} holds a run with other settings ({', '.join(changed)}); give a new "
            "directory, or omit --recipe and --set to resume with the stored settings"
        )
    if record.data is None:  # an earlier format's digest cannot be recomputed
        is_same = {scan.fingerprint for scan in scans} <= set(record.trained_on)
    else:
        is_same = record.data == compute_data_digest(scans)
    if not is_same:
        raise InputError(
            f"{run.directory} holds a run with other scans or labels; give a new directory"
        )
