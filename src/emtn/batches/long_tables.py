"""lobes.csv and lesions.csv: one row for each lobe or lesion of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emtn.batches.jobs import BatchJobResult
from emtn.batches.summary import Summary
from emtn.cohorts.cohort import encode_csv
from emtn.pipeline.long_rows import LESION_COLUMNS, LOBE_COLUMNS

LOBES_FILE_NAME, LESIONS_FILE_NAME = "lobes.csv", "lesions.csv"
_KEY_COLUMNS = ("patient", "scan", "series", "output", "days_since_first_scan")


def encode_long_tables(summary: Summary, job_results: Sequence[BatchJobResult]) -> dict[str, bytes]:
    """Return the content of both tables by file name.

    Args:
        summary: Supplies the columns that identify each scan.
        job_results: One for each row of `summary`. A failed scan has no rows in these tables.
    """
    analysed = [
        ({name: row.get(name) for name in _KEY_COLUMNS}, job_result.record)
        for row, job_result in zip(summary, job_results, strict=True)
        if job_result.record
    ]
    lobe_rows = [keys | row for keys, record in analysed for row in record.lobe_rows]
    lesion_rows = [keys | row for keys, record in analysed for row in record.lesion_rows]
    return {
        LOBES_FILE_NAME: _encode_table(LOBE_COLUMNS, lobe_rows),
        LESIONS_FILE_NAME: _encode_table(LESION_COLUMNS, lesion_rows),
    }


def _encode_table(fixed_columns: Iterable[str], rows: Sequence[Mapping[str, Any]]) -> bytes:
    columns = [*_KEY_COLUMNS, *fixed_columns, *(name for row in rows for name in row)]
    return encode_csv(list(dict.fromkeys(columns)), rows)
