import pickle
from dataclasses import replace

import numpy as np
import pytest

from emtn.core.findings import FINDINGS, ParentRegion
from emtn.core.logits import NESTED_CHANNELS
from emtn.core.tissues import LUNG, TISSUES, get_lesion_mask, get_lung_mask
from emtn.inference.backend import OnnxBackend
from emtn.inference.predictor import compute_slice_heatmap, load_model
from emtn.measurements.measurement import measure

each_finding = pytest.mark.parametrize("finding", FINDINGS.values(), ids=FINDINGS)


@pytest.fixture(scope="module")
def prediction(chest):
    return load_model().predict(chest)


@pytest.fixture
def unpickled(prediction, monkeypatch):
    """A pickled copy of the prediction. Any use of the back end raises AttributeError."""
    for method in ("__init__", "segment_slabs", "classify_bag", "compute_features_and_gradient"):
        monkeypatch.delattr(OnnxBackend, method)
    return pickle.loads(pickle.dumps(prediction))


def add_channel(prediction, name, slabs):
    """Return the tissue channels, and one more that is positive on the whole of `slabs`."""
    logits = np.concatenate([prediction.logits[:, :3], 0 * prediction.logits[:, :1]], axis=1)
    logits[slabs, 3] = 255
    return replace(prediction, logits=logits, channels=(*NESTED_CHANNELS, name))


@pytest.mark.slow
def test_a_pickled_prediction_is_measured_without_a_model(chest, analysis, unpickled):
    assert measure(chest, unpickled).to_dict() == analysis.to_dict()


def test_a_pickled_prediction_is_explained_without_a_model(chest, unpickled):
    heatmaps = [compute_slice_heatmap(chest, unpickled, n) for n in unpickled.top_key_slices]
    assert {heatmap.max() for heatmap in heatmaps} == {1}


@pytest.mark.slow
def test_a_deferred_heatmap_equals_the_stored_one(chest, prediction):
    index, unexplained = prediction.top_key_slices[0], load_model().predict(chest, explain=False)
    assert not unexplained.heatmaps
    np.testing.assert_array_equal(
        compute_slice_heatmap(chest, unexplained, index),
        compute_slice_heatmap(chest, prediction, index),
    )


def test_probabilities_agree_with_the_mask(prediction):
    mask = prediction.label_map.array
    probabilities = np.stack([prediction.compute_probability_map(tissue) for tissue in TISSUES])
    lung_probability = probabilities.sum(axis=0)
    assert lung_probability.max() <= 1 + 1e-6
    assert probabilities.min() >= 0
    np.testing.assert_array_equal(lung_probability > 0.5, get_lung_mask(mask))
    for tissue, probability in zip(TISSUES, probabilities, strict=True):
        assert (mask[probability > 0.5] == tissue.value).all()
    assert prediction.compute_probability_map(LUNG)[mask == LUNG.value].mean() > 0.9


@each_finding
def test_a_finding_without_a_channel_has_no_map(prediction, finding):
    tissues_only = replace(prediction, logits=prediction.logits[:, :3], channels=NESTED_CHANNELS)
    assert tissues_only.get_finding_map(finding) is None
    assert not tissues_only.has_finding(finding)


@each_finding
def test_a_finding_does_not_change_the_tissue_mask(prediction, finding):
    extended = add_channel(prediction, finding.key, np.s_[:])
    np.testing.assert_array_equal(extended.label_map.array, prediction.label_map.array)


@each_finding
def test_a_finding_is_restricted_to_its_parent_region(prediction, finding):
    mask = prediction.label_map.array
    finding_map = add_channel(prediction, finding.key, np.s_[:]).get_finding_map(finding)
    if finding.parent is ParentRegion.LESION:
        np.testing.assert_array_equal(finding_map.array, get_lesion_mask(mask))
    else:
        box = prediction.transform.box
        np.testing.assert_array_equal(box.crop(finding_map.array), box.crop(mask == 0))


@each_finding
def test_a_finding_is_rendered_where_its_probability_is_high(prediction, finding):
    extended = add_channel(prediction, finding.key, 10)
    mask = extended.get_finding_map(finding).where(finding.key)
    assert extended.has_finding(finding)
    assert mask.any(axis=(1, 2)).nonzero()[0].tolist() == [10]
    assert mask[extended.compute_probability_map(finding.segment) > 0.5].all()
