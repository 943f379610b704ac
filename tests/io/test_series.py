"""Grouping, merging and selection of DICOM series."""

import copy
import pickle
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from builders import (
    assert_reads_as,
    build_dataset,
    build_enhanced_dataset,
    build_slice_datasets,
    format_decimal_strings,
    get_notice_codes,
    save_datasets,
    set_pixels,
    write_series,
    zip_directory,
)
from pydicom import uid

import emtn
from emtn import InputError
from emtn.io.listing import get_input_signatures
from emtn.io.reader import read_scan


def set_tags(images, **tags):
    for image in images:
        image.update(build_dataset(**tags))
    return images


def assign_new_series_uid(images, **tags):
    return set_tags(images, SeriesInstanceUID=uid.generate_uid(), **tags)


@pytest.mark.parametrize("seed", range(12))
def test_series_split_at_random_slices_is_merged(small_chest, tmp_path, seed):
    rng, images = np.random.default_rng(seed), build_slice_datasets(small_chest)
    for split in sorted(rng.choice(range(1, 16), rng.integers(1, 4), replace=False)):
        assign_new_series_uid(images[split:])
    scan = assert_reads_as(
        save_datasets([images[n] for n in rng.permutation(16)], tmp_path), small_chest
    )
    assert get_notice_codes(scan) == ["joined_series"]


@pytest.mark.parametrize(
    "tags", [{"SeriesNumber": 3}, {"SeriesNumber": 3, "ConvolutionKernel": "B70f"}]
)
@pytest.mark.parametrize("overlap", [0, 1, 3])
def test_series_that_meet_within_lungs_are_merged(small_chest, tmp_path, tags, overlap):
    second_pass = replace(small_chest, voxels=small_chest.voxels.copy())
    second_pass.voxels[8 - overlap : 8, 0, 0] += 1
    save_datasets(
        set_tags(build_slice_datasets(small_chest)[:8], AcquisitionNumber=2), tmp_path / "lower"
    )
    save_datasets(build_slice_datasets(second_pass, **tags)[8 - overlap :], tmp_path / "upper")
    for selector in (None, "2", "3", "2+3"):
        scan = read_scan(tmp_path, series=selector)
        np.testing.assert_array_equal(scan.voxels[:, 1:], small_chest.voxels[:, 1:])
        assert ("overlapping_slices" in get_notice_codes(scan)) == bool(overlap)


def test_parts_of_two_reconstructions_are_merged_by_kernel(small_chest, tmp_path):
    for name, kernel, scan in (
        ("a", "B70f", small_chest),
        ("b", "B30f", replace(small_chest, voxels=small_chest.voxels + 3)),
    ):
        images = build_slice_datasets(scan, ConvolutionKernel=kernel, SeriesNumber=ord(name))
        assign_new_series_uid(images[8:], SeriesNumber=ord(name) + 10)
        save_datasets(images, tmp_path / name)
    assert_reads_as(tmp_path, small_chest, series="97")


def test_complete_chest_is_not_merged_with_abdomen(small_chest, tmp_path):
    write_series(small_chest, tmp_path / "chest")
    abdomen = build_slice_datasets(
        replace(small_chest, voxels=small_chest.voxels[:1].repeat(16, 0)), SeriesNumber=3
    )
    for image in abdomen:
        image.ImagePositionPatient[2] = f"{image.ImagePositionPatient[2] - 290:.4f}"
    save_datasets(abdomen, tmp_path / "abdomen")
    assert_reads_as(tmp_path, small_chest)


def test_overlapping_acquisitions_keep_the_longer_one(small_chest, tmp_path):
    images = build_slice_datasets(small_chest, AcquisitionNumber=1)
    set_tags(images[10:], AcquisitionNumber=2)
    repeat = set_tags([copy.deepcopy(images[9])], AcquisitionNumber=2)
    set_pixels(repeat[0], repeat[0].pixel_array + 5)
    scan = assert_reads_as(save_datasets(repeat + images, tmp_path), small_chest)
    assert get_notice_codes(scan) == ["overlapping_slices"]


@pytest.mark.parametrize("part", [slice(12, None), slice(12), slice(8, 14)])
@pytest.mark.parametrize(("scale", "size"), [(1.2, 192), (0.96, 192), (0.75, 256), (1, 192)])
def test_changing_field_of_view_is_resampled_to_one_grid(
    chest, analysis, tmp_path, part, scale, size
):
    import cv2

    images, pixel = build_slice_datasets(chest), chest.grid.spacing[0]
    first = (191 - scale * (size - 1)) / 2 + 3  # in the chest's pixels
    for image in images[part]:
        warp = np.array([[scale, 0, first], [0, scale, first]])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        set_pixels(image, cv2.warpAffine(image.pixel_array, warp, (size, size), flags=flags))
        image.PixelSpacing = format_decimal_strings([scale * pixel] * 2)
        origin = np.add(image.ImagePositionPatient, [first * pixel, first * pixel, 0])
        image.ImagePositionPatient = format_decimal_strings(origin)
    scan = read_scan(save_datasets(images, tmp_path))
    assert len(scan.voxels) == 24 and get_notice_codes(scan) == ["resampled_slices"]

    def measure_lungs(source):
        """Return each slice's lung area in mm² and centroid in mm."""
        rows, columns = np.indices(source.voxels.shape[1:])
        x, y = (
            source.grid.affine[n, 3] + source.grid.spacing[n] * i
            for n, i in enumerate((columns, rows))
        )
        is_lung = (source.voxels[5:20] < -400) & ((x / 150) ** 2 + (y / 105) ** 2 < 1)
        areas = is_lung.sum(axis=(1, 2))
        return areas * source.grid.spacing[0] ** 2, [
            (is_lung * a).sum(axis=(1, 2)) / areas for a in (x, y)
        ]

    np.testing.assert_allclose(measure_lungs(scan)[0], measure_lungs(chest)[0], rtol=0.02)
    np.testing.assert_allclose(measure_lungs(scan)[1], measure_lungs(chest)[1], atol=0.8)
    if part.start == 12 and scale == 1.2:
        lung = emtn.analyze(scan).volumes_ml["lung"]
        assert lung == pytest.approx(analysis.volumes_ml["lung"], rel=0.005)


@pytest.mark.parametrize("name", [".CT..0003.{}.IMA", "._CT_{}", ".{}.dcm", "..{}"])
def test_dicom_files_with_leading_dot_are_read(small_chest, tmp_path, name):
    save_datasets(build_slice_datasets(small_chest), tmp_path / "export/.20200101", name)
    (tmp_path / "export/.20200101/._0.dcm").write_bytes(b"\0\5\x16\7" + bytes(200))
    write_series(small_chest, tmp_path / "export/.Trash-1000", PatientID="OTHER")
    assert_reads_as(tmp_path / "export", small_chest)
    assert_reads_as(zip_directory(tmp_path / "export"), small_chest)


def test_unrelated_objects_do_not_block_the_ct_series(small_chest, tmp_path):
    write_series(small_chest, tmp_path)
    radiograph, protocol, capture, broken, truncated = (
        build_slice_datasets(small_chest)[8] for _ in range(5)
    )
    set_pixels(radiograph, np.zeros((4200, 8), "u2"))
    set_tags([radiograph], Modality="CR", SOPClassUID=uid.ComputedRadiographyImageStorage)
    set_tags([protocol], Modality="CTPROTOCOL", SOPClassUID=uid.CTPerformedProcedureProtocolStorage)
    del protocol[0x00280000:]
    set_tags([capture], SOPClassUID=uid.SecondaryCaptureImageStorage, StudyInstanceUID="1.2.3")
    del capture.ImagePositionPatient
    set_tags([broken, truncated], SeriesNumber=9)
    broken.PixelData = broken.PixelData[:100]
    save_datasets([radiograph, protocol, capture, broken, truncated], tmp_path, "other{}.dcm")
    data = (tmp_path / "other4.dcm").read_bytes()
    (tmp_path / "other4.dcm").write_bytes(data[: data.index(b"\x28\0\x10\0")])
    (tmp_path / "report.dcm").write_bytes(b"%PDF" * 99)
    for phase in range(2):
        phase_scan = replace(small_chest, voxels=small_chest.voxels + phase)
        write_series(
            phase_scan, tmp_path / f"4d/{phase}", SeriesInstanceUID="1.2.4", SeriesNumber=1
        )
    assert get_notice_codes(assert_reads_as(tmp_path, small_chest)) == ["unreadable_files"]


def test_short_series_does_not_replace_unreadable_chest(small_chest, tmp_path):
    for phase in range(2):
        phase_scan = replace(small_chest, voxels=small_chest.voxels + phase)
        write_series(phase_scan, tmp_path / str(phase), SeriesInstanceUID="1.2.4")
    save_datasets(build_slice_datasets(small_chest, SeriesNumber=7)[8:10], tmp_path / "timing")
    with pytest.raises(InputError, match=r"longest series, 2, is 4D.*--series 7"):
        read_scan(tmp_path)
    assert len(read_scan(tmp_path, series="7").voxels) == 2


def test_slice_replaced_by_non_dicom_file_is_rejected(small_chest, tmp_path):
    (write_series(small_chest, tmp_path) / "7.dcm").write_bytes(b"<html>" * 99)
    with pytest.raises(InputError, match=r"7\.dcm"):
        read_scan(tmp_path)


def test_dicomdir_resolves_to_its_directory(small_chest, tmp_path):
    write_series(small_chest, tmp_path / "disc/DICOM")
    index = build_dataset(SOPClassUID=uid.MediaStorageDirectoryStorage, SOPInstanceUID="1.2")
    index.save_as(tmp_path / "disc/DICOMDIR", enforce_file_format=True, implicit_vr=True)
    assert assert_reads_as(tmp_path / "disc/DICOMDIR", small_chest).name == "disc"
    assert len(get_input_signatures(tmp_path / "disc/DICOMDIR")) == 17


@pytest.mark.parametrize("tag", ["SpacingBetweenSlices", "SliceLocationVector"])
def test_frames_without_functional_groups_have_slice_spacing(small_chest, tmp_path, tag):
    multi_frame, spacing = build_slice_datasets(small_chest)[0], small_chest.grid.spacing[2]
    set_pixels(multi_frame, small_chest.voxels + 1024)
    setattr(
        multi_frame,
        tag,
        spacing
        if tag == "SpacingBetweenSlices"
        else format_decimal_strings(np.arange(16) * spacing),
    )
    scan = assert_reads_as(save_datasets([multi_frame], tmp_path), small_chest)
    np.testing.assert_allclose(scan.grid.affine, small_chest.grid.affine, atol=1e-4)


def test_each_selector_in_error_message_selects_one_scan(small_chest, tmp_path):
    for n, (date, description) in enumerate(
        (("20210301", "Follow-up Secretname"), ("20200301", "Admission"))
    ):
        scan = replace(small_chest, voxels=small_chest.voxels + n)
        tags = {"StudyInstanceUID": f"1.2.{n}", "StudyDate": date, "StudyDescription": description}
        write_series(scan, tmp_path / str(n), **tags)
    with pytest.raises(InputError) as error:
        read_scan(tmp_path)
    message = str(error.value)
    assert re.search(
        r"study-1 \('Admission', series 2a .*study-2 \('Follow-up \*', series 2b", message
    )
    for selector, offset in (("study-1", 1), ("2a", 1), ("study-2", 0), ("2b", 0)):
        np.testing.assert_array_equal(
            read_scan(tmp_path, series=selector).voxels, small_chest.voxels + offset
        )


def test_invalid_identifiers_emit_no_warning(small_chest, tmp_path):
    for file in write_series(small_chest, tmp_path, SpecificCharacterSet="ISO_IR 192").iterdir():
        data = file.read_bytes().replace(b"Secretname^Test", b"Secr\xe9t^^^^^^^=\xff")
        file.write_bytes(data.replace(b"19610203", b"3/2/1961").replace(b"1.2.826", b"x.2.826"))
    with warnings.catch_warnings(action="error"):
        assert assert_reads_as(tmp_path, small_chest).acquisition.patient_name.startswith("Secr")


@pytest.mark.parametrize("multi_frame", [False, True])
def test_zipped_scan_pickles_without_identifiers_in_repr(small_chest, tmp_path, multi_frame):
    images = build_slice_datasets(
        small_chest,
        SpecificCharacterSet="ISO_IR 192",
        PatientName="Sécret^Ω",
        ConvolutionKernel="B70f",
    )
    save_datasets([build_enhanced_dataset(images[::-1])] if multi_frame else images, tmp_path / "a")
    with warnings.catch_warnings(action="error"):
        scan = pickle.loads(
            pickle.dumps(assert_reads_as(zip_directory(tmp_path / "a"), small_chest))
        )
    acquisition = scan.acquisition
    assert (acquisition.kernel, acquisition.slice_thickness_mm, acquisition.patient_name) == (
        "B70f",
        1,
        "Sécret^Ω",
    )
    assert scan.series.header.PatientID == acquisition.patient_id == "SECRET-ID"
    assert "cret" not in (repr(scan) + repr(scan.series.frames)).lower()
