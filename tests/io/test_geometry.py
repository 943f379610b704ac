"""Volume file headers, with ITK as the oracle; and implausible spacing."""

import bz2
import gzip
import os
import re
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from builders import (
    assert_reads_as,
    get_notice_codes,
    to_simpleitk_image,
    write_series,
    write_volume,
    zip_directory,
)

import emtn
from emtn import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io.image_objects import read_simpleitk_image
from emtn.io.listing import get_input_signatures
from emtn.io.masks import read_mask
from emtn.io.nifti import encode_nifti
from emtn.io.reader import read_scan
from emtn.io.volumes import read_volume


def scale_geometry(scan, *factors):
    return replace(
        scan, grid=ImageGeometry(scan.grid.shape, np.diag([*factors, 1]) @ scan.grid.affine)
    )


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    return path


def assert_matches_itk(path):
    (values, grid), (expected, expected_grid) = (
        read_volume(path),
        read_simpleitk_image(sitk.ReadImage(path)),
    )
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_allclose(grid.affine, expected_grid.affine, atol=2e-3)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".hdr", ".nii.gz"])
@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_and_dtype_match_itk(tmp_path, suffix, seed):
    rng = np.random.default_rng(seed)
    dtype = ("i1", "u1", "i2", "u2", "i4", "u8", "f4", "f8")[seed]
    image = sitk.GetImageFromArray(rng.integers(100, size=rng.integers(2, 9, 3)).astype(dtype))
    image.SetDirection(np.linalg.qr(rng.normal(size=(3, 3)))[0].ravel().tolist())
    image.SetSpacing(rng.uniform(0.4, 5, 3).tolist())
    image.SetOrigin(rng.normal(0, 200, 3).tolist())
    sitk.WriteImage(image, tmp_path / f"a{suffix}", useCompression=bool(seed % 2))
    assert_matches_itk(tmp_path / f"a{suffix}")


@pytest.mark.parametrize(
    ("fields", "encode"),
    [
        ("space: RAS\nencoding: raw\nendian: big", lambda v: v.astype(">i2").tobytes()),
        (
            "space: left-anterior-superior\nencoding: text",
            lambda v: " ".join(map(str, v.flat)).encode(),
        ),
        ("space: LPS\nencoding: raw\nendian: little\nbyte skip: -1", lambda v: b"x" + v.tobytes()),
        (
            "space: LPS\nencoding: gzip\nendian: little\nbyte skip: -1",
            lambda v: gzip.compress(b"xyz" + v.tobytes()),
        ),
        (
            "space: LPS\nencoding: gz\nendian: little\nline skip: 1\nbyte skip: 2\nnote:=a: b",
            lambda v: b"x\n" + gzip.compress(b"xx" + v.tobytes()),
        ),
    ],
)
def test_nrrd_variants_match_itk(tmp_path, fields, encode):
    header = (
        f"NRRD0005\n# a: comment\ntype: short\ndimension: 3\nsizes: 4 3 2\n{fields}\n"
        "space directions: (0,2,0) (1, 0, 0) (0,0,-3)\nspace origin: (5,6,7)\n\n"
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + encode(np.arange(-9, 15, dtype="<i2")))
    assert_matches_itk(tmp_path / "a.nrrd")


@pytest.mark.parametrize("field", ["LIST\n1.raw\n2.raw", "%d.raw 1 2 1"])
def test_one_data_file_per_slice_matches_itk(tmp_path, field):
    for n in (1, 2):
        (tmp_path / f"{n}.raw").write_bytes(np.arange(n, n + 12, dtype="<i2").tobytes())
    (tmp_path / "a.mhd").write_text(
        "ObjectType = Image\nNDims = 3\nDimSize = 4 3 2\nElementType = MET_SHORT\n"
        f"ElementDataFile = {field}\n"
    )
    assert_matches_itk(tmp_path / "a.mhd")
    assert len(get_input_signatures(tmp_path / "a.mhd")) == 3


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".hdr"])
def test_volume_is_read_from_zip_and_non_utf8_path(small_chest, tmp_path, suffix):
    write_volume(small_chest, tmp_path / f"a/ct{suffix}")
    assert_reads_as(zip_directory(tmp_path / "a"), small_chest)
    directory = (tmp_path / "a").rename(tmp_path / os.fsdecode(b"M\xfcller"))
    for file in directory.iterdir():  # a data file resolves to its header
        assert_reads_as(file, small_chest)


@pytest.mark.parametrize(("unit", "factor"), [("microns", 1000), ("cm", 0.1), ("m", 0.001)])
def test_declared_units_are_converted_to_mm(small_chest, tmp_path, unit, factor):
    stored = scale_geometry(small_chest, factor, factor, factor)
    for name, next_field, line in (
        ("a.nrrd", b"space origin", f'space units: "{unit}" "{unit}" "{unit}"\n'),
        ("a.mha", b"DimSize", f"DistanceUnits = {unit}\n"),
    ):
        path = replace_bytes(
            write_volume(stored, tmp_path / name), next_field, line.encode() + next_field
        )
        np.testing.assert_allclose(read_scan(path).grid.affine, small_chest.grid.affine, atol=1e-6)


def test_nrrd_without_space_has_spacing_but_no_orientation(small_chest, tmp_path):
    spacings = " ".join(map(str, small_chest.grid.spacing / 10))
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\nsizes: 64 64 16\nspacings: {spacings}\n"
        'units: "cm" "cm" "cm"\nencoding: bzip2\nendian: little\n\n'
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bz2.compress(small_chest.voxels.tobytes()))
    assert not assert_reads_as(tmp_path / "a.nrrd", small_chest).grid.has_orientation
    path = write_volume(small_chest, tmp_path / "b.nrrd")
    replace_bytes(path, b"space: left-posterior-superior", b"space dimension: 3")
    assert not assert_reads_as(path, small_chest).grid.has_orientation


@pytest.mark.parametrize(
    "fields",
    [
        {"sform_code": 0, "quatern_d": 1.0001},
        {"sform_code": 0, "pixdim": [0, -5.625, 5.625, 18.125, 0, 0, 0, 0]},
        {"sform_code": 0, "pixdim": [1, 5.625, 5.625, -18.125, 0, 0, 0, 0]},
        {"scl_slope": 1, "scl_inter": np.nan},
        {"scl_slope": np.inf, "scl_inter": 5},
        {"srow_x": 0, "srow_y": 0, "srow_z": 0},
    ],
)
def test_irregular_nifti_header_is_read(small_chest, tmp_path, fields):
    data = (path := write_volume(small_chest, tmp_path / "a.nii")).read_bytes()
    header = nibabel.Nifti1Header(data[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    scan = assert_reads_as(path, small_chest)
    assert bool(scan.notices) == (header["pixdim"][1] < 0)
    if "quatern_d" in fields:
        assert_matches_itk(path)


def test_analyze_7_5_has_no_orientation(small_chest, tmp_path):
    image = nibabel.AnalyzeImage(small_chest.voxels.T, np.diag([*small_chest.grid.spacing, 1]))
    nibabel.save(image, tmp_path / "a.img")
    assert not assert_reads_as(tmp_path / "a.img", small_chest).grid.has_orientation
    (tmp_path / "a.img").unlink()
    with pytest.raises(InputError, match=r"a\.img is missing"):
        read_scan(tmp_path / "a.hdr")


def test_gzip_is_detected_by_content(small_chest, tmp_path):
    assert_reads_as(
        write_volume(small_chest, tmp_path / "a.nii").rename(tmp_path / "a.nii.gz"), small_chest
    )
    assert_reads_as(
        write_volume(small_chest, tmp_path / "b.nii.gz").rename(tmp_path / "b.nii"), small_chest
    )


def test_data_file_outside_header_directory_is_rejected(small_chest, tmp_path):
    write_volume(small_chest, tmp_path / "other/a.mhd")
    (tmp_path / "upload").mkdir()
    for name, cause in (("../other/a.raw", "outside"), (f"{tmp_path}/other/a.raw", "missing")):
        header = (tmp_path / "other/a.mhd").read_text().replace("a.raw", name)
        (tmp_path / "upload/a.mhd").write_text(header)
        with pytest.raises(InputError, match=cause):
            read_scan(tmp_path / "upload/a.mhd")


@pytest.mark.parametrize(
    "factors", [(1000, 1000, 1000), (10, 10, 1), (1, 1, 10), (0.001, 0.001, 0.001), (1, 1, 0.001)]
)
def test_implausible_spacing_is_rejected_unless_overridden(small_chest, tmp_path, factors):
    implausible = scale_geometry(small_chest, *factors)
    for path in (
        write_volume(implausible, tmp_path / "a.nii"),
        write_series(implausible, tmp_path / "b"),
    ):
        with pytest.raises(InputError, match=r"spacing of .* mm is implausible"):
            read_scan(path)
        assert_reads_as(path, small_chest, spacing=small_chest.grid.spacing)


@pytest.mark.parametrize(("factors", "cause"), [((1, 1, 6), "litres"), ((1, 1, 0.1), "mm tall")])
def test_implausible_lung_size_is_rejected(chest, factors, cause):
    with pytest.raises(InputError, match=f"implausible.*{cause}"):
        emtn.analyze(to_simpleitk_image(scale_geometry(chest, *factors)))


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("a.nrrd", rb"space origin: \(.*\)", b"space origin: (nan,NaN,nan)"),
        ("a.mha", rb"Offset = .*", b"Offset = nan nan nan"),
    ],
)
def test_nan_origin_is_read_as_zero(small_chest, tmp_path, name, pattern, replacement):
    path = write_volume(small_chest, tmp_path / name)
    path.write_bytes(re.sub(pattern, replacement, path.read_bytes(), count=1))
    assert assert_reads_as(path, small_chest).grid.affine[:3, 3].tolist() == [0, 0, 0]


@pytest.mark.parametrize("separator", [b": ", b" : ", b"="])
def test_metaimage_separators_match_itk(small_chest, tmp_path, separator):
    path = write_volume(small_chest, tmp_path / "a.mhd")
    path.write_bytes(path.read_bytes().replace(b" = ", separator))
    assert_matches_itk(path)


def build_nifti_with_zooms(scan, sform_spacing):
    image = nibabel.Nifti1Image(
        scan.voxels.T, np.diag([*np.multiply(sform_spacing, (-1, -1, 1)), 1])
    )
    image.header.set_zooms(scan.grid.spacing)
    return image


@pytest.mark.parametrize("sform_spacing", [(1, 1, 1), (5.625, 5.625, 1)])
def test_unit_scale_sform_takes_spacing_from_pixdim(small_chest, tmp_path, sform_spacing):
    build_nifti_with_zooms(small_chest, sform_spacing).to_filename(tmp_path / "a.nii")
    scan = assert_reads_as(tmp_path / "a.nii", small_chest)
    assert get_notice_codes(scan) == ["spacing_from_pixdim"]


def test_qform_replaces_identity_sform(small_chest, tmp_path):
    image = nibabel.Nifti1Image(small_chest.voxels.T, np.eye(4))
    image.header.set_qform(np.diag([-1, -1, 1, 1]) @ small_chest.grid.affine, "scanner")
    image.to_filename(tmp_path / "a.nii")
    scan = assert_reads_as(tmp_path / "a.nii", small_chest)
    np.testing.assert_allclose(scan.grid.affine, small_chest.grid.affine, atol=1e-4)


def test_unit_pixdim_does_not_replace_sform(small_chest, tmp_path):
    image = build_nifti_with_zooms(small_chest, small_chest.grid.spacing)
    image.header.set_zooms((1, 1, 1))
    image.to_filename(tmp_path / "a.nii")
    assert not assert_reads_as(tmp_path / "a.nii", small_chest).notices


def test_conflicting_spacings_are_reported_and_can_be_overridden(small_chest, tmp_path):
    build_nifti_with_zooms(small_chest, (4, 4, 9)).to_filename(path := tmp_path / "a.nii")
    assert get_notice_codes(read_scan(path)) == ["spacing_conflict"]
    assert not assert_reads_as(path, small_chest, spacing=small_chest.grid.spacing).notices


def test_masks_align_with_unit_scale_sform(small_chest, tmp_path):
    image = build_nifti_with_zooms(small_chest, (1, 1, 1))
    image.to_filename(tmp_path / "a.nii")
    scan, labels = read_scan(tmp_path / "a.nii"), (small_chest.voxels < -500).astype(np.uint8)
    (tmp_path / "emtn.nii.gz").write_bytes(encode_nifti(labels, scan.grid))
    nibabel.Nifti1Image(labels.T, image.affine).to_filename(tmp_path / "nibabel.nii.gz")
    for name in ("emtn.nii.gz", "nibabel.nii.gz"):
        np.testing.assert_array_equal(read_mask(tmp_path / name, scan, partial=False), labels)
