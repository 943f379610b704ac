"""Selection among the series of a study, and separation of studies and patients."""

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
)

from emtn import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io.errors import MultipleStudiesError
from emtn.io.reader import read_scan, read_scan_identity
from emtn.phantom import generate_chest_phantom

ANONYMOUS = {"PatientID": "Anonymous", "PatientName": "Anonymous", "PatientBirthDate": ""}


@pytest.fixture(scope="module")
def thin_chest():
    return generate_chest_phantom(size=64, slice_count=64)[0]


def write_thick_and_thin(thin_chest, directory, thin_images):
    """Write every fourth slice as series 2, and `thin_images` beside it."""
    save_datasets(build_slice_datasets(thin_chest)[::4], directory / "thick")
    save_datasets(thin_images, directory / "thin")
    return directory


@pytest.mark.parametrize(
    "indices",
    [range(14, 64), range(18, 64), range(54), [*range(26), *range(36, 64)]],
    ids=["costophrenic-angle", "base", "apex", "gap"],
)
def test_complete_thick_series_beats_incomplete_thin_series(thin_chest, tmp_path, indices):
    images = build_slice_datasets(thin_chest, SeriesNumber=3)
    directory = write_thick_and_thin(thin_chest, tmp_path, [images[n] for n in indices])
    assert read_scan(directory).series_choice.startswith("Series 2 ")


def test_complete_thick_series_beats_thin_series_with_small_field_of_view(thin_chest, tmp_path):
    cropped = replace(thin_chest, voxels=thin_chest.voxels[:, 12:-12, 14:-14])
    images = build_slice_datasets(cropped, SeriesNumber=3)
    directory = write_thick_and_thin(thin_chest, tmp_path, images)
    assert read_scan(directory).series_choice.startswith("Series 2 ")


@pytest.mark.parametrize(
    ("height_fraction", "description"), [(0.76, ""), (0.85, ""), (0.97, "HRCT_Exspiration")]
)
def test_inspiration_beats_expiration_with_more_slices(
    thin_chest, tmp_path, height_fraction, description
):
    affine = np.diag([1, 1, height_fraction, 1]) @ thin_chest.grid.affine
    expiration = replace(thin_chest, grid=ImageGeometry(thin_chest.grid.shape, affine))
    images = build_slice_datasets(expiration, SeriesNumber=3, SeriesDescription=description)
    directory = write_thick_and_thin(thin_chest, tmp_path, images)
    assert read_scan(directory).series_choice.startswith("Series 2 ")


def test_thin_series_that_omits_only_the_abdomen_is_selected(thin_chest, tmp_path):
    images = build_slice_datasets(thin_chest, SeriesNumber=3)[2:]
    directory = write_thick_and_thin(thin_chest, tmp_path, images)
    assert read_scan(directory).series_choice.startswith("Series 3 ")


def test_noise_does_not_penalise_the_thin_series(chest, tmp_path):
    noise = np.random.default_rng(0).normal(0, 90, chest.voxels.shape).astype(np.int16)
    write_series(replace(chest, voxels=chest.voxels + noise), tmp_path / "thin", SeriesNumber=3)
    save_datasets(build_slice_datasets(chest)[::2], tmp_path / "thick")
    assert read_scan(tmp_path).series_choice.startswith("Series 3 ")


@pytest.mark.parametrize(
    "tags",
    [
        {"PatientName": "SECRETNAME^TEST"},
        {"PatientName": "Secretnmae^Test^^"},
        {"PatientName": "TRAUMA^ALPHA"},
        {"PatientID": "secret-id"},
        {"PatientID": "", "PatientBirthDate": ""},
    ],
)
def test_identifier_variants_within_a_series_are_one_scan(small_chest, tmp_path, tags):
    images = build_slice_datasets(small_chest)
    for image in images[7:]:
        image.update(build_dataset(**tags))
    assert not assert_reads_as(save_datasets(images, tmp_path), small_chest).notices


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("StudyDate", ("20200505", "20200304")),
        ("PatientSex", ("F", "M")),
        ("PatientAge", ("031Y", "070Y")),
        ("PatientBirthDate", ("19890101", "19500101")),
    ],
)
def test_anonymous_patients_with_one_study_uid_are_separated(
    small_chest, tmp_path, keyword, values
):
    for offset, value in enumerate(values):
        scan = replace(small_chest, voxels=small_chest.voxels + offset)
        tags = ANONYMOUS | {keyword: value, "SeriesInstanceUID": "1.2.3"}
        write_series(scan, tmp_path / str(offset), **tags)
    with pytest.raises(MultipleStudiesError) as error:
        read_scan(tmp_path)
    corner_values = {read_scan(tmp_path, series=s).voxels[0, 0, 0] for s in error.value.study_files}
    assert corner_values == {small_chest.voxels[0, 0, 0] + offset for offset in (0, 1)}


def test_identity_is_that_of_the_selected_series(small_chest, tmp_path):
    for number in (1, 2):
        tags = {"SeriesNumber": number, "StudyInstanceUID": f"1.{number}"}
        write_series(small_chest, tmp_path / str(number), **tags)
    assert read_scan_identity(tmp_path, series="2").study_uid == "1.2"
    assert read_scan_identity(tmp_path / "1").study_uid == "1.1"


def replace_positions(images, position, *, with_location):
    for image in images:
        if with_location:
            image.SliceLocation = image.ImagePositionPatient[2]
        image.ImagePositionPatient = position
    return images


@pytest.mark.parametrize("position", [[0, 0, 0], [-177, -177, 30]])
def test_constant_positions_are_replaced_by_slice_location(small_chest, tmp_path, position):
    images = replace_positions(build_slice_datasets(small_chest), position, with_location=True)
    scan = assert_reads_as(save_datasets(images[::-1], tmp_path), small_chest)
    assert get_notice_codes(scan) == ["slice_order_inferred"]


@pytest.mark.parametrize("position", [[0, 0, 0], [-177, -177, 30], None])
@pytest.mark.parametrize("is_enhanced", [False, True])
def test_constant_positions_are_replaced_by_number(small_chest, tmp_path, position, is_enhanced):
    images = build_slice_datasets(small_chest, SliceLocation=0)
    replace_positions(images, position, with_location=False)
    datasets = [build_enhanced_dataset(images)] if is_enhanced else images[::-1]
    scan = read_scan(save_datasets(datasets, tmp_path))
    np.testing.assert_array_equal(scan.voxels, small_chest.voxels)
    assert not scan.grid.has_spacing


def test_rounded_positions_are_refined_by_slice_location(small_chest, tmp_path):
    images = build_slice_datasets(small_chest)
    for index, image in enumerate(images):
        image.ImagePositionPatient = [-177, -177, round(0.6 * index)]
        (image.SliceLocation,) = format_decimal_strings([100 - 0.6 * index])
    scan = read_scan(save_datasets(images, tmp_path))
    np.testing.assert_array_equal(scan.voxels, small_chest.voxels)
    assert scan.grid.spacing[2] == pytest.approx(0.6)


def test_bolus_tracking_series_is_not_read_as_a_stack(small_chest, tmp_path):
    images = build_slice_datasets(small_chest)
    for index, image in enumerate(replace_positions(images, [-177, -177, 9], with_location=False)):
        set_pixels(image, small_chest.voxels[8] + 1024 + index)
    with pytest.raises(InputError, match="4D"):
        read_scan(save_datasets(images, tmp_path))


@pytest.mark.parametrize(
    "sequence", ["CTReconstructionSequence", "UnassignedSharedConvertedAttributesSequence"]
)
def test_enhanced_ct_has_kernel_and_slice_thickness(small_chest, tmp_path, sequence):
    multi_frame = build_enhanced_dataset(build_slice_datasets(small_chest))
    del multi_frame.SliceThickness
    shared = multi_frame.SharedFunctionalGroupsSequence[0]
    shared.PixelMeasuresSequence[0].SliceThickness = 0.75
    setattr(shared, sequence, [build_dataset(ConvolutionKernel="FC52")])
    acquisition = read_scan(save_datasets([multi_frame], tmp_path)).acquisition
    assert (acquisition.kernel, acquisition.slice_thickness_mm) == ("FC52", 0.75)


def test_enhanced_frame_type_identifies_a_projection(small_chest, tmp_path):
    multi_frame = build_enhanced_dataset(build_slice_datasets(small_chest))
    frame_type = build_dataset(FrameType=["DERIVED", "PRIMARY", "VOLUME", "MAXIMUM"])
    multi_frame.SharedFunctionalGroupsSequence[0].CTImageFrameTypeSequence = [frame_type]
    with pytest.raises(InputError, match="maximum intensity"):
        read_scan(save_datasets([multi_frame], tmp_path))
