"""Evaluation of the classifier of a user's own diagnosis classes."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from emtn.cohorts.cohort import Case, raise_validation_errors
from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.core.errors import InputError
from emtn.core.user_classes import UserClassifier, UserClassOutput, get_class_key
from emtn.diagnosis.user_classes import classify_user_output
from emtn.evaluation.bootstrap import (
    Statistics,
    draw_bootstrap_weights,
    prefix_keys,
)
from emtn.evaluation.classification import compute_abstention_metrics, compute_three_class_metrics
from emtn.evaluation.patients import REJECTED_LABEL, PatientEvaluation
from emtn.inference.model_bundle import ModelInfo


def require_known_classes(cases: Sequence[Case], models: Sequence[ModelInfo]) -> None:
    """Raise `InputError` unless each of `models` can be scored on the `user_class` of `cases`.

    A model without classes of the user's own passes if the cohort has other references.
    """
    names = sorted({case.user_class for case in cases if case.user_class})
    has_masks = any(case.mask or case.finding_mask or case.extent for case in cases)
    class_lists = set()
    for model in models if names else ():
        if classifier := model.user_classifier:
            class_lists.add(tuple(map(get_class_key, classifier.classes)))
            problems = [
                f"model {model.name!r} has no class {name!r}, only {', '.join(classifier.classes)}"
                for name in names
                if classifier.find_class_index(name) is None
            ]
            raise_validation_errors("column 'diagnosis'", problems)
        elif not has_masks:
            raise InputError(
                f"column 'diagnosis' has classes of your own ({', '.join(names):.100}), but model "
                f"{model.name!r} has none; train them with --recipe fine-tune"
            )
    if len(class_lists) > 1:
        raise InputError("the models of --model must all have the same diagnosis classes")


def get_reference_class(patient: PatientEvaluation) -> str | None:
    """Return the model's name for the user's class of `patient`; None if either lacks one."""
    model, name = patient.scans[0].model, patient.case.user_class
    if not (model and (classifier := model.user_classifier) and name):
        return None
    index = classifier.find_class_index(name)
    return None if index is None else classifier.classes[index]


def compute_user_class_statistics(
    patients: Sequence[PatientEvaluation], resample_count: int
) -> Statistics:
    """Compute the metrics of the most probable class, and those of the abstention.

    Args:
        patients: At least one, each with a reference class. A rejected one counts as an error.
        resample_count: Number of bootstrap resamples.
    """
    targets, probabilities, abstains = [], [], []
    for patient in patients:
        classes, output = _get_classifier(patient).classes, _average_outputs(patient)
        targets.append(classes.index(get_reference_class(patient)))
        probabilities.append(output.probabilities if output else np.zeros(len(classes)))
        abstains.append(_get_label(patient) not in classes)
    weights = draw_bootstrap_weights(len(patients), resample_count)
    outcomes = np.array(targets), np.array(probabilities)
    statistics = compute_three_class_metrics(*outcomes, weights)
    statistics |= compute_abstention_metrics(*outcomes, np.array(abstains), weights)
    return prefix_keys("classes", statistics)


def count_user_labels(patients: Sequence[PatientEvaluation]) -> dict[str, dict[str, int]]:
    """Return the confusion matrix of `patients`, by reference class and then by label."""
    scored = [patient for patient in patients if get_reference_class(patient)]
    counts = Counter((get_reference_class(patient), _get_label(patient)) for patient in scored)
    classes = _get_classifier(scored[0]).classes
    labels = (*classes, DiagnosisClass.INDETERMINATE.value, REJECTED_LABEL)
    return {name: {label: counts[name, label] for label in labels} for name in classes}


def build_user_class_columns(patient: PatientEvaluation) -> dict[str, object]:
    """Return the columns of patients.csv for the user's classes; none for another model."""
    if not ((model := patient.scans[0].model) and model.user_classifier):
        return {}
    columns = {"custom_truth": get_reference_class(patient), "custom_label": _get_label(patient)}
    if (output := _average_outputs(patient)) is None:
        return dict(columns)
    decision = classify_user_output(output)
    return {
        **columns,
        "custom_reason_code": decision.reason_code,
        **{f"custom_probability_{name}": value for name, value in decision.probabilities.items()},
    }


def _get_classifier(patient: PatientEvaluation) -> UserClassifier:
    model = patient.scans[0].model
    assert model and model.user_classifier
    return model.user_classifier


def _average_outputs(patient: PatientEvaluation) -> UserClassOutput | None:
    """Return the mean over the scans of `patient`, or None if all were rejected."""
    outputs = [scan.user_class_output for scan in patient.scans if scan.user_class_output]
    if not outputs:
        return None
    return UserClassOutput(
        outputs[0].classifier,
        np.mean([output.probabilities for output in outputs], axis=0, dtype=float),
        attention=np.zeros(0),
        distance=fmean(output.distance for output in outputs),
    )


def _get_label(patient: PatientEvaluation) -> str:
    output = _average_outputs(patient)
    return classify_user_output(output).label if output else REJECTED_LABEL
