from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import write_volume
from stores import read_csv_rows
from toy_training import TINY, TOY

import emtn
from emtn import InputError
from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO
from emtn.inference.predictor import load_model
from emtn.io.reader import read_scan
from emtn.networks.base import normalize_images
from emtn.phantom import generate_chest_phantom
from emtn.training.export.bundle import export_run
from emtn.training.run import read_weights
from emtn.training.settings import load_settings
from emtn.training.trainer import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_calibration_sample")]


@pytest.fixture(scope="module")
def fine_tuned(cases, tmp_path_factory):
    """The network and its export, fine-tuned on one class with masks that mark only lesions."""
    directory, subset = tmp_path_factory.mktemp("fine-tuned"), []
    for index, case in enumerate(case for case in cases if case.mask):
        scan, mask = generate_chest_phantom(size=96, slice_count=6, seed=3 * index)
        path = write_volume(scan, directory / f"{index}.nii", mask * (mask > 1))
        subset.append(replace(case, mask=path))
    settings = load_settings("fine-tune").with_changes(**TINY | {"steps_per_epoch": 24})
    run = train(subset, settings, directory / "run")
    export_run(run, directory / "model")
    return run.load_network(), load_model(directory / "model", "cpu-float")


def extract_slabs(analysis, count):
    context = analysis.context
    return context.prediction.transform.extract_slabs(context.scan, range(8, 8 + count))


def test_fine_tuned_model_lists_its_own_and_its_parents_patients(fine_tuned, cases):
    trained_on = set(fine_tuned[1].info.trained_on)
    assert set(load_model().info.trained_on) < trained_on
    for case in cases:
        assert (read_scan(case.scan).fingerprint in trained_on) == bool(
            case.mask and case.fold != 0
        )


@pytest.mark.parametrize("count", [1, 5])
def test_exported_graphs_agree_with_pytorch(fine_tuned, analysis, count):
    (network, model), images = fine_tuned, extract_slabs(analysis, count)
    with torch.no_grad():
        output = network(normalize_images(torch.from_numpy(images)))
        expected_bag = network.pooling(output.embeddings[None])
    codes, embeddings = model.backend.segment_slabs(images)
    logits = (codes + 0.5 - LOGIT_ZERO) / LOGIT_SCALE
    np.testing.assert_allclose(logits, output.mask_logits.clamp(-8, 8), atol=0.6 / LOGIT_SCALE)
    for actual, expected in zip(model.backend.classify_bag(embeddings), expected_bag, strict=False):
        np.testing.assert_allclose(actual, expected[0], atol=1e-3)


@pytest.mark.parametrize("count", [1, 5])
def test_exported_gradient_agrees_with_autograd(fine_tuned, analysis, count):
    (network, model), images = fine_tuned, extract_slabs(analysis, count)
    inputs = normalize_images(torch.from_numpy(images))
    _, features, regions = network.extract_features(inputs[-1:])
    bag = torch.cat([network(inputs).embeddings[:-1], network.embedding(features, regions)])
    (gradient,) = torch.autograd.grad(network.pooling(bag[None]).logits[0, 0], features)
    embeddings = model.backend.segment_slabs(images)[1]
    exported = model.backend.compute_features_and_gradient(images[-1], embeddings, count - 1, 0)
    for actual, expected in zip(exported, (features[0].detach(), gradient[0]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.abs().max().item())


def test_mask_only_fine_tune_keeps_the_lungs_and_the_diagnosis(fine_tuned, chest, analysis):
    result = emtn.analyze(chest, model=fine_tuned[1].bundle.path)
    assert result.volumes_ml["lung"] == pytest.approx(analysis.volumes_ml["lung"], rel=0.02)
    expected = analysis.diagnosis.probabilities
    assert result.diagnosis.probabilities == pytest.approx(expected, abs=0.1)


def test_mask_only_fine_tune_changes_only_the_decoder(fine_tuned):
    before, after = (
        read_weights(directory / "weights.safetensors")
        for directory in (load_model().bundle.path, fine_tuned[1].bundle.path)
    )
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed - {"upright"} == {"decoder"}


@pytest.fixture(scope="module")
def paper_run(cases, tmp_path_factory):
    settings = load_settings("paper").with_changes(**TINY, image_size=64)
    return train(cases, settings, tmp_path_factory.mktemp("paper"))


def test_paper_recipe_starts_at_the_loss_of_the_class_priors(paper_run):
    # A cross-entropy of about 0.7, plus one minus a mean Dice of about 0.25.
    loss = float(read_csv_rows(paper_run.directory / "log.csv")[0]["segmentation_loss"])
    assert loss == pytest.approx(1.4, abs=0.3)


def test_paper_network_exports_embeddings_and_gradients(paper_run, tmp_path):
    images = np.load(paper_run.sample_file)[:2]
    export_run(paper_run, tmp_path)
    backend = load_model(tmp_path, "cpu-float").backend
    embeddings = backend.segment_slabs(images)[1]
    expected = paper_run.load_network()(normalize_images(torch.from_numpy(images))).embeddings
    np.testing.assert_allclose(embeddings, expected.detach(), atol=1e-4)
    features, gradient = backend.compute_features_and_gradient(images[0], embeddings, 0, 0)
    assert gradient.shape == features.shape and gradient.any()


def test_untrained_branch_is_not_exported(cases, tmp_path):
    run = train([replace(case, mask=None) for case in cases], TOY, tmp_path / "run")
    with pytest.raises(InputError, match="without masks"):
        export_run(run, tmp_path / "model")
