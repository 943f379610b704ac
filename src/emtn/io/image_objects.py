"""Voxels and geometry of SimpleITK, nibabel, MONAI and TorchIO images.

Images are recognised by their attributes, so that no library is imported unless its image is
passed.
"""

from typing import Any

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.io.limits import get_volume_shape
from emtn.io.nifti_geometry import SWAP_RAS_LPS

SUPPORTED_TYPES_TEXT = "a path, a NumPy array, or a SimpleITK, nibabel, MONAI or TorchIO image"


def read_image_object(image: Any) -> tuple[np.ndarray, ImageGeometry] | None:
    """Copy an image from another library.

    Returns:
        The voxels `[k, j, i]` and their geometry, or None if `image` is of no supported type.
        For nibabel, MONAI and TorchIO, that is the transpose of the library's (i, j, k) array.

    Raises:
        InputError: If the image has several channels or volumes, or exceeds the size limits.
    """
    if hasattr(image, "GetDirection"):
        return read_simpleitk_image(image)
    if hasattr(image, "dataobj"):
        from emtn.io.nifti import read_nibabel_image

        return read_nibabel_image(image)
    if hasattr(image, "as_tensor") and hasattr(image, "meta"):  # a MONAI MetaTensor
        space = image.meta.get("space", "RAS")
        return _read_tensor(image.as_tensor(), image.affine, is_lps="LPS" in str(space).upper())
    if hasattr(image, "affine") and hasattr(image, "data"):  # a TorchIO image
        return _read_tensor(image.data, image.affine, is_lps=False)
    return None


def read_simpleitk_image(image: Any) -> tuple[np.ndarray, ImageGeometry]:
    """Return a copy of a SimpleITK image's voxels `[k, j, i]`, and its geometry."""
    import SimpleITK as sitk

    if (component_count := image.GetNumberOfComponentsPerPixel()) > 1:
        raise InputError(
            f"the image has {component_count} values per voxel (colour, layers or 4D); expected 1"
        )
    shape = get_volume_shape(image.GetSize())
    dimension = image.GetDimension()
    axis_count = min(dimension, 3)
    direction = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:axis_count, :axis_count] = direction[:axis_count, :axis_count]
    affine[:axis_count, 3] = image.GetOrigin()[:axis_count]
    is_3d = axis_count == 3
    geometry = ImageGeometry(shape, affine, has_spacing=is_3d, has_orientation=is_3d)
    return sitk.GetArrayFromImage(image).reshape(shape), geometry


def _read_tensor(tensor: Any, affine: Any, *, is_lps: bool) -> tuple[np.ndarray, ImageGeometry]:
    """Read a tensor `[..., i, j, k]` whose batch and channel axes have length 1."""
    values, matrix = _convert_to_numpy(tensor), _convert_to_numpy(affine).astype(float)
    if values.ndim < 3 or any(length != 1 for length in values.shape[:-3]) or matrix.size != 16:
        raise InputError(
            f"expected one 3D volume with one channel and a 4 x 4 affine, got shape {values.shape} "
            f"and an affine of shape {matrix.shape}"
        )
    shape, matrix = get_volume_shape(values.shape[-3:]), matrix.reshape(4, 4)
    values = np.array(values.reshape(shape[::-1]).T, order="C")
    if np.array_equal(matrix, np.eye(4)):  # the default of both libraries
        return values, ImageGeometry.from_spacing(shape, None)
    return values, ImageGeometry(shape, matrix if is_lps else SWAP_RAS_LPS @ matrix)


def _convert_to_numpy(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
