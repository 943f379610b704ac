"""A user's own diagnosis classes, from class directories to the outputs of an analysis."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import write_volume

import emtn
from emtn.cohorts.cohort import Case, read_cohort
from emtn.cohorts.datasets.indexing import write_cohort
from emtn.core.errors import InputError
from emtn.core.parallel import ignore_progress
from emtn.core.user_classes import UserClassOutput
from emtn.diagnosis.user_classes import classify_user_output
from emtn.evaluation.evaluation import evaluate
from emtn.inference.predictor import load_model
from emtn.networks.architecture import PRESETS
from emtn.networks.user_classifier import get_input_width
from emtn.phantom import generate_chest_phantom
from emtn.training.export.bundle import export_run
from emtn.training.settings import load_settings
from emtn.training.trainer import train
from emtn.training.user_classes import fitting
from emtn.training.user_classes.cache import EmbeddedScan

pytestmark = pytest.mark.slow

SETTINGS = load_settings("fine-tune").with_changes(min_class_probability=0.5)
PROGRESSED, STABLE = "Progressed & died", "stable"
ARCHITECTURE = PRESETS["extended"]


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_MIN_STEP_COUNT", 30)
        patch.setattr(fitting, "_EPOCH_COUNT", 8)
        yield


def generate_bag(rng, class_index):
    """Return embeddings of the `extended` preset. Slab 0 shows the class; class 0 shows nothing."""
    width = get_input_width(ARCHITECTURE)
    bag = rng.normal(size=(rng.integers(3, 7), width))
    bag[:, width - 1] = 0  # the log prior
    if class_index:
        bag[0, 20 * class_index : 20 * (class_index + 1)] += 4
    return bag.astype(np.float32)


def fit_and_classify(targets, bags, test_bags, patients=None):
    """Return the classifier's description, and its decision and attention for `test_bags`."""
    scans = [
        EmbeddedScan(Case("", Path(), str(patient), user_class=str(target)), "", bag)
        for patient, target, bag in zip(patients or range(len(bags)), targets, bags, strict=True)
    ]
    classes = tuple(map(str, range(max(targets) + 1)))
    settings = SETTINGS.with_changes(min_class_probability=0.7)
    ensemble, classifier = fitting.fit_classifier(
        scans, classes, ARCHITECTURE, settings, ignore_progress
    )
    with torch.no_grad():
        outputs = [[part.numpy() for part in ensemble(torch.from_numpy(b))] for b in test_bags]
    decisions = [classify_user_output(UserClassOutput(classifier, *output)) for output in outputs]
    return classifier, decisions, [attention for _, attention, _ in outputs]


def test_four_classes_are_learned_from_one_slab_and_an_outlier_is_not_classified():
    rng, targets = np.random.default_rng(1), [0, 1, 2, 3] * 25
    bags, test_bags = ([generate_bag(rng, k) for k in part] for part in (targets, targets[:20]))
    outlier = 5 * test_bags[1]
    _, (*decisions, last), attention = fit_and_classify(targets, bags, [*test_bags, outlier])
    labels = [decision.label for decision in decisions]
    assert all(label in (str(index % 4), "indeterminate") for index, label in enumerate(labels))
    assert labels.count("indeterminate") <= 5
    assert all(attention[index].argmax() == 0 for index in range(20) if index % 4)
    assert (last.label, last.reason_code) == ("indeterminate", "out_of_distribution")
    assert set(last.probabilities.values()) == {None}


def test_uninformative_scans_give_the_class_frequencies_and_no_label():
    """Each patient has two equal scans, which a split by scan would let the classifier recall."""
    rng, targets = np.random.default_rng(0), [0, 0, 0, 0, 1] * 8
    bags, test_bags = ([generate_bag(rng, 0) for _ in range(count)] for count in (40, 10))
    classifier, decisions, _ = fit_and_classify(targets * 2, bags * 2, test_bags, [*range(40)] * 2)
    assert classifier.patient_count == 40 and not classifier.is_above_chance
    assert {decision.reason_code for decision in decisions} == {"not_above_chance"}
    probabilities = [decision.probabilities["0"] for decision in decisions]
    assert np.mean(probabilities) == pytest.approx(0.8, abs=0.1)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Five phantoms with lesions, and five without."""
    directory = tmp_path_factory.mktemp("classes")
    for seed in range(10):
        scan, _ = generate_chest_phantom(size=96, slice_count=6, with_lesions=seed < 5, seed=seed)
        write_volume(scan, directory / f"data/{PROGRESSED if seed < 5 else STABLE}/{seed}.nii.gz")
    write_cohort(directory / "data", directory / "cohort.csv")
    return read_cohort(directory / "cohort.csv")


@pytest.fixture(scope="module")
def model(cases, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    export_run(train(cases, SETTINGS, directory / "run"), directory / "model")
    return directory / "model"


@pytest.fixture(scope="module")
def scan_path(cases):
    return next(case.scan for case in cases if (case.fold, case.user_class) == (0, PROGRESSED))


@pytest.fixture(scope="module")
def result(model, scan_path):
    return emtn.analyze(scan_path, model=model)


def test_held_out_patient_gets_the_class_and_key_slices_with_lesions(result):
    custom = result.custom_diagnosis
    assert (custom.label, custom.reason_code) == (PROGRESSED, None)
    assert sum(custom.probabilities.values()) == pytest.approx(1)
    assert custom.probabilities[PROGRESSED] < 0.95  # eight patients cannot give more
    assert (result.mask[custom.key_slices[0].index] > 1).any()


def test_built_in_results_are_unchanged(result, scan_path):
    expected, ignored = emtn.analyze(scan_path), {"model": None, "custom_diagnosis": None}
    assert expected.custom_diagnosis is None
    assert result.to_dict() | ignored == expected.to_dict() | ignored


def test_saved_result_loads_and_its_report_shows_the_name_as_text(result, tmp_path):
    result.save(tmp_path, write="json,report")
    loaded = emtn.load(tmp_path)
    assert loaded.to_dict()["custom_diagnosis"] == result.to_dict()["custom_diagnosis"]
    html = (tmp_path / "report.html").read_text()
    assert "Progressed &amp; died" in html and PROGRESSED not in html


@pytest.mark.usefixtures("in_process")
def test_batch_has_the_columns_unless_the_diagnosis_is_off(model, scan_path, result, tmp_path):
    (row,) = emtn.batch([scan_path], tmp_path / "on", model=model, write="json")
    expected = result.custom_diagnosis.probabilities[STABLE]
    assert row["custom_diagnosis"] == PROGRESSED
    assert row[f"custom_probability_{STABLE}"] == pytest.approx(expected, abs=1e-4)
    assert "2 further classes" in (tmp_path / "on/methods.md").read_text()
    emtn.batch([scan_path], tmp_path / "off", model=model, write="json,report", diagnosis=False)
    texts = [
        p.read_text() for p in tmp_path.glob("off/**/*") if p.suffix in (".csv", ".json", ".html")
    ]
    assert len(texts) > 4 and not any("custom_prob" in t or "Custom diag" in t for t in texts)
    (stored,) = tmp_path.glob("off/*/result.json")
    assert json.loads(stored.read_text())["custom_diagnosis"] is None


def test_evaluation_scores_the_held_out_patients(model, cases, tmp_path):
    metrics = evaluate(cases, [load_model(model)], tmp_path, against=[load_model()], resamples=10)
    scores = metrics["custom_diagnosis"]["all"]
    assert (scores["patients"], scores["classes"]["accuracy"]["value"]) == (2, 1)
    assert scores["confusion"][PROGRESSED][PROGRESSED] == 1
    assert "## Custom diagnosis: calibration" in (tmp_path / "metrics.md").read_text()
    rows = list(csv.DictReader((tmp_path / "patients.csv").read_text().splitlines()))
    assert {row["custom_truth"] for row in rows} == {PROGRESSED, STABLE}


def test_evaluation_rejects_classes_that_the_model_lacks(model, cases, tmp_path):
    with pytest.raises(InputError, match="has no class 'stabel'"):
        evaluate([replace(cases[0], user_class="stabel")], [load_model(model)], tmp_path)
    with pytest.raises(InputError, match="has none; train them"):
        evaluate(cases, [load_model()], tmp_path)


def test_rerun_with_other_classes_is_rejected(model, cases):
    names = [case.user_class for case in reversed(cases)]
    swapped = [replace(case, user_class=name) for case, name in zip(cases, names, strict=True)]
    train(cases, SETTINGS, model.with_name("run"))
    with pytest.raises(InputError, match="other scans or labels"):
        train(swapped, SETTINGS, model.with_name("run"))


def test_missing_classifier_graph_is_reported(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "user-classifier.onnx").unlink()
    with pytest.raises(InputError, match=r"user-classifier\.onnx is missing"):
        load_model(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({}, "already has diagnosis classes"), ({"learn_findings": False}, "would lose")],
)
def test_fine_tune_does_not_drop_the_parents_classes(model, cases, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(cases, SETTINGS.with_changes(start_from=str(model), **changes), tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a"] * 10, "needs 2 to 20 distinct names"), (["a"] * 9 + ["aa"], "'aa' has too few")],
)
def test_too_few_classes_or_patients_are_rejected(cases, tmp_path, names, message):
    renamed = [replace(case, user_class=name) for case, name in zip(cases, names, strict=True)]
    with pytest.raises(InputError, match=message):
        train(renamed, SETTINGS, tmp_path)
