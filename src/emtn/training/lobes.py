"""Training of the lobe shape model: `python -m emtn.training.lobes LABELS OUT`.

LABELS is a directory of lobe label volumes (NIfTI, 1 to 5). No CT is needed. OUT is the ONNX
file; the bundled one is models/lobes/lobes.onnx.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn import functional

from emtn.inference.lobes import BOX_MARGIN_FRACTION, INPUT_SHAPE, ShapeClass
from emtn.io.volumes import read_volume
from emtn.networks.lobes import LobeNetwork
from emtn.training.export.graphs import export_onnx
from emtn.training.optimizers import ConvMuon
from emtn.training.precision import has_fast_bfloat16

STEP_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 5000, 6, 6e-3, 0.1
VALIDATION_STRIDE = 8  # every eighth volume is held out
_PADDING_VOXELS = 4
_CLOSING_RADIUS_MM = 14


@dataclass(frozen=True)
class LobeCase:
    """One label volume, in the axial view."""

    distance_mm: Tensor  # signed distance to the lung surface, positive inside
    closed_distance_mm: Tensor  # the same after morphological closing of the hila
    lobes: Tensor  # the nearest lobe, 0 to 4, of every voxel
    surface_points_mm: np.ndarray  # `[N, 3]` surface samples, relative to the volume centre
    size_mm: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray, spacing: np.ndarray) -> LobeCase:
        """Precompute a case from uint8 `labels` (0 to 5) and their `spacing` in millimetres."""
        labels = np.pad(labels, _PADDING_VOXELS)
        # Label volumes have gaps and notches at the fissures, which a lung mask does not.
        lung = ndimage.binary_fill_holes(ndimage.binary_closing(labels > 0))
        nearest = ndimage.distance_transform_edt(labels == 0, spacing, False, True)
        lobes = labels[tuple(nearest)] - 1
        distance_mm = _compute_signed_distance(lung, spacing)
        closed_lung = _close_mask(lung & (lobes < 2), spacing) | _close_mask(
            lung & (lobes >= 2), spacing
        )
        size_mm = spacing * labels.shape
        surface = np.argwhere(lung & (distance_mm <= spacing.max() - spacing.min() / 2))[::7]
        raw_distance, closed_distance = (
            torch.from_numpy(ndimage.gaussian_filter(values, 2 / spacing)).half()
            for values in (distance_mm, _compute_signed_distance(closed_lung, spacing))
        )
        return cls(
            raw_distance,
            closed_distance,
            torch.from_numpy(lobes),
            (surface + 0.5) * spacing - size_mm / 2,
            size_mm,
        )


def _compute_signed_distance(lung: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    inside, outside = (ndimage.distance_transform_edt(item, spacing) for item in (lung, ~lung))
    return np.where(lung, inside - spacing.min() / 2, spacing.min() / 2 - outside)


def _close_mask(lung: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    padded = np.pad(lung, margin := int(_CLOSING_RADIUS_MM / spacing.min()) + 1)
    dilated = ndimage.distance_transform_edt(~padded, spacing) <= _CLOSING_RADIUS_MM
    closed = ndimage.distance_transform_edt(dilated, spacing) > _CLOSING_RADIUS_MM
    return closed[(slice(margin, -margin),) * 3]


def generate_sample(
    lungs: LobeCase, rng: np.random.Generator, shape_class: ShapeClass
) -> tuple[Tensor, Tensor, Tensor]:
    """Generate one augmented sample of `lungs` in `shape_class`, drawing from `rng`.

    Returns:
        Lung fractions of `INPUT_SHAPE`, the bounding box size `[3]` in millimetres, and lobe
        indices (0 to 4) at half resolution.
    """
    matrix = Rotation.from_rotvec(rng.normal(0, [0.08, 0.05, 0.05])).as_matrix()
    matrix = matrix @ (np.eye(3) * rng.uniform(0.9, 1.1) + rng.normal(0, 0.035, (3, 3)))
    # Masks differ most in how much of each hilum they include.
    closing_weight = torch.from_numpy(
        rng.normal(rng.uniform(-0.3, 1), 0.6, (1, 1, 6, 5, 6))
    ).float()
    closing_weight = functional.interpolate(
        closing_weight, lungs.distance_mm.shape, mode="trilinear"
    )[0, 0]
    distance_mm = lungs.distance_mm.float().lerp(
        lungs.closed_distance_mm.float(), closing_weight.clamp(0, 1)
    )
    surface_points_mm = lungs.surface_points_mm
    if shape_class == ShapeClass.MISORIENTED:
        matrix[[[0], [1], [2], [2], [1, 2], [0, 2]][rng.integers(6)]] *= -1
    if shape_class == ShapeClass.INCOMPLETE:
        distance_mm, surface_points_mm = _remove_lung_region(lungs, distance_mm, rng)
    transformed_mm = surface_points_mm @ matrix.T
    low, high = (
        transformed_mm.min(0) + rng.normal(0, 3, 3),
        transformed_mm.max(0) + rng.normal(0, 3, 3),
    )
    extent = (high - low) * (1 + 2 * BOX_MARGIN_FRACTION)

    # From the box to the volume, both in PyTorch's coordinates: x, y, z from -1 to 1.
    inverse = np.linalg.inv(matrix) / (lungs.size_mm[:, None] / 2)
    corners = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 3, indexing="ij"), -1)
    coordinates = corners * extent / 2 * (1 - 1 / np.array(INPUT_SHAPE)) + (low + high) / 2
    coordinates = (coordinates + rng.normal(0, rng.uniform(0, 4), coordinates.shape)) @ inverse.T
    field = torch.from_numpy(coordinates[..., ::-1].copy()).float().permute(3, 0, 1, 2)[None]
    field = functional.interpolate(field, INPUT_SHAPE, mode="trilinear", align_corners=True)
    mask = _simulate_predicted_mask(_sample_volume(distance_mm, field, "bilinear"), rng)
    lobes = _sample_volume(lungs.lobes.float(), functional.avg_pool3d(field, 2), "nearest")
    return mask, torch.from_numpy(extent).float(), lobes.long()


def _sample_volume(volume: Tensor, field: Tensor, mode: str) -> Tensor:
    coordinates = field.permute(0, 2, 3, 4, 1)
    return functional.grid_sample(volume[None, None], coordinates, mode, "border", False)[0, 0]


def _remove_lung_region(
    lungs: LobeCase, distance_mm: Tensor, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    """Remove lobes or a lung, or truncate the apex or the base, in `distance_mm` in place."""
    if rng.random() < 0.7:
        lobe_groups = [[0], [1], [2], [3], [4], [2, 3], [3, 4], [0, 1], [2, 3, 4]]
        is_removed = torch.isin(
            lungs.lobes, torch.tensor(lobe_groups[rng.integers(len(lobe_groups))])
        )
        distance_mm[is_removed] = -10
    else:
        count = int(len(distance_mm) * rng.uniform(0.25, 0.5))
        distance_mm[slice(count) if rng.random() < 0.5 else slice(-count, None)] = -10
    voxels = 2 * np.argwhere(distance_mm[::2, ::2, ::2].numpy() > 0)
    return distance_mm, ((voxels + 0.5) / distance_mm.shape - 0.5) * lungs.size_mm


def _simulate_predicted_mask(distance_mm: Tensor, rng: np.random.Generator) -> Tensor:
    """Simulate segmentation errors: boundary noise, local defects and thick slices."""
    noise = torch.from_numpy(rng.normal(0, rng.uniform(0, 2), (1, 1, 20, 10, 14))).float()
    distance_mm = distance_mm + functional.interpolate(noise, INPUT_SHAPE, mode="trilinear")[0, 0]
    distance_mm += rng.normal(0, 1)
    axes = [torch.arange(size) for size in INPUT_SHAPE]
    for _ in range(rng.poisson(1.0)):  # missed dense lung, or bowel gas labelled as lung
        centre, radii = rng.uniform(0, INPUT_SHAPE), rng.uniform(2, 7, 3)
        z, y, x = (((a - c) / r) ** 2 for a, c, r in zip(axes, centre, radii, strict=True))
        perturbation = (1 - z[:, None, None] - y[:, None] - x).clamp(min=0)
        distance_mm += perturbation * rng.uniform(-30, 12)
    mask = (0.5 + distance_mm / rng.uniform(3.5, 5.5)).clamp(0, 1)
    if rng.random() < 0.25:
        slice_indices = (
            torch.linspace(0, INPUT_SHAPE[0] - 1, int(rng.integers(24, 60))).round().long()
        )
        mask = functional.interpolate(
            mask[slice_indices][None, None], INPUT_SHAPE, mode="trilinear"
        )[0, 0]
    return mask


def generate_batch(
    cases: list[LobeCase], rng: np.random.Generator, shape_classes: list[ShapeClass]
) -> tuple[Tensor, ...]:
    """Stack a `generate_sample` for each of `shape_classes`, from `cases` drawn with `rng`."""
    case_indices = rng.integers(len(cases), size=len(shape_classes))
    samples = [
        generate_sample(cases[n], rng, shape_class)
        for n, shape_class in zip(case_indices, shape_classes, strict=True)
    ]
    return tuple(torch.stack(item) for item in zip(*samples, strict=True))


def compute_lobe_dice(probabilities: Tensor, lobes: Tensor, masks: Tensor) -> Tensor:
    """Return the soft Dice `[N, 5]` within the lungs.

    Args:
        probabilities: Lobe probabilities, `[N, 5, D, H, W]`.
        lobes: Reference lobe indices from 0 to 4, `[N, D, H, W]`.
        masks: Lung fractions at twice the resolution, `[N, 2 D, 2 H, 2 W]`.
    """
    weight = functional.avg_pool3d(masks[:, None], 2)
    targets = (lobes[:, None] == torch.arange(5)[:, None, None, None]) * weight
    return (
        2
        * (probabilities * targets).sum((2, 3, 4))
        / (probabilities * weight + targets).sum((2, 3, 4))
    )


def train_lobe_network(
    cases: list[LobeCase], validation_cases: list[LobeCase], step_count: int, seed: int = 0
) -> LobeNetwork:
    """Train from random weights, printing the validation Dice eight times.

    Args:
        cases: The training cases.
        validation_cases: The cases of the printed Dice, which do not affect the weights.
        step_count: The number of optimizer steps, each on `BATCH_SIZE` samples.
        seed: Seeds the initial weights and the augmentation.
    """
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = LobeNetwork()
    network.to(memory_format=torch.channels_last_3d)
    weights = list(network.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim == 5 and len(w) > 5], "muon": True},
        {"params": [w for w in weights if w.ndim != 5 or len(w) <= 5], "weight_decay": 0.0},
    ]
    optimizer = ConvMuon(groups, LEARNING_RATE, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.03 * step_count), 1 - step / step_count)
    )
    validation_batch = generate_batch(
        validation_cases, np.random.default_rng(0), [ShapeClass.NORMAL] * 3 * len(validation_cases)
    )
    for step in range(1, step_count + 1):
        shape_classes = [ShapeClass.NORMAL] * (BATCH_SIZE - 1) + [
            ShapeClass.MISORIENTED if step % 4 == 0 else ShapeClass.INCOMPLETE
        ]
        masks, extents, lobes = generate_batch(cases, rng, shape_classes)
        with torch.autocast("cpu", torch.bfloat16, has_fast_bfloat16("cpu")):
            logits, classes = network(masks, extents)
        logits, lobes, masks = logits[:-1].float().contiguous(), lobes[:-1], masks[:-1]
        # A small weight outside the lungs keeps the logits valid for interpolation.
        weight = functional.avg_pool3d(masks[:, None], 2)[:, 0] + 0.01
        log_probabilities = logits.log_softmax(1)
        entropy = functional.nll_loss(log_probabilities, lobes, reduction="none")
        loss = (entropy * weight).sum() / weight.sum()
        loss = loss + 1 - compute_lobe_dice(log_probabilities.exp(), lobes, masks).mean()
        loss = loss + 0.1 * functional.cross_entropy(classes.float(), torch.tensor(shape_classes))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(1, step_count // 8) == 0:
            dice = _compute_validation_dice(network, *validation_batch)
            print(
                f"step {step}, {time.process_time():.0f} s: Dice {dice.mean():.4f}", dice.round(3)
            )
    return network.eval()


@torch.no_grad()
def _compute_validation_dice(
    network: LobeNetwork, masks: Tensor, extents: Tensor, lobes: Tensor
) -> np.ndarray:
    network.eval()
    chunks = zip(masks.split(BATCH_SIZE), extents.split(BATCH_SIZE), strict=True)
    predicted = torch.cat([network(*item)[0].argmax(1) for item in chunks])
    network.train()
    probabilities = functional.one_hot(predicted, 5).permute(0, 4, 1, 2, 3)
    return compute_lobe_dice(probabilities, lobes, masks).mean(0).numpy()


class _ExportWrapper(nn.Module):
    def __init__(self, network: LobeNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, lungs: Tensor, extent_mm: Tensor) -> tuple[Tensor, Tensor]:
        logits, classes = self.network(lungs, extent_mm)
        return logits, classes.softmax(1)


def export_lobe_network(network: LobeNetwork) -> bytes:
    """Return `network` as serialized ONNX, with kernels stored as float16 and cast on loading."""
    inputs = {"lungs": torch.zeros(1, *INPUT_SHAPE), "extent_mm": torch.full((1, 3), 250.0)}
    model = onnx.load_from_string(export_onnx(_ExportWrapper(network), inputs, ["lobes", "shape"]))
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 5 and tensor.data_type == onnx.TensorProto.FLOAT:
            name, half = tensor.name, numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    return model.SerializeToString()


def read_lobe_case(path: Path) -> LobeCase:
    """Read a label volume with values 0 to 5."""
    values, geometry = read_volume(path)
    return LobeCase.from_labels(geometry.to_axial(values).astype(np.uint8), geometry.axial_spacing)


def main() -> None:
    """Train and export the model from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("out", type=Path, help="the ONNX file to write")
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    arguments = parser.parse_args()
    cases = [read_lobe_case(path) for path in sorted(arguments.labels.glob("*.nii*"))]
    if len(cases) < 2:
        parser.error(f"expected at least 2 NIfTI files in {arguments.labels}, got {len(cases)}")
    training_cases = [case for index, case in enumerate(cases) if index % VALIDATION_STRIDE]
    arguments.out.write_bytes(
        export_lobe_network(
            train_lobe_network(training_cases, cases[::VALIDATION_STRIDE], arguments.steps)
        )
    )


if __name__ == "__main__":
    main()
