"""The ONNX graphs of a model. Their input and output names are stored keys."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO
from emtn.inference.model_bundle import BAG_GRAPH, GRADIENT_GRAPH, SLICES_GRAPH
from emtn.networks.base import normalize_images
from emtn.networks.decoder import shuffle_pixels
from emtn.networks.emtn import ROTATION_COUNT

_INPUTS_WITH_SLICE_AXIS = ("images", "embeddings", "position", "codes", "deep_features")


def quantize_logits(logits: Tensor) -> Tensor:
    """Return `logits` as the uint8 codes of `emtn.core.logits`."""
    return (logits * LOGIT_SCALE + LOGIT_ZERO).clamp(0, 255).to(torch.uint8)


class SliceGraph(nn.Module):
    """Maps uint8 slices to quantized mask logits, embeddings and the inputs of the saliency."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Run the network on uint8 `images` `[N, S, S]`.

        Return quantized mask logits, embeddings, features, regions and rotation log-probabilities.
        """
        network = self.network
        patches, features, regions = network.extract_features(normalize_images(images))
        codes = quantize_logits(patches)
        rotations = network.classify_rotation(features)
        if rotations is None:
            rotations = features[:, :ROTATION_COUNT, 0, 0] * 0
        else:
            rotations = rotations.log_softmax(dim=1)
        embeddings = network.embedding(features, regions)
        return shuffle_pixels(codes), embeddings, features, regions, rotations


class _BagGraph(nn.Module):
    """Maps one bag's embeddings to class logits and attention."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.pooling = network.pooling

    def forward(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        logits, attention = self.pooling(embeddings[None])
        return logits[0], attention[0]


def export_graphs(network: Any, image_size: int) -> dict[str, bytes]:
    """Return the float graphs by file name.

    Args:
        network: An EMTN with both branches, in evaluation mode and without gradients.
        image_size: Side of the input slices.
    """
    images = torch.zeros(2, image_size, image_size, dtype=torch.uint8)
    _, embeddings, features, regions, _ = SliceGraph(network)(images)
    bag = torch.randn(7, embeddings.shape[1])
    gradient_inputs = {
        "features": features[:1],
        "regions": regions[:1],
        "embeddings": bag,
        "position": torch.zeros(len(bag), 1),
        "target": torch.ones(3),
    }
    slice_outputs = ["logits", "embeddings", "features", "regions", "turns"]
    bag_outputs = ["logits", "attention"]
    gradient = _trace_gradient(network, gradient_inputs)
    return {
        SLICES_GRAPH: export_onnx(SliceGraph(network), {"images": images}, slice_outputs),
        BAG_GRAPH: export_onnx(_BagGraph(network), {"embeddings": bag}, bag_outputs),
        GRADIENT_GRAPH: export_onnx(gradient, gradient_inputs, ["gradient"]),
    }


def _trace_gradient(network: Any, inputs: dict[str, Tensor]) -> nn.Module:
    """Trace the gradient of a class logit with respect to one slice's features."""

    def compute_gradient(
        features: Tensor, regions: Tensor, embeddings: Tensor, position: Tensor, target: Tensor
    ) -> Tensor:
        features = features.detach().requires_grad_()
        others = embeddings * (1 - position)
        bag = others + position * network.embedding(features, regions)
        score = (network.pooling(bag[None]).logits * target).sum()
        return torch.autograd.grad(score, features)[0]

    trace = make_fx(compute_gradient, tracing_mode="symbolic", _allow_non_fake_inputs=True)
    return trace(*inputs.values())


def export_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> bytes:
    """Return `module` as a serialized ONNX graph, without any metadata of this machine.

    Args:
        module: Is put in evaluation mode.
        inputs: Example tensors by input name.
        outputs: The output names.
    """
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern the exporter's internals
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=[
                {0: torch.export.Dim.DYNAMIC} if name in _INPUTS_WITH_SLICE_AXIS else None
                for name in inputs
            ],
            opset_version=18,  # from 19, ONNX Runtime's AveragePool is several times slower
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    graph = model.graph
    # The exporter records stack traces, which contain local file paths.
    parts = (graph.node, graph.input, graph.output, graph.value_info, graph.initializer)
    for item in (graph, *(item for part in parts for item in part)):
        del item.metadata_props[:]
    return model.SerializeToString()
