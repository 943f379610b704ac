import signal
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from builders import run_emtn, write_volume
from stores import read_csv_rows
from torch.utils._python_dispatch import TorchDispatchMode
from toy_training import TINY, TOY

from emtn import EmtnError, InputError
from emtn.cli.main import main
from emtn.phantom import generate_chest_phantom
from emtn.training.run import read_weights
from emtn.training.step_runner import StepRunner
from emtn.training.trainer import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_calibration_sample")]


def format_options(**changes):
    return [f"--set={key}={value}" for key, value in (TINY | {"image_size": 64} | changes).items()]


@pytest.fixture(scope="module")
def converged_run(cases, tmp_path_factory):
    settings = TOY.with_changes(
        epochs=3, steps_per_epoch=30, learning_rate=0.01, augment=False, bags_per_step=3
    )
    settings = settings.with_changes(bag_size=6, validation_steps=4)  # bags of whole scans
    return train(cases, settings, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def log(converged_run):
    rows = read_csv_rows(converged_run.directory / "log.csv")
    return [{name: float(value) for name, value in row.items()} for row in rows]


def test_segmentation_generalizes_to_held_out_patients(log):
    assert log[-1]["segmentation_loss"] < 0.5 * log[0]["segmentation_loss"]
    assert log[-1]["validation_lung_dice"] > 0.9
    assert log[-1]["validation_lesion_dice"] > 0.5


def test_classifier_separates_held_out_pneumonia_from_normal(log):
    assert log[-1]["diagnosis_loss"] < 0.8 * log[0]["diagnosis_loss"]
    assert log[-1]["validation_presence_auc"] == 1


def test_task_factors_are_learned(log):
    assert log[-1]["diagnosis_factor"] < 0.95 and log[-1]["segmentation_factor"] != 1


def test_finished_run_keeps_no_checkpoint_or_pseudo_labels(converged_run):
    names = {path.name for path in converged_run.directory.glob("[!.]*")}
    assert names == {
        *("cache", "curves.png", "log.csv", "run.json"),
        *("sample.npy", "settings.toml", "weights.safetensors"),
    }


def test_step_reads_no_value_back_from_the_device(cases, tmp_path, monkeypatch):
    """These operators wait for a GPU or have data-dependent shapes, which a CUDA graph forbids."""
    operators = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            indices = args[1] if operator.__name__.startswith("index.") else ()
            if any(index is not None and index.dtype == torch.bool for index in indices):
                operators.add("masked_select")
            operators.add(operator.__name__.split(".")[0])
            return operator(*args, **kwargs or {})

    def run_step(runner, *inputs):
        runner._update_weights(*inputs)  # allocates the optimizer's state
        with Recorder():
            runner._update_weights(*inputs)
        runner._step_count += 2

    monkeypatch.setattr(StepRunner, "run_step", run_step)
    changes = {"preset": "extended", "region": "predicted", "transplant_lesions": 0.5}
    train(cases, TOY.with_changes(**changes, diagnosis_pixels=16), tmp_path)
    assert "convolution_backward" in operators
    assert not operators & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}


@pytest.mark.parametrize("relabel_at", [[], [0.3]])
@pytest.mark.usefixtures("cheap_training")
def test_interrupted_run_resumes_to_identical_weights(cases, tmp_path, relabel_at):
    settings = TOY.with_changes(
        epochs=3, steps_per_epoch=2, relabel_at=relabel_at, region="predicted"
    )
    steps = []

    def fail_once(stage, done, total):
        if stage == "Training":
            steps.append(done)
            if len(steps) == 5:
                raise RuntimeError("killed")

    with pytest.raises(RuntimeError, match="killed"):
        train(cases, settings, tmp_path / "a", progress=fail_once)
    resumed = train(cases, settings, tmp_path / "a", progress=fail_once)
    uninterrupted = train(cases, settings, tmp_path / "b")
    assert steps == [1, 2, 3, 4, 5, 5, 6]
    runs = resumed, uninterrupted
    torch.testing.assert_close(*(read_weights(run.weights_file) for run in runs), rtol=0, atol=0)
    assert len({(run.directory / "log.csv").read_text() for run in runs}) == 1


@pytest.mark.usefixtures("cheap_training")
def test_changed_settings_are_rejected(cases, tmp_path):
    train(cases, TOY, tmp_path)
    with pytest.raises(InputError, match=r"other settings \(seed, loss\)"):
        train(cases, TOY.with_changes(seed=1, **{"loss.extent": 3}), tmp_path)


@pytest.mark.usefixtures("cheap_training")
def test_edited_mask_is_rejected(cases, tmp_path):
    scan, mask = generate_chest_phantom(size=96, slice_count=6, seed=3)
    edited = [replace(c, mask=tmp_path / "mask.nii") if c.patient == "p3" else c for c in cases]
    write_volume(scan, tmp_path / "mask.nii", mask)
    train(edited, TOY, tmp_path / "run")
    write_volume(scan, tmp_path / "mask.nii", np.roll(mask, 2, axis=2))
    with pytest.raises(InputError, match="other scans or labels"):
        train(edited, TOY, tmp_path / "run")


@pytest.mark.usefixtures("cheap_training")
def test_sigterm_fails_and_leaves_a_checkpoint(cohort, tmp_path, monkeypatch, capsys):
    run_step, step_numbers = StepRunner.run_step, count(1)

    def run_step_and_terminate(*arguments):
        run_step(*arguments)
        if next(step_numbers) == 3:
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # which would end pytest
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(StepRunner, "run_step", run_step_and_terminate)
    options = format_options(steps_per_epoch=2, epochs=10)
    monkeypatch.setattr(sys, "argv", ["emtn", "train", str(cohort), "-o", str(tmp_path), *options])
    with pytest.raises(SystemExit, match="resume"):  # a message gives exit status 1
        main()
    assert "Trained" not in capsys.readouterr().out
    assert (tmp_path / "checkpoint.ckpt").exists() and not list(tmp_path.glob("*.safetensors"))


@pytest.mark.usefixtures("cheap_training")
def test_diverged_weights_are_not_stored(cases, tmp_path):
    settings = TOY.with_changes(steps_per_epoch=4, optimizer="sgd", learning_rate=1e30)
    with pytest.raises(EmtnError, match=r"NaN or Inf after epoch 1 \(learning_rate=1e\+30\)"):
        train(cases, settings, tmp_path)
    assert not list(tmp_path.glob("*.safetensors")) and not list(tmp_path.glob("*.ckpt"))


def test_all_cohort_problems_are_listed_before_training(cases, chest, truth, tmp_path):
    invalid = [
        replace(cases[0], mask=write_volume(chest, tmp_path / "big.nii", truth)),
        replace(cases[1], scan=tmp_path / "gone"),
        replace(cases[3], patient=cases[2].patient),
        replace(cases[4], patient="twin"),
    ]
    with pytest.raises(InputError, match=r"(?s)4 problems.*one fold.*big.nii.*gone.*identical"):
        train([*invalid, cases[2], cases[4]], TOY, tmp_path / "run")


def test_two_processes_train_inside_a_slurm_job(cohort, tmp_path, monkeypatch):
    """Without mask slices, the processes must also agree on the parameters that get no gradient."""
    changes = {"bags_per_step": 1, "mask_slices_per_step": 0}
    for name in ("NTASKS", "NTASKS_PER_NODE", "JOB_ID", "JOB_NAME"):  # a batch job of one task
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID", "NODEID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    options = ["--processes=2", "--device=cpu", *format_options(steps_per_epoch=8, **changes)]
    process = run_emtn("train", cohort, "-o", tmp_path, *options, timeout=200)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Trained") == 1
    assert process.stdout.count("Preparing scans: 12 of 12") == 2
    assert float(read_csv_rows(tmp_path / "log.csv")[0]["diagnosis_loss"]) > 0
