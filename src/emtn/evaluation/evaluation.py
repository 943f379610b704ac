"""`emtn evaluate`: run models on a cohort and write metrics, tables and plots."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from emtn.cohorts.cohort import Case, raise_validation_errors
from emtn.cohorts.splits import assign_folds
from emtn.core.errors import InputError
from emtn.core.files import encode_json
from emtn.core.parallel import ProgressCallback, ignore_progress
from emtn.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT
from emtn.evaluation.calibration import (
    can_fit_etiology,
    cross_calibrate_patients,
    fit_calibration,
    fit_temperatures,
)
from emtn.evaluation.case_evaluation import (
    CaseEvaluation,
    evaluate_case,
    find_held_out_model,
    group_cases_by_patient,
    read_scans,
)
from emtn.evaluation.patients import PatientEvaluation, group_evaluations_by_patient
from emtn.evaluation.plots import plot_bland_altman, plot_confusion_matrix, plot_roc_curves
from emtn.evaluation.scoring import (
    ALL_SOURCES,
    FORMAT_VERSION,
    count_labels,
    group_patients_by_source,
    score_differences,
    score_groups,
)
from emtn.evaluation.tables import INTERVAL_NOTE, encode_patient_table, format_metric_tables
from emtn.evaluation.user_classes import require_known_classes
from emtn.inference.predictor import Predictor
from emtn.storage.output_directory import OutputDirectory
from emtn.storage.serialization import to_json
from emtn.version import __version__

_FILE_NAMES = (
    *("patients.csv", "roc.png", "confusion.png", "bland-altman.png", "against.csv"),
    *("metrics.md", "metrics.json"),
)
_SMALL_SAMPLE_SIZE = 20
_THREAD_COUNT = 2  # overlaps reading with inference; more threads only add memory


def evaluate(
    cases: Sequence[Case],
    models: Sequence[Predictor],
    output_directory: Path,
    *,
    against: Sequence[Predictor] = (),
    fold: int | None = None,
    include_trained: bool = False,
    resamples: int = DEFAULT_RESAMPLE_COUNT,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Evaluate each patient with the first of `models` that did not train on that patient.

    Args:
        cases: The cohort's rows.
        models: One model, or one per fold for cross-validation.
        output_directory: Receives metrics.json, metrics.md, patients.csv and the plots.
        against: Baseline models for a paired comparison, on the patients held out from both.
        fold: Evaluate only the patients of this fold.
        include_trained: Use the first model for a patient that every model trained on.
        resamples: Number of bootstrap resamples.
        progress: Called after each patient.

    Returns:
        The content of metrics.json.

    Raises:
        InputError: If the cohort has no reference labels or no readable held-out patient, or
            `output_directory` cannot be written.
    """
    directory = OutputDirectory(output_directory, "evaluation")
    directory.check(_FILE_NAMES)
    cases = _select_cases(cases, fold)
    require_known_classes(cases, [model.info for model in models])
    model_sets = [models, against] if against else [models]
    evaluations, read_errors = _run_models(cases, model_sets, include_trained, progress)
    patients = cross_calibrate_patients(group_evaluations_by_patient(evaluations[0]))
    patient_count = len({patient.case.patient for patient in patients})
    groups = group_patients_by_source(patients)
    metrics: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "emtn_version": __version__,
        "models": _describe_models(models),
        "fold": fold,
        "may_include_training_patients": include_trained,
        "patients": patient_count,
        "patients_left_out": len(group_cases_by_patient(cases)) - patient_count - len(read_errors),
        "unreadable_patients": read_errors,
        "refused_scans": {
            evaluation.case.listed_scan: evaluation.rejection_reason
            for evaluation in evaluations[0]
            if evaluation.rejection_reason
        },
        "fitted_temperatures": fit_temperatures(patients),
        "fitted_calibration": to_json(fit_calibration(patients)),
        "labels": count_labels(groups),
        **score_groups(groups, resamples),
    }
    files = {"patients.csv": encode_patient_table(patients, read_errors)}
    roc_groups: dict[str, Sequence[PatientEvaluation]] = {"emtn": patients}
    if against:
        baseline = cross_calibrate_patients(group_evaluations_by_patient(evaluations[1]))
        baseline_groups = group_patients_by_source(baseline)
        paired_groups = {name: (group, baseline_groups[name]) for name, group in groups.items()}
        baseline_scores = score_groups(baseline_groups, resamples)
        metrics["against"] = {"models": _describe_models(against), **baseline_scores}
        metrics["difference"] = score_differences(paired_groups, resamples)
        files["against.csv"] = encode_patient_table(baseline, read_errors)
        roc_groups = {models[0].info.name: patients, f"against: {against[0].info.name}": baseline}
    if diagnosis_metrics := metrics["diagnosis"].get(ALL_SOURCES):
        files["roc.png"] = plot_roc_curves(roc_groups)
        files["confusion.png"] = plot_confusion_matrix(diagnosis_metrics["confusion"])
    if bland_altman_png := plot_bland_altman(patients):
        files["bland-altman.png"] = bland_altman_png
    files["metrics.md"] = _format_markdown(metrics).encode()
    files["metrics.json"] = encode_json(metrics)
    directory.write(files)
    return metrics


def describe_evaluation(metrics: dict[str, Any]) -> str:
    """Summarize the patient counts and caveats of `metrics`, the content of metrics.json."""
    sentences = [f"Patients evaluated: {metrics['patients']}."]
    if metrics["patients"] < _SMALL_SAMPLE_SIZE:
        sentences.append(
            f"With fewer than {_SMALL_SAMPLE_SIZE}, the intervals understate the uncertainty."
        )
    if metrics["may_include_training_patients"]:
        sentences.append("Training patients were not excluded: do not quote these metrics.")
    if excluded_count := metrics["patients_left_out"]:
        sentences.append(f"Excluded because a model trained on them: {excluded_count}.")
    if unreadable_count := len(metrics["unreadable_patients"]):
        sentences.append(
            f"Excluded as unreadable: {unreadable_count}; patients.csv gives each cause."
        )
    if rejected_count := len(metrics["refused_scans"]):
        sentences.append(f"Scans rejected, and counted as errors: {rejected_count}.")
    if metrics["fitted_calibration"]:
        sentences.append("To calibrate on these patients, export with --calibration THIS_DIRECTORY")
    elif temperatures := metrics["fitted_temperatures"]:
        arguments = " ".join(map(str, temperatures))
        sentences.append(f"To calibrate on these patients, export with --temperatures {arguments}")
    return " ".join(sentences)


def _format_markdown(metrics: dict[str, Any]) -> str:
    text = f"# Evaluation\n\n{describe_evaluation(metrics)}\n\n{INTERVAL_NOTE}"
    text += format_metric_tables(metrics)
    if "against" in metrics:
        text += "# Paired differences: this model minus the baseline\n\n"
        text += format_metric_tables(metrics["difference"])
        text += f"# Baseline model\n\n{format_metric_tables(metrics['against'])}"
    return text


def _select_cases(cases: Sequence[Case], fold: int | None) -> Sequence[Case]:
    """Return the cases of `fold`, after checking that they can be evaluated."""
    if fold is not None:
        cases = [case for case in assign_folds(cases) if case.fold == fold]
        if not cases:
            raise InputError(f"no patient of the cohort is in fold {fold}")
    if not any(
        c.diagnosis or c.user_class or c.mask or c.finding or c.extent or c.finding_mask
        for c in cases
    ):
        raise InputError("the cohort has no diagnosis and no mask to compare with")
    paths = [path for case in cases for path in (case.scan, case.mask, case.extent) if path]
    if paths and not any(path.exists() for path in paths):
        raise_validation_errors("the cohort", [f"{paths[0]} does not exist"])
    return cases


def _run_models(
    cases: Sequence[Case],
    model_sets: list[Sequence[Predictor]],
    include_trained: bool,
    progress: ProgressCallback,
) -> tuple[list[list[CaseEvaluation]], dict[str, str]]:
    """Evaluate the patients for which every model set has a held-out model.

    Returns:
        The evaluations of each model set, and the read error of each unreadable patient by id.
    """
    parent_names: set[str] = set()  # of parents that trained on a patient of whom a child saw none
    analyze = partial(evaluate_case, embed_lesions=can_fit_etiology(cases) or None)

    def evaluate_patient(patient_cases: list[Case]) -> list[list[CaseEvaluation]] | InputError:
        try:
            scans = read_scans(patient_cases)
            selected_models = []
            for models in model_sets:
                model = find_held_out_model(models, scans)
                if model is None and not include_trained:
                    fingerprints = {scan.fingerprint for scan in scans}
                    parent_names.update(
                        info.parent_name
                        for info in (candidate.info for candidate in models)
                        if info.parent_name and fingerprints.isdisjoint(info.fine_tuned_on or ())
                    )
                    return [[] for _ in model_sets]
                selected_models.append(model or models[0])
            pairs = list(zip(patient_cases, scans, strict=True))
            return [[analyze(*pair, model) for pair in pairs] for model in selected_models]
        except InputError as error:
            return error

    patients = group_cases_by_patient(cases)
    evaluations: list[list[CaseEvaluation]] = [[] for _ in model_sets]
    read_errors = {}
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for index, result in enumerate(pool.map(evaluate_patient, patients)):
            if isinstance(result, InputError):
                read_errors[patients[index][0].patient] = str(result)
            else:
                for accumulated, patient_evaluations in zip(evaluations, result, strict=True):
                    accumulated.extend(patient_evaluations)
            progress("Evaluating patients", index + 1, len(patients))
    if not evaluations[0]:
        raise_validation_errors("the cohort", list(read_errors.values()))
        cause = ""
        if parent_names:
            names = ", ".join(map(repr, sorted(parent_names)))
            cause = f" (its parent model {names} trained on those that the fine-tune held out)"
        raise InputError(
            f"the model trained on every patient of this cohort{cause}, so the metrics would be "
            "optimistically biased; evaluate on other patients, or pass --include-trained"
        )
    return evaluations, read_errors


def _describe_models(models: Sequence[Predictor]) -> list[dict[str, str]]:
    return [{"name": model.info.name, "id": model.info.id} for model in models]
