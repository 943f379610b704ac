"""Independent readers and validators for emtn's DICOM outputs."""

import io
import json
import subprocess

import numpy as np
import pydicom
import SimpleITK as sitk
from builders import require_program
from matplotlib.path import Path as Polygon

from emtn.outputs.dicom.objects import render_dicom_files

ALL_WRITERS = "seg,sr,rtstruct"
TISSUE_NUMBERS = (1, 2, 3)
IOD_NAMES = {"Segmentation", "ComprehensiveSR", "RTStructureSet", "SCImage"}


def render_datasets(result, names=ALL_WRITERS, seed=None):
    """Return the datasets of the named writers, read back by pydicom, and the notices."""
    files, notices = render_dicom_files(result, names.split(","), seed)
    return [pydicom.dcmread(io.BytesIO(content)) for content in files.values()], notices


def find_children(item, meaning):
    return [c for c in item.ContentSequence if c.ConceptNameCodeSequence[0].CodeMeaning == meaning]


def convert_to_indices(points, grid):
    return np.linalg.solve(grid.affine[:3, :3], (points - grid.affine[:3, 3]).T)


def rasterize_seg(path, grid):
    """Place each tissue frame on `grid` by its own position and orientation, with pydicom alone."""
    seg = pydicom.dcmread(path)
    shared = seg.SharedFunctionalGroupsSequence[0]
    x_axis, y_axis = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    mask = np.zeros(grid.shape, np.uint8)
    bits = np.unpackbits(np.frombuffer(seg.PixelData, np.uint8), bitorder="little")
    frames = bits[: seg.NumberOfFrames * seg.Rows * seg.Columns].reshape(-1, seg.Rows, seg.Columns)
    for group, frame in zip(seg.PerFrameFunctionalGroupsSequence, frames, strict=True):
        number = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        if number in TISSUE_NUMBERS:
            rows, columns = np.nonzero(frame)
            origin = np.array(group.PlanePositionSequence[0].ImagePositionPatient, float)
            offsets = np.outer(rows, y_axis * row_mm) + np.outer(columns, x_axis * column_mm)
            i, j, k = np.rint(convert_to_indices(origin + offsets, grid)).astype(int)
            mask[k, j, i] += number
    return mask


def rasterize_polygon(vertices, shape):
    """Return the pixels whose centers Matplotlib finds inside the polygon."""
    mask = np.zeros(shape, bool)
    (left, top), (right, bottom) = np.rint([vertices.min(axis=0), vertices.max(axis=0)]).astype(int)
    rows, columns = np.mgrid[top : bottom + 1, left : right + 1]
    centers = np.column_stack([columns.ravel(), rows.ravel()])
    mask[rows.ravel(), columns.ravel()] = Polygon(vertices).contains_points(centers)
    return mask


def rasterize_contours(path, grid):
    """Fill the tissue contours of an RT Structure Set on `grid`."""
    mask = np.zeros(grid.shape, np.uint8)
    for roi in pydicom.dcmread(path).ROIContourSequence:
        for contour in roi.ContourSequence if roi.ReferencedROINumber in TISSUE_NUMBERS else ():
            points = np.array(contour.get_item("ContourData").value.split(b"\\"), float)
            assert len(points) == 3 * contour.NumberOfContourPoints
            i, j, k = convert_to_indices(points.reshape(-1, 3), grid)
            assert np.abs(k - round(k[0])).max() < 1e-3
            inside = rasterize_polygon(np.column_stack([i, j]), grid.shape[1:])
            mask[round(k[0])][inside] += int(roi.ReferencedROINumber)
    return mask


def assert_valid_dicom(directory):
    """Assert that dciodvfy recognizes each .dcm file in `directory` and finds no error."""
    paths = list(directory.glob("*.dcm"))
    assert paths
    for path in paths:
        command = [require_program("dciodvfy"), path]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        lines = process.stderr.splitlines()
        assert IOD_NAMES & set(lines)
        assert [line for line in lines if line.startswith("Error")] == []


def read_with_dcmqi(directory, reference_image):
    """Read seg.dcm and sr.dcm as 3D Slicer does.

    Returns:
        The label arrays on the reference grid, the segments of each, and the measurement groups.
    """
    (output := directory / "dcmqi").mkdir()
    for name, *arguments in (
        ["segimage2itkimage", "--inputDICOM", "seg.dcm", "--outputDirectory", output],
        ["tid1500reader", "--inputDICOM", "sr.dcm", "--outputMetadata", output / "sr.json"],
    ):
        arguments += ["--mergeSegments"] if name == "segimage2itkimage" else []
        command = [require_program(name), *arguments]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    images = [
        sitk.Resample(sitk.ReadImage(path), reference_image, interpolator=sitk.sitkNearestNeighbor)
        for path in sorted(output.glob("*.nrrd"), key=lambda path: int(path.stem))
    ]
    layers = json.loads((output / "meta.json").read_text())["segmentAttributes"]
    groups = json.loads((output / "sr.json").read_text())["Measurements"]
    return [sitk.GetArrayFromImage(image) for image in images], layers, groups
