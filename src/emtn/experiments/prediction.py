"""An arm's evaluation as in the paper: one bag of the training size, without post-processing."""

import numpy as np
import torch

from emtn.core.tissues import TISSUES
from emtn.evaluation.case_evaluation import CaseEvaluation
from emtn.evaluation.segmentation import compare_masks
from emtn.inference.calibration import compute_network_features
from emtn.networks.base import Network, normalize_images
from emtn.training.data.batch_sampler import select_slices
from emtn.training.data.cache import CachedScan
from emtn.training.settings import Settings

_BATCH_SIZE = 8


@torch.inference_mode()
def evaluate_scan(network: Network, scan: CachedScan, settings: Settings) -> CaseEvaluation:
    """Run a network on a cached scan, and compare its masks with the reference.

    Args:
        network: In evaluation mode, on the CPU.
        scan: A test scan.
        settings: Gives the bag size, the slice selection and the seed.
    """
    layers = scan.layers

    def run_network(indices: np.ndarray) -> list:
        images = normalize_images(torch.from_numpy(layers[indices, 0]))
        return [network(batch) for batch in images.split(_BATCH_SIZE)]

    features = comparison = None
    if network.pooling is not None and scan.case.diagnosis:
        rng = np.random.default_rng([settings.seed, int(scan.fingerprint, 16)])
        bag = select_slices(scan.slice_count, settings.bag_size, settings.selection, rng)
        embeddings = torch.cat([output.embeddings for output in run_network(bag)])
        features = compute_network_features(network.pooling(embeddings[None]).logits[0].numpy())
    if network.has_mask_branch and (labelled := scan.positive_slices + scan.negative_slices):
        masks = torch.cat([output.mask_logits > 0 for output in run_network(np.array(labelled))])
        predicted = masks[:, : len(TISSUES)].cumprod(dim=1).sum(dim=1).numpy()
        comparison = compare_masks(layers[labelled, 1], predicted.astype(np.uint8))
    return CaseEvaluation(scan.case, features, comparison)
