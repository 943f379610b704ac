"""Prediction and measurement of one scan, shared by the API, the CLI, batches and the server."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from emtn.core.parallel import ProgressCallback, ignore_progress
from emtn.core.scan import Scan
from emtn.measurements.density import DEFAULT_DENSITY_SETTINGS, DensitySettings
from emtn.measurements.measurement import measure
from emtn.measurements.result import Result
from emtn.outputs.writers import needs_heatmaps, needs_logits
from emtn.pipeline.supplied_maps import MapSource, read_supplied_maps
from emtn.preprocessing.hu_scale import correct_hu_scale

if TYPE_CHECKING:
    from emtn.inference.predictor import Predictor


def analyze_scan(
    scan: Scan,
    model: Predictor,
    sources: Sequence[MapSource] = (),
    *,
    outputs: tuple[str, ...] | None = None,
    diagnosis: bool = True,
    density: DensitySettings = DEFAULT_DENSITY_SETTINGS,
    trust_header: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Result:
    """Run `model` on `scan` and measure the prediction.

    Args:
        scan: The result keeps a reference to it, so the caller must not modify it.
        model: The loaded model.
        sources: Label maps to measure instead of the computed ones, as for `read_supplied_maps`.
        outputs: Names of the writers that will be used, so that only what they require is computed
            and kept. None keeps everything.
        diagnosis: If False, the result has no diagnosis and no severity.
        density: The thresholds of the densitometry.
        trust_header: Never correct the orientation that the header gives.
        progress: Called as inference proceeds.

    Raises:
        InputError: If the scan is not a chest CT, or one of `sources` is invalid.
    """
    maps = read_supplied_maps(sources, scan, [finding.spec for finding in model.info.findings])
    scan = correct_hu_scale(scan)
    prediction = model.predict(
        scan,
        explain=diagnosis and (outputs is None or needs_heatmaps(outputs)),
        trust_header=trust_header,
        embed_lesions=None if diagnosis else False,
        progress=progress,
    )
    notices = maps.restore_overwritten_lung(prediction)
    result = measure(
        scan,
        prediction,
        maps.arrays.pop("mask", None),
        maps.arrays.pop("lobes", None),
        label_maps=maps.arrays,
        diagnosis=diagnosis,
        density=density,
        keep_logits=outputs is None or needs_logits(outputs),
    )
    return replace(
        result,
        notices=(*result.notices, *notices),
        qc_flags=(*result.qc_flags, *maps.qc_flags),
        inputs=(*result.inputs, *maps.paths),
    )
