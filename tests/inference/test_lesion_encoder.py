import numpy as np

import emtn
from emtn.inference.calibration import LESION_EMBEDDING
from emtn.inference.lesion_encoder import compute_lesion_embedding


def test_the_embedding_is_the_area_weighted_mean_of_the_slabs(analysis):
    scan, transform = analysis.context.scan, analysis.context.prediction.transform
    mask = np.zeros((2, transform.slab_count, 64, 64), bool)
    mask[0, 8, 20:44, 8:20] = True  # three times the area of the other
    mask[1, 14, 20:28, 40:52] = True
    large, small, both = (
        compute_lesion_embedding(scan, transform, part) for part in (*mask, mask.any(axis=0))
    )
    assert np.abs(large - small).max() > 0.5
    np.testing.assert_allclose(both, 0.75 * large + 0.25 * small, atol=1e-4)


def test_no_embedding_is_computed_without_a_diagnosis(chest, analysis):
    prediction = emtn.analyze(chest, diagnosis=False).context.prediction
    assert LESION_EMBEDDING in analysis.context.prediction.calibration_features
    assert LESION_EMBEDDING not in prediction.calibration_features
