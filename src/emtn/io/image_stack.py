"""Reader of slice stacks in PNG, JPEG, TIFF or BMP files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError

from emtn.core.errors import InputError
from emtn.core.geometry import ImageGeometry
from emtn.core.parallel import map_in_threads
from emtn.core.scan import Scan
from emtn.io.archive import InputPath
from emtn.io.errors import summarize_read_error
from emtn.io.intensity_scale import build_scan
from emtn.io.limits import MAX_AXIS_LENGTH, check_shape
from emtn.io.public_names import get_public_file_name

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")  # detected by content, not by suffix
_MAX_GREY_CHANNEL_RANGE = 16
_MAX_COLOUR_FRACTION = 0.05  # allows a viewer's coloured annotations


def read_image_scan(paths: Sequence[InputPath]) -> Scan:
    """Read the image files `paths`, in order, as one scan without spacing or orientation."""
    values = read_stack(paths)
    slice_names = tuple(path.name for path in paths) if len(paths) == len(values) else ()
    return build_scan(values, ImageGeometry.from_spacing(values.shape, None), slice_names)


def read_stack(paths: Sequence[InputPath], *, as_labels: bool = False) -> np.ndarray:
    """Read every page of several image files.

    Args:
        paths: Greyscale images of one size. Grey that is stored as RGB is converted.
        as_labels: If True, return the indices of a palette image, and allow mixed bit depths.

    Returns:
        The stored values `[page, row, column]`.

    Raises:
        InputError: If an image is unreadable or in colour, or the images differ in size or depth.
    """
    shapes = [_read_shape(path) for path in paths]
    for path, shape in zip(paths, shapes, strict=True):
        if shape[1:] != shapes[0][1:]:
            first_name, name = map(get_public_file_name, (paths[0], path))
            raise InputError(
                f"the images differ in size: {first_name} is {shapes[0][2]} x {shapes[0][1]}, "
                f"{name} is {shape[2]} x {shape[1]}"
            )
    check_shape((sum(shape[0] for shape in shapes), *shapes[0][1:]))
    stacks = list(map_in_threads(lambda path: _decode_pages(path, as_labels), paths))
    if len(dtypes := sorted({str(stack.dtype) for stack in stacks})) > 1 and not as_labels:
        raise InputError(
            f"the images differ in bit depth ({', '.join(dtypes)}); export them with one depth"
        )
    return np.concatenate(stacks)


@contextmanager
def _open_image(path: InputPath) -> Iterator[Image.Image]:
    try:
        with path.open("rb") as stream, Image.open(stream, formats=_FORMATS) as image:
            yield image
    except MemoryError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"{get_public_file_name(path)} is not a readable image: it is damaged, or its format "
            "or encoding is not supported"
        ) from error
    except Exception as error:  # Pillow's decoders have no common exception type
        reason = summarize_read_error(error)
        raise InputError(f"{get_public_file_name(path)} cannot be read: {reason}") from error


def _read_shape(path: InputPath) -> tuple[int, int, int]:
    with _open_image(path) as image:
        sizes = [page.size for page in islice(ImageSequence.Iterator(image), MAX_AXIS_LENGTH + 1)]
        if len(set(sizes)) > 1:
            raise InputError("its pages differ in size")
        return len(sizes), sizes[0][1], sizes[0][0]


def _decode_pages(path: InputPath, as_labels: bool) -> np.ndarray:
    with _open_image(path) as image:
        pages = ImageSequence.Iterator(image)
        return np.stack([_convert_to_grey(page, as_labels) for page in pages])


def _convert_to_grey(page: Image.Image, as_labels: bool) -> np.ndarray:
    if page.mode in ("L", "F") or page.mode.startswith("I") or (as_labels and page.mode == "P"):
        return np.asarray(page)
    rgb = page.convert("RGB")
    channel_range = np.ptp(np.asarray(rgb)[::4, ::4], axis=2)
    if (channel_range > _MAX_GREY_CHANNEL_RANGE).mean() > _MAX_COLOUR_FRACTION:
        raise InputError("it is a colour image, not a CT slice")
    return np.asarray(rgb.convert("L"))
