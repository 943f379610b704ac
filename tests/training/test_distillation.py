import pytest
import timm
import torch
from safetensors.torch import save_file
from toy_training import TOY

from emtn import InputError
from emtn.core.logits import LOGIT_ZERO, LUNG_CHANNEL, NESTED_CHANNELS
from emtn.core.parallel import ignore_progress
from emtn.core.partial_labels import PartialLabel
from emtn.networks.base import Network, SliceOutput
from emtn.training.data.cache import cache_cohort
from emtn.training.data.slice_store import SliceStore
from emtn.training.distillation.pseudo_labels import load_pseudo_labels, write_pseudo_labels
from emtn.training.distillation.weak_lung_labels import estimate_lung_labels
from emtn.training.trainer import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_calibration_sample")]

SETTINGS = TOY.with_changes(preset="extended", region="predicted")


class ThresholdNetwork(Network):
    """Labels the phantom's parenchyma as lung."""

    def forward(self, images):
        is_lung = (images > 0.06) & (images < 0.6)
        logits = torch.full_like(images, -6).repeat(1, 3, 1, 1)
        logits[:, :1] += 12 * is_lung
        return SliceOutput(logits, None)


@pytest.fixture(scope="module")
def outlined_scan(cases, tmp_path_factory):
    settings = SETTINGS.with_changes(image_size=128)
    return settings, cache_cohort(cases[:1], settings, tmp_path_factory.mktemp("cache"))[cases[0]]


def test_pseudo_labels_are_aligned_with_the_stored_slice(outlined_scan, tmp_path):
    settings, scan = outlined_scan
    store = SliceStore([scan], settings, NESTED_CHANNELS, torch.device("cpu"))
    write_pseudo_labels(ThresholdNetwork(), store, tmp_path / "labels.npy", ignore_progress)
    predicted = load_pseudo_labels(tmp_path / "labels.npy").logits[:, LUNG_CHANNEL] > LOGIT_ZERO
    expected = PartialLabel.INSIDE.is_subset(scan.layers[:, 1, ::2, ::2])
    assert (predicted & expected).sum() > 0.8 * expected.sum()
    assert (predicted & expected).sum() > 0.8 * predicted.sum()


def test_weak_lung_labels_agree_with_the_reference(outlined_scan):
    image, tissues = outlined_scan[1].layers[3]
    labels, lung = estimate_lung_labels(image, is_negative=False), tissues > 1
    assert lung[labels == 1].mean() > 0.98 and lung[labels == -1].mean() < 0.01
    assert (labels[lung] == 1).mean() > 0.5


@pytest.fixture(scope="module")
def teacher(cases, tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    save_file(timm.create_model("resnet10t").state_dict(), directory / "encoder.safetensors")
    settings = SETTINGS.with_changes(
        network="timm-unet",
        encoder="resnet10t",
        encoder_weights=str(directory / "encoder.safetensors"),
        encoder_learning_rate_factor=0.1,
    )
    return train(cases, settings, directory / "run")


def test_student_inherits_the_teachers_training_patients(cases, teacher, tmp_path):
    subset = [case for case in cases if case.source == "a"]
    student = train(subset, SETTINGS.with_changes(teacher=str(teacher.directory)), tmp_path)
    assert student.read_record().trained_on == teacher.read_record().trained_on


def test_teacher_that_saw_held_out_patients_is_rejected(cases, teacher, tmp_path):
    settings = SETTINGS.with_changes(teacher=str(teacher.directory), hold_out=1)
    with pytest.raises(InputError, match="trained on 6 of the patients that hold_out = 1"):
        train(cases, settings, tmp_path)


def test_teacher_with_other_channels_is_rejected(cases, teacher, tmp_path):
    settings = SETTINGS.with_changes(teacher=str(teacher.directory), preset="compact")
    with pytest.raises(InputError, match="has mask channels"):
        train(cases, settings, tmp_path)
