"""Builders of results with a given content, independent of the bundled model's predictions."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from emtn.core.findings import EFFUSION, MASS
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.scan import Scan
from emtn.core.tissues import TISSUES
from emtn.inference.prediction import Prediction
from emtn.inference.predictor import load_model
from emtn.measurements.measurement import measure

POSITIVE_PROBABILITIES, NORMAL_PROBABILITIES = (0.95, 0.03, 0.02), (0.01, 0.01, 0.98)


def build_result(scan, mask, probabilities=POSITIVE_PROBABILITIES, lobes=None):
    """Measure `scan` with the predicted mask and class probabilities replaced."""
    prediction = load_model().predict(scan, explain=False)
    prediction = replace(prediction, class_probabilities=np.array(probabilities))
    with (
        patch.object(Prediction, "label_map", LabelMap(mask, prediction.transform.grid, TISSUES)),
        # This step would edit `mask` in place.
        patch("emtn.measurements.mask_preparation.detect_central_airways", return_value=None),
    ):
        return measure(scan, prediction, lobes=lobes)


def build_image_stack(planes):
    """Return `planes` as a lung-windowed uint8 scan without geometry."""
    grey = np.rint(((planes + 600) / 1500 + 0.5).clip(0, 1) * 255).astype(np.uint8)
    names = tuple(f"{index}.png" for index in range(len(grey)))
    return Scan(grey, ImageGeometry.from_spacing(grey.shape, None), in_hu=False, slice_names=names)


def build_block_lobes(mask):
    """Label the left lung of an axial `mask` in halves and the right lung in thirds."""
    lung_slices = np.flatnonzero(mask.any(axis=(1, 2)))
    height = (np.arange(len(mask))[:, None, None] - lung_slices[0]) / len(lung_slices)
    is_left = np.arange(mask.shape[2]) >= mask.shape[2] // 2
    lobes = np.where(is_left, 1 + (height < 0.5), 3 + (height < 2 / 3) + (height < 1 / 3))
    return (lobes * (mask > 0)).astype(np.uint8)


def add_findings(result):
    """Mark the smallest lesion as a mass, and add an effusion posterior to the right lung."""
    mask, grid, lesion = result.mask, result.label_map.grid, result.lesions[-1]
    z, y, x = np.indices(mask.shape, sparse=True)
    offsets = zip((x, y, z), lesion.centre_voxel, grid.spacing, strict=True)
    sphere = (
        sum(((axis - centre) * mm) ** 2 for axis, centre, mm in offsets) < lesion.diameter_mm**2
    )
    mass = LabelMap((sphere & (mask >= 2)).astype(np.uint8), grid, (MASS.segment,))
    posterior = np.logical_or.accumulate(mask > 0, axis=1) & (np.roll(mask, 8, axis=1) > 0)
    effusion = posterior & (mask == 0) & (x < mask.shape[2] // 2) & (y > mask.shape[1] * 0.6)
    return replace(
        result,
        infection_rate_percent=result.infection_rate_percent - lesion.percent_of_lung,
        lesions=[*result.lesions[:-1], replace(lesion, focal=True)],
        effusion_ml=float(effusion.sum() * grid.voxel_ml[0]),
        label_maps=result.label_maps
        | {"effusion": LabelMap(effusion.astype(np.uint8), grid, (EFFUSION.segment,))},
        context=replace(result.context, mass=mass),
    )
