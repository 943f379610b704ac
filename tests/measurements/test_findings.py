"""`measure` with focal lesions, findings outside the lung, an absent lung, and no diagnosis."""

import pickle
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from results import POSITIVE_PROBABILITIES, build_block_lobes

import emtn
from emtn.core.findings import MASS, PNEUMOTHORAX
from emtn.core.label_map import LabelMap
from emtn.core.tissues import TISSUES
from emtn.core.user_findings import describe_user_findings
from emtn.inference.prediction import Prediction
from emtn.measurements.measurement import measure

SLICES, ROWS, COLUMNS = np.indices((24, 192, 192), sparse=True)
IS_LEFT = COLUMNS >= 96


@pytest.fixture
def measure_labels(chest, analysis, monkeypatch):
    """Measure the phantom with the model's tissue mask and findings replaced."""
    monkeypatch.setattr(
        "emtn.measurements.mask_preparation.detect_central_airways", lambda *_: None
    )

    def run_measure(labels, predicted=None, **options):
        maps = {
            spec: LabelMap(values.astype(np.uint8), chest.grid, (spec.segment,))
            for spec, values in (predicted or {}).items()
        }
        probabilities = np.array(POSITIVE_PROBABILITIES)
        prediction = replace(analysis.context.prediction, class_probabilities=probabilities)
        with patch.multiple(
            Prediction,
            label_map=LabelMap(labels.astype(np.uint8), chest.grid, TISSUES),
            findings=tuple(maps),
            get_finding_map=lambda self, spec: maps.get(spec),
            has_finding=lambda self, spec: spec in maps,
        ):
            return measure(chest, prediction, **options)

    return run_measure


@pytest.fixture(scope="module")
def tumour(truth):
    region = (abs(SLICES - 15) < 2) & (np.hypot(ROWS - 95, COLUMNS - 55) < 9)
    assert truth[region].all()
    return region


def test_focal_lesion_is_opacity_but_not_infection(measure_labels, truth, tumour):
    result = measure_labels(np.where(tumour, 3, truth > 0), {MASS: tumour})
    assert result.opacity_percent == pytest.approx(100 * tumour.sum() / (truth > 0).sum())
    regions = [result, *result.sides.values(), *result.lobes.values()]
    assert {region.infection_rate_percent for region in regions} == {0}
    assert (result.severity, result.ct_severity_score, result.lesion_count) == ("none", 0, 1)


def test_infection_rate_is_unchanged_by_a_focal_lesion(measure_labels, truth, tumour):
    labels = np.where(IS_LEFT, truth, truth > 0)
    expected, actual = measure_labels(labels), measure_labels(labels + 2 * tumour, {MASS: tumour})
    assert actual.infection_rate_percent == pytest.approx(expected.infection_rate_percent)
    assert actual.ct_severity_score == expected.ct_severity_score > 0


def test_supplied_focal_lesion_is_added_to_the_predicted_mask(measure_labels, truth, tumour):
    result = measure_labels(truth > 0, label_maps={"focal": tumour})
    assert [lesion.focal for lesion in result.lesions] == [True]
    np.testing.assert_array_equal(result.label_maps["lesions"].array, tumour)


def test_erased_focal_lesion_counts_as_infection(measure_labels, truth, tumour):
    labels = np.where(tumour, 3, truth > 0)
    result = measure_labels(labels, {MASS: tumour}, label_maps={"focal": 0 * tumour})
    assert result.infection_rate_percent == result.opacity_percent > 0


def test_pneumothorax_is_measured_by_side(measure_labels, truth, voxel_ml):
    air = (truth > 0) & (COLUMNS < 45)
    result = measure_labels((truth > 0) & ~air, {PNEUMOTHORAX: air})
    expected_ml = air.sum() * voxel_ml
    actual = [region.pneumothorax_ml for region in (result, *result.sides.values())]
    assert actual == pytest.approx([expected_ml, expected_ml, 0])
    assert "pneumothorax" in result.diagnosis.headline.lower()


def test_finding_that_the_model_lacks_is_null(measure_labels, truth):
    result = measure_labels(truth)
    assert result.pneumothorax_ml is result.sides["left"].effusion_ml is None
    assert "pneumothorax" not in result.label_maps


def test_supplied_effusion_overrides_the_predicted_lung(measure_labels, truth, voxel_ml):
    effusion = (truth > 0) & IS_LEFT & (ROWS > 125)
    result = measure_labels(truth, label_maps={"effusion": effusion})
    assert result.sides["left"].effusion_ml == pytest.approx(effusion.sum() * voxel_ml)
    np.testing.assert_array_equal(result.mask, truth * ~effusion)


def test_supplied_effusion_overrides_a_supplied_mask(measure_labels, truth, voxel_ml):
    effusion = (truth > 0) & (ROWS > 125)
    result = measure_labels(truth > 0, mask=truth, label_maps={"effusion": effusion})
    assert result.effusion_ml == pytest.approx(effusion.sum() * voxel_ml)
    assert "mask_overridden" in [notice.code for notice in result.notices]


@pytest.mark.parametrize(
    ("findings", "message"),
    [
        ({"fluid": np.zeros((24, 192, 192))}, "name 'fluid'"),
        ({"effusion": np.zeros((2, 2, 2))}, r"shape is \(2, 2, 2\)"),
        ({"effusion": np.ones((24, 192, 192))}, "whole lung"),
    ],
)
def test_invalid_supplied_finding_is_rejected(measure_labels, truth, findings, message):
    with pytest.raises(emtn.InputError, match=message):
        measure_labels(truth, label_maps=findings)


def test_user_class_is_measured_by_side_and_lobe(measure_labels, truth, voxel_ml):
    spec = describe_user_findings(["honeycombing"])[0].spec
    region, lobes = (truth > 1) & IS_LEFT, build_block_lobes(truth)
    finding = measure_labels(truth, {spec: region}, lobes=lobes).findings["honeycombing"]
    assert finding.volume_ml == pytest.approx(region.sum() * voxel_ml)
    assert finding.sides["right"].volume_ml == 0
    expected_percent = 100 * region[lobes == 2].mean()
    assert finding.lobes["left_lower"].percent_of_lung == pytest.approx(expected_percent)


def test_user_class_outside_the_lung_counts_for_its_side_but_no_lobe(measure_labels, truth):
    spec = describe_user_findings(["plaque"])[0].spec
    region = (truth == 0) & (COLUMNS > 140)
    result = measure_labels(truth, {spec: region}, lobes=build_block_lobes(truth))
    finding = result.findings["plaque"]
    assert finding.volume_ml == finding.sides["left"].volume_ml > 0
    assert [lobe.volume_ml for lobe in finding.lobes.values()] == [0] * 5


@pytest.mark.slow
def test_absent_lung_is_null_everywhere(measure_labels, truth, tmp_path):
    labels = truth * ~IS_LEFT
    result = measure_labels(labels, lobes=build_block_lobes(labels))
    emtn.Analysis(**vars(result)).save(tmp_path, write="json,mask,lobes,report")
    for region in (loaded := emtn.load(tmp_path), loaded.density):
        assert region.sides["left"] is region.lobes["left_upper"] is None
        assert region.sides["right"] and region.lobes["right_upper"]
    assert emtn.compare(result, result).change.sides["left"] is None


def test_effusion_in_place_of_an_absent_lung_is_not_put_on_the_other_side(measure_labels, truth):
    result = measure_labels(truth * ~IS_LEFT, label_maps={"effusion": (truth > 0) & IS_LEFT})
    assert result.effusion_ml > 1000 and result.sides["right"].effusion_ml == 0


def test_side_map_is_numbered_as_lungmask(measure_labels, truth):
    side_map = measure_labels(truth).label_maps["sides"]
    np.testing.assert_array_equal(side_map.array, (truth > 0) * (1 + IS_LEFT))


def test_deferred_slices_equal_the_volumes_after_pickling(measure_labels, truth):
    for label_map in pickle.loads(pickle.dumps(measure_labels(truth).label_maps)).values():
        planes = [label_map.get_axial_slice(index) for index in range(len(truth))]
        np.testing.assert_array_equal(planes, label_map.axial)


def test_data_frame_of_lobes_has_a_row_for_each_lobe(analysis):
    table = pd.DataFrame(analysis.lobes)
    assert table.columns[0] == "lobe"
    expected = {key: lobe.opacity_percent for key, lobe in analysis.lobes.items()}
    assert table.set_index("lobe").opacity_percent.to_dict() == expected
    assert table.ggo_ml.sum() == pytest.approx(analysis.volumes_ml["ggo"])
    assert table.mean_hu.dtype == float
