import json

import numpy as np
import pytest

import emtn
from emtn.inference.model_bundle import (
    BUNDLED_MODEL_DIRECTORY,
    FORMAT_VERSION,
    INFO_FILE,
    ModelBundle,
)
from emtn.postprocessing.registry import get_default_steps, validate_steps
from emtn.storage.serialization import to_json

FORMAT_1_DOCUMENT = {
    "format_version": 1,
    "name": "old",
    "id": "1",
    "preset": "compact",
    "image_size": 256,
    "region": "body",
    "temperatures": None,
    "usual_lung_logit": 7,
    "trained_on": [],
    "note": "user key",
}
FORMAT_2_THRESHOLDS = {
    "min_probability": 0.65,
    "max_normal_rate_percent": 0.3,
    "min_kind_rate_percent": 2.2,
    "min_bag_lung_share": 0.002,
    "main_lung_share": 0.1,
    "sure_lung_logit": 2.5,
    "sure_lesion_logit": 2.0,
    "min_illness_rate_percent": 0.5,
    "min_normal_probability": 0.65,
    "min_covid19_probability": 0.75,
    "min_other_probability": 0.89,
    "slab_mm": 3.2,
    "smoothing_mm": 2.5,
    "blur_mm": 7,
    "sure_mass_logit": 4,
    "effusion_edge_logit": -2,
    "kind_fade_rate_percent": 2.2,
    "dome_step_mm": 20,
    "sure_effusion_logit": 5,
}
FORMAT_2_DOCUMENT = FORMAT_1_DOCUMENT | {
    "format_version": 2,
    "classes": ["covid19", "pneumonia", "normal"],
    "channels": ["lung", "lesion", "consolidation", "mass", "effusion"],
    "architecture": {},
    "intensity": {"air": 0, "water": 222},
    "thresholds": FORMAT_2_THRESHOLDS,
}


@pytest.fixture
def write_model(tmp_path):
    """Returns a function that writes the bundled graphs with a modified model.json."""
    for file in BUNDLED_MODEL_DIRECTORY.glob("*.onnx"):
        (tmp_path / file.name).symlink_to(file)

    def write_info(document=None, **fields):
        document = document or ModelBundle.open(None).info.to_dict()
        (tmp_path / INFO_FILE).write_text(json.dumps(document | fields))
        return tmp_path

    return write_info


def test_unknown_keys_are_ignored(write_model):
    assert ModelBundle.open(write_model(note="user key")).info == ModelBundle.open(None).info


def test_format_1_gets_the_settings_of_its_release(write_model):
    info = ModelBundle.open(write_model(FORMAT_1_DOCUMENT)).info
    assert info.channels == ("lung", "lesion", "consolidation")
    assert (info.intensity.water, info.architecture["embedding_width"]) == (222, 96)
    assert info.thresholds.min_probability == 0.65
    assert info.reported_thresholds.sure_lesion_logit == 2


def test_format_1_lists_only_the_steps_that_it_ran(write_model):
    steps = ModelBundle.open(write_model(FORMAT_1_DOCUMENT)).info.postprocessing
    expected = ["fill_air_holes", "remove_extrapulmonary_components", "filter_lesions"]
    assert [step.name for step in steps] == expected


def test_format_2_thresholds_are_reported_unchanged(write_model):
    info = ModelBundle.open(write_model(FORMAT_2_DOCUMENT)).info
    assert to_json(info.reported_thresholds) == FORMAT_2_THRESHOLDS


def test_format_3_loses_only_the_steps_that_depend_on_the_diagnosis(write_model):
    info = ModelBundle.open(None).info
    removed = [
        {"name": "replace_diaphragm_embeddings", "finding": None, "parameters": {}},
        {"name": "remove_small_lesions_if_negative", "finding": "mass", "parameters": {}},
    ]
    steps = [*to_json(info.postprocessing), *removed]
    assert ModelBundle.open(write_model(format_version=3, postprocessing=steps)).info == info


def test_the_mask_does_not_depend_on_the_diagnosis(write_model, chest):
    results = []
    for intercept in (-100, 100):
        weights = {"illness": {"constant": intercept}}
        thresholds = to_json(ModelBundle.open(None).info.thresholds)
        thresholds["max_normal_rate_percent"] = 100
        directory = write_model(cue_weights=weights, thresholds=thresholds)
        results.append(emtn.analyze(chest, model=directory))
    assert [result.diagnosis.pneumonia for result in results] == ["absent", "present"]
    np.testing.assert_array_equal(*(result.label_maps["mask"].array for result in results))


def test_the_signature_of_format_2_keeps_its_layout(write_model):
    signature = ModelBundle.open(write_model(FORMAT_2_DOCUMENT)).signature
    assert signature["format_version"] == 2
    assert list(signature["thresholds"].items()) == list(FORMAT_2_THRESHOLDS.items())


def test_default_steps_cover_a_finding_from_the_registry():
    channels = ("lung", "lesion", "consolidation", "pneumothorax")
    steps = get_default_steps(channels)
    validate_steps(steps, channels)
    assert {step.finding for step in steps} == {None, "pneumothorax"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1, "name": []}, "newer emtn"),
        ({"format_version": "2"}, "damaged"),
        ({"image_size": None}, "damaged: .*image_size"),
        ({"image_size": 96}, "image size"),
        ({"classes": ["normal", "covid19", "pneumonia"]}, "classes"),
        ({"channels": ["lesion", "lung", "consolidation"]}, "channels"),
        ({"intensity": {"air": 0, "water": 100}}, "intensity"),
        ({"temperatures": [0, 1]}, "temperatures"),
        ({"postprocessing": [{"name": "sharpen"}]}, "unknown postprocessing step 'sharpen'"),
        ({"postprocessing": [{"name": "smooth_logits"}]}, "sigma_mm"),
        ({"postprocessing": [{"name": "fill_enclosed_finding", "finding": "cyst"}]}, "'cyst'"),
    ],
)
def test_unsupported_settings_are_rejected(write_model, chest, fields, message):
    with pytest.raises(emtn.InputError, match=message):
        emtn.analyze(chest, model=write_model(**fields))


@pytest.mark.slow
def test_the_diagnosis_uses_the_thresholds_of_model_json(write_model, chest, analysis):
    thresholds = analysis.to_dict()["model"]["thresholds"] | {"min_kind_rate_percent": 90}
    result = emtn.analyze(chest, model=write_model(thresholds=thresholds))
    assert result.diagnosis.label == "indeterminate"
    assert "under 90%" in result.diagnosis.reason
    assert result.to_dict()["model"]["thresholds"] == thresholds


@pytest.mark.slow
def test_the_mask_uses_the_steps_of_model_json(write_model, chest):
    step = {"name": "filter_lesions", "parameters": {"min_area_mm2": 1e6, "min_peak_logit": 1}}
    result = emtn.analyze(chest, model=write_model(postprocessing=[step]))
    assert result.lesion_count == 0
    assert result.to_dict()["model"]["thresholds"]["sure_lesion_logit"] == 1
