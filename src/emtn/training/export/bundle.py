"""`emtn export`: writes a model directory from a finished run."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.core.errors import InputError
from emtn.core.files import compute_digest, encode_json
from emtn.core.parallel import ProgressCallback, ignore_progress
from emtn.inference import model_bundle
from emtn.inference.calibration import Calibration
from emtn.inference.thresholds import DEFAULT_PREPROCESSING, DEFAULT_THRESHOLDS
from emtn.postprocessing.registry import get_default_steps
from emtn.preprocessing.input_validation import compute_median_lung_logit
from emtn.storage.output_directory import OutputDirectory
from emtn.storage.serialization import from_json, to_json
from emtn.training.export.findings import export_findings
from emtn.training.export.graph_optimization import replace_nearest_upsampling
from emtn.training.export.graphs import SliceGraph, export_graphs
from emtn.training.export.quantization import quantize_graph
from emtn.training.export.user_classifier import add_user_classifier
from emtn.training.run import Run

_STAGE, _STEP_COUNT = "Exporting", 3


def export_run(
    run: Run,
    directory: Path,
    *,
    name: str | None = None,
    calibration: Calibration | None = None,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Write the graphs, the weights and model.json.

    Args:
        run: A finished run of network `emtn`.
        directory: The model directory.
        name: The model's name in results; by default, the directory's.
        calibration: By default none, or the parent model's if the diagnosis was frozen.
        progress: Called after each stage.

    Raises:
        InputError: The run is unfinished or lacks a branch, or a temperature is not positive.
    """
    record, settings = run.read_record(), run.read_settings()
    run.require_finished()
    if settings.network != "emtn":
        raise InputError(f"only network 'emtn' can be exported, got {settings.network!r}")
    for is_learned, labels in (
        (record.learned_masks, "masks"),
        (record.learned_diagnosis, "two diagnoses"),
    ):
        if not is_learned:
            raise InputError(
                f"{run.directory} was trained from scratch without {labels}, so one branch is "
                "untrained; add such labels, or train with --recipe fine-tune"
            )
    if record.kept_calibration:
        calibration = calibration or from_json(Calibration, record.kept_calibration)
    temperatures = calibration.temperatures if calibration else None
    if not all(0 < temperature < math.inf for temperature in temperatures or ()):
        raise InputError(f"temperatures must be positive, got {temperatures}")
    output = OutputDirectory(directory, "model")
    output.check([model_bundle.WEIGHTS_FILE, model_bundle.INFO_FILE])

    progress(_STAGE, 0, _STEP_COUNT)
    if record.is_extension:
        parent = model_bundle.ModelBundle.open(run.parent_directory)
        info, files = (
            export_findings(run) if record.findings else (parent.info, parent.read_files())
        )
        if record.user_classifier:
            info, files = add_user_classifier(run, info, files)
        if calibration:
            info = replace(
                info,
                id=compute_digest(info.id, to_json(calibration)),
                thresholds=info.thresholds.with_calibration(calibration),
                temperatures=calibration.temperatures,
                cue_weights=calibration.cue_weights,
                embedding_model=calibration.embedding_model,
            )
    else:
        info, files = _export_network(run, calibration, progress)
    info = replace(
        info,
        name=name or directory.resolve().name,
        trained_on=record.trained_on,
        parent_name=record.parent_name,
        fine_tuned_on=record.fine_tuned_on,
    )
    files.pop(model_bundle.INFO_FILE, None)  # it is written last
    output.write(files | {model_bundle.INFO_FILE: encode_json(info.to_dict())})
    progress(_STAGE, _STEP_COUNT, _STEP_COUNT)


def _export_network(
    run: Run, calibration: Calibration | None, progress: ProgressCallback
) -> tuple[model_bundle.ModelInfo, dict[str, bytes]]:
    record, settings, network = run.read_record(), run.read_settings(), run.load_network()
    sample = np.load(run.sample_file)
    network.requires_grad_(False)
    logits = [SliceGraph(network)(chunk)[0] for chunk in torch.from_numpy(sample).split(4)]
    # Half precision suffices to start a fine-tune, and halves the file.
    state = network.state_dict()
    weights = save({key: value.half() if value.ndim > 1 else value for key, value in state.items()})
    channels = record.architecture.mask_channels
    thresholds = DEFAULT_THRESHOLDS.with_calibration(calibration)
    steps = get_default_steps(channels, settings.lesion_logit_offset)
    info = model_bundle.ModelInfo(
        name="",
        id=compute_digest(
            weights,
            [to_json(part) for part in (calibration, thresholds, *steps)],
            settings.image_size,
            settings.region,
        ),
        classes=DIAGNOSIS_CLASSES,
        channels=channels,
        preset=settings.preset,
        architecture=to_json(record.architecture),
        image_size=settings.image_size,
        region=settings.region,
        intensity=model_bundle.INTENSITY_SCALE,
        preprocessing=DEFAULT_PREPROCESSING,
        postprocessing=steps,
        thresholds=thresholds,
        temperatures=calibration.temperatures if calibration else None,
        cue_weights=calibration.cue_weights if calibration else {},
        embedding_model=calibration.embedding_model if calibration else None,
        usual_lung_logit=compute_median_lung_logit(torch.cat(logits).numpy()),
        trained_on=record.trained_on,
    )
    progress(_STAGE, 1, _STEP_COUNT)
    files = export_graphs(network, settings.image_size)
    progress(_STAGE, 2, _STEP_COUNT)
    int8_graph = quantize_graph(files[model_bundle.SLICES_GRAPH], sample)
    files[model_bundle.INT8_SLICES_GRAPH] = replace_nearest_upsampling(int8_graph)
    files[model_bundle.WEIGHTS_FILE] = weights
    return info, files
