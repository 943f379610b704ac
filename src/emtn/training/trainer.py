"""`emtn train`: validates the inputs, and starts or resumes a run."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.utilities import rank_zero_only

from emtn.cohorts.cohort import Case
from emtn.cohorts.splits import split_cohort
from emtn.core.errors import InputError, summarize_error
from emtn.core.files import write_atomically, write_bytes
from emtn.core.parallel import ProgressCallback, ignore_progress
from emtn.inference.model_bundle import BUNDLED_MODEL_DIRECTORY, WEIGHTS_FILE, ModelBundle
from emtn.networks.architecture import PRESETS, Architecture
from emtn.networks.base import Network
from emtn.networks.emtn import EMTN
from emtn.networks.encoder import ResidualEncoder
from emtn.networks.registry import build_network
from emtn.preprocessing.intensity import WATER_LEVEL
from emtn.storage.output_directory import OutputDirectory
from emtn.storage.serialization import from_json, to_json
from emtn.training.data.batch_sampler import BatchSampler, get_bag_class, list_mask_slices
from emtn.training.data.cache import CachedScan, cache_cohort
from emtn.training.data.slice_store import SliceStore
from emtn.training.extension import train_extension
from emtn.training.loop import TrainingLoop
from emtn.training.multi_task_module import MultiTaskModule
from emtn.training.resumption import compute_data_digest, require_same_run
from emtn.training.run import Run, RunRecord, read_weights
from emtn.training.settings import Settings
from emtn.training.transforms.pipeline import transform_slices
from emtn.training.weight_transfer import load_parent_weights
from emtn.version import __version__

_SAMPLE_SIZE = 96
_INHERITED_SETTINGS = {"preset", "image_size", "region", "lesion_logit_offset"}


def train(
    cases: Sequence[Case],
    settings: Settings,
    directory: Path,
    *,
    cache: Path | None = None,
    device: str = "auto",
    processes: int = 1,
    nodes: int = 1,
    progress: ProgressCallback = ignore_progress,
) -> Run:
    """Train a network, or resume from the last finished epoch if `directory` holds the same run.

    If the cohort has findings or classes of the user's own, only those are trained, on the CPU.

    Args:
        cases: The cohort, including the patients to hold out.
        settings: The recipe.
        directory: The run's directory.
        cache: A slice cache to share between runs; by default, inside `directory`.
        device: `auto`, `cpu` or `cuda`.
        processes: GPUs or CPU processes per machine.
        nodes: Machines.
        progress: Called for each scan prepared and each step.

    Raises:
        InputError: The cohort or the settings are invalid, or differ from the stored run's.
        EmtnError: Training diverged or was stopped.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device must be auto, cpu or cuda, got {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch finds no GPU on this machine")
    device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    example = next((case for case in cases if case.finding_mask or case.user_class), None)
    is_extension = settings.learn_findings and example is not None
    if example and is_extension and not (settings.start_from and processes * nodes == 1):
        label = "a finding_mask" if example.finding_mask else "diagnoses that are not built in"
        raise InputError(
            f"the cohort has {label}, and classes of your own are added to an existing model in "
            "one process: give --recipe fine-tune, without --processes or --nodes. To train the "
            "built-in classes instead, give --set learn_findings=false"
        )
    run, output = Run(directory), OutputDirectory(directory, "training run")
    # The other processes of a distributed run work under the first one's lock.
    with output.acquire_exclusive_lock() if is_main_process() else nullcontext():
        parent = None
        if settings.start_from and not run.has_begun:
            start = settings.start_from
            parent = ModelBundle.open(BUNDLED_MODEL_DIRECTORY if start == "bundled" else start)
        if settings.start_from:
            source = parent.info if parent else run.read_settings()
            inherited = _INHERITED_SETTINGS - settings.model_fields_set
            settings = settings.with_changes(**{name: getattr(source, name) for name in inherited})
        if is_extension:
            train_extension(cases, settings, run, parent, cache or directory / "cache", progress)
            return run
        if parent and (parent.info.findings or parent.info.user_classifier):
            raise InputError(
                f"start_from = {settings.start_from!r} has classes of your own, which a fine-tune "
                "of the built-in classes would lose; fine-tune its parent, then add your classes"
            )
        scans = cache_cohort(cases, settings, cache or directory / "cache", progress)
        by_input = {(case.scan, case.series, case.mask): scan for case, scan in scans.items()}
        split = split_cohort(cases, settings.hold_out)
        training, validation, test = (
            [by_input[case.scan, case.series, case.mask] for case in part]
            for part in (split.train, split.validation, split.test)
        )
        if run.has_begun:
            require_same_run(run, settings, training + validation)
        if not (run.weights_file.exists() and run.sample_file.exists()):
            fabric = _launch_processes(device, processes, nodes, run)
            _fit(run, settings, parent, training, validation, test, fabric, progress)
    return run


def is_main_process() -> bool:
    """Return False in all processes of a distributed run but the first."""
    return getattr(rank_zero_only, "rank", 0) == 0


def _launch_processes(device: str, processes: int, nodes: int, run: Run) -> Fabric:
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    count = 1 if run.weights_file.exists() else processes * nodes
    if count == 1:
        return Fabric(accelerator=device, devices=1, plugins=LightningEnvironment())
    # A SLURM job of one task has not started the other processes, unlike srun or torchrun.
    is_launched = (
        os.environ.get("SLURM_STEP_NUM_TASKS") == str(count) or "LOCAL_WORLD_SIZE" in os.environ
    )
    fabric = Fabric(
        accelerator=device,
        devices=processes,
        num_nodes=nodes,
        strategy="ddp",
        plugins=None if is_launched else LightningEnvironment(),
    )
    fabric.launch()
    return fabric


def _fit(
    run: Run,
    settings: Settings,
    parent: ModelBundle | None,
    training: list[CachedScan],
    validation: list[CachedScan],
    test: list[CachedScan],
    fabric: Fabric,
    progress: ProgressCallback,
) -> None:
    architecture = _get_architecture(run, settings, parent)
    torch.manual_seed(settings.seed)
    network = build_network(settings.network, architecture, settings.encoder)
    sampler = _build_sampler(training, settings, network, architecture, fabric.device)
    if not sampler.steps_per_pass:
        raise InputError(f"no training scan has a label that network {settings.network!r} can use")
    if run.weights_file.exists():
        _write_sample(run, sampler)
        return
    teacher_run = Run(Path(settings.teacher)) if settings.teacher else None
    if teacher_run:
        _require_usable_teacher(teacher_run, settings, architecture, test)
    if run.has_begun:
        record = replace(run.read_record(), data=compute_data_digest(training + validation))
    else:
        _load_initial_weights(network, settings, parent)
        ancestors = [parent and parent.info, teacher_run and teacher_run.read_record()]
        inherited = {scan for source in ancestors if source for scan in source.trained_on}
        fingerprints = {scan.fingerprint for scan in training + validation}
        is_diagnosis_frozen = bool(parent and not sampler.bag_count)
        record = RunRecord(
            emtn_version=__version__,
            architecture=architecture,
            data=compute_data_digest(training + validation),
            learned_masks=bool(parent or teacher_run or len(sampler.mask_indices)),
            learned_diagnosis=bool(parent or sampler.bag_count),
            trained_on=sorted(inherited | fingerprints),
            is_diagnosis_frozen=is_diagnosis_frozen,
            parent_name=parent.info.name if parent else None,
            fine_tuned_on=sorted(fingerprints) if parent else None,
            kept_calibration=to_json(parent.info.calibration)
            if parent and is_diagnosis_frozen
            else None,
        )
    if fabric.is_global_zero:
        if not run.has_begun:
            write_bytes(run.settings_file, settings.to_toml().encode())
        run.write_record(record)
    validation_sampler = _build_sampler(
        (validation or test) if settings.validation_steps else [],
        settings.with_changes(augment=False),
        network,
        architecture,
        fabric.device,
    )
    loop = TrainingLoop(
        run=run,
        module=MultiTaskModule(network, sampler),
        sampler=sampler,
        validation_sampler=validation_sampler if validation_sampler.steps_per_pass else None,
        teacher=teacher_run.load_network() if teacher_run else None,
        frozen_modules=[network.encoder]
        if record.is_diagnosis_frozen and isinstance(network, EMTN)
        else [],
        write_sample=lambda: _write_sample(run, sampler),
        fabric=fabric,
        progress=progress,
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        loop.fit()


def _get_architecture(run: Run, settings: Settings, parent: ModelBundle | None) -> Architecture:
    if run.has_begun:
        return run.read_record().architecture
    if parent and parent.info.preset == settings.preset:
        return from_json(Architecture, parent.info.architecture)
    preset = PRESETS[settings.preset]
    return replace(preset, lesion_guided=preset.lesion_guided and settings.lesion_guided)


def _build_sampler(
    scans: list[CachedScan],
    settings: Settings,
    network: Network,
    architecture: Architecture,
    device: torch.device,
) -> BatchSampler:
    draws_masks, draws_bags = network.has_mask_branch, network.pooling is not None
    usable = [
        scan
        for scan in scans
        if (draws_masks and list_mask_slices(scan, settings))
        or (draws_bags and get_bag_class(scan, settings) is not None)
    ]
    store = SliceStore(usable, settings, architecture.mask_channels, device)
    return BatchSampler(store, draws_masks=draws_masks, draws_bags=draws_bags)


def _load_initial_weights(network: Network, settings: Settings, parent: ModelBundle | None) -> None:
    path = settings.encoder_weights
    try:
        if parent:
            load_parent_weights(network, read_weights(parent.path / WEIGHTS_FILE))
        elif path and settings.network == "timm-unet":
            read_weights(Path(path))  # gives a clear error for a missing or invalid file
            network.load_pretrained(path)  # type: ignore[operator]
        elif path:
            if not isinstance(encoder := getattr(network, "encoder", None), ResidualEncoder):
                raise InputError(
                    f"encoder_weights needs a residual or timm encoder, got network "
                    f"{settings.network!r} with preset {settings.preset!r}"
                )
            encoder.load_pretrained(read_weights(Path(path)))
    except (RuntimeError, KeyError) as error:
        raise InputError(
            f"the weights in {settings.start_from or path} do not fit network "
            f"{settings.network!r} with preset {settings.preset!r} ({summarize_error(error)})"
        ) from error


def _require_usable_teacher(
    teacher: Run, settings: Settings, architecture: Architecture, test: list[CachedScan]
) -> None:
    record, teacher_settings = teacher.read_record(), teacher.read_settings()
    for name, value, expected in (
        ("mask channels", record.architecture.mask_channels, architecture.mask_channels),
        ("image_size", teacher_settings.image_size, settings.image_size),
        ("region", teacher_settings.region, settings.region),
    ):
        if value != expected:
            raise InputError(
                f"teacher {teacher.directory} has {name} {value!r}, expected {expected!r}"
            )
    if leaked := {s.case.patient for s in test if s.fingerprint in set(record.trained_on)}:
        raise InputError(
            f"teacher {teacher.directory} trained on {len(leaked)} of the patients that hold_out = "
            f"{settings.hold_out!r} holds out; train it with the same hold_out"
        )


@torch.no_grad()
def _write_sample(run: Run, sampler: BatchSampler) -> None:
    store, layout = sampler.store, sampler.layout
    step_count = -(-_SAMPLE_SIZE // (layout.bag_slices + layout.mask_slices))
    images = []
    for indices in torch.tensor(sampler.sample_epoch(step_count, 0).indices):
        stored = store.read(indices.to(store.index_device))
        batch = transform_slices(stored, layout, tuple(store.channels), sampler.settings)
        images.append((batch.images[:, 0] * WATER_LEVEL).round().clamp(0, 255).byte().cpu())
    with write_atomically(run.sample_file) as temporary_path:
        np.save(temporary_path, torch.cat(images)[:_SAMPLE_SIZE].numpy())
