"""Groups a batch's rows by patient and counts the days between them. No identifier is stored."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date

from emtn.batches.directory_names import get_listed_patient
from emtn.cohorts.cohort import Case
from emtn.core.files import compute_digest
from emtn.io.identity import Identity, group_patients

_PATIENT_KEY_LENGTH = 10


def assign_timepoints(
    cases: Sequence[Case], identities: Sequence[Identity]
) -> list[tuple[str | None, int | None]]:
    """Return each row's patient and the days since that patient's first scan; None if unknown.

    If the cohort lists no patients, each patient of the DICOM headers gets a key. The key is a
    digest of the path of the first scan, because a digest of an identifier could be brute-forced.

    Args:
        cases: The rows.
        identities: The identity in each row's headers, empty for formats other than DICOM.
    """
    patients = [get_listed_patient(case) for case in cases]
    dates = [
        date.fromisoformat(identity.study_date) if identity.study_date else None
        for identity in identities
    ]
    indices_by_patient = defaultdict(list)
    for index, patient in enumerate(patients if any(patients) else group_patients(identities)):
        if patient is not None:
            indices_by_patient[patient].append(index)

    days: list[int | None] = [None] * len(cases)
    for indices in indices_by_patient.values():
        first = min(indices, key=lambda index: (dates[index] or date.max, cases[index].listed_scan))
        digest = compute_digest(cases[first].listed_scan, cases[first].series)
        for index in indices:
            patients[index] = patients[index] or f"patient-{digest[:_PATIENT_KEY_LENGTH]}"
            if (study_date := dates[index]) and (first_date := dates[first]):
                days[index] = (study_date - first_date).days
    return list(zip(patients, days, strict=True))
