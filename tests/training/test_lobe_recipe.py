import numpy as np
import pytest

from emtn.inference.lobes import INPUT_SHAPE, ShapeClass, predict_lobes
from emtn.training.lobes import LobeCase, export_lobe_network, generate_sample, train_lobe_network


@pytest.fixture(scope="module")
def lobes_and_spacing(truth, chest):
    lung, spacing = truth[:, ::3, ::3] > 0, chest.grid.axial_spacing * (1, 3, 3)
    z, y, x = np.indices(lung.shape)
    lobes = np.select([(x >= 32) & (z >= 11), x >= 32, z >= 13, y < 28], [1, 2, 3, 4], 5) * lung
    return lobes.astype(np.uint8), spacing


def test_sample_has_input_shape_and_lung_extent(lobes_and_spacing):
    lobes, spacing = lobes_and_spacing
    case = LobeCase.from_labels(lobes, spacing)
    mask, extent, _ = generate_sample(case, np.random.default_rng(0), ShapeClass.NORMAL)
    assert mask.shape == INPUT_SHAPE
    np.testing.assert_allclose(extent, np.ptp(np.argwhere(lobes), axis=0) * spacing, rtol=0.2)


@pytest.mark.slow
def test_exported_graph_recovers_training_lobes(lobes_and_spacing, tmp_path, monkeypatch):
    monkeypatch.setattr("emtn.training.lobes.BATCH_SIZE", 3)
    lobes, spacing = lobes_and_spacing
    case, lung = LobeCase.from_labels(lobes, spacing), lobes > 0
    (tmp_path / "lobes.onnx").write_bytes(
        export_lobe_network(train_lobe_network([case], [case], step_count=30))
    )
    axes = [np.arange(size) * step for size, step in zip(lung.shape, spacing, strict=True)]
    predicted = predict_lobes(lung, axes, tmp_path / "lobes.onnx").compute_labels(
        axes, np.ones((5, 1, 1))
    )
    assert (predicted == lobes)[lung].mean() > 0.8
