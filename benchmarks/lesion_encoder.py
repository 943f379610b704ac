"""Build the lesion encoder's graph, and measure its agreement with the float model.

Usage: python benchmarks/lesion_encoder.py WEIGHTS SCAN
WEIGHTS is model.safetensors of timm/vit_small_patch14_dinov2.lvd142m.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import timm
import torch
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

from emtn.inference.lesion_encoder import GRAPH_PATH, IMAGE_SIZE
from emtn.inference.predictor import load_model
from emtn.inference.sessions import open_session
from emtn.io.reader import read_scan
from emtn.networks.encoder import MAX_COMMON_INTENSITY
from emtn.networks.timm_models import IMAGENET_MEAN, IMAGENET_STD
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.training.export.graphs import export_onnx


class PatchEncoder(torch.nn.Module):
    """Maps one uint8 slab, clipped as in EMTN's encoder, to `[patch, feature]`."""

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.transformer = timm.create_model(
            "vit_small_patch14_dinov2.lvd142m",
            pretrained=True,
            pretrained_cfg_overlay={"file": str(weights)},
            img_size=IMAGE_SIZE,
            in_chans=1,
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        scaled = (image.float() / (WATER_LEVEL * MAX_COMMON_INTENSITY)).clamp(max=1)
        normalized = (scaled[None, None] - IMAGENET_MEAN) / IMAGENET_STD
        return self.transformer.forward_features(normalized)[0, 1:]


def main(weights: Path, scan_path: Path) -> None:
    encoder = PatchEncoder(weights).requires_grad_(False)
    example = torch.zeros(IMAGE_SIZE, IMAGE_SIZE, dtype=torch.uint8)
    graph = export_onnx(encoder, {"image": example}, ["features"])
    GRAPH_PATH.parent.mkdir(exist_ok=True)
    # Only the weights are quantized: with int8 activations, the cosine similarity is about 0.9.
    config = DefaultWeightOnlyQuantConfig(bits=8, is_symmetric=True, accuracy_level=0)
    quantizer = MatMulNBitsQuantizer(onnx.load_from_string(graph), algo_config=config)
    quantizer.process()
    onnx.save(quantizer.model.model, GRAPH_PATH)

    scan, session = read_scan(scan_path), open_session(GRAPH_PATH)
    prediction = load_model().predict(scan, explain=False)
    bag = prediction.attention.bag
    similarities = []
    for slab in prediction.transform.extract_slabs(scan, bag[:: len(bag) // 4]):
        image = cv2.resize(slab, (IMAGE_SIZE, IMAGE_SIZE))
        actual = torch.from_numpy(session.run(None, {"image": image})[0])
        similarities.append(torch.cosine_similarity(actual, encoder(torch.from_numpy(image))))
    print(f"Mean cosine similarity of int8 and float patch features: {np.mean(similarities):.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
