"""Test inputs in each supported format, written with libraries other than those under test."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid

from emtn.io.reader import read_scan
from emtn.phantom import generate_chest_phantom

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
PATIENT_TAGS = {
    "PatientName": "Secretname^Test",
    "PatientID": "SECRET-ID",
    "PatientBirthDate": "19610203",
}
STUDY_UID = "1.2.826.0.1.3680043.8.498.1"
EMTN_COMMAND = [sys.executable, "-m", "emtn"]


def run_emtn(*arguments, **options):
    return subprocess.run(
        [*EMTN_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def require_program(name):
    path = shutil.which(
        name,
        path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(Path(sys.executable).parent)]),
    )
    if path is None:
        pytest.skip(f"needs {name} on the PATH")
    return path


def to_simpleitk_image(scan, voxels=None):
    image = sitk.GetImageFromArray(scan.voxels if voxels is None else voxels)
    image.SetSpacing(scan.grid.spacing.tolist())
    image.SetOrigin(scan.grid.affine[:3, 3].tolist())
    image.SetDirection((scan.grid.affine[:3, :3] / scan.grid.spacing).ravel().tolist())
    return image


def write_volume(scan, path, voxels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(to_simpleitk_image(scan, voxels), path)
    return path


def apply_window(voxels, width=1500, level=-600):
    return np.rint(((voxels - level) / width + 0.5).clip(0, 1) * 255).astype(np.uint8)


def write_image_stack(planes, directory, suffix=".png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, plane in enumerate(planes):
        (directory / f"{index + 1}{suffix}").write_bytes(cv2.imencode(suffix.lower(), plane)[1])
    return directory


def build_dataset(**values):
    result = Dataset()
    for keyword, value in values.items():
        setattr(result, keyword, value)
    return result


def format_decimal_strings(values):
    return [f"{value:.6f}" for value in values]


def build_slice_datasets(scan, **tags):
    affine, spacing = scan.grid.affine, scan.grid.spacing
    common = {
        **PATIENT_TAGS,
        "SOPClassUID": uid.CTImageStorage,
        "StudyInstanceUID": STUDY_UID,
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": f"{STUDY_UID}.1",
        "Modality": "CT",
        "SeriesNumber": 2,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": format_decimal_strings((affine[:3, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": format_decimal_strings(spacing[1::-1]),
        "SliceThickness": 1,  # deliberately not the slice spacing
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    images = []
    for index, plane in enumerate(scan.voxels):
        image = build_dataset(
            **common | tags,
            InstanceNumber=index + 1,
            ImagePositionPatient=format_decimal_strings(affine[:3] @ (0, 0, index, 1)),
        )
        set_pixels(image, (plane + 1024).astype(np.int16))
        images.append(image)
    return images


def set_pixels(image, stored):
    image.set_pixel_data(stored, "MONOCHROME2", 8 * stored.itemsize)


def save_datasets(images, directory, name="{}.dcm"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image.save_as(directory / name.format(index), enforce_file_format=True)
    return directory


def write_series(scan, directory, **tags):
    return save_datasets(build_slice_datasets(scan, **tags), directory)


def build_enhanced_dataset(images):
    """Return an Enhanced CT dataset with `images` as its frames, in order."""
    multi_frame = copy.deepcopy(images[0])
    multi_frame.SOPClassUID = uid.EnhancedCTImageStorage
    multi_frame.SharedFunctionalGroupsSequence = [
        build_dataset(
            PlaneOrientationSequence=[
                build_dataset(ImageOrientationPatient=multi_frame.ImageOrientationPatient)
            ],
            PixelMeasuresSequence=[build_dataset(PixelSpacing=multi_frame.PixelSpacing)],
        )
    ]
    multi_frame.PerFrameFunctionalGroupsSequence = [
        build_dataset(
            PlanePositionSequence=[build_dataset(ImagePositionPatient=image.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                build_dataset(
                    RescaleSlope=image.RescaleSlope, RescaleIntercept=image.RescaleIntercept
                )
            ],
        )
        for image in images
    ]
    del (
        multi_frame.ImagePositionPatient,
        multi_frame.ImageOrientationPatient,
        multi_frame.PixelSpacing,
    )
    del multi_frame.RescaleSlope, multi_frame.RescaleIntercept
    set_pixels(multi_frame, np.stack([pydicom.pixel_array(image) for image in images]))
    return multi_frame


def write_toy_cohort(directory, patients=12):
    """Write a cohort of three classes in two folds and two sources, with COVID-19 masks."""
    lines = ["patient,scan,mask,diagnosis,source,fold"]
    for n in range(patients):
        diagnosis = ("covid19", "pneumonia", "normal")[n % 3]
        scan, mask = generate_chest_phantom(
            size=96, slice_count=6, with_lesions=diagnosis != "normal", seed=n
        )
        write_volume(scan, directory / f"{n}.nii.gz")
        mask_name = f"{n}-mask.nii.gz" if diagnosis == "covid19" else ""
        if mask_name:
            write_volume(scan, directory / mask_name, mask)
        lines.append(f"p{n},{n}.nii.gz,{mask_name},{diagnosis},{'ab'[n // 6 % 2]},{n // 3 % 2}")
    (directory / "cohort.csv").write_text("\n".join(lines))
    return directory / "cohort.csv"


def assert_same_grid(first, second):
    assert first.GetSize() == second.GetSize()
    for getter in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(first, getter)(), getattr(second, getter)(), atol=1e-4)


def get_outside_fov_mask(scan):
    """Return the mask `[row, column]` of the corners outside a circular field of view."""
    size = scan.voxels.shape[1]
    return np.hypot(*(np.indices((size, size)) - (size - 1) / 2)) > size / 2


def assert_reads_as(path, chest, **options):
    scan = read_scan(path, **options)
    np.testing.assert_array_equal(scan.axial, chest.voxels)
    np.testing.assert_allclose(scan.grid.voxel_ml, chest.grid.voxel_ml, rtol=1e-4)
    return scan


def get_notice_codes(scan_or_result):
    return [notice.code for notice in scan_or_result.notices]


def zip_directory(directory):
    return Path(shutil.make_archive(directory, "zip", directory))


def write_workbook(rows, path, sheet_count=1):
    import openpyxl

    book = openpyxl.Workbook()
    for sheet in [book.create_sheet() for _ in range(sheet_count)]:  # after an empty one
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path
