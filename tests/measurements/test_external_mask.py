"""External masks are completed or rejected; a corrected mask is measured unchanged."""

import numpy as np
import pytest
import SimpleITK as sitk
from builders import get_notice_codes, to_simpleitk_image

import emtn
from emtn import InputError
from emtn.io.masks import read_mask
from emtn.measurements.external_mask import interpret_mask

SLICES, ROWS, COLUMNS = np.indices((24, 192, 192), sparse=True)


@pytest.fixture
def predicted(analysis):
    return np.array(analysis.mask)


@pytest.fixture
def interpret_labels(chest, analysis):
    return lambda mask: interpret_mask(mask.astype(np.uint8), chest, analysis.label_map)


def label_sides(lung, right=1, left=2):
    return lung * np.where(COLUMNS < 96, right, left)


def label_lobes(lung):
    return lung * np.where(COLUMNS < 96, 5 - (SLICES > 9) - (SLICES > 13), 2 - (SLICES > 11))


LUNG_MASKS = {
    "lungmask": label_sides,
    "sides swapped": lambda lung: label_sides(lung, 2, 1),
    "LUNA16": lambda lung: (
        label_sides(lung, 4, 3) + 5 * ((abs(COLUMNS - 96) < 3) & (abs(ROWS - 98) < 3) & ~lung)
    ),
    "lobes": label_lobes,
    "TotalSegmentator": lambda lung: np.where(lung, label_lobes(lung) + 9, 51 * (ROWS < 20)),
    "0 and 255": lambda lung: lung * 255,
}


@pytest.mark.parametrize("convention", LUNG_MASKS)
@pytest.mark.parametrize("from_prediction", [False, True])
def test_lung_mask_is_completed_with_predicted_lesions(
    interpret_labels, truth, predicted, convention, from_prediction
):
    lung = (predicted if from_prediction else truth) > 0
    interpreted = interpret_labels(LUNG_MASKS[convention](lung))
    np.testing.assert_array_equal(interpreted.labels.array, np.maximum(predicted, 1) * lung)
    assert (
        get_notice_codes(interpreted) == ["mask_completed"] and not interpreted.has_external_lesions
    )


def test_independent_binary_lung_mask_is_completed(interpret_labels, chest, predicted):
    image = sitk.BinaryErode(to_simpleitk_image(chest, np.minimum(predicted, 1)), (1, 1, 0))
    lung = sitk.GetArrayFromImage(image)
    np.testing.assert_array_equal(interpret_labels(lung).labels.array, predicted * lung)


def test_predicted_mask_with_erased_lesions_is_unchanged(interpret_labels, predicted):
    erased = interpret_labels(predicted > 0)
    np.testing.assert_array_equal(erased.labels.array, predicted > 0)
    assert get_notice_codes(erased) == ["mask_without_lesions"]


@pytest.mark.parametrize("value", [None, 1, 4, 255])
def test_lesion_mask_is_completed_with_predicted_lungs(interpret_labels, truth, predicted, value):
    labels = interpret_labels(np.where(truth > 1, value or truth, 0)).labels.array
    np.testing.assert_array_equal(labels > 1, truth > 1)
    np.testing.assert_array_equal(labels > 0, (predicted > 0) | (truth > 1))
    assert (labels == truth)[truth > 1].mean() > (0.8 if value else 0.9999)


def test_mask_with_two_lungs_and_lesions_is_used_in_full(interpret_labels, truth):
    labels = interpret_labels(np.where(truth > 1, 3, label_sides(truth > 0, 2, 1))).labels.array
    np.testing.assert_array_equal(np.minimum(labels, 2), np.minimum(truth, 2))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda mask: mask[:, :, ::-1], "mirrored left to right"),
        (lambda mask: mask[:, ::-1], "flipped front to back against"),
        (lambda mask: mask[::-1], "flipped head to feet against"),
        (lambda mask: mask.swapaxes(1, 2), "transposed"),
        (lambda mask: label_sides(mask > 0)[:, :, ::-1], "mirrored"),
        (lambda mask: (mask * (mask > 1))[:, ::-1], "flipped front to back"),
        (lambda mask: np.roll(mask, 30, axis=1), "outside the lungs"),
        (lambda mask: mask == 0, "outside the lungs"),
        (lambda mask: np.maximum(mask, 1) - 1, "value 1 lies on lesions"),
        (lambda mask: np.where(mask > 1, 4, mask), "other than 0 to 3: 4"),
        (lambda mask: (mask == 1) & (SLICES == 18) & (abs(COLUMNS - 60) < 9), "matches neither"),
    ],
)
def test_misaligned_or_ambiguous_mask_is_rejected(interpret_labels, truth, corrupt, message):
    with pytest.raises(InputError, match=message):
        interpret_labels(corrupt(truth))


EDITS = {
    "none": lambda mask: mask,
    "a lung removed": lambda mask: mask * (COLUMNS < 96),
    "half the slices removed": lambda mask: mask * (SLICES < 10),
    "a lung made GGO": lambda mask: np.where((mask > 0) & (COLUMNS > 96), 2, mask),
    "posterior lung made consolidation": lambda mask: np.where((mask > 0) & (ROWS > 100), 3, mask),
    "only posterior lung is GGO": lambda mask: (mask > 0) * (1 + (ROWS > 100)),
    "only lateral lung is GGO": lambda mask: (mask > 0) * (1 + (COLUMNS > 135)),
    "the classes swapped": lambda mask: np.array([0, 1, 3, 2])[mask],
    "a collapsed lobe added": lambda mask: np.where(
        (SLICES < 8) & (abs(COLUMNS - 60) < 25) & (abs(ROWS - 110) < 30), 3, mask
    ),
    "all but one voxel cleared": lambda mask: (
        np.minimum(mask, 1) + (np.arange(mask.size).reshape(mask.shape) == mask.argmax())
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("from_prediction", [False, True])
def test_corrected_mask_is_unchanged(interpret_labels, truth, predicted, edit, from_prediction):
    edited = EDITS[edit](predicted if from_prediction else truth)
    interpreted = interpret_labels(edited)
    np.testing.assert_array_equal(interpreted.labels.array, edited)
    assert interpreted.has_external_lesions


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "SAL"])
def test_mask_cropped_to_its_bounding_box_is_padded(chest, truth, tmp_path, orientation):
    extent = tuple(
        slice(int(indices.min()), int(indices.max()) + 1) for indices in np.nonzero(truth)[::-1]
    )
    cropped = sitk.DICOMOrient(to_simpleitk_image(chest, truth)[extent], orientation)
    sitk.WriteImage(cropped, tmp_path / "a.seg.nrrd")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.seg.nrrd", chest, partial=False), truth)
    cropped.SetOrigin(np.add(cropped.GetOrigin(), 0.9))
    sitk.WriteImage(cropped, tmp_path / "b.nrrd")
    with pytest.raises(InputError, match="not a part of that grid"):
        read_mask(tmp_path / "b.nrrd", chest, partial=False)


@pytest.mark.slow
def test_lungmask_labels_give_the_model_measurements(chest, analysis, predicted):
    result = emtn.analyze(
        chest, mask=to_simpleitk_image(chest, label_sides(predicted > 0).astype(np.uint8))
    )
    assert (result.volumes_ml, result.severity) == (analysis.volumes_ml, analysis.severity)
    assert "mask_completed" in get_notice_codes(result)
