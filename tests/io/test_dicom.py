import shutil
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from builders import (
    PATIENT_TAGS,
    assert_reads_as,
    assert_same_grid,
    build_dataset,
    build_enhanced_dataset,
    build_slice_datasets,
    format_decimal_strings,
    require_program,
    run_emtn,
    save_datasets,
    set_pixels,
    write_series,
)
from pydicom import uid

import emtn
from emtn import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io import reader
from emtn.io.errors import MultipleStudiesError, NotAxialCtError
from emtn.io.reader import read_scan


@pytest.mark.slow
def test_export_with_unrelated_files_equals_clean_series(chest, tmp_path):
    images = build_slice_datasets(chest)
    shuffled = [images[n] for n in np.random.default_rng(0).permutation(len(images))]
    root = tmp_path / "病院 ü"
    save_datasets(shuffled[:10], root / "DICOM/A", "I{}")
    save_datasets(shuffled[10:], root / "DICOM/B", "I{}")
    save_datasets(shuffled[:3], root / "DICOM/B", "I{} copy")
    save_datasets(
        build_slice_datasets(chest, SeriesNumber=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[
            :2
        ],
        root / "scout",
    )
    write_series(
        chest, root / "coronal", SeriesNumber=7, ImageOrientationPatient=[1, 0, 0, 0, 0, -1]
    )
    for name, sop_class in (
        ("DOSE", uid.XRayRadiationDoseSRStorage),
        ("DICOMDIR", uid.MediaStorageDirectoryStorage),
    ):
        report = build_dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid())
        report.save_as(root / name, enforce_file_format=True, implicit_vr=True)
    for name in ("viewer.exe", "autorun.inf", "logo.png"):
        (root / name).write_bytes(b"MZ" * 200)
    assert "Series 2" in assert_reads_as(root, chest).series_choice
    assert_reads_as(tmp_path / shutil.make_archive(tmp_path / "export", "zip", root), chest)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless])
def test_rle_and_jpeg_ls_are_decoded(chest, tmp_path, syntax):
    images = build_slice_datasets(chest)
    for image in images:
        image.compress(syntax)
    assert_reads_as(save_datasets(images, tmp_path), chest)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["dcmcjpeg"], ["dcmconv", "+tb"], ["dcmconv", "+td"], ["dcmconv", "+ti", "-F"]]
)
def test_dcmtk_transfer_syntaxes_are_decoded(chest, series, tmp_path, command):
    for file in series.iterdir():
        subprocess.run(
            [require_program(command[0]), *command[1:], file, tmp_path / file.stem], check=True
        )
    assert_reads_as(tmp_path, chest)


def test_jpeg_2000_is_decoded(chest, tmp_path):
    import imagecodecs

    images = build_slice_datasets(chest)
    for image in images:
        data = imagecodecs.jpeg2k_encode(image.pixel_array, codecformat="j2k", reversible=True)
        image.PixelData = pydicom.encaps.encapsulate([data])
        image.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    assert_reads_as(save_datasets(images, tmp_path), chest)


@pytest.mark.parametrize("compressed", [False, True])
def test_rescale_is_applied_per_frame(chest, tmp_path, compressed):
    images = build_slice_datasets(chest)
    for n, (image, plane) in enumerate(zip(images, chest.voxels, strict=True)):
        image.RescaleSlope, image.RescaleIntercept = 1 / 2 ** (n % 3), -2000 - n
        set_pixels(image, ((plane + 2000 + n) * 2 ** (n % 3)).astype(np.uint16))
    assert_reads_as(save_datasets(images, tmp_path / "classic"), chest)
    multi_frame = build_enhanced_dataset(images[::-1])
    if compressed:
        multi_frame.compress(uid.RLELossless)
    assert_reads_as(save_datasets([multi_frame], tmp_path / "enhanced") / "0.dcm", chest)


def test_signed_12_bit_values_are_sign_extended(chest, tmp_path):
    images = build_slice_datasets(chest, RescaleIntercept=0)
    for image, plane in zip(images, chest.voxels, strict=True):
        set_pixels(image, plane & 0xFFF)
        image.BitsStored, image.HighBit = 12, 11
    assert_reads_as(save_datasets(images, tmp_path), chest)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [-2048, -3024])
def test_padding_does_not_change_measurements(chest, analysis, tmp_path, padding):
    rows, columns = np.indices(chest.voxels.shape[1:]) - 95.5
    voxels = np.where(np.hypot(rows, columns) > 96, np.int16(padding), chest.voxels)
    result = emtn.analyze(write_series(replace(chest, voxels=voxels), tmp_path))
    assert result.volumes_ml["lung"] == pytest.approx(analysis.volumes_ml["lung"], rel=0.005)
    assert result.infection_rate_percent == pytest.approx(analysis.infection_rate_percent, abs=0.1)


def test_series_without_tags_or_common_uid_is_grouped_by_directory(chest, tmp_path):
    images = build_slice_datasets(chest)
    for image in images:
        for keyword in (
            *PATIENT_TAGS,
            "SeriesNumber",
            "InstanceNumber",
            "ImageType",
            "SliceThickness",
        ):
            delattr(image, keyword)
        image.SeriesInstanceUID = uid.generate_uid()
    assert_reads_as(save_datasets(images, tmp_path), chest)


def test_prone_feet_first_series_has_same_axial_view(chest, tmp_path):
    prone = replace(
        chest,
        voxels=chest.voxels[::-1, ::-1],
        grid=ImageGeometry(chest.grid.shape, np.diag([1, -1, -1, 1]) @ chest.grid.affine),
    )
    assert_reads_as(write_series(prone, tmp_path), chest)


@pytest.mark.slow
def test_mask_geometry_matches_itk(series, tmp_path):
    emtn.analyze(series).save(tmp_path, write="mask")
    mask = sitk.ReadImage(tmp_path / "mask.nii.gz")
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))
    assert_same_grid(mask, image)
    assert sitk.GetArrayFromImage(image)[sitk.GetArrayFromImage(mask) == 1].mean() < -700


@pytest.mark.slow
def test_missing_slices_preserve_volume_and_are_reported(chest, truth, tmp_path):
    indices = [n for n in range(24) if n not in (9, 10)]
    images = build_slice_datasets(chest)
    result = emtn.analyze(
        save_datasets([images[n] for n in indices], tmp_path), mask=truth[indices]
    )
    expected_ml = (truth > 0).sum() * chest.grid.voxel_ml[0]
    assert result.volumes_ml["lung"] == pytest.approx(expected_ml, rel=0.005)
    assert any("36.2 mm after slice 8" in warning for warning in result.warnings)


@pytest.mark.slow
def test_gantry_tilt_scales_voxel_volume_by_cosine(chest, tmp_path):
    cosine, sine = np.cos(0.35), np.sin(0.35)
    tilt = format_decimal_strings([1, 0, 0, 0, cosine, sine])
    result = emtn.analyze(write_series(chest, tmp_path / "in", ImageOrientationPatient=tilt))
    np.testing.assert_allclose(
        result.label_map.grid.voxel_ml, chest.grid.voxel_ml * cosine, rtol=1e-4
    )
    result.save(tmp_path / "out", write="mask,seg")
    assert sitk.ReadImage(tmp_path / "out/mask.nii.gz").GetSize() == (192, 192, 24)
    remeasured = emtn.analyze(tmp_path / "in", mask=tmp_path / "out/mask.nii.gz")
    assert remeasured.volumes_ml == result.volumes_ml


def test_single_slice_has_pixel_spacing_and_its_thickness(chest, tmp_path):
    image = build_slice_datasets(chest, SliceThickness=2.5)[9]
    result = emtn.analyze(save_datasets([image], tmp_path) / "0.dcm")
    assert result.scan.spacing_mm == pytest.approx((1.875, 1.875, 2.5))
    assert result.volumes_ml["lung"] == pytest.approx((result.mask > 0).sum() * 1.875**2 * 0.0025)
    assert result.scan.partly_covered and result.infection_rate_percent > 5


def test_single_slice_without_thickness_has_no_spacing(small_chest, tmp_path):
    image = build_slice_datasets(small_chest, SliceThickness=None)[9]
    assert not read_scan(save_datasets([image], tmp_path)).grid.has_spacing


def test_thin_original_chest_series_is_selected_by_default(chest, tmp_path):
    write_series(chest, tmp_path / "thin", SeriesNumber=3)
    save_datasets(build_slice_datasets(chest, SeriesNumber=2)[::2], tmp_path / "thick")
    write_series(chest, tmp_path / "mip", SeriesNumber=1, ImageType=["DERIVED", "SECONDARY"])
    abdomen = replace(chest, voxels=chest.voxels[:1].repeat(40, axis=0))
    write_series(abdomen, tmp_path / "abdomen", SeriesNumber=4)
    assert assert_reads_as(tmp_path, chest).series_choice.startswith("Series 3 (24 images)")
    assert len(read_scan(tmp_path, series="2").voxels) == 12
    with pytest.raises(InputError, match=r"no series '9'; found .*4 \(40 images\)"):
        read_scan(tmp_path, series="9")


def test_two_patient_ids_are_rejected(chest, tmp_path):
    images = build_slice_datasets(chest)
    for image in images[12:]:
        image.PatientID = "OTHER"
    with pytest.raises(MultipleStudiesError, match=r"2 patients.*emtn batch") as error:
        read_scan(save_datasets(images, tmp_path))
    expected = [[str(tmp_path / f"{n}.dcm") for n in range(start, start + 12)] for start in (0, 12)]
    assert sorted(error.value.study_files.values()) == expected


@pytest.mark.parametrize(("modality", "name"), [("MR", "MR"), ("PT", "PET"), ("DX", "X-ray")])
def test_other_modality_is_rejected(chest, tmp_path, modality, name):
    with pytest.raises(NotAxialCtError, match=f"{name} .*not CT"):
        read_scan(write_series(chest, tmp_path, Modality=modality))


def test_4d_series_is_rejected(chest, tmp_path):
    second_phase = replace(chest, voxels=chest.voxels + 5)
    for name, scan in (("a", chest), ("b", second_phase)):
        write_series(scan, tmp_path / name, SeriesInstanceUID="1.2.3")
    with pytest.raises(InputError, match="4D"):
        read_scan(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("compressed", [False, True])
def test_file_truncated_at_any_offset_is_rejected(chest, tmp_path, compressed):
    images = build_slice_datasets(chest)[:3]
    if compressed:
        images[1].compress(uid.JPEGLSLossless)
    path = save_datasets(images, tmp_path) / "1.dcm"
    content = path.read_bytes()
    for length in [*range(0, 1300, 7), len(content) // 2, len(content) - 40]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"1\.dcm"):
            read_scan(tmp_path)


def test_corrupt_lossless_jpeg_is_rejected(series, tmp_path):
    path = tmp_path / "a.dcm"
    subprocess.run([require_program("dcmcjpeg"), series / "9.dcm", path], check=True)
    data = bytearray(path.read_bytes())
    data[6000:9000] = np.random.default_rng(0).integers(255, size=3000, dtype=np.uint8).tobytes()
    path.write_bytes(data)
    with pytest.raises(InputError, match="cannot be decoded"):
        read_scan(path)


def test_frame_count_limit_is_checked_from_header(chest, tmp_path):
    image = build_slice_datasets(chest)[0]
    image.NumberOfFrames = 5_000_000
    with pytest.raises(InputError, match="exceeds the limit"):
        read_scan(save_datasets([image], tmp_path))


def test_uncompressed_size_limit_is_checked_from_listing(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.dcm", bytes(2000))
    monkeypatch.setattr(reader, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="exceeds the limit"):
        read_scan(tmp_path / "a.zip")


@pytest.mark.slow
def test_text_outputs_contain_no_identifier(chest, tmp_path):
    write_series(chest, tmp_path / "in/scan", SeriesDescription="Secretname chest")
    write_series(
        chest, tmp_path / "in/scan/2", SeriesDescription="Secretname thick", SeriesNumber=5
    )
    process = run_emtn(
        "batch", tmp_path / "in", "-o", tmp_path / "out", "--write", "json,report,seg,sr"
    )
    assert process.returncode == 0, process.stderr
    files = [
        path
        for path in (tmp_path / "out").rglob("*.*")
        if path.suffix in (".json", ".html", ".csv")
    ]
    assert len(files) >= 3
    output_text = process.stdout + process.stderr + "".join(path.read_text() for path in files)
    assert not any(
        identifier in output_text for identifier in ("Secretname", "SECRET-ID", "19610203")
    )
