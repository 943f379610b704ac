import numpy as np

from emtn.inference.saliency import compute_grad_cam_plus_plus

# The output of MONAI 1.6.2's GradCAMpp for the features and the gradient below.
MONAI_MAP = [[2.4686, 1.8611, 0.08], [1.3344, 1.7148, 2.8355], [1.5763, 2.5644, 2.2916]]


def test_grad_cam_plus_plus_matches_monai():
    rng = np.random.default_rng(0)
    features, gradient = rng.random((4, 3, 3)), rng.normal(size=(4, 3, 3))
    np.testing.assert_allclose(compute_grad_cam_plus_plus(features, gradient), MONAI_MAP, atol=1e-3)
