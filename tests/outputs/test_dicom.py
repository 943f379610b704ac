import io
import json
import socket
import subprocess
import time
import urllib.request
import warnings
from dataclasses import replace

import cv2
import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from builders import (
    STUDY_UID,
    build_enhanced_dataset,
    build_slice_datasets,
    require_program,
    run_emtn,
    save_datasets,
    write_volume,
)
from outputs.dicom_readers import (
    ALL_WRITERS,
    assert_valid_dicom,
    find_children,
    rasterize_contours,
    rasterize_polygon,
    rasterize_seg,
    read_with_dcmqi,
    render_datasets,
)
from pydicom import config, uid

import emtn
from emtn.core.findings import EFFUSION
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.lobes import LOBES
from emtn.core.tissues import TISSUES
from emtn.outputs.dicom.contours import trace_polygons
from emtn.outputs.dicom.objects import render_dicom_files
from emtn.outputs.dicom.origin import is_made_by_emtn
from emtn.outputs.dicom.sources import SourceSeries

GEOMETRIES = [
    *("plain", "prone", "transposed", "oblique", "tilted", "uneven"),
    *("odd_size", "enhanced", "two_enhanced", "single_slice"),
]
DCMQI_GEOMETRIES = ("prone", "oblique", "uneven", "odd_size", "two_enhanced")  # none is sheared


def write_series_with_geometry(chest, geometry, directory):
    """Write the phantom as DICOM. Return the directory, its full grid and the written indices."""
    voxels, affine = chest.voxels, chest.grid.affine.copy()
    cos, sin = np.cos(0.25), np.sin(0.25)
    if geometry == "prone":
        voxels, affine = voxels[::-1, ::-1], np.diag([1, -1, -1, 1]) @ affine
    if geometry == "transposed":
        voxels, affine = voxels.transpose(0, 2, 1), affine[:, [1, 0, 2, 3]]
    if geometry == "oblique":
        affine[:2] = [[cos, -sin], [sin, cos]] @ affine[:2]
    if geometry in ("oblique", "tilted"):
        columns = slice(4 if geometry == "oblique" else 2)
        affine[1:3, columns] = [[cos, -sin], [sin, cos]] @ affine[1:3, columns]
    if geometry == "odd_size":  # The bit count of a frame is not a multiple of 8.
        voxels = voxels[:, :-1, :-3]
    grid = ImageGeometry(voxels.shape, affine)
    subsets = {"uneven": [*range(8), *range(8, 24, 2)], "single_slice": [9]}
    indices = subsets.get(geometry, list(range(24)))
    images = build_slice_datasets(replace(chest, voxels=voxels.copy(), grid=grid))
    images = [images[index] for index in np.random.default_rng(0).permutation(indices)]
    if frames := {"enhanced": [images], "two_enhanced": [images[:10], images[10:]]}.get(geometry):
        images = [build_enhanced_dataset(part) for part in frames]
    return save_datasets(images, directory), grid, indices


def add_effusion(result):
    array = np.zeros_like(result.mask)
    array[4:8, 160:170, 40:70] = result.mask[4:8, 160:170, 40:70] == 0
    label_map = LabelMap(array, result.label_map.grid, (EFFUSION.segment,))
    volume_ml = float(array.sum() * label_map.grid.voxel_ml[0])
    label_maps = result.label_maps | {"effusion": label_map}
    return replace(result, label_maps=label_maps, effusion_ml=volume_ml)


@pytest.fixture(scope="module")
def result(series):
    return emtn.analyze(series)


@pytest.fixture(scope="module")
def output_directory(result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dicom")
    result.save(directory, write=f"json,png,sc,{ALL_WRITERS}")
    return directory


@pytest.fixture(scope="module")
def report(output_directory):
    return pydicom.dcmread(output_directory / "sr.dcm")


@pytest.mark.slow
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_seg_and_contours_equal_mask_in_patient_space(chest, tmp_path, geometry):
    directory, grid, indices = write_series_with_geometry(chest, geometry, tmp_path / "in")
    result = emtn.analyze(directory)
    result.save(tmp_path, write=ALL_WRITERS)
    mask = rasterize_seg(tmp_path / "seg.dcm", grid)
    np.testing.assert_array_equal(grid.to_axial(mask[indices]), result.label_map.axial)
    np.testing.assert_array_equal(rasterize_contours(tmp_path / "rtstruct.dcm", grid), mask)
    assert_valid_dicom(tmp_path)
    if geometry in DCMQI_GEOMETRIES:
        arrays, _, _ = read_with_dcmqi(tmp_path, LabelMap(mask, grid, TISSUES).to_image())
        np.testing.assert_array_equal(arrays[0], mask)


@pytest.mark.parametrize("seed", range(12))
def test_polygons_rasterize_equally_by_centers_and_by_rounding(seed):
    noise = np.random.default_rng(seed).random((40, 50))
    mask = (cv2.blur(noise, (3, 3)) if seed % 2 else noise) > 0.35 + 0.015 * seed
    by_centers, by_rounding = np.zeros(mask.shape, int), np.zeros(mask.shape, np.uint8)
    for vertices in trace_polygons(mask):
        by_centers += rasterize_polygon(vertices, mask.shape)
        cv2.fillPoly(by_rounding, [np.rint(vertices).astype(np.int32)], 1)
    np.testing.assert_array_equal(by_centers, mask)
    np.testing.assert_array_equal(by_rounding, mask)


@pytest.mark.slow
def test_plastimatch_rasterizes_contours_to_mask(result, output_directory, tmp_path):
    sitk.WriteImage(result.label_map.to_image(), tmp_path / "grid.mha")
    arguments = ["--input", output_directory / "rtstruct.dcm", "--fixed", "grid.mha"]
    command = [require_program("plastimatch"), "convert", *arguments, "--output-prefix", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    for value, name in enumerate(("Lung without lesion", "GGO", "Consolidation"), 1):
        mask = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out" / f"{name}.mha"))
        np.testing.assert_array_equal(mask > 0, result.mask == value)


@pytest.fixture(scope="module")
def effusion_result(result):
    return add_effusion(result)


@pytest.fixture(scope="module")
def slicer_rows(effusion_result, tmp_path_factory):
    """The rows of Slicer's table by label: the segment, its mask and its measurement group."""
    effusion_result.save(directory := tmp_path_factory.mktemp("slicer"), write=ALL_WRITERS)
    assert_valid_dicom(directory)
    arrays, layers, groups = read_with_dcmqi(directory, effusion_result.label_map.to_image())
    segments = [
        (segment, array == segment["labelID"])
        for layer, array in zip(layers, arrays, strict=True)
        for segment in layer
    ]
    return {
        segment["SegmentLabel"]: (segment, mask, group)
        for (segment, mask), group in zip(segments, groups, strict=True)
    }


@pytest.mark.slow
def test_slicer_groups_are_in_segment_order(slicer_rows):
    for segment, _, group in slicer_rows.values():
        assert group["ReferencedSegment"] == segment["labelID"]
        assert group["TrackingUniqueIdentifier"] == segment["TrackingUniqueIdentifier"]


def test_slicer_columns_are_a_prefix_of_the_first_group(slicer_rows):
    headings = [
        [item["quantity"]["CodeMeaning"] for item in group["measurementItems"]]
        for _, _, group in slicer_rows.values()
    ]
    assert all(row and row == headings[0][: len(row)] for row in headings)


def test_slicer_volumes_equal_segment_volumes(slicer_rows, result):
    for _, mask, group in slicer_rows.values():
        expected = mask.sum() * result.label_map.grid.voxel_ml[0]
        assert float(group["measurementItems"][0]["value"]) == pytest.approx(expected, abs=0.01)


def test_slicer_segments_equal_label_maps(slicer_rows, effusion_result):
    np.testing.assert_array_equal(
        slicer_rows["Effusion"][1], effusion_result.label_maps["effusion"]
    )
    for lobe in LOBES:
        expected = effusion_result.lobe_map.where(lobe.key)
        np.testing.assert_array_equal(slicer_rows[lobe.name][1], expected)


def test_slicer_scores_are_in_third_column(slicer_rows, result):
    names = ["Lung without lesion", *(lobe.name for lobe in LOBES)]
    scores = [float(slicer_rows[name][2]["measurementItems"][2]["value"]) for name in names]
    assert scores == [result.ct_severity_score, *(lobe.score for lobe in result.lobes.values())]


def test_slicer_lobes_have_laterality(slicer_rows):
    keyword = "SegmentedPropertyTypeModifierCodeSequence"
    sides = [slicer_rows[lobe.name][0][keyword]["CodeMeaning"] for lobe in LOBES]
    assert sides == ["Left"] * 2 + ["Right"] * 3


def test_slicer_colors_equal_class_colors(slicer_rows):
    for description in (*TISSUES, EFFUSION.segment, *LOBES):
        segment = slicer_rows[description.name.replace("Lung", "Lung without lesion")][0]
        assert segment["recommendedDisplayRGBValue"] == pytest.approx(description.colour, abs=2)


def test_report_is_comprehensive_sr(report):
    assert report.SOPClassUID == uid.ComprehensiveSRStorage


def test_image_library_lists_each_source_image(report):
    (library,) = find_children(find_children(report, "Image Library")[0], "Image Library Group")
    assert len(library.ContentSequence) == 24


def test_each_group_number_has_a_child_for_ohif(report):
    groups = find_children(report, "Imaging Measurements")[0].ContentSequence
    numbers = [item for g in groups for item in g.ContentSequence if item.ValueType == "NUM"]
    assert numbers and all(item.ContentSequence for item in numbers)


def test_highdicom_reads_mask(result, output_directory):
    seg = highdicom.seg.segread(output_directory / "seg.dcm")
    assert seg.StudyInstanceUID == STUDY_UID
    source = SourceSeries.from_scan(result.context.scan)
    mask = seg.get_pixels_by_source_instance(
        [source_slice.instance.instance_uid for source_slice in source.slices],
        segment_numbers=[1, 2, 3],
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    np.testing.assert_array_equal(mask, result.mask)


def test_highdicom_reads_measurement_groups(result, output_directory):
    report = highdicom.sr.srread(output_directory / "sr.dcm")
    assert report.StudyInstanceUID == STUDY_UID
    lung, ggo, *_ = report.content.get_volumetric_roi_measurement_groups()
    rate = lung.get_measurements()[1].value
    assert rate == pytest.approx(result.infection_rate_percent, abs=1e-3)
    assert ggo.finding_type.value == "112120"


def test_derived_volumes_equal_result(result, report):
    volumes = find_children(find_children(report, "Derived Imaging Measurements")[0], "Volume")
    regions = (result, result.sides["right"], result.sides["left"])
    assert [item.MeasuredValueSequence[0].NumericValue for item in volumes[:9]] == pytest.approx(
        [volume_ml for region in regions for volume_ml in region.volumes_ml.values()], abs=0.01
    )


def test_evaluations_have_headline_and_severity(result, report):
    (evaluations,) = find_children(report, "Qualitative Evaluations")
    assert find_children(evaluations, "Conclusion")[0].TextValue == result.diagnosis.headline
    code = find_children(evaluations, "Severity")[0].ConceptCodeSequence[0].CodeValue
    expected_codes = {"mild": "255604002", "intermediate": "6736007", "severe": "24484000"}
    assert code == expected_codes[result.severity]


@pytest.mark.slow
def test_empty_segment_keeps_its_number_and_has_no_group(series, result):
    mask = np.where(result.mask == 2, 1, result.mask)
    (seg, report, contours), notices = render_datasets(emtn.analyze(series, mask=mask))
    labels = [segment.SegmentLabel for segment in seg.SegmentSequence]
    assert labels[1:3] == ["GGO", "Consolidation"]
    groups = find_children(report, "Imaging Measurements")[0].ContentSequence
    assert len(groups) == len(labels) - 1
    expected_names = [name for name in labels if name not in ("GGO", "Vessels", "Emphysema")]
    assert [roi.ROIName for roi in contours.StructureSetROISequence] == expected_names
    assert [notice.code for notice in notices] == ["empty_segment"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sop_class", [uid.LegacyConvertedEnhancedCTImageStorage, uid.SecondaryCaptureImageStorage]
)
def test_references_use_each_images_class_and_series(chest, tmp_path, sop_class):
    images = build_slice_datasets(chest, SOPClassUID=sop_class)
    if sop_class == uid.SecondaryCaptureImageStorage:
        for image in images:  # Some anonymizers assign a series UID per image.
            image.SeriesInstanceUID = uid.generate_uid()
    else:
        images = [build_enhanced_dataset(images)]
        images[0].SOPClassUID = images[0].file_meta.MediaStorageSOPClassUID = sop_class
    (seg, report, contours), _ = render_datasets(emtn.analyze(save_datasets(images, tmp_path)))
    expected = {(image.SeriesInstanceUID, sop_class, image.SOPInstanceUID) for image in images}
    study = contours.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    evidence = report.CurrentRequestedProcedureEvidenceSequence[0]
    for series_items, keyword in (
        (seg.ReferencedSeriesSequence, "ReferencedInstanceSequence"),
        (evidence.ReferencedSeriesSequence[:-1], "ReferencedSOPSequence"),
        (study.RTReferencedSeriesSequence, "ContourImageSequence"),
    ):
        assert expected == {
            (series.SeriesInstanceUID, item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID)
            for series in series_items
            for item in series[keyword]
        }
    derivation = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
    assert derivation.SourceImageSequence[0].ReferencedSOPClassUID == sop_class


@pytest.mark.slow
def test_invalid_patient_tags_are_copied_or_reported_without_values(chest, tmp_path, capfd):
    tags = {"AccessionNumber": "A" * 24, "PatientName": "Müller Secretname", "PatientID": "7" * 70}
    with config.disable_value_validation():
        images = build_slice_datasets(
            chest, SpecificCharacterSet="ISO_IR 100", StudyDate="May", **tags
        )
        result = emtn.analyze(save_datasets(images, tmp_path))
    with warnings.catch_warnings(action="error"):
        files, (copied, dropped) = render_dicom_files(result, ALL_WRITERS.split(","))
    assert "AccessionNumber" in copied.message and "StudyDate" in dropped.message
    assert "Secret" not in str((copied, dropped, capfd.readouterr()))
    with config.disable_value_validation():
        for dataset in (pydicom.dcmread(io.BytesIO(content)) for content in files.values()):
            assert {key: dataset.get(key) for key in tags} == tags and not dataset.StudyDate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 192", "Müller^Jörg"),
        ("ISO_IR 144", "Иванов^Иван"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
    ],
)
def test_patient_name_decodes_unchanged(chest, tmp_path, character_set, name):
    images = build_slice_datasets(chest, SpecificCharacterSet=character_set, PatientName=name)
    (report,), _ = render_datasets(emtn.analyze(save_datasets(images, tmp_path)), "sr")
    assert report.PatientName == name


def render_uids(result, seed):
    datasets, _ = render_datasets(result, seed=seed)
    return {item.get(key) for item in datasets for key in ("SOPInstanceUID", "SeriesInstanceUID")}


@pytest.mark.slow
def test_seed_determines_uids(series, result):
    uids = render_uids(result, "job")
    assert len(uids) == 2 * len(ALL_WRITERS.split(","))
    assert uids == render_uids(emtn.analyze(series), "job")


@pytest.mark.slow
def test_uids_change_with_seed_and_mask(series, result):
    corrected = emtn.analyze(series, mask=result.mask.clip(0, 2))
    other_uids = render_uids(result, "other") | render_uids(corrected, "job")
    assert not render_uids(result, "job") & other_uids


@pytest.mark.slow
def test_uids_are_random_without_seed(result):
    assert not render_uids(result, None) & render_uids(result, None)


@pytest.mark.slow
def test_secondary_capture_equals_overview(output_directory):
    image = sitk.GetArrayFromImage(sitk.ReadImage(output_directory / "sc.dcm"))[0]
    np.testing.assert_array_equal(image, cv2.imread(output_directory / "overview.png")[..., ::-1])
    assert_valid_dicom(output_directory)


@pytest.mark.parametrize("name", ["seg", "sr", "rtstruct", "sc"])
def test_is_made_by_emtn_accepts_each_output(output_directory, name):
    assert is_made_by_emtn(pydicom.dcmread(output_directory / f"{name}.dcm"))


@pytest.mark.parametrize(
    "tags", [{}, {"Manufacturer": "emtn"}, {"Manufacturer": "GE", "ManufacturerModelName": "emtn"}]
)
def test_is_made_by_emtn_rejects_other_objects(series, tags):
    image = pydicom.dcmread(series / "0.dcm")
    image.update(tags)
    assert not is_made_by_emtn(image)


@pytest.mark.slow
def test_invalid_source_uids_are_substituted(shared_scans, tmp_path):
    result = emtn.analyze(shared_scans / "normal")
    with pytest.warns(emtn.EmtnWarning, match="valid substitutes"):
        saved = result.save(tmp_path, write="json,seg,sr")
    assert [notice.code for notice in saved.notices] == ["substituted_uids"]
    mask = rasterize_seg(tmp_path / "seg.dcm", result.label_map.grid)
    np.testing.assert_array_equal(mask, result.mask)
    assert "valid substitutes" in (tmp_path / "result.json").read_text()
    assert_valid_dicom(tmp_path)


@pytest.mark.slow
def test_analyze_prints_substituted_uid_notice(shared_scans, tmp_path):
    process = run_emtn("analyze", shared_scans / "normal", "-o", tmp_path, "--write", "sr")
    assert "valid substitutes" in " ".join(process.stdout.split())


@pytest.mark.slow
def test_batch_summary_has_substituted_uid_notice(shared_scans, tmp_path):
    run_emtn("batch", shared_scans / "normal", "-o", tmp_path, "--write", "sr")
    assert "valid substitutes" in (tmp_path / "summary.csv").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # from writing the invalid source files
def test_batch_writes_identifiers_to_objects_but_not_to_terminal(chest, tmp_path):
    # pydicom would quote each of these values in a warning.
    invalid_tags = {"PatientName": "Secretname Müller", "PatientBirthDate": "1961-02-03"}
    for index in range(4):
        images = build_slice_datasets(chest)[6:12]
        for image in images:
            image.SpecificCharacterSet, image.PatientID = "ISO_IR 100", f"SECRET-{index}"
            image.update(invalid_tags)
        save_datasets(images, tmp_path / f"in/{index}")
    process = run_emtn("batch", tmp_path / "in", "-o", tmp_path / "out", "--write", "json,seg,sr")
    assert (process.returncode, process.stderr) == (0, "")
    assert "secret" not in process.stdout.lower()
    datasets = [pydicom.dcmread(path) for path in (tmp_path / "out").glob("*/*.dcm")]
    assert {(str(dataset.PatientName), dataset.PatientID) for dataset in datasets} == {
        (invalid_tags["PatientName"], f"SECRET-{index}") for index in range(4)
    }


@pytest.mark.slow
def test_non_dicom_input_is_rejected_before_analysis(chest, tmp_path):
    path = write_volume(chest, tmp_path / "a.nii")
    process = run_emtn("analyze", path, "-o", tmp_path / "out", "--write", "json,seg")
    assert process.returncode == 1 and "need DICOM input" in process.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_orthanc_stores_seg_and_sr_in_source_study(series, output_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"HttpPort": port, "DicomServerEnabled": False, "RemoteAccessAllowed": False}
    settings_path = tmp_path / "orthanc.json"
    settings_path.write_text(json.dumps(settings | {"StorageDirectory": str(tmp_path)}))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(path, body=None):
        with opener.open(f"http://127.0.0.1:{port}/{path}", body, timeout=20) as response:
            return json.load(response)

    process = subprocess.Popen(
        [require_program("Orthanc"), settings_path], stderr=subprocess.DEVNULL
    )
    try:
        for _ in range(200):
            try:
                send_request("system")
                break
            except OSError:
                time.sleep(0.1)
        paths = [series / "0.dcm", output_directory / "seg.dcm", output_directory / "sr.dcm"]
        statuses = [send_request("instances", path.read_bytes())["Status"] for path in paths]
        assert statuses == ["Success"] * 3
        (study,) = send_request("studies?expand")
        assert len(study["Series"]) == 3
    finally:
        process.terminate()
        process.wait()
