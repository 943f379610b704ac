"""Conversion of in-memory arrays and images to scans."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.core.scan import Scan
from emtn.io.image_objects import SUPPORTED_TYPES_TEXT, read_image_object
from emtn.io.limits import get_volume_shape
from emtn.io.volumes import build_volume_scan


def convert_to_scan(source: Any, spacing: Sequence[float] | None) -> Scan:
    """Convert an array or an image object to a scan.

    Args:
        source: An array `[slice, row, column]`, or a SimpleITK, nibabel, MONAI or TorchIO image.
        spacing: Voxel spacing (x, y, z) in mm, for input that has none.

    Returns:
        The scan, which may share memory with an array but never with an image.

    Raises:
        InputError: If the type, shape, values or spacing of `source` are not those of a CT.
    """
    if not isinstance(source, np.ndarray):
        if (image := read_image_object(source)) is None:
            raise InputError(f"scan must be {SUPPORTED_TYPES_TEXT}, not {type(source).__name__}")
        return replace(build_volume_scan(*image, spacing), name="image")

    shape = get_volume_shape(source.shape[::-1])
    if shape[0] == shape[1] != shape[2]:
        raise InputError(
            f"an array must be [slice, row, column], but shape {source.shape} appears to have its "
            "slices last; transpose it, or pass the image or the file's path"
        )
    if spacing is not None and len(spacing) == 3 and spacing[0] != spacing[1] == spacing[2]:
        spacing = spacing[::-1]  # CT pixels are square, so `spacing` is in (z, y, x) order
    geometry = ImageGeometry.from_spacing(shape, None)
    return build_volume_scan(source.reshape(shape), geometry, spacing)
